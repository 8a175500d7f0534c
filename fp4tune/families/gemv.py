"""What the kernels for one or a few vectors share: how warps and blocks divide a row's k-tiles, and what that costs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fp4tune.codegen.cost import LATENCY, SERIAL, SM_INTAKE, Work, resident_blocks
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.target import Target
from fp4tune.integers import ceil_div, round_up

K_WARPS = Knob("k_warps", (1, 2, 4, 8, 16), "the most warps along k; a block has fewer if that adds no iteration")
UNROLL = Knob("unroll", (1, 2, 4), "k-tiles that a warp loads in one iteration")
VECTOR = Knob("vector", (4, 8, 16), "bytes of codes in one vector load")
CACHE = Knob(
    "cache",
    ("bypass", "wide", "plain"),
    "cache hints. bypass: codes skip L1, with a 256-byte L2 prefetch; wide: scales are prefetched too; plain: none",
)
PREFETCH = Knob("prefetch", (0, 1), "double buffering: load the next iteration's k-tiles before multiplying these")
SPLIT = Knob(
    "split", (1, 2, 4, 8, 16, 32, 64), "split-K: blocks along k, whose sums a cluster or a second kernel adds in order"
)
OVERLAP = Knob(
    "overlap", (0, 1), "programmatic dependent launch (PDL): start before the previous kernel has ended", older=0
)
LARGEST_CLUSTER = 8  # the portable limit, which every card with clusters allows
_MOST_SENT = 32 << 10  # bytes of partial sums that the first block of a cluster may receive
_BLOCK_START = 0.0014  # microseconds from the start of one block to that of the next, with PDL
_REGISTER_MARGIN = 1.2  # ptxas may take this many times the registers that a kernel's model expects


class KDivision(NamedTuple):
    """How a block's warps divide the k-tiles of a row. The device code derives the same."""

    k_iters: int  # iterations of the main loop
    warps: int  # along k, each with a k-slice of its own


def divide(k_tiles: int, config: Config) -> KDivision:
    loads = ceil_div(k_tiles, config.get("split", 1) * config.get("unroll", 1))
    k_iters = ceil_div(loads, config["k_warps"])
    return KDivision(k_iters, ceil_div(loads, k_iters))


def is_large(elements: int, target: Target) -> bool:
    """Whether a matrix takes long enough to read that bandwidth, not latency, sets its time."""
    return elements > target.sms << 15


def cannot_overlap(target: Target, config: Config) -> str | None:
    if config["overlap"] and not target.has("pdl"):
        return f"{target.arch} has no programmatic dependent launch"
    return None


def wasteful(k_tiles: int, row_blocks: int, target: Target, config: Config) -> str | None:
    division = divide(k_tiles, config)
    if division.warps <= config["k_warps"] // 2:
        return "a smaller k_warps gives the same kernel"
    if config.get("unroll", 1) * config["split"] > k_tiles:
        return "the row is too short for this unroll and split"
    if config.get("prefetch") and division.k_iters == 1:
        return "there is no next iteration to prefetch"
    if config["split"] > 1 and row_blocks * config["split"] > 4 * target.sms:
        return "fewer blocks along k fill the GPU"
    return None


def can_cluster(target: Target, split: int) -> bool:
    return target.has("clusters") and split <= LARGEST_CLUSTER


def schedule(whole: Launch, block_sums: int, outputs: int, target: Target, config: Config, terms: int = 1) -> Schedule:
    """Apply split-K to a launch: in clusters where that is possible, and else with a second kernel that reduces.

    Each block has `block_sums` partial sums, and each of the `outputs` is made of `terms` sums.
    """
    split, blocks = config["split"], whole.grid[0]
    if split == 1:
        return Schedule((whole,))
    sent = 8 + 4 * (split - 1) * block_sums  # the size of the device code's ClusterSums
    shared = whole.shared_bytes + round_up(sent, 16)
    if can_cluster(target, split) and sent <= _MOST_SENT and shared <= target.shared_bytes:
        return Schedule((replace(whole, grid=(blocks * split, 1, 1), shared_bytes=shared, cluster=split),))
    add = Launch("add_splits", (ceil_div(outputs, 128), 1, 1), 128, overlap=target.has("pdl"))
    return Schedule((replace(whole, grid=(blocks, split, 1)), add), 4 * outputs * terms * split)


class Stream(NamedTuple):
    """What the cost model needs to know of a kernel whose warps stream weights along k."""

    nbytes: float  # of weights, in the whole launch
    block_bytes: float  # of weights, in a block with a whole tile
    x_bytes: float  # of activations, that a block loads
    k_tiles: int  # of a row
    depth: int  # iterations whose loads are in flight together
    instructions: Mapping[str, float]  # of one warp in one iteration
    sums: int  # results of a block
    registers: float  # of a thread
    run_bytes: float  # consecutive bytes that one k-slice loads in one iteration
    streams: int  # separate runs that one warp loads from


def padding(k_tiles: int, config: Config) -> float:
    """The k-tiles past the end of k, as a fraction of those inside it."""
    return math.prod(divide(k_tiles, config)) * config.get("unroll", 1) * config.get("split", 1) / k_tiles - 1


def splits(k_tiles: int, row_blocks: int, target: Target, shape: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The splits of k for a shortlist. Warps are cheaper than blocks, so a long loop is split only with 16 warps."""
    for config in (shape | {"split": split} for split in SPLIT.values):
        if wasteful(k_tiles, row_blocks, target, config):
            return
        unsplit = config["split"] == 1 and row_blocks >= target.sms
        if unsplit or divide(k_tiles, config).k_iters <= 2 or shape["k_warps"] == K_WARPS.values[-1]:
            yield config
            if shape["overlap"] and row_blocks > 32 * target.sms:  # with PDL, so many blocks may start too slowly
                yield config | {"overlap": 0}


def work(target: Target, config: Config, schedule: Schedule, stream: Stream) -> Work:
    launch, (k_iters, k_slices) = schedule.launches[0], divide(stream.k_tiles, config)
    cycle, warps = target.cycle_us, launch.threads // 32
    blocks, clustered = launch.grid[0] * launch.grid[1], launch.cluster > 1
    resident = resident_blocks(target, warps, min(stream.registers, 2048 / warps), launch.shared_bytes)
    per_sm = blocks / target.usable_sms(launch.cluster)
    busiest, waves = math.ceil(per_sm), max(1, math.ceil(per_sm) / resident)
    together = min(busiest, resident)
    memory = target.read_us(stream.nbytes)
    iteration = sum(stream.instructions.values()) * cycle
    issue = busiest * warps / 4 * cycle
    round_trips = max(1, k_iters / stream.depth)
    # With PDL, blocks go wherever the previous launch has left room, so an SM with room to spare may get too many.
    crowding = launch.overlap * (per_sm <= resident) * min(1, resident / busiest - 1)
    last_wave = math.ceil(per_sm / resident) - per_sm / resident if per_sm > resident else 0  # the part that is empty
    # The registers are a guess. Blocks that only just fit into one wave may well need a second, nearly empty one.
    most_registers = min(_REGISTER_MARGIN * stream.registers, 2048 / warps)
    surely_resident = resident_blocks(target, warps, most_registers, launch.shared_bytes)
    return {
        SERIAL: {
            "launch": 1.0,
            "no_overlap": 0.5 * (not launch.overlap),
            "cluster": 0.1 * clustered,
            "second_launch": 0.5 * (len(schedule.launches) > 1),
            "blocks": 0.03 * min(per_sm, resident),
            "cluster_blocks": 0.03 * per_sm * clustered,
            "crowding": 0.1 * memory * crowding * min(1, per_sm),
            "spare_room": 0.05 * memory * (crowding > 0) * min(1, per_sm),
            "last_iteration": 0.3 * iteration * together * warps / 4,
            "first_iterations": 0.3 * iteration * min(k_iters, stream.depth) * max(1, together * warps / 4),
            "uneven_schedulers": 0.1 * iteration * k_iters * busiest * warps / 4 * (warps % 4 > 0),
            "idle_sms": 0.1 * memory * (1 - blocks / target.sms / busiest),
            "few_warps": memory / (together * warps),
            "in_step": 0.05 * memory * min(k_iters, stream.depth) / k_iters,
            "last_wave": 0.3 * last_wave * round_trips * LATENCY,
            "second_wave": 0.3 * last_wave * round_trips * LATENCY * (waves <= 2),
            "tight_fit": 0.3 * round_trips * LATENCY * (surely_resident < per_sm <= resident),
            "last_block": 0.05 * memory / waves * (waves > 1),
            "changeover": 0.5 * (waves - 1) / resident,
            "lone_block": 0.05 * memory * (resident == 1 and waves > 1),
            "few_blocks": 0.1 * memory / resident * (waves > 1),
            "reduction": stream.sums * cycle,
            "cluster_sums": 4 * stream.sums / warps * clustered * cycle,
            "k_warps": 0.01 * k_slices,
            "loop": 0.1 * (k_iters > 1),
            "pipeline": 0.05 * (k_iters > 1) * (stream.depth - 1),
        },
        "memory": {
            "bytes": memory,
            "narrow_loads": 0.05 * memory * (16 / config.get("vector", 16) - 1),
            "no_hints": 0.1 * memory * (config.get("cache") == "plain"),
            "short_runs": 0.05 * memory * min(1, 1024 / (stream.run_bytes * k_slices)),
            "padding": 0.1 * memory * padding(stream.k_tiles, config),
            "early_prefetch": 0.05 * memory * (config.get("prefetch") == 2),
            "depth": 0.01 * memory * (stream.depth - 1),
            "split": 0.01 * memory * (config.get("split", 1) > 1),
            "streams": 0.02 * memory * stream.streams,
        },
        "intake": {
            "weights": busiest * stream.block_bytes / SM_INTAKE * cycle,
            "activations": busiest * stream.x_bytes / SM_INTAKE * cycle,
        },
        "issue": {name: issue * k_iters * count for name, count in stream.instructions.items()},
        "starts": {"overlapped_blocks": _BLOCK_START * blocks * launch.overlap},
        "latency": {"loads": waves * round_trips * LATENCY, "arithmetic": 2 * waves * k_iters * iteration},
    }
