"""The multistage mma.sync main loop, which `linear`, `swiglu` and `moe` share for many tokens, and what it costs."""

from typing import NamedTuple

from fp4tune.codegen.cost import LATENCY, SERIAL, SM_INTAKE, Work
from fp4tune.codegen.kernel import Config, Knob
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.families.packed import format_of, layout_of, scales_late
from fp4tune.formats.layout import CODE_BYTES
from fp4tune.integers import ceil_div, round_up

TOKENS = Knob("tokens", (32, 64, 96, 128, 176), "the most tokens in a tile; every warp multiplies all of them")
TILES = Knob("tiles", (1, 2, 3, 4), "tiles of 16 rows of weights for each warp")
ROW_WARPS = Knob("row_warps", (2, 4, 8), "warps along the rows, which read the same activations")
K_WARPS = Knob("k_warps", (1, 2), "warps that divide each k-tile between them")
STAGES = Knob("stages", (2, 3, 4, 6), "stages of the cp.async pipeline, each of one k-tile")
_MOST_ACCUMULATORS = 176  # in a thread of 255 registers. With 192, ptxas spills inside the main loop.
# The tiles, row_warps and k_warps that can be the best for some problem.
WARP_SHAPES = (*((tiles, 4, k_warps) for tiles in (1, 2, 3) for k_warps in (1, 2)), (2, 2, 2), (3, 2, 2), (2, 8, 1))
_FASTEST_MMA = 6  # cycles of a scheduler for one mma.sync on an H100, whose tensor cores could do it in four


def warps(config: Config) -> int:
    return int(config["row_warps"] * config["k_warps"])


def rows(config: Config) -> int:
    """The rows of weights in a tile."""
    return int(16 * config["tiles"] * config["row_warps"])


def accumulators(problem: Problem, config: Config) -> int:
    """The registers that a thread's sums take."""
    return int(config["tokens"] // 2 * config["tiles"] * (1 + scales_late(problem)))


def stage_bytes(problem: Problem, config: Config) -> int:
    weights = rows(config) // 8 * (CODE_BYTES + layout_of(problem).scale_tile_bytes)
    return round_up(256 * config["tokens"] + weights, 128)


def shared_bytes(problem: Problem, config: Config) -> int:
    """The size of the main loop's `Shared`. The templates assert that this is enough."""
    return int(max(config["stages"] * stage_bytes(problem, config), 64 * config["k_warps"] * (rows(config) + 4)))


def resident(problem: Problem, target: Target, config: Config) -> int:
    """The blocks that fit on an SM. The templates' launch bounds leave registers for as many."""
    sums = accumulators(problem, config)
    sm_warps = max(warps(config), 8 if sums > 64 else 12 if sums > 32 else 16)
    return target.resident_blocks(warps(config), sm_warps, shared_bytes(problem, config))


def illegal(problem: Problem, config: Config) -> str | None:
    if accumulators(problem, config) > (_MOST_ACCUMULATORS if warps(config) <= 8 else 64):
        return "the accumulators would not fit in registers"
    return None


def wasteful(problem: Problem, target: Target, config: Config) -> str | None:
    if not wgmma.unavailable(problem, target):
        return "wgmma is faster"
    if not 4 <= warps(config) <= 8:
        return "an SM's four schedulers need one or two warps each"
    if config["stages"] > _most_stages(config):
        return "a tile this large hides its loads with fewer stages"
    return None


def _most_stages(config: Config) -> int:
    return 3 if config["tokens"] * rows(config) >= 1 << 14 else 6


def useful_stages(problem: Problem, target: Target, config: Config) -> list[int]:
    """For each number of blocks on an SM, the deepest pipeline that fits."""
    allowed = (stages for stages in STAGES.values if stages <= _most_stages(config))
    depths = {resident(problem, target, {**config, "stages": stages}): stages for stages in allowed}
    return [stages for blocks, stages in depths.items() if blocks][-2:]


class SmLoad(NamedTuple):
    """One launch's load on its busiest SM, and on memory."""

    blocks: int  # of that SM
    k_tiles: int  # of all those blocks together
    nbytes: int  # of weights, in the whole launch


def work(problem: Problem, target: Target, config: Config, load: SmLoad) -> Work:
    speeds, tiles, k_warps = target.speeds, config["tiles"], config["k_warps"]
    tokens, cycle = config["tokens"], target.cycle_us
    together = max(1, min(load.blocks, resident(problem, target, config)))
    mmas, mma_cycles = tokens * tiles / k_warps, max(_FASTEST_MMA, 4 * 2048 / speeds.tensor_rate)
    mma_cycles *= 2 if problem.option("scale_range") == "wide" else 1
    decoder = "decode_int" if format_of(problem).rounds_scaled_weights else "decode_float"
    # The cycles of one warp's k-tile. The other instructions do not run during mma.sync, so their cycles add up.
    cycles = {
        "mma": mmas * mma_cycles,
        decoder: 110 * tiles / k_warps,
        "ldmatrix": tokens / k_warps,
        "scaling": scales_late(problem) * mmas * k_warps / 2,
        "copies": 4 * ceil_div(stage_bytes(problem, config), 512 * warps(config)),
        "loop": 40,
        "spills": 60 * (accumulators(problem, config) > 128),
    }
    waves, chain = load.blocks / together, load.k_tiles / together
    weights = stage_bytes(problem, config) - 256 * config["tokens"]
    issue = load.k_tiles * warps(config) / 4 * cycle
    return {
        SERIAL: {
            "launch": 1.5,
            "block_start": waves * LATENCY,
            "first_stages": waves * (config["stages"] - 1) * (weights + 256 * tokens) / SM_INTAKE * cycle / 4,
            "epilogue": load.blocks * tokens * rows(config) * k_warps / 16 * cycle,
            "barriers": chain / together * 50 * cycle,
            "lone_warps": chain * sum(cycles.values()) * cycle * 0.1 * (warps(config) * together < 8),
            "last_blocks": 0.05 * issue * sum(cycles.values()) / load.blocks * (load.blocks % together > 0),
            "two_stages": chain * 30 * cycle * (config["stages"] == 2),
        },
        "memory": {"bytes": target.read_us(load.nbytes)},
        "intake": {
            "weights": load.k_tiles * weights / SM_INTAKE * cycle,
            "activations": load.k_tiles * 256 * tokens / SM_INTAKE * cycle,
        },
        "issue": {name: issue * each for name, each in cycles.items()},
        "latency": {"loads": chain * LATENCY / (config["stages"] - 1.25)},
    }
