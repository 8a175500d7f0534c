"""The kernels of an expert layer: their knobs, their launches and their defaults."""

from typing import NamedTuple

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.families.moe.shapes import is_gated, layouts_of
from fp4tune.formats.layout import CODE_BYTES, FEW_TOKENS, Layout
from fp4tune.integers import ceil_div, round_up

MOST_UNSORTED_PAIRS = 256  # that each block groups for itself, in less time than a sorting launch would take
_RESERVED_BYTES = 1024  # of shared memory, which the driver keeps for each block


class Product(NamedTuple):
    """One of an expert's two matrix products."""

    function: str
    prefix: str  # of the names of its own knobs
    layout: Layout
    gated: bool

    @property
    def tiles(self) -> int:
        """The tiles of 16 rows of weights in one expert."""
        return ceil_div(self.layout.n, 8 if self.gated else 16)


def products(problem: Problem) -> tuple[Product, Product]:
    up, down = layouts_of(problem)
    return Product("experts_up", "", up, is_gated(problem)), Product("experts_down", "down_", down, False)


def pairs(problem: Problem) -> int:
    """The most (token, choice) pairs of a call."""
    return problem["m"] * problem["top"]


def most_segments(problem: Problem, segment_pairs: int) -> int:
    return min(pairs(problem), problem["experts"] + pairs(problem) // segment_pairs)


def _workspace_bytes(problem: Problem, segment_pairs: int) -> int:
    """The sorted lists, then each pair's activated row, then its result. The templates assert that this is enough."""
    lists = 16 * most_segments(problem, segment_pairs) + 16 + 8 * pairs(problem)
    return sum(
        round_up(part, 128) for part in (lists, 2 * pairs(problem) * problem["n"], 2 * pairs(problem) * problem["k"])
    )


def _sort(problem: Problem, target: Target) -> Launch:
    threads = min(1024, round_up(max(pairs(problem) // 2, problem["experts"]), 32))
    return Launch("sort_pairs", (1, 1, 1), threads, overlap=target.has("pdl"))


def _combine(problem: Problem, target: Target) -> Launch:
    return Launch("combine", (ceil_div(problem["m"] * problem["k"] // 8, 128), 1, 1), 128, overlap=target.has("pdl"))


def _for_both(*knobs: Knob) -> tuple[Knob, ...]:
    """The knobs for the up launch, and again for the down launch."""
    return (*knobs, *(Knob(f"down_{knob.name}", knob.values, f"{knob.name} of the down launch") for knob in knobs))


class Block(NamedTuple):
    """How the warps of one of the ring kernel's blocks divide their work."""

    tiles: int
    row_warps: int
    k_warps: int
    stages: int


class RingKernel(TemplateKernel):
    name = "ring"
    template = "moe/ring.cu.j2"
    knobs = (
        Knob("tokens", (8, 16, 32), "most tokens of an expert that are multiplied together"),
        *_for_both(
            Knob("tiles", (1, 2, 4), "tiles of 16 rows of weights for each warp"),
            Knob(
                "row_warps", (1, 2, 3, 4, 6, 8), "warps in a team, which take other tiles and share their activations"
            ),
            Knob("k_warps", (1, 2, 4, 8, 16), "teams of warps along k"),
            Knob("stages", (2, 3, 4, 5, 7), "stages of the cp.async pipeline"),
        ),
    )

    def block(self, product: Product, config: Config) -> Block:
        return Block(*(config[product.prefix + name] for name in Block._fields))

    def adds_choices(self, problem: Problem, product: Product) -> bool:
        """Whether a block takes all the choices of the only token, which saves the launch that adds them."""
        return bool(product.prefix) and problem["m"] == 1 and problem["top"] <= 15

    def teams(self, problem: Problem, product: Product, block: Block) -> int:
        top = problem["top"]
        return top * max(1, block.k_warps // top) if self.adds_choices(problem, product) else block.k_warps

    def most_warps(self, rows: int, block: Block) -> int:
        """The warps that an SM has registers for. The template's launch bounds say the same."""
        return {1: 32, 2: 24}.get(block.tiles * ceil_div(rows, 8), 16)

    def launch(self, problem: Problem, target: Target, product: Product, rows: int, block: Block) -> Launch:
        teams, token_tiles = self.teams(problem, product, block), ceil_div(rows, 8)
        tile_bytes = 2 * product.layout.scale_tile_bytes + max(2 * CODE_BYTES, 512 * token_tiles)
        shared = teams * block.stages * round_up(256 * rows + block.row_warps * block.tiles * tile_bytes, 128)
        units = ceil_div(product.tiles, block.tiles * block.row_warps)
        units *= 1 if self.adds_choices(problem, product) else most_segments(problem, rows)
        warps, room = teams * block.row_warps, target.shared_bytes + _RESERVED_BYTES
        resident = max(1, min(self.most_warps(rows, block) // warps, room // (shared + _RESERVED_BYTES + 2048), 16))
        blocks = min(units, resident * target.sms)
        return Launch(product.function, (blocks, 1, 1), 32 * warps, shared, overlap=target.has("pdl"))

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        rows = min(problem["m"], config["tokens"])
        for product in products(problem):
            block = self.block(product, config)
            teams = self.teams(problem, product, block)
            if block.row_warps > 1 and teams > 15:
                return "a block has too few barriers for this many teams"
            if block.tiles * ceil_div(rows, 8) > 8 or teams * block.row_warps > self.most_warps(rows, block):
                return "the block would take too many registers"
            if self.launch(problem, target, product, rows, block).shared_bytes + 2048 > target.shared_bytes:
                return f"a block would need more shared memory than {target.arch} has"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        rows, (up, down) = min(problem["m"], config["tokens"]), products(problem)
        launches = [self.launch(problem, target, each, rows, self.block(each, config)) for each in (up, down)]
        if pairs(problem) > MOST_UNSORTED_PAIRS:
            launches.insert(0, _sort(problem, target))
        if not self.adds_choices(problem, down):
            launches.append(_combine(problem, target))
        return Schedule(tuple(launches), _workspace_bytes(problem, rows))


class WgmmaKernel(TemplateKernel):
    name = "wgmma"
    template = "moe/wgmma.cu.j2"
    knobs = (
        Knob("tokens", (16, 32, 48, 64, 96, 128, 160, 192, 256), "most tokens in a tile, which is wgmma's N"),
        Knob("widths", (1, 2, 3, 4), "tile widths, in even steps up to tokens, for experts with fewer tokens"),
        *_for_both(wgmma.GROUPS),
        wgmma.STAGES,
        wgmma.WEIGHT_STAGES,
        wgmma.UNROLL,
    )

    def launch(self, problem: Problem, target: Target, product: Product, config: Config) -> Launch:
        own = {**config, "groups": config[product.prefix + "groups"]}
        chunk_bytes = wgmma.packed_chunk_bytes(own, product.layout.scale_tile_bytes)
        # With over half of an SM's shared memory, blocks that start early by PDL cannot pair up on one SM.
        shared = max(wgmma.shared_bytes(own, chunk_bytes, gated=product.gated), target.shared_bytes // 2 + 1024)
        tiles = most_segments(problem, config["tokens"]) * ceil_div(product.tiles, 4 * own["groups"])
        return Launch(product.function, (min(tiles, target.sms), 1, 1), 128 * (own["groups"] + 1), shared, overlap=True)

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if not target.has("wgmma"):
            return f"{target.arch} has no wgmma"
        if problem.option("scale_range") == "wide":
            return "wgmma cannot multiply float16 activations by weights that need bfloat16's range"
        if problem["m"] <= FEW_TOKENS < config["tokens"]:
            return "the tile is wider than the problem has tokens"
        if config["tokens"] % (16 * config["widths"]):
            return "the widths would not be multiples of 16"
        if config["tokens"] * max(config["groups"], config["down_groups"]) > wgmma.MOST_ACCUMULATORS:
            return "the accumulators would not fit in registers"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        gemms = (self.launch(problem, target, product, config) for product in products(problem))
        launches = (_sort(problem, target), *gemms, _combine(problem, target))
        return Schedule(launches, _workspace_bytes(problem, config["tokens"]))


KERNELS = (RingKernel(), WgmmaKernel())


def default(problem: Problem, target: Target) -> Config:
    m = problem["m"]
    each = pairs(problem) / problem["experts"]
    if target.has("wgmma") and each > 12 and m >= 64 and problem.option("scale_range") != "wide":
        tokens, widths = (
            (32, 2) if each <= 20 else (64, 2) if m <= 64 or each <= 40 else (128, 4) if each <= 80 else (192, 4)
        )
        return {
            "kernel": "wgmma",
            "tokens": tokens,
            "widths": widths,
            "groups": 3,
            "down_groups": 3 if each > 80 else 2,
            "stages": 4,
            "weight_stages": 2 if tokens > 64 else 3,
            "unroll": 4,
        }
    up, down = Block(2, 4, 1, 3), Block(2, 4, 1, 3)
    if m == 1:
        up, down = Block(1, 1, 4, 4), Block(1, 1, 8, 4)
    knobs = up._asdict() | {f"down_{name}": value for name, value in down._asdict().items()}
    return {"kernel": "ring", "tokens": 8 if each <= 2 else 16 if each <= 12 else 32, **knobs}
