"""The expert layer as two grouped GEMMs on the wgmma main loop."""

import math

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.families.moe import launches
from fp4tune.families.moe.launches import ExpertKernel, Product, for_both, mean_tokens, products
from fp4tune.formats.layout import FEW_TOKENS
from fp4tune.integers import ceil_div

# Tokens times warpgroups. An expert's biases and scales take registers too, and beyond this ptxas serialises wgmma.
_MOST_ACCUMULATORS = 512


class MoeWgmma(ExpertKernel):
    name = "wgmma"
    template = "moe/wgmma.cu.j2"
    knobs = (
        Knob("tokens", (32, 48, 64, 96, 128, 192, 256), "the most tokens in a tile, which is wgmma's N"),
        launches.WIDTHS,
        *for_both(wgmma.GROUPS),
        Knob("stages", (3, 4, 5, 6), wgmma.STAGES.doc),
        Knob("weight_stages", (2, 3, 4), wgmma.WEIGHT_STAGES.doc),
        wgmma.UNROLL,
    )
    usual_unroll = 4
    # The most tokens that an expert may get on average, and the tokens and widths of a tile for those.
    default_tiles: tuple[tuple[float, int, int], ...]
    default_tiles = ((8, 32, 2), (20, 48, 3), (40, 64, 4), (80, 96, 3), (math.inf, 192, 4))

    def shared_bytes(self, product: Product, knobs: Config) -> int:
        chunk_bytes = wgmma.packed_chunk_bytes(knobs, product.layout.scale_tile_bytes)
        return wgmma.shared_bytes(knobs, chunk_bytes, gated=product.gated)

    def launch_illegal(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        if reason := wgmma.unavailable(problem, target):
            return reason
        if problem["m"] <= FEW_TOKENS < knobs["tokens"]:
            return "the tile is wider than the problem has tokens"
        if knobs["tokens"] % (16 * knobs["widths"]):
            return "the widths would not be multiples of 16"
        if knobs["tokens"] * knobs["groups"] > _MOST_ACCUMULATORS:
            return "the accumulators would not fit in registers"
        return None

    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        mean, tokens = mean_tokens(problem), knobs["tokens"]
        if mean < 4:
            return "most of the narrowest wgmma would be idle"
        if not min(1.5 * mean, 128) <= tokens <= max(4 * mean, 48):
            return "the tiles do not match the tokens that an expert gets"
        if knobs["widths"] < min(3, tokens // 16):
            return "too many tiles would be wider than their tokens"
        if knobs["groups"] == 1 and product.tiles > 4:
            return "one warpgroup cannot keep the tensor cores busy"
        if knobs["unroll"] != self.usual_unroll or (tokens > 64 and knobs["weight_stages"] > 3):
            return "the pipeline of weights would be too short or too long"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        def launch(product: Product) -> Launch:
            knobs = product.knobs(config)
            tiles = launches.most_segments(problem, knobs["tokens"]) * ceil_div(product.tiles, 4 * knobs["groups"])
            shared = wgmma.alone_on_sm(target, self.shared_bytes(product, knobs))
            threads = 128 * (knobs["groups"] + 1)
            return Launch(product.function, (min(tiles, target.sms), 1, 1), threads, shared, overlap=True)

        permute = Launch("permute", (ceil_div(problem["m"] * ceil_div(problem["k"], 64), 16), 1, 1), 128, overlap=True)
        gemms = map(launch, products(problem))
        sequence = (launches.sort_launch(problem, target), permute, *gemms, launches.combine_launch(problem, target))
        return Schedule(sequence, launches.workspace_bytes(problem, config["tokens"]))

    def default(self, problem: Problem, target: Target) -> Config:
        """A tile that holds the tokens of most experts, and for each GEMM the warpgroups that take the least time."""
        mean = mean_tokens(problem)
        widest = FEW_TOKENS if problem["m"] <= FEW_TOKENS else None
        _, tokens, widths = next(tile for tile in self.default_tiles if mean <= tile[0] or tile[1] == widest)
        config = {"tokens": tokens, "widths": widths, "stages": 5 if tokens > 128 else 4, "unroll": self.usual_unroll}
        config["weight_stages"] = 2 if tokens > 64 else 3
        segments = problem["experts"] * max(1, ceil_div(round(1.2 * mean), tokens))

        def cost(product: Product, groups: int) -> float:
            """Waves of tiles times a tile's time. Part of that time is the same for any number of warpgroups."""
            return ceil_div(segments * ceil_div(product.tiles, 4 * groups), target.sms) * (groups + 0.7)

        for product in products(problem):
            fitting = [n for n in (2, 3) if not self.launch_illegal(problem, target, product, config | {"groups": n})]
            config |= product.named(groups=min((cost(product, groups), groups) for groups in fitting)[1])
        return self.config(config)
