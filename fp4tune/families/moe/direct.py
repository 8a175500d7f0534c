"""The expert layer for a single token, with the weights loaded straight into registers."""

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.moe.launches import ExpertKernel, Product, for_both, products, workspace_bytes
from fp4tune.families.packed import format_of
from fp4tune.integers import ceil_div

_K_WARPS = Knob("k_warps", (1, 2, 3, 4, 6, 8, 12, 16), "warps that divide the k of one expert's tile")
_UNROLL = Knob("unroll", (1, 2, 3, 4, 6), "k-tiles that a warp loads at a time")
_WARPS = Knob("warps", (8, 16, 24, 32), "warps on an SM, for the launch bounds; fewer leave each more registers")


def _warps(problem: Problem, product: Product, knobs: Config) -> int:
    """The warps of a block. A down block has some for each of the token's choices."""
    return int(knobs["k_warps"]) * (problem["top"] if product.is_down else 1)


class MoeDirect(ExpertKernel):
    name = "direct"
    template = "moe/direct.cu.j2"
    knobs = for_both(_K_WARPS, _UNROLL, _WARPS)

    def launch_illegal(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        if problem["m"] > 1:
            return "this kernel takes only one token"
        if _warps(problem, product, knobs) > knobs["warps"]:
            return "a block has more warps than an SM would keep registers for"
        return None

    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        k_tiles, unroll = product.layout.k_tiles, knobs["unroll"]
        k_iters = ceil_div(k_tiles, knobs["k_warps"])
        batches = ceil_div(k_iters, unroll)
        if knobs["k_warps"] * unroll * batches > 1.15 * k_tiles + 1:
            return "too many of the loads would lie past the end of k"
        if unroll * min(batches, 2) * knobs["warps"] > 128:
            return "the loads would take too many registers"
        if unroll * min(batches, 2) * knobs["warps"] < min(48, 8 * k_tiles) or (not product.is_down and batches > 2):
            return "too few loads would be in flight"
        if product.is_down and 4 * _warps(problem, product, knobs) < min(knobs["warps"], 4 * k_tiles):
            return "the blocks are too few to be this small"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        def launch(product: Product) -> Launch:
            knobs = product.knobs(config)
            warps, unroll = _warps(problem, product, knobs), knobs["unroll"]
            buffers = min(2, ceil_div(product.layout.k_tiles, knobs["k_warps"] * unroll))
            blocks = product.tiles * (1 if product.is_down else problem["top"])
            shared = warps * max(512, 256 * unroll * buffers)
            return Launch(product.function, (blocks, 1, 1), 32 * warps, shared, overlap=target.has("pdl"))

        return Schedule(tuple(map(launch, products(problem))), workspace_bytes(problem, 1))

    def default(self, problem: Problem, target: Target) -> Config:
        (up, down), top = products(problem), problem["top"]
        # Weights that are scaled after the mma take half the instructions to decode, and so need fewer warps.
        light = format_of(problem).rounds_scaled_weights

        # An up block loads all its weights at once if it can, so that it waits for memory only once.
        k_warps = _K_WARPS.at_least(min(8, up.layout.k_tiles / (4 if light else 3)))
        k_iters = ceil_div(up.layout.k_tiles, k_warps)
        warps = 32 if k_iters < 4 else 24 if k_iters == 4 else 16
        knobs = up.named(k_warps=k_warps, unroll=min(k_iters, 4), warps=warps)

        # A down block does the same if it has an SM to itself. Otherwise a short k gets fewer warps, so that all the
        # blocks are resident at once, and a long k is streamed by two blocks of up to 16 warps on each SM.
        k_tiles = down.layout.k_tiles
        k_warps = _K_WARPS.at_most(min(16 / top, k_tiles / 3))
        k_iters = ceil_div(k_tiles, k_warps)
        if light and top <= 8 and k_tiles <= 6 and down.tiles <= target.sms:
            knobs |= down.named(k_warps=1, unroll=_UNROLL.at_least(k_tiles), warps=8)
        elif not light and top <= 12 and k_tiles == 4 and down.tiles <= target.sms:
            knobs |= down.named(k_warps=2, unroll=1, warps=24)
        elif top <= 16 and k_iters <= 6 and down.tiles <= target.sms:
            knobs |= down.named(k_warps=k_warps, unroll=_UNROLL.at_least(k_iters), warps=16)
        elif top <= 16 and k_iters <= 6:
            knobs |= down.named(k_warps=max(1, k_warps // 2), unroll=2 if k_iters <= 3 else 3, warps=16)
        else:
            knobs |= down.named(k_warps=k_warps, unroll=1, warps=32)
        return self.config(knobs)
