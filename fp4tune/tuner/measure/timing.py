"""Timing on the GPU: a CUDA graph of many launches that cycle through copies of the weights, so the L2 is cold."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from fp4tune.codegen.jinja import environment
from fp4tune.codegen.kernel import Launch, Schedule
from fp4tune.codegen.operands import Operand, Signature
from fp4tune.codegen.render import with_headers
from fp4tune.integers import ceil_div, round_up
from fp4tune.runtime import devices
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.runtime.program import Program
from fp4tune.tuner.measure.measurer import Time

ROTATED_BYTES = 256 << 20
# Loads of codes that bypass L1 are also the first to leave L2, so only scales push out other scales. Those can be as
# little as 3% of the bytes, and the copies of quantized weights must be this many times the size of L2.
ROTATED_L2S = 40
MOST_COPIES = 512
LEAST_LAUNCHES = 48
REPLAYS = 9
GRAPH_FLOPS = 3 * 10**12  # this takes milliseconds on any card


def _l2_bytes() -> int:
    return devices.l2_bytes(torch.cuda.current_device())


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def copies_needed(nbytes: int) -> int:
    """The copies that keep L2 cold for a kernel that loads all its bytes in the same way."""
    wanted = max(ROTATED_BYTES, 4 * _l2_bytes())
    return min(MOST_COPIES, ceil_div(wanted, nbytes)) if nbytes else 1


def quantized_copies_needed(nbytes: int, flops: int, held_bytes: int) -> int:
    """The copies that keep scales out of L2 too. Each takes `held_bytes`, of which `flops` of work read `nbytes`.

    It stops at a quarter of the free memory, and at the work that one graph should do: where tensor cores set the
    time, the scales do not matter.
    """
    if not nbytes:
        return 1
    wanted = ceil_div(ROTATED_L2S * _l2_bytes(), nbytes)
    affordable = min(MOST_COPIES, GRAPH_FLOPS // max(1, flops), _free_bytes() // (4 * held_bytes))
    return max(copies_needed(nbytes), min(wanted, affordable))


def clones(tensor: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    """Like `count` calls of clone(), but in one allocation, which is much quicker than hundreds."""
    dense = tensor.clone()
    pitch = round_up(dense.nbytes, 512)  # aligned as torch's own allocations are
    memory = torch.empty((count, pitch), dtype=torch.uint8, device=dense.device)
    memory[:, : dense.nbytes] = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return (
        memory.view(dense.dtype).as_strided((count, *dense.shape), (pitch // dense.itemsize, *dense.stride())).unbind()
    )


def launches_needed(flops: int, nbytes: int = 0) -> int:
    """Long kernels need fewer launches in a graph to hide its gaps: 3 TFLOP or 8 GiB take milliseconds on any card."""
    return min(LEAST_LAUNCHES, ceil_div(GRAPH_FLOPS, max(1, flops)), ceil_div(8 << 30, max(1, nbytes)))


def l2_is_cold(nbytes: int, copies: int) -> bool:
    """False for weights so small that all their copies together stay in the L2. Their scales do so sooner."""
    return nbytes * copies >= 2 * _l2_bytes()


def _summary(samples: Sequence[float]) -> Time:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Time(median, high - low)


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Replay:
    """A graph that cycles through call(0) ... call(copies - 1) on the current device."""

    def __init__(self, call: Callable[[int], object], copies: int, least_launches: int = LEAST_LAUNCHES) -> None:
        self.calls = copies * ceil_div(least_launches, copies)
        self._graph, self._call = torch.cuda.CUDAGraph(), call  # the call keeps its tensors alive
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            call(0)
            self._graph.capture_begin()
            try:
                for i in range(self.calls):
                    call(i % copies)
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()

    def samples(self, replays: int) -> list[float]:
        """Microseconds a call in each of several replays, after one to warm up."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            self._graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1000 / self.calls for start, end in itertools.pairwise(events)]

    def time(self, replays: int = REPLAYS) -> Time:
        return _summary(self.samples(replays))


def time_together(replays: Sequence[Replay], rounds: int = 5) -> list[Time]:
    """Time rivals in turns, so that drift in clocks and temperature falls on all alike."""
    samples: list[list[float]] = [[] for _ in replays]
    for first in range(rounds):
        for turn in range(len(replays)):
            i = (first + turn) % len(replays)
            samples[i] += replays[i].samples(3)
    return [_summary(each) for each in samples]


@cache
def _floor_programs(arch: str) -> list[tuple[int, int, bytes]]:
    def build(knobs: tuple[int, int]) -> tuple[int, int, bytes]:
        source = with_headers(environment().get_template("read_floor.cu.j2").render(threads=knobs[0], unroll=knobs[1]))
        return *knobs, cubin_for(source.text, arch)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(build, itertools.product((128, 512), (2, 4, 8))))


def read_floor(nbytes: int) -> Replay:
    """The fastest of several kernels that read `nbytes` and do nothing else."""
    device, vectors, copies = torch.cuda.current_device(), ceil_div(nbytes, 16), copies_needed(nbytes)
    data = torch.randint(0, 256, (copies, 256 * ceil_div(nbytes, 256)), dtype=torch.uint8, device=device)
    sink, launches = torch.zeros(1, dtype=torch.int32, device=device), launches_needed(0, nbytes)

    signature = Signature(
        (Operand("data", "u8", "", nbytes, 16),), Operand("sink", "u32", "", 4, 4), {"vectors": vectors}
    )

    def replay(threads: int, unroll: int, cubin: bytes) -> Replay:
        schedule = Schedule((Launch("read_floor", (ceil_div(vectors, threads * unroll), 1, 1), threads),))
        program = Program(cubin, schedule, signature, device)
        return Replay(lambda i: program.launch([data[i].data_ptr(), sink.data_ptr()], (vectors,), ()), copies, launches)

    replays = [replay(*program) for program in _floor_programs(devices.local_target(device).arch)]
    return min(replays, key=lambda each: each.time(5).us)
