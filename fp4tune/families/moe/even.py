"""The expert layer for a single token, in which every SM gets the same share of the weights."""

from typing import NamedTuple

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.moe.launches import ExpertKernel, Product, for_both, products, workspace_bytes
from fp4tune.families.packed import format_of
from fp4tune.integers import ceil_div

_UNROLL = Knob("unroll", (2, 4), "k-tiles that a warp loads at a time")
_ROW_WARPS = Knob("row_warps", (1, 2, 3), "warps of an up block that have the same k-tiles")
_STRIPS = Knob("down_strips", (2, 3, 4), "of 8 rows, in a down block")
_K_WARPS = Knob("down_k_warps", (1, 2, 3, 4, 6, 8), "warps of a down block that divide the k of one choice")


class _Block(NamedTuple):
    """One launch's. A part is some strips of one choice."""

    grid: int  # how many there are
    parts: int
    strips: int  # of a part
    warps: int
    k_warps: int
    k_tiles: int  # of a warp
    steps: int


class MoeEven(ExpertKernel):
    name = "even"
    template = "moe/even.cu.j2"
    knobs = (*for_both(_UNROLL), _ROW_WARPS, _STRIPS, _K_WARPS)

    def _block(self, problem: Problem, target: Target, product: Product, knobs: Config) -> _Block:
        choices, k_tiles, unroll = problem["top"], product.layout.k_tiles, knobs["unroll"]
        if product.is_down:
            strips, k_warps = knobs["down_strips"], knobs["down_k_warps"]
            grid, steps = ceil_div(product.layout.strips, strips), ceil_div(k_tiles, k_warps * unroll)
            return _Block(grid, choices, strips, choices * k_warps, k_warps, steps * unroll, steps)
        parts, k_warps = ceil_div(product.tiles, max(1, target.sms // choices)), ceil_div(k_tiles, unroll)
        grid, steps = choices * ceil_div(product.tiles, parts), ceil_div(parts, knobs["row_warps"])
        return _Block(grid, parts, 2, knobs["row_warps"] * k_warps, k_warps, unroll, steps)

    def _shared_bytes(self, block: _Block) -> int:
        sums = block.parts * (32 * block.k_warps * block.strips + 4)
        return 256 * block.warps * block.k_tiles + sums + 256

    def launch_illegal(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        block = self._block(problem, target, product, knobs)
        if problem["m"] > 1:
            return "this kernel takes only one token"
        if block.warps > 32 or self._shared_bytes(block) > target.shared_bytes:
            return f"a block would need more threads or shared memory than {target.arch} has"
        return None

    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        block = self._block(problem, target, product, knobs)
        if block.k_warps * block.k_tiles > 1.15 * product.layout.k_tiles + 1:
            return "too many of the loads would lie past the end of k"
        if block.warps * (5 * min(2, block.steps) * block.strips * knobs["unroll"] + 24) > 2048:
            return "the loads would take too many registers"
        if problem["top"] * product.layout.expert_bytes < (1 << 15) * target.sms:
            return "with so few weights, `direct` has all its loads in flight at once"
        return "too few warps would be at work" if block.warps < 12 else None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        def launch(product: Product) -> Launch:
            block = self._block(problem, target, product, product.knobs(config))
            grid, shared = (block.grid, 1, 1), self._shared_bytes(block)
            return Launch(product.function, grid, 32 * block.warps, shared, overlap=target.has("pdl"))

        return Schedule(tuple(map(launch, products(problem))), workspace_bytes(problem, 1))

    def default(self, problem: Problem, target: Target) -> Config:
        """Twelve warps in each block, and the down blocks that leave the busiest SM the least to decode."""
        up, down = products(problem)
        knobs = {"unroll": 4, "row_warps": _ROW_WARPS.at_most(12 / ceil_div(up.layout.k_tiles, 4))}
        strips = min(_STRIPS.values, key=lambda each: each * ceil_div(down.layout.strips, each * target.sms))
        k_warps = _K_WARPS.at_most(min(12 / problem["top"], down.layout.k_tiles / 2))
        return self.config(knobs | {"down_strips": strips, "down_k_warps": k_warps, "down_unroll": 2})

    def is_faster(self, problem: Problem, target: Target) -> bool:
        """Than `direct`, whose down tiles of 16 rows would give only some SMs two, where decoding sets the time."""
        up, down = products(problem)
        is_uneven = target.sms < down.tiles <= 1.5 * target.sms and not format_of(problem).rounds_scaled_weights
        is_long = problem["top"] * up.tiles >= 8 * target.sms
        is_legal = not self.illegal(problem, target, self.default(problem, target))
        return target.has("pdl") and is_uneven and is_long and is_legal
