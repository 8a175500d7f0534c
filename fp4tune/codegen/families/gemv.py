"""What the two GEMV kernels share: warps and blocks that divide a row, and the launch that adds up the blocks."""

from typing import NamedTuple

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, ceil_div
from fp4tune.codegen.target import Target

K_WARPS = Knob("k_warps", (1, 2, 4, 8, 16), "most warps along k; fewer are used if they need no more turns")
UNROLL = Knob("unroll", (1, 2, 4), "pieces of a row that a warp loads in one turn")
VECTOR = Knob("vector", (4, 8, 16), "bytes of codes in one load")
CACHE = Knob("cache", ("stream", "keep", "plain"), "weights bypass or stay in L1, fetching 256 bytes to L2; or no hint")
PREFETCH = Knob("prefetch", (0, 1), "load the next turn before working on this one")
SPLIT = Knob("split", (1, 2, 4, 8, 16, 32, 64), "blocks along k; a second kernel adds their sums in a fixed order")


class Division(NamedTuple):
    """How a row of pieces is shared out. gemv_division.cu.j2 derives the same."""

    turns: int
    warps: int


def divide(pieces: int, config: Config) -> Division:
    loads = ceil_div(pieces, config["split"] * config["unroll"])
    turns = ceil_div(loads, config["k_warps"])
    return Division(turns, ceil_div(loads, turns))


def wasteful(pieces: int, row_blocks: int, target: Target, config: Config) -> str | None:
    division = divide(pieces, config)
    if division.warps <= config["k_warps"] // 2:
        return "a smaller k_warps gives the same kernel"
    if config["unroll"] * config["split"] > pieces:
        return "the row is too short for this unroll and split"
    if config["prefetch"] and division.turns == 1:
        return "there is no next turn to prefetch"
    if config["split"] > 1 and row_blocks * config["split"] > 4 * target.sms:
        return "fewer blocks along k fill the GPU"
    return None


def schedule(function: str, row_blocks: int, threads: int, outputs: int, target: Target, config: Config) -> Schedule:
    main = Launch(function, (row_blocks, config["split"], 1), threads)
    if config["split"] == 1:
        return Schedule((main,))
    finish = Launch("add_splits", (ceil_div(outputs, 128), 1, 1), 128, overlap=target.capability >= 90)
    return Schedule((main, finish), 4 * outputs * config["split"])


def power_of_two(limit: float, values: tuple[int, ...] | tuple[str, ...]) -> int:
    """The largest of a knob's values that is within the limit, or else the smallest."""
    return max((int(value) for value in values if int(value) <= limit), default=int(values[0]))
