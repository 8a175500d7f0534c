"""The main loop in templates/wgmma, which every family that multiplies many tokens shares."""

import math
from abc import abstractmethod

from fp4tune.codegen.kernel import Config, Knob, Launch, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.formats.layout import CODE_BYTES
from fp4tune.integers import ceil_div, round_up

TOKENS = Knob("tokens", (16, 32, 64, 128, 192, 256), "tokens in a tile, which is wgmma's N")
GROUPS = Knob("groups", (1, 2, 3), "consumer warpgroups, each with 64 rows of weights")
STAGES = Knob("stages", (2, 3, 4, 5, 6), "pipeline stages of activations")
WEIGHT_STAGES = Knob("weight_stages", (2, 3, 4, 6), "pipeline stages of weights, each of one chunk")
UNROLL = Knob("unroll", (2, 4, 8), "k-blocks of 64 in a chunk of weights")
KNOBS = (
    TOKENS,
    GROUPS,
    STAGES,
    WEIGHT_STAGES,
    UNROLL,
    Knob("multicast", (1, 2), "blocks in a cluster that share their activations by TMA multicast"),
    Knob("split", (1, 2, 3, 4, 8), "split-K: blocks in a cluster that share one tile's k"),
    Knob("persistent", (0, 1), "launch one block for each SM, which loops over tiles"),
)
_MOST_ACCUMULATORS = 576  # tokens times warpgroups, beyond which the register file is too small


def unavailable(problem: Problem, target: Target) -> str | None:
    """Why no wgmma kernel can serve this problem, or None if one can."""
    if not target.has("wgmma"):
        return f"{target.arch} has no wgmma"
    if dict(problem.variant).get("scale_range") == "wide":
        return "wgmma cannot multiply float16 activations by weights that need bfloat16's range"
    return None


def _span(config: Config) -> int:
    """The k-blocks in a stage of activations."""
    return min(config["unroll"] // 2, 4 if config["tokens"] <= 32 else 2 if config["tokens"] < 128 else 1)


def packed_chunk_bytes(config: Config, scale_tile_bytes: int) -> int:
    """The size of `PackedChunk`."""
    return 4 * config["groups"] * config["unroll"] * (CODE_BYTES + scale_tile_bytes)


def shared_bytes(config: Config, chunk_bytes: int, *, gated: bool) -> int:
    """The size of the main loop's `Shared`. The templates assert that this is enough."""
    tokens, groups, split = config["tokens"], config["groups"], config.get("split", 1)
    owned = tokens // math.gcd(tokens // 8, split)
    activations = config["stages"] * _span(config) * tokens * 128
    stages = round_up(activations + config["weight_stages"] * chunk_bytes, 1024)
    inbox = 256 * (split - 1) * owned * groups
    results = 2 * math.gcd(owned, 64) * groups * (40 if gated else 72)
    barriers = 16 * (config["stages"] + config["weight_stages"]) + 8
    return (stages + inbox if inbox <= 32 << 10 else max(stages, inbox)) + round_up(results + barriers, 1024)


class WgmmaKernel(TemplateKernel):
    name = "wgmma"
    gated: bool  # a tile's rows are half gate and half up

    @abstractmethod
    def chunk_bytes(self, problem: Problem, config: Config) -> int:
        """The size of the template's `Chunk`."""

    def _columns(self, config: Config) -> int:
        return config["groups"] * (32 if self.gated else 64)

    def tiles(self, problem: Problem, config: Config) -> int:
        columns = round_up(ceil_div(problem["n"], self._columns(config)), config["multicast"])
        return dict(problem.dims).get("l", 1) * ceil_div(problem["m"], config["tokens"]) * columns

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        return shared_bytes(config, self.chunk_bytes(problem, config), gated=self.gated)

    def launch(self, function: str, problem: Problem, target: Target, config: Config, *, overlap: bool) -> Launch:
        cluster, blocks = config["multicast"] * config["split"], self.tiles(problem, config) * config["split"]
        if config["persistent"]:
            blocks = min(blocks, target.sms // cluster * cluster)
        threads, shared = 128 * (config["groups"] + 1), self.shared_bytes(problem, config)
        return Launch(function, (blocks, 1, 1), threads, shared, cluster, overlap)

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if reason := unavailable(problem, target):
            return reason
        if config["tokens"] * config["groups"] > _MOST_ACCUMULATORS:
            return "the accumulators would not fit in registers"
        if config["split"] > 1 and (config["multicast"] > 1 or config["persistent"]):
            return "a split of k goes with neither multicast nor persistent blocks"
        if config["split"] > ceil_div(problem["k"], 64 * config["unroll"]):
            return "k has fewer chunks than the split has parts"
        if self.tiles(problem, config) >= 1 << 31:
            return "there are too many tiles"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        tokens, m, place = config["tokens"], problem["m"], TOKENS.values.index(config["tokens"])
        if place and ceil_div(m, int(TOKENS.values[place - 1])) == ceil_div(m, tokens):
            return "fewer tokens need no more tiles"
        tiles = self.tiles(problem, config)
        if tokens < min(m, 64) or (tokens < min(m, 128) and tiles > 2 * target.sms):
            return "the weights would be decoded too many times"
        if m <= 64 and (
            config["unroll"] < 4 or config["weight_stages"] > 4 or tiles * config["split"] < target.sms / 4
        ):
            return "too few weights would be on their way"
        if config["multicast"] > 1 and tokens < 128:
            return "there are too few activations to be worth sharing"
        if config["persistent"] and tiles <= target.sms:
            return "each block has one tile anyway"
        if config["split"] > 1 and tiles * config["split"] > (1 if tokens > 64 else 4) * target.sms:
            return "fewer blocks along k fill the GPU"
        if tokens > 64 and (config["weight_stages"] * config["unroll"] > 12 or config["unroll"] > 4):
            return "the tensor cores, not the weights, set the pace"
        if tokens > 64 and config["groups"] == 1 and tiles > target.sms:
            return "one group cannot keep the tensor cores busy"
        if (
            not max(4, config["unroll"])
            <= config["stages"] * _span(config)
            <= config["weight_stages"] * config["unroll"]
        ):
            return "the two pipelines are out of proportion"
        return None
