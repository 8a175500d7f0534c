"""Timing calls that a CUDA graph cannot hold, such as those that launch on the default stream.

A capture would miss such a launch without an error, and time an empty graph. So the calls are queued while a spinning
kernel keeps the GPU busy. They then run back to back, and the host's time to make them does not count.
"""

import itertools
import time
from collections.abc import Callable

import torch

from fp4tune.tuner.measure import timing

_MOST_CALLS = 32  # in a sample. The driver queues about a thousand launches
_SAMPLE_SECONDS = 0.02
_CYCLES_A_SECOND = 3e9  # more than any GPU's


def hold_gpu(device: torch.device, seconds: float) -> None:
    """Keep the current stream busy for at least this long."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))


class Queued(timing.Replay):
    def __init__(self, call: Callable[[int], object], copies: int) -> None:
        self._call, self._places, self.calls = call, itertools.cycle(range(copies)), 1
        self._late: list[bool] = []
        self._queue()  # which may compile or load
        torch.cuda.synchronize()
        started = time.perf_counter()
        self._host_seconds = self._queue()
        torch.cuda.synchronize()
        self.calls = max(1, min(_MOST_CALLS, int(_SAMPLE_SECONDS / (time.perf_counter() - started))))
        self._host_seconds *= self.calls

    def _queue(self) -> float:
        """The seconds that the host took."""
        started = time.perf_counter()
        for place in itertools.islice(self._places, self.calls):
            self._call(place)
        return time.perf_counter() - started

    def samples(self, replays: int) -> list[float]:
        times = []
        for _ in range(replays):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            hold_gpu(torch.device("cuda"), min(self._host_seconds, _SAMPLE_SECONDS) + 2e-4)
            start.record()
            self._host_seconds = self._queue()
            end.record()
            self._late.append(start.query())
            torch.cuda.synchronize()
            times.append(1000 * start.elapsed_time(end) / self.calls)
        return times

    @property
    def waited_for_host(self) -> bool:
        """Whether the GPU mostly began before all calls were queued, as it does if a call synchronizes."""
        return 2 * sum(self._late) > len(self._late)
