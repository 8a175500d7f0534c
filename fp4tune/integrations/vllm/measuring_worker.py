"""vLLM's worker, with what `fp4tune bench --vllm` measures from within it. The results pass through JSON."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from vllm.v1.worker import gpu_worker

from fp4tune.integrations.vllm import register
from fp4tune.integrations.vllm.summary import bytes_of_a_token
from fp4tune.tuner.measure.timing import read_floor

_IDLE_US = 8  # a longer gap between two kernels is a wait for the host
_TRACED_STEPS = 16
_FLOOR_BYTES = 1 << 29  # enough that the launch's own time does not matter

register()  # in every worker too, for a checkout, which has no entry point


class MeasuringWorker(gpu_worker.Worker):
    trace: "Trace | None" = None

    def execute_model(self, scheduler_output: Any) -> Any:
        if self.trace:
            self.trace.before_step(list(scheduler_output.num_scheduled_tokens.values()))
        return super().execute_model(scheduler_output)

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

    def vocabulary(self) -> dict[str, int]:
        return {"size": self.model_config.get_vocab_size()}

    def floor(self) -> dict[str, float]:
        """The time that it takes only to read the weights of one token."""
        if self.model_config.quantization != "fp4tune":  # a stock method may keep its weights outside its parameters
            return {}
        return {"floor_us": bytes_of_a_token(self.get_model()) / _FLOOR_BYTES * read_floor(_FLOOR_BYTES).time().us}

    def begin_trace(self, batch: str) -> None:
        self.trace = Trace(int(batch))

    def end_trace(self) -> dict[str, Any]:
        assert self.trace
        trace, self.trace = self.trace, None
        return trace.result()


class Trace:
    """A profile of the first steps in which `batch` sequences all decode or, with a batch of 0, of all steps.

    A server's requests arrive one by one, so only the worker knows which steps those are.
    """

    def __init__(self, batch: int) -> None:
        self.batch, self.steps, self.is_running = batch, 0, False
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def before_step(self, tokens: list[int]) -> None:
        """With each sequence's tokens in that step."""
        is_wanted = not self.batch or (tokens == [1] * self.batch and self.steps < _TRACED_STEPS)
        if is_wanted and not self.steps:
            torch.cuda.synchronize()
            self.profile.start()
            self.is_running = True
        elif not is_wanted:
            self._stop()
        self.steps += self.is_running

    def _stop(self) -> None:
        if self.is_running:
            torch.cuda.synchronize()
            self.profile.stop()
            self.is_running = False

    def result(self) -> dict[str, Any]:
        self._stop()
        events = (self.profile.events() or ()) if self.steps else ()
        on_gpu = (each for each in events if each.device_type.name == "CUDA")
        kernels = busy_times((each.time_range.start, each.time_range.end, each.name) for each in on_gpu)
        return {"kernels_us": kernels, "steps": self.steps}


def busy_times(launches: Iterable[tuple[float, float, str]]) -> dict[str, float]:
    """Microseconds by kernel. Each is charged from the end of the one before, so an overlap is not counted twice."""
    times: dict[str, float] = {}
    ordered = sorted(launches, key=lambda launch: launch[1])
    for (_, before, _), (start, end, name) in pairwise([(0, float("-inf"), ""), *ordered]):
        times[name] = times.get(name, 0) + end - (start if start - before > _IDLE_US else before)
    return times
