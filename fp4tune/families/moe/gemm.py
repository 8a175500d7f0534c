"""The expert layer as two grouped GEMMs on the multistage mma.sync main loop, for cards without wgmma."""

import math
from dataclasses import replace

from fp4tune.codegen.kernel import Config, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemm
from fp4tune.families.moe import launches
from fp4tune.families.moe.launches import ExpertKernel, Product, for_both, mean_tokens, products
from fp4tune.integers import ceil_div

# The tokens, widths and stages of a tile, by the most tokens that an expert may get on average.
_DEFAULT_TILES = {16: (32, 2, 3), 64: (64, 4, 3), math.inf: (128, 4, 2)}


def _column_tiles(product: Product, knobs: Config) -> int:
    return ceil_div(16 * product.tiles, gemm.rows(knobs))


class MoeGemm(ExpertKernel):
    name = "gemm"
    template = "moe/gemm.cu.j2"
    knobs = (
        replace(gemm.TOKENS, values=(32, 48, 64, 96, 128)),
        launches.WIDTHS,
        *for_both(gemm.TILES, gemm.ROW_WARPS),
        gemm.K_WARPS,
        gemm.STAGES,
    )

    def launch_illegal(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        if knobs["tokens"] % (16 * knobs["widths"]):
            return "the widths would not be multiples of 16"
        return gemm.illegal(problem, knobs)

    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        mean, tokens = mean_tokens(problem), knobs["tokens"]
        if mean < 4:
            return "most of the narrowest tile would be idle"
        if not min(mean, 64) <= tokens <= max(4 * mean, 32):
            return "the tiles do not match the tokens that an expert gets"
        if knobs["widths"] < min(3, tokens // 16):
            return "too many tiles would be wider than their tokens"
        if gemm.rows(knobs) < min(2 * tokens, 128, 16 * product.tiles):
            return "the activations would outweigh the weights too far"
        if knobs["k_warps"] > 1 and _column_tiles(product, knobs) * problem["experts"] > 2 * target.sms:
            return "there are blocks enough without more warps along k"
        return gemm.wasteful(problem, target, knobs)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        def launch(product: Product) -> Launch:
            knobs = product.knobs(config)
            blocks = launches.most_segments(problem, knobs["tokens"]) * _column_tiles(product, knobs)
            threads, shared = 32 * gemm.warps(knobs), gemm.shared_bytes(problem, knobs)
            return Launch(product.function, (blocks, 1, 1), threads, shared, overlap=target.has("pdl"))

        gemms = map(launch, products(problem))
        sequence = (launches.sort_launch(problem, target), *gemms, launches.combine_launch(problem, target))
        return Schedule(sequence, launches.workspace_bytes(problem, config["tokens"]))

    def default(self, problem: Problem, target: Target) -> Config:
        """Blocks of four warps, two or more of which share an SM and hide one another's starts and ends."""
        mean = min(mean_tokens(problem), problem["m"])
        tokens, widths, stages = next(tile for most, tile in _DEFAULT_TILES.items() if mean <= most)
        config = {"tokens": tokens, "widths": widths, "k_warps": 1, "stages": stages}
        for product in products(problem):
            config |= product.named(tiles=2, row_warps=4)
        return self.config(config)
