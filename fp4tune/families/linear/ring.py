"""`linear` and `swiglu` for a few tokens, with weights and activations staged in a cp.async pipeline."""

from collections.abc import Iterator

from fp4tune.codegen.cost import Work
from fp4tune.codegen.kernel import Config, Knob
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv
from fp4tune.families.linear.common import OVERLAP
from fp4tune.families.linear.few_tokens import SPLIT, TILES, TOKENS, FewTokensKernel
from fp4tune.families.packed import format_of, layout_of
from fp4tune.formats.layout import CODE_BYTES
from fp4tune.integers import ceil_div, round_up


class LinearRing(FewTokensKernel):
    name = "ring"
    template = "linear/ring.cu.j2"
    knobs = (
        TOKENS,
        TILES,
        Knob("row_warps", (1, 2, 3, 4, 5, 6, 7, 8), "warps along the rows, which read the same activations"),
        gemv.K_WARPS,
        Knob("stages", (2, 3, 4), "stages of the cp.async pipeline"),
        SPLIT,
        OVERLAP,
    )

    def staged_bytes(self, problem: Problem, config: Config) -> int:
        weights = 2 * config["tiles"] * config["row_warps"] * (CODE_BYTES + layout_of(problem).scale_tile_bytes)
        return config["stages"] * round_up(256 * min(problem["m"], config["tokens"]) + weights, 128)

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["row_warps"] > 1 and config["k_warps"] > 15:
            return "a block has too few barriers for this many k-slices"
        return super().illegal(problem, target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if problem["m"] < 8:
            return "with so few activations, `mma` is quicker"
        if config["tiles"] * config["row_warps"] * config["k_warps"] > 32:
            return "the block would take too many registers"
        return super().wasteful(problem, target, config)

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        token_tiles, accumulators = ceil_div(config["tokens"], 8), 7 if format_of(problem).rounds_scaled_weights else 3
        registers = 30 + 8 * token_tiles + config["tiles"] * (16 + accumulators * token_tiles)
        stream = self.stream(problem, config, config["stages"] - 1, registers)
        return gemv.work(target, config, self.schedule(problem, target, config), stream)

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        m = problem["m"]
        if m < 8 or self.is_outclassed(problem, target):
            return
        most = 6 if m <= 32 else 4
        for size, split in self.divisions(problem, target, (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16), most):
            for tiles in (1, 2, 3) if m <= 32 else (1, 2):
                if size % tiles or (row_warps := size // tiles) > 8:
                    continue
                k_warps = gemv.K_WARPS.at_least(layout_of(problem).k_tiles / split)
                k_warps = min(k_warps, gemv.K_WARPS.at_most(min(24 / row_warps, 32 / size, 16 - (row_warps > 1))))
                yield from self.suitable(
                    problem,
                    target,
                    tiles=(tiles,),
                    row_warps=(row_warps,),
                    k_warps=(k_warps, k_warps // 2) if k_warps > 1 else (1,),
                    stages=(2, 3, 4),
                    split=(split,),
                )
