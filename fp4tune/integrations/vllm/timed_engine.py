"""One of vLLM's engines as `fp4tune bench --vllm` measures it, from outside and from within its workers."""

import random
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any
from unittest import mock

import torch
import vllm
from vllm.v1.worker import gpu_worker

from fp4tune.integrations.vllm import register

_PROMPT = 8  # tokens, before decoding
_NEW, _TIMED = 80, (12, 76)  # the tokens that each sequence gets, and those between which it is timed
_PROFILED = (4, 20)  # the difference between generating that many tokens leaves out the prompts
_PREFILLS = 4  # prompts
_IDLE_US = 8  # a longer gap between two kernels is a wait for the host
_LISTED = 20  # kernels

register()  # in every worker too, for a checkout, which has no entry point


class TimedEngine:
    def __init__(self, arguments: dict[str, Any], batches: Sequence[int], prefill: int) -> None:
        self.llm = vllm.LLM(**arguments, worker_cls=f"{__name__}.MeasuringWorker")
        self.batches, self.prefill = batches, prefill
        self.vocabulary = range(3, min(self.llm.model_config.get_vocab_size(), 30000))  # without special tokens
        self.best: dict[str, float] = {}

    def memory(self) -> dict[str, Any]:
        """Of the first rank."""
        return dict(self.llm.collective_rpc("memory_figures")[0])

    def warm_up(self) -> None:
        """Some libraries compile on first use."""
        for batch in self.batches:
            self._generate(batch, _PROMPT, 4)
        if self.prefill:
            self._generate(1, self.prefill, 1)

    def time(self) -> dict[str, Any]:
        """One more round. The figures are the best of all rounds."""
        speeds = {f"batch {batch}": self._decoding_speed(batch) for batch in self.batches}
        if self.prefill:
            speeds["prefill"] = _PREFILLS * self.prefill / self._generate(_PREFILLS, self.prefill, 1)
        self.best = {case: max(speed, self.best.get(case, 0)) for case, speed in speeds.items()}
        return {"tokens_per_s": self.best}

    def profile(self) -> dict[str, Any]:
        """The GPU's busy time in a step of decoding or in one prompt, and the kernels that have the most of it."""
        (few, many), kernels = _PROFILED, {}
        for batch in self.batches:
            short, long = (self._kernels(batch, _PROMPT, new) for new in _PROFILED)
            kernels[f"batch {batch}"] = {name: (us - short.get(name, 0)) / (many - few) for name, us in long.items()}
        if self.prefill:
            kernels["prefill"] = {n: us / _PREFILLS for n, us in self._kernels(_PREFILLS, self.prefill, 1).items()}
        busiest = {case: dict(Counter(each).most_common(_LISTED)) for case, each in kernels.items()}
        return {"busy_us": {case: sum(each.values()) for case, each in kernels.items()}, "kernels_us": busiest}

    def _generate(self, batch: int, length: int, new: int) -> float:
        draw = random.Random(0)
        prompts: Any = [{"prompt_token_ids": draw.choices(self.vocabulary, k=length)} for _ in range(batch)]
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        results = self.llm.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        if any(len(each.outputs[0].token_ids) != new for each in results):
            raise ValueError(f"the engine stopped before {length} + {new} tokens: is max_model_len too small?")
        return seconds

    def _decoding_speed(self, batch: int) -> float:
        """The steps are timed as they end, because the start and the end of a call vary by as much as many steps."""
        core, steps = self.llm.llm_engine.engine_core, []

        def noting_step(step: Any = core.get_output) -> Any:
            results = step()
            steps.append((time.perf_counter(), sum(len(each.new_token_ids) for each in results.outputs)))
            return results

        with mock.patch.object(core, "get_output", noting_step):
            self._generate(batch, _PROMPT, _NEW)
        return steady_speed(steps, *(batch * tokens for tokens in _TIMED))

    def _kernels(self, batch: int, length: int, new: int) -> dict[str, float]:
        self.llm.collective_rpc("begin_trace")
        self._generate(batch, length, new)
        return dict(self.llm.collective_rpc("end_trace")[0])


class MeasuringWorker(gpu_worker.Worker):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        """vLLM resets torch's peak whenever it measures memory, so the peak is read before each reset."""
        peaks, reset = [], torch.cuda.reset_peak_memory_stats

        def note_and_reset(*device: Any, **by_name: Any) -> None:
            peaks.append(torch.cuda.max_memory_allocated())
            reset(*device, **by_name)

        with mock.patch("torch.cuda.reset_peak_memory_stats", note_and_reset):
            super().load_model(*arguments, **options)
        self.loading_peak = max([*peaks, torch.cuda.max_memory_allocated()])

    def determine_available_memory(self) -> int:
        self.kv_cache_bytes: int = super().determine_available_memory()
        return self.kv_cache_bytes

    def memory_figures(self) -> dict[str, int | None]:
        is_given = self.cache_config.kv_cache_memory_bytes
        return {
            "weights_bytes": int(self.model_runner.model_memory_usage),
            "loading_peak_bytes": self.loading_peak,
            "kv_cache_bytes": None if is_given else getattr(self, "kv_cache_bytes", None),
        }

    def begin_trace(self) -> None:
        torch.cuda.synchronize()
        self.trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.trace.start()

    def end_trace(self) -> dict[str, float]:
        torch.cuda.synchronize()
        self.trace.stop()
        events = (each for each in self.trace.events() or () if each.device_type.name == "CUDA")
        return busy_times((each.time_range.start, each.time_range.end, each.name) for each in events)


def steady_speed(steps: Sequence[tuple[float, int]], first: int, last: int) -> float:
    """Tokens a second between the steps that reach two totals. A step is the time of its end, and its new tokens."""
    totals = list(accumulate(tokens for _, tokens in steps))
    start, end = bisect_left(totals, first), bisect_left(totals, last)
    return (totals[end] - totals[start]) / (steps[end][0] - steps[start][0])


def busy_times(launches: Iterable[tuple[float, float, str]]) -> dict[str, float]:
    """Microseconds by kernel. Each is charged from the end of the one before, so an overlap is not counted twice."""
    times: dict[str, float] = {}
    ordered = sorted(launches, key=lambda launch: launch[1])
    for (_, before, _), (start, end, name) in pairwise([(0, float("-inf"), ""), *ordered]):
        times[name] = times.get(name, 0) + end - (start if start - before > _IDLE_US else before)
    return times
