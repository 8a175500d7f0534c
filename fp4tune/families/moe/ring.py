"""The expert layer for few tokens on cards without TMA, with a cp.async pipeline."""

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.moe.few_tokens import K_WARPS, ROW_WARPS, STAGES, TILES, TOKENS, PersistentKernel
from fp4tune.families.moe.launches import Product, for_both
from fp4tune.formats.layout import CODE_BYTES
from fp4tune.integers import ceil_div, round_up


class MoeRing(PersistentKernel):
    name = "ring"
    template = "moe/ring.cu.j2"
    knobs = (TOKENS, *for_both(TILES, ROW_WARPS, K_WARPS, STAGES))
    producer_warps = 0

    def shared_bytes(self, problem: Problem, product: Product, knobs: Config) -> int:
        rows = self.segment_rows(problem, knobs)
        tile = 2 * product.layout.scale_tile_bytes + max(2 * CODE_BYTES, 512 * ceil_div(rows, 8))
        stage = round_up(256 * rows + knobs["row_warps"] * knobs["tiles"] * tile, 128)
        return int(knobs["k_warps"] * knobs["stages"]) * stage

    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        if target.has("tma"):
            return "the bulk kernel does the same work in fewer instructions"
        if knobs["stages"] < 3 or self.consumer_warps(knobs) < 4:
            return "too few loads would be in flight"
        return super().launch_wasteful(problem, target, product, knobs)

    def preferred(self, problem: Problem, product: Product, tokens: int) -> list[dict[str, int]]:
        k_warps = K_WARPS.at_most(min(4 if tokens == 8 else 2, product.layout.k_tiles / 4))
        row_warps = ROW_WARPS.at_most(8 / k_warps)
        shapes = ((2, 3), (1, 3), (1, 2))
        return [{"tiles": t, "row_warps": row_warps, "k_warps": k_warps, "stages": stages} for t, stages in shapes]
