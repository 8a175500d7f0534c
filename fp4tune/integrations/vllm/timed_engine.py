"""One of vLLM's engines as `fp4tune bench --vllm` measures it: the workload, and an engine in this process."""

import random
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any
from unittest import mock

WORKER = "fp4tune.integrations.vllm.measuring_worker.MeasuringWorker"
PROMPT = 8  # tokens, before decoding
_NEW, _TIMED = 80, (12, 76)  # the tokens that each sequence gets, and those between which it is timed
_PREFILLS = 4  # prompts
_LISTED = 20  # kernels


class TimedEngine(ABC):
    """A subclass has started its engine before it calls this constructor."""

    def __init__(self, batches: Sequence[int], prefill: int) -> None:
        self.batches, self.prefill = batches, prefill
        self.vocabulary = range(3, min(self.ask("vocabulary")["size"], 30000))  # without special tokens
        self.best: dict[str, float] = {}

    @abstractmethod
    def ask(self, method: str, *arguments: str) -> Any:
        """Call a method of every worker, and give the first rank's answer."""

    @abstractmethod
    def generate(self, prompts: list[list[int]], new: int) -> list[int]:
        """Greedy decoding. The result is the number of tokens that each prompt got."""

    @abstractmethod
    def decoding_speed(self, batch: int) -> float:
        """Tokens a second."""

    def warm_up(self) -> None:
        """Some libraries compile on first use."""
        for batch in self.batches:
            self.seconds_for(batch, PROMPT, 4)
        if self.prefill:
            self.seconds_for(1, self.prefill, 1)

    def time(self) -> dict[str, Any]:
        """One more round. The figures are the best of all rounds."""
        speeds = {f"batch {batch}": self.decoding_speed(batch) for batch in self.batches}
        if self.prefill:
            speeds["prefill"] = _PREFILLS * self.prefill / self.seconds_for(_PREFILLS, self.prefill, 1)
        self.best = {case: max(speed, self.best.get(case, 0)) for case, speed in speeds.items()}
        return {"tokens_per_s": self.best}

    def profile(self) -> dict[str, Any]:
        """The GPU's busy time in a step of decoding or in one prompt, and the kernels that have the most of it."""
        floor, kernels = self.ask("floor"), {}
        for batch in self.batches:
            times, steps = self._trace(batch, PROMPT, _NEW)
            if not steps:
                raise ValueError(f"the engine never ran all {batch} sequences together")
            kernels[f"batch {batch}"] = {name: us / steps for name, us in times.items()}
        if self.prefill:
            kernels["prefill"] = {n: us / _PREFILLS for n, us in self._trace(_PREFILLS, self.prefill, 1)[0].items()}
        busiest = {case: dict(Counter(each).most_common(_LISTED)) for case, each in kernels.items()}
        return {"busy_us": {case: sum(each.values()) for case, each in kernels.items()}, "kernels_us": busiest, **floor}

    def seconds_for(self, batch: int, length: int, new: int) -> float:
        draw = random.Random(0)
        prompts = [draw.choices(self.vocabulary, k=length) for _ in range(batch)]
        start = time.perf_counter()
        counts = self.generate(prompts, new)
        seconds = time.perf_counter() - start
        if set(counts) != {new}:
            raise ValueError(f"the engine stopped before {length} + {new} tokens: is max_model_len too small?")
        return seconds

    def _trace(self, batch: int, length: int, new: int) -> tuple[dict[str, float], int]:
        """Microseconds by kernel, and the number of steps."""
        self.ask("begin_trace", str(batch if new > 1 else 0))
        self.seconds_for(batch, length, new)
        trace = self.ask("end_trace")
        return trace["kernels_us"], trace["steps"]


class LocalEngine(TimedEngine):
    def __init__(self, arguments: dict[str, Any], batches: Sequence[int], prefill: int) -> None:
        import vllm

        from fp4tune.integrations.vllm import register

        register()
        self.llm = vllm.LLM(**arguments, worker_cls=WORKER)
        super().__init__(batches, prefill)

    def ask(self, method: str, *arguments: str) -> Any:
        return self.llm.collective_rpc(method, args=arguments)[0]

    def generate(self, prompts: list[list[int]], new: int) -> list[int]:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        requests: Any = [{"prompt_token_ids": each} for each in prompts]
        return [len(each.outputs[0].token_ids) for each in self.llm.generate(requests, sampling, use_tqdm=False)]

    def decoding_speed(self, batch: int) -> float:
        """The steps are timed as they end, because the start and the end of a call vary by as much as many steps."""
        core, steps = self.llm.llm_engine.engine_core, []

        def noting_step(step: Any = core.get_output) -> Any:
            results = step()
            steps.append((time.perf_counter(), sum(len(each.new_token_ids) for each in results.outputs)))
            return results

        with mock.patch.object(core, "get_output", noting_step):
            self.seconds_for(batch, PROMPT, _NEW)
        return steady_speed(steps, *(batch * tokens for tokens in _TIMED))


def steady_speed(steps: Sequence[tuple[float, int]], first: int, last: int) -> float:
    """Tokens a second between the steps that reach two totals. A step is the time of its end, and its new tokens."""
    totals = list(accumulate(tokens for _, tokens in steps))
    start, end = bisect_left(totals, first), bisect_left(totals, last)
    return (totals[end] - totals[start]) / (steps[end][0] - steps[start][0])
