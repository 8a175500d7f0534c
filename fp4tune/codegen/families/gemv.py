"""What the kernels for one or a few vectors share: how warps and blocks divide a row."""

from typing import NamedTuple

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, ceil_div
from fp4tune.codegen.target import Target

K_WARPS = Knob("k_warps", (1, 2, 4, 8, 16), "most warps along k; fewer are used if they need no more turns")
UNROLL = Knob("unroll", (1, 2, 4), "pieces of a row that a warp loads in one turn")
VECTOR = Knob("vector", (4, 8, 16), "bytes of codes in one load")
CACHE = Knob(
    "cache",
    ("bypass", "wide", "plain"),
    "bypass: codes skip L1, and L2 fetches 256 bytes of them at a time; wide: and of scales; plain: no hints",
)
PREFETCH = Knob("prefetch", (0, 1), "load the next turn before working on this one")
SPLIT = Knob("split", (1, 2, 4, 8, 16, 32, 64), "blocks along k; a second kernel adds their sums in a fixed order")


class Division(NamedTuple):
    """How a row of pieces is shared out. gemv_division.cu.j2 derives the same."""

    turns: int
    warps: int


def divide(pieces: int, config: Config) -> Division:
    loads = ceil_div(pieces, config["split"] * config.get("unroll", 1))
    turns = ceil_div(loads, config["k_warps"])
    return Division(turns, ceil_div(loads, turns))


def is_large(elements: int, target: Target) -> bool:
    """Whether a matrix takes long enough to read that bandwidth, not latency, sets its time."""
    return elements > target.sms << 15


def wasteful(pieces: int, row_blocks: int, target: Target, config: Config) -> str | None:
    division = divide(pieces, config)
    if division.warps <= config["k_warps"] // 2:
        return "a smaller k_warps gives the same kernel"
    if config.get("unroll", 1) * config["split"] > pieces:
        return "the row is too short for this unroll and split"
    if config.get("prefetch") and division.turns == 1:
        return "there is no next turn to prefetch"
    if config["split"] > 1 and row_blocks * config["split"] > 4 * target.sms:
        return "fewer blocks along k fill the GPU"
    return None


def add_splits(outputs: int, target: Target) -> Launch:
    return Launch("add_splits", (ceil_div(outputs, 128), 1, 1), 128, overlap=target.capability >= 90)


def schedule(function: str, row_blocks: int, threads: int, outputs: int, target: Target, config: Config) -> Schedule:
    main = Launch(function, (row_blocks, config["split"], 1), threads)
    if config["split"] == 1:
        return Schedule((main,))
    return Schedule((main, add_splits(outputs, target)), 4 * outputs * config["split"])


def power_of_two(limit: float, values: tuple[int, ...] | tuple[str, ...]) -> int:
    """The largest of a knob's values that is within the limit, or else the smallest."""
    return max((int(value) for value in values if int(value) <= limit), default=int(values[0]))
