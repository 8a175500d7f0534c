"""What `ring` and `bulk` share. Both are persistent mma.sync kernels, for experts that get few tokens each."""

from abc import abstractmethod

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.moe import launches
from fp4tune.families.moe.launches import ExpertKernel, Product, mean_tokens, products
from fp4tune.integers import ceil_div, round_up

_MOST_UNSORTED_PAIRS = 256  # up to this many, each block groups the pairs itself, which beats a sorting launch
TOKENS = Knob("tokens", (8, 16, 32), "the most tokens of an expert that are multiplied together")
TILES = Knob("tiles", (1, 2), "tiles of 16 rows of weights for each warp")
ROW_WARPS = Knob("row_warps", (1, 2, 4, 8), "warps along the rows in each k-slice, which read the same activations")
K_WARPS = Knob("k_warps", (1, 2, 3, 4, 8), "k-slices, each with row_warps warps")
STAGES = Knob("stages", (2, 3, 4), "pipeline stages")


def _fitting_tokens(problem: Problem) -> int:
    """The size of a segment that holds all the tokens of nearly every expert, whose weights are then read once."""
    return TOKENS.at_least(min(problem["m"], 3 + 2.5 * mean_tokens(problem)))


def _list_bytes(problem: Problem) -> int:
    """The static shared memory of the template's `BlockRouting`, up to the dynamic part, which is aligned to 1 KB."""
    pairs = launches.pairs(problem)
    return 0 if pairs > _MOST_UNSORTED_PAIRS else round_up(6 * pairs + 4 * ceil_div(pairs, 32) + 4, 1024)


class PersistentKernel(ExpertKernel):
    producer_warps: int

    def segment_rows(self, problem: Problem, knobs: Config) -> int:
        """The most pairs in a segment. A segment is those pairs of one expert that are multiplied together."""
        return min(problem["m"], int(knobs["tokens"]))

    def fragments(self, problem: Problem, knobs: Config) -> int:
        """The accumulator fragments of a warp."""
        return int(knobs["tiles"]) * ceil_div(self.segment_rows(problem, knobs), 8)

    def consumer_warps(self, knobs: Config) -> int:
        return int(knobs["row_warps"] * knobs["k_warps"])

    @abstractmethod
    def shared_bytes(self, problem: Problem, product: Product, knobs: Config) -> int:
        """The size of the template's `Shared`, which asserts that this is enough."""

    def most_warps(self, problem: Problem, knobs: Config) -> int:
        """The warps that an SM has registers for. The templates' launch bounds say the same."""
        return {1: 32, 2: 24}.get(self.fragments(problem, knobs), 16) + 2 * self.producer_warps

    def resident(self, problem: Problem, target: Target, product: Product, knobs: Config) -> int:
        """The blocks that fit on an SM. If more did, those that start early by PDL would crowd onto some SMs."""
        warps = self.consumer_warps(knobs) + self.producer_warps
        shared = self.shared_bytes(problem, product, knobs) + _list_bytes(problem)
        return min(16, target.resident_blocks(warps, self.most_warps(problem, knobs), shared))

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
        if knobs["tiles"] * self.consumer_warps(knobs) * self.resident(problem, target, product, knobs) < 16:
            return "too few warps would be at work"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        rows = self.segment_rows(problem, config)

        def launch(product: Product) -> Launch:
            knobs = product.knobs(config)
            units = launches.most_segments(problem, rows) * ceil_div(product.tiles, knobs["tiles"] * knobs["row_warps"])
            blocks = min(units, self.resident(problem, target, product, knobs) * target.sms)
            threads = 32 * (self.consumer_warps(knobs) + self.producer_warps)
            shared = self.shared_bytes(problem, product, knobs)
            return Launch(product.function, (blocks, 1, 1), threads, shared, overlap=target.has("pdl"))

        sort = [launches.sort_launch(problem, target)] if launches.pairs(problem) > _MOST_UNSORTED_PAIRS else []
        sequence = (*sort, *map(launch, products(problem)), launches.combine_launch(problem, target))
        return Schedule(sequence, launches.workspace_bytes(problem, rows))

    @abstractmethod
    def preferred(self, problem: Problem, product: Product, tokens: int) -> list[dict[str, int]]:
        """Knobs for one launch, best first. The last of them fit on every GPU that the kernel runs on."""

    def default(self, problem: Problem, target: Target) -> Config:
        config = {"tokens": _fitting_tokens(problem)}
        for product in products(problem):
            options = self.preferred(problem, product, config["tokens"])
            config |= product.named(**next(k for k in options if self.resident(problem, target, product, config | k)))
        return self.config(config)
