"""The mma.sync kernels that multiply a few tokens by packed weights, for `linear` and `swiglu` alike."""

import math
from abc import abstractmethod
from dataclasses import replace

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv, wgmma
from fp4tune.families.packed import layout_of
from fp4tune.formats.layout import CODE_BYTES, FEW_TOKENS
from fp4tune.integers import ceil_div, round_up

OVERLAP = Knob("overlap", (0, 1), "programmatic dependent launch (PDL): fetch weights while the previous kernel runs")
_TOKENS = Knob("tokens", (8, 16, 32, 64), "most tokens in a block")
_TILES = Knob("tiles", (1, 2, 3, 4), "tiles of 16 rows of weights for each warp")
_SPLIT = replace(gemv.SPLIT, values=(1, 2, 4, 8, 16))


class FewTokensKernel(TemplateKernel):
    """What linear/mma_common.cu.j2 gives both of the mma.sync kernels."""

    def __init__(self, *, gated: bool) -> None:
        self.gated = gated

    @abstractmethod
    def staged_bytes(self, problem: Problem, config: Config) -> int:
        """The shared memory that each team of warps along k stages its operands in."""

    def tiles(self, problem: Problem) -> int:
        return ceil_div(problem["n"], 8 if self.gated else 16)

    def blocks(self, problem: Problem, config: Config) -> int:
        across = ceil_div(self.tiles(problem), config["tiles"] * config.get("row_warps", 1))
        return across * ceil_div(problem["m"], config["tokens"])

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if reason := gemv.cannot_overlap(target, config):
            return reason
        if config["tokens"] * config["tiles"] > 128:
            return "the accumulators would not fit in registers"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        m = problem["m"]
        if config["tokens"] != min(max(m, 8), 64) and (m <= 32 or config["tokens"] != 32):
            return "the block's tokens do not match the problem's"
        blocks, tiles = self.blocks(problem, config), config["tiles"] * config.get("row_warps", 1)
        if tiles >= 2 * self.tiles(problem):
            return "a smaller block holds all the rows"
        if gemv.is_large(problem["n"] * problem["k"], target):
            waves, warps = blocks * config["split"] / target.sms, config["k_warps"] * config.get("row_warps", 1)
            if m > FEW_TOKENS and not wgmma.unavailable(problem, target):
                return "wgmma is far faster on this many tokens"
            if waves < 0.7 * math.ceil(waves) and (tiles > 1 or config["split"] > 1):
                return "the blocks would leave too many SMs idle"
            if math.ceil(waves) * warps < 7:
                return "too few warps would be at work"
            if 8 * tiles < min(m, config["tokens"]) and self.tiles(problem) > 1.4 * target.sms:
                return "the activations would outweigh the weights too far"
        return gemv.wasteful(layout_of(problem).k_tiles, blocks, target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        teams, row_warps = gemv.divide(layout_of(problem).k_tiles, config).warps, config.get("row_warps", 1)
        tokens, rows = min(problem["m"], config["tokens"]), 16 * config["tiles"] * row_warps
        shared = teams * max(self.staged_bytes(problem, config), round_up(4 * tokens * (rows + 4), 128))
        grid, threads = (self.blocks(problem, config), 1, 1), 32 * teams * row_warps
        whole = Launch("linear", grid, threads, shared, overlap=bool(config["overlap"]))
        return gemv.schedule(whole, tokens * rows, problem["m"] * problem["n"], target, config, 1 + self.gated)


class MmaKernel(FewTokensKernel):
    name = "mma"
    template = "linear/mma.cu.j2"
    knobs = (
        _TOKENS,
        _TILES,
        gemv.K_WARPS,
        gemv.UNROLL,
        replace(gemv.VECTOR, values=(8, 16)),
        replace(gemv.CACHE, doc=f"{gemv.CACHE.doc}. With bypass, 8 tokens or more skip L1 too"),
        Knob(
            "prefetch", (0, 1, 2), "load the next iteration's weights: 0 after this one's mma, 1 during it, 2 before it"
        ),
        _SPLIT,
        OVERLAP,
    )

    def staged_bytes(self, problem: Problem, config: Config) -> int:
        return 256 * min(problem["m"], config["tokens"]) * config["unroll"] * (1 + bool(config["prefetch"]))

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        tiles, loaded = config["tiles"], config["unroll"] * (1 + bool(config["prefetch"]))
        if tiles * loaded > 8 or (tiles * (config["tokens"] + 8 * loaded) > 96 and config["k_warps"] > 8):
            return "the loads and accumulators would take too many registers"
        if gemv.is_large(problem["n"] * problem["k"], target) and (config["vector"] < 16 or config["cache"] == "plain"):
            return "a matrix this large needs the widest loads"
        return super().wasteful(problem, target, config)


class RingKernel(FewTokensKernel):
    name = "ring"
    template = "linear/ring.cu.j2"
    knobs = (
        _TOKENS,
        _TILES,
        Knob("row_warps", (1, 2, 3, 4, 5, 6, 7, 8), "warps that take other tiles and share their activations"),
        gemv.K_WARPS,
        Knob("stages", (2, 3, 4), "stages of the cp.async pipeline"),
        _SPLIT,
        OVERLAP,
    )

    def staged_bytes(self, problem: Problem, config: Config) -> int:
        weights = 2 * config["tiles"] * config["row_warps"] * (CODE_BYTES + layout_of(problem).scale_tile_bytes)
        return config["stages"] * round_up(256 * min(problem["m"], config["tokens"]) + weights, 128)

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["row_warps"] > 1 and config["k_warps"] > 15:
            return "a block has too few barriers for this many teams"
        return super().illegal(problem, target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if problem["m"] < 8:
            return "with so few activations to stage, registers are quicker"
        if config["tiles"] * config["row_warps"] * config["k_warps"] > 32:
            return "the block would take too many registers"
        return super().wasteful(problem, target, config)
