"""The expert layer's persistent mma.sync kernels, for experts that get few tokens each."""

from abc import abstractmethod

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv
from fp4tune.families.moe import launches
from fp4tune.families.moe.launches import ExpertKernel, Product, for_both, mean_tokens, products
from fp4tune.formats.layout import CODE_BYTES
from fp4tune.integers import ceil_div, round_up

MOST_UNSORTED_PAIRS = 256  # that each block groups for itself, in less time than a sorting launch would take
_BLOCK_OVERHEAD = 3 << 10  # bytes of shared memory: the driver's, and the lists of a block that groups the pairs
_TOKENS = Knob("tokens", (8, 16, 32), "most tokens of an expert that are multiplied together")
_TILES = Knob("tiles", (1, 2), "tiles of 16 rows of weights for each warp")
_ROW_WARPS = Knob("row_warps", (1, 2, 4, 8), "warps in a team, which take other tiles and share their activations")
_K_WARPS = Knob("k_warps", (1, 2, 3, 4, 8), "teams of warps along k")
_UNROLL = Knob("unroll", (1, 2, 3, 4), "k-tiles for each team in a stage")
_STAGES = Knob("stages", (2, 3, 4), "pipeline stages")


def _rows(problem: Problem, knobs: Config) -> int:
    """The most pairs in a segment."""
    return min(problem["m"], int(knobs["tokens"]))


def _fragments(problem: Problem, knobs: Config) -> int:
    """The accumulator fragments of a warp."""
    return int(knobs["tiles"]) * ceil_div(_rows(problem, knobs), 8)


def _warps(knobs: Config) -> int:
    return int(knobs["row_warps"] * knobs["k_warps"])


def _fitting_tokens(problem: Problem) -> int:
    """A segment that holds all the tokens of nearly every expert, so that its weights are read once."""
    return gemv.at_least(min(problem["m"], 3 + 2.5 * mean_tokens(problem)), _TOKENS)


class PersistentKernel(ExpertKernel):
    """What templates/moe/mma_common.cu.j2 gives both kernels."""

    producer_warps: int

    @abstractmethod
    def shared_bytes(self, problem: Problem, product: Product, knobs: Config) -> int:
        """The size of the template's `Shared`, which asserts that this is enough."""

    def most_warps(self, problem: Problem, knobs: Config) -> int:
        """The warps that an SM has registers for. The templates' launch bounds say the same."""
        return {1: 32, 2: 24}.get(_fragments(problem, knobs), 16) + 2 * self.producer_warps

    def resident(self, problem: Problem, target: Target, product: Product, knobs: Config) -> int:
        """The blocks that fit on an SM."""
        by_registers = self.most_warps(problem, knobs) // (_warps(knobs) + self.producer_warps)
        by_memory = (target.shared_bytes + 1024) // (self.shared_bytes(problem, product, knobs) + _BLOCK_OVERHEAD)
        return min(by_registers, by_memory, 16)

    def launch_illegal(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        if not self.resident(problem, target, product, knobs):
            return f"a block would need more registers or shared memory than {target.arch} has"
        return None

    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        k_tiles, k_warps = product.layout.k_tiles, knobs["k_warps"]
        if not _fitting_tokens(problem) / 2 <= knobs["tokens"] <= _fitting_tokens(problem):
            return "the segments do not match the tokens that an expert gets"
        if target.has("wgmma") and problem.option("scale_range") != "wide" and mean_tokens(problem) > 32:
            return "wgmma is far faster on this many tokens"
        if round_up(k_tiles, k_warps) > 1.1 * k_tiles:
            return "too many warps would lie past the end of k"
        if knobs["tiles"] * knobs["row_warps"] < min(2 + mean_tokens(problem) / 4, product.tiles, 8) - 1:
            return "the activations would outweigh the weights too far"
        if knobs["tiles"] * _warps(knobs) * self.resident(problem, target, product, knobs) < 16:
            return "too few warps would be at work"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        rows = _rows(problem, config)

        def launch(product: Product) -> Launch:
            knobs = product.knobs(config)
            units = launches.most_segments(problem, rows) * ceil_div(product.tiles, knobs["tiles"] * knobs["row_warps"])
            blocks = min(units, self.resident(problem, target, product, knobs) * target.sms)
            threads, shared = 32 * (_warps(knobs) + self.producer_warps), self.shared_bytes(problem, product, knobs)
            return Launch(product.function, (blocks, 1, 1), threads, shared, overlap=target.has("pdl"))

        sort = [launches.sort_launch(problem, target)] if launches.pairs(problem) > MOST_UNSORTED_PAIRS else []
        sequence = (*sort, *map(launch, products(problem)), launches.combine_launch(problem, target))
        return Schedule(sequence, launches.workspace_bytes(problem, rows))

    @abstractmethod
    def preferred(self, problem: Problem, product: Product, tokens: int) -> list[dict[str, int]]:
        """Knobs for one launch, best first. The last fit on any GPU that the kernel runs on."""

    def default(self, problem: Problem, target: Target) -> Config:
        config = {"tokens": _fitting_tokens(problem)}
        for product in products(problem):
            options = self.preferred(problem, product, config["tokens"])
            config |= product.named(**next(k for k in options if self.resident(problem, target, product, config | k)))
        return self.config(config)


class RingKernel(PersistentKernel):
    name = "ring"
    template = "moe/ring.cu.j2"
    knobs = (_TOKENS, *for_both(_TILES, _ROW_WARPS, _K_WARPS, _STAGES))
    producer_warps = 0

    def shared_bytes(self, problem: Problem, product: Product, knobs: Config) -> int:
        rows = _rows(problem, knobs)
        tile = 2 * product.layout.scale_tile_bytes + max(2 * CODE_BYTES, 512 * ceil_div(rows, 8))
        stage = round_up(256 * rows + knobs["row_warps"] * knobs["tiles"] * tile, 128)
        return int(knobs["k_warps"] * knobs["stages"]) * stage

    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        if target.has("tma"):
            return "the bulk kernel does the same work in fewer instructions"
        if knobs["stages"] < 3 or _warps(knobs) < 4:
            return "too few loads would be in flight"
        return super().launch_wasteful(problem, target, product, knobs)

    def preferred(self, problem: Problem, product: Product, tokens: int) -> list[dict[str, int]]:
        k_warps = gemv.at_most(min(4 if tokens == 8 else 2, product.layout.k_tiles / 4), _K_WARPS)
        row_warps = gemv.at_most(8 / k_warps, _ROW_WARPS)
        shapes = ((2, 3), (1, 3), (1, 2))
        return [{"tiles": t, "row_warps": row_warps, "k_warps": k_warps, "stages": stages} for t, stages in shapes]


class BulkKernel(PersistentKernel):
    name = "bulk"
    template = "moe/bulk.cu.j2"
    knobs = (_TOKENS, *for_both(_TILES, _ROW_WARPS, _K_WARPS, _UNROLL, _STAGES))
    producer_warps = 1

    def _stage_k_tiles(self, product: Product, knobs: Config) -> int:
        return min(int(knobs["unroll"] * knobs["k_warps"]), product.layout.k_tiles)

    def shared_bytes(self, problem: Problem, product: Product, knobs: Config) -> int:
        layout, k_tiles = product.layout, self._stage_k_tiles(product, knobs)
        strip = CODE_BYTES * k_tiles + layout.scale_tile_bytes * min(k_tiles, layout.scale_tiles)
        stage = 2 * knobs["tiles"] * knobs["row_warps"] * strip + _rows(problem, knobs) * (256 * k_tiles + 16)
        sums = 512 * _fragments(problem, knobs) * max(1, _warps(knobs) - knobs["row_warps"])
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
        if not 8 <= _warps(knobs) <= 16 or knobs["tiles"] * knobs["row_warps"] * k_tiles > 48:
            return "the block or its stages would be too small or too large"
        return super().launch_wasteful(problem, target, product, knobs)

    def preferred(self, problem: Problem, product: Product, tokens: int) -> list[dict[str, int]]:
        """Eight consumer warps of two tiles each. Their stages are long in k, so that each bulk copy takes some KB."""
        k_tiles = product.layout.k_tiles
        if k_tiles <= 8:  # a stage holds whole rows, and one copy takes many of them
            k_warps = min(2, k_tiles)
            shape = (8 // k_warps, k_warps, ceil_div(k_tiles, k_warps))
        elif tokens == 8 and k_tiles % 16 == 0:
            shape = (1, 8, 2)
        else:
            shape = (2, 4, 2) if tokens < 32 else (4, 2, 2)
        # If a stage holds a whole unit, a third stage is slower than two.
        return [
            {"tiles": 2, "row_warps": row_warps, "k_warps": k_warps, "unroll": unroll, "stages": stages}
            for row_warps, k_warps, unroll in (shape, (4, 2, 1))
            for stages in ((2,) if k_warps * unroll >= k_tiles else (3, 2))
        ]
