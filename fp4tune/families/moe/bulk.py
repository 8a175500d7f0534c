"""The expert layer for few tokens, with a producer warp that loads by TMA's bulk copies."""

from fp4tune.codegen.kernel import Config, Knob
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.moe.few_tokens import K_WARPS, ROW_WARPS, STAGES, TILES, TOKENS, PersistentKernel
from fp4tune.families.moe.launches import Product, for_both
from fp4tune.formats.layout import CODE_BYTES
from fp4tune.integers import ceil_div, round_up

_UNROLL = Knob("unroll", (1, 2, 3, 4), "k-tiles of each k-slice in a stage")


class MoeBulk(PersistentKernel):
    name = "bulk"
    template = "moe/bulk.cu.j2"
    knobs = (TOKENS, *for_both(TILES, ROW_WARPS, K_WARPS, _UNROLL, STAGES))
    producer_warps = 1

    def _stage_k_tiles(self, product: Product, knobs: Config) -> int:
        return min(int(knobs["unroll"] * knobs["k_warps"]), product.layout.k_tiles)

    def shared_bytes(self, problem: Problem, product: Product, knobs: Config) -> int:
        layout, k_tiles = product.layout, self._stage_k_tiles(product, knobs)
        strip = CODE_BYTES * k_tiles + layout.scale_tile_bytes * min(k_tiles, layout.scale_tiles)
        activations = self.segment_rows(problem, knobs) * (256 * k_tiles + 16)
        stage = 2 * knobs["tiles"] * knobs["row_warps"] * strip + activations
        sums = 512 * self.fragments(problem, knobs) * max(1, self.consumer_warps(knobs) - knobs["row_warps"])
        return int(knobs["stages"] * round_up(stage, 128) + sums + 128)

    def launch_illegal(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        if not target.has("tma"):
            return f"{target.arch} has no TMA"
        return super().launch_illegal(problem, target, product, knobs)

    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        k_tiles = self._stage_k_tiles(product, knobs)
        if (knobs["unroll"] - 1) * knobs["k_warps"] >= product.layout.k_tiles:
            return "a smaller unroll gives the same kernel"
        if k_tiles < min(6, product.layout.k_tiles):
            return "the bulk copies would be too small to pay for starting them"
        if not 8 <= self.consumer_warps(knobs) <= 16 or knobs["tiles"] * knobs["row_warps"] * k_tiles > 48:
            return "the block or its stages would be too small or too large"
        return super().launch_wasteful(problem, target, product, knobs)

    def preferred(self, problem: Problem, product: Product, tokens: int) -> list[dict[str, int]]:
        """Eight consumer warps of two tiles each. Their stages are long in k, so that each bulk copy is a few KB."""
        k_tiles = product.layout.k_tiles
        if k_tiles <= 8:  # a stage holds whole rows, and one copy takes many of them
            k_warps = min(2, k_tiles)
            shape = (8 // k_warps, k_warps, ceil_div(k_tiles, k_warps))
        elif tokens == 8 and k_tiles % 16 == 0:
            shape = (1, 8, 2)
        else:
            shape = (2, 4, 2) if tokens < 32 else (4, 2, 2)
        # If one stage holds all of k, a third stage is slower than two.
        return [
            {"tiles": 2, "row_warps": row_warps, "k_warps": k_warps, "unroll": unroll, "stages": stages}
            for row_warps, k_warps, unroll in (shape, (4, 2, 1))
            for stages in ((2,) if k_warps * unroll >= k_tiles else (3, 2))
        ]
