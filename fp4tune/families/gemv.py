"""What the kernels for one or a few vectors share: how warps and blocks divide the k-tiles of a row."""

from dataclasses import replace
from typing import NamedTuple

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.target import Target
from fp4tune.integers import ceil_div, round_up

K_WARPS = Knob("k_warps", (1, 2, 4, 8, 16), "the most warps along k; fewer are used if they need no more iterations")
UNROLL = Knob("unroll", (1, 2, 4), "k-tiles that a warp loads in one iteration")
VECTOR = Knob("vector", (4, 8, 16), "bytes of codes in one vector load")
CACHE = Knob(
    "cache",
    ("bypass", "wide", "plain"),
    "cache hints. bypass: codes skip L1, and L2 prefetches 256 bytes of them; wide: of scales too; plain: none",
)
PREFETCH = Knob("prefetch", (0, 1), "double buffering: load the next iteration's k-tiles before multiplying these")
SPLIT = Knob(
    "split", (1, 2, 4, 8, 16, 32, 64), "split-K: blocks along k, whose sums a cluster or a second kernel adds in order"
)
OVERLAP = Knob(
    "overlap", (0, 1), "programmatic dependent launch (PDL): start while the previous kernel ends, and wait", older=0
)
LARGEST_CLUSTER = 8  # the portable limit, which every card with clusters allows
_MOST_SENT = 32 << 10  # bytes of partial sums that the first block of a cluster may receive


class Division(NamedTuple):
    """How a block's warps share the k-tiles of a row. templates/gemv/division.cu.j2 derives the same."""

    k_iters: int
    warps: int


def divide(k_tiles: int, config: Config) -> Division:
    loads = ceil_div(k_tiles, config["split"] * config.get("unroll", 1))
    k_iters = ceil_div(loads, config["k_warps"])
    return Division(k_iters, ceil_div(loads, k_iters))


def is_large(elements: int, target: Target) -> bool:
    """Whether a matrix takes long enough to read that bandwidth, not latency, sets its time."""
    return elements > target.sms << 15


def cannot_overlap(target: Target, config: Config) -> str | None:
    return (
        f"{target.arch} has no programmatic dependent launch" if config["overlap"] and not target.has("pdl") else None
    )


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
    sent = 8 + 4 * (split - 1) * block_sums  # the size of ClusterSums, in lib/cluster.cuh
    shared = whole.shared_bytes + round_up(sent, 16)
    if can_cluster(target, split) and sent <= _MOST_SENT and shared <= target.shared_bytes:
        return Schedule((replace(whole, grid=(blocks * split, 1, 1), shared_bytes=shared, cluster=split),))
    add = Launch("add_splits", (ceil_div(outputs, 128), 1, 1), 128, overlap=target.has("pdl"))
    return Schedule((replace(whole, grid=(blocks, split, 1)), add), 4 * outputs * terms * split)


def at_most(limit: float, knob: Knob) -> int:
    """The largest of a knob's values that is within the limit, or else the smallest."""
    return max((int(value) for value in knob.values if int(value) <= limit), default=int(knob.values[0]))


def at_least(wanted: float, knob: Knob) -> int:
    """The smallest of a knob's values that is enough, or else the largest."""
    return min((int(value) for value in knob.values if int(value) >= wanted), default=int(knob.values[-1]))
