"""The wgmma main loop, which every family that multiplies many tokens shares, and what it costs."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from fp4tune.codegen.cost import LATENCY, SERIAL, SM_INTAKE, ModelledKernel, Work, resident_blocks
from fp4tune.codegen.kernel import Config, Knob, Launch
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.formats.layout import CODE_BYTES
from fp4tune.integers import ceil_div, round_up

TOKENS = Knob("tokens", (16, 32, 64, 128, 192, 256), "tokens in a tile, which is wgmma's N")
GROUPS = Knob("groups", (1, 2, 3), "consumer warpgroups, each with 64 rows of weights")
STAGES = Knob("stages", (2, 3, 4, 5, 6), "pipeline stages of activations")
WEIGHT_STAGES = Knob("weight_stages", (2, 3, 4, 6), "pipeline stages of weights, each of one chunk")
UNROLL = Knob("unroll", (2, 4, 8), "k-blocks of 64 in a chunk of weights")
CLUSTERS = (
    Knob("multicast", (1, 2), "blocks in a cluster that share their activations by TMA multicast"),
    Knob("split", (1, 2, 3, 4, 8), "split-K: blocks in a cluster that divide one tile's k"),
    Knob("persistent", (0, 1), "launch one block for each SM, which loops over tiles"),
)
KNOBS = (TOKENS, GROUPS, STAGES, WEIGHT_STAGES, UNROLL, *CLUSTERS)
_MOST_ACCUMULATORS = 576  # tokens times warpgroups, beyond which the register file is too small


def unavailable(problem: Problem, target: Target) -> str | None:
    """Why no wgmma kernel can serve this problem, or None if one can."""
    if not target.has("wgmma"):
        return f"{target.arch} has no wgmma"
    if dict(problem.variant).get("scale_range") == "wide":
        return "wgmma cannot multiply float16 activations by weights that need bfloat16's range"
    return None


def _batch(problem: Problem) -> int:
    return dict(problem.dims).get("l", 1)


def _span(config: Config) -> int:
    """The k-blocks in a stage of activations."""
    return min(config["unroll"] // 2, 4 if config["tokens"] <= 32 else 2 if config["tokens"] < 128 else 1)


def packed_chunk_bytes(config: Config, scale_tile_bytes: int) -> int:
    """The size of `PackedChunk`."""
    return 4 * config["groups"] * config["unroll"] * (CODE_BYTES + scale_tile_bytes)


def shared_bytes(config: Config, chunk_bytes: int, *, gated: bool, span: int = 0, more: int = 0) -> int:
    """The size of the main loop's `Shared`, with `more` for its LoopState. The templates assert that this is enough."""
    tokens, groups, split = config["tokens"], config["groups"], config.get("split", 1)
    owned = tokens // math.gcd(tokens // 8, split)
    activations = config["stages"] * (span or _span(config)) * tokens * 128
    stages = round_up(activations + config["weight_stages"] * chunk_bytes, 1024)
    inbox = 256 * (split - 1) * owned * groups
    results = 2 * math.gcd(owned, 64) * groups * (40 if gated else 72)
    barriers = 16 * (config["stages"] + config["weight_stages"]) + 9 + more
    return (stages + inbox if inbox <= 32 << 10 else max(stages, inbox)) + round_up(results + barriers, 1024)


def alone_on_sm(target: Target, shared_bytes: int) -> int:
    """The shared memory to ask for. With over half of an SM's, two blocks that start early by PDL cannot share it."""
    return max(shared_bytes, target.shared_bytes // 2 + 1024)


class TiledKernel(ModelledKernel):
    """A dense GEMM on this main loop, in 16 bits or in FP8. The experts' grouped GEMMs use only the functions above."""

    k_block = 64  # columns
    gated: bool  # a tile's rows are half gate and half up

    @abstractmethod
    def shared_bytes(self, problem: Problem, config: Config) -> int: ...

    def _columns(self, config: Config) -> int:
        return config["groups"] * (32 if self.gated else 64)

    def tiles(self, problem: Problem, config: Config) -> int:
        columns = round_up(ceil_div(problem["n"], self._columns(config)), config["multicast"])
        return _batch(problem) * ceil_div(problem["m"], config["tokens"]) * columns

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
        if config["split"] > ceil_div(problem["k"], self.k_block * config["unroll"]):
            return "k has fewer chunks than the split has parts"
        if self.tiles(problem, config) >= 1 << 31:
            return "there are too many tiles"
        return None

    def wasteful_tiling(self, problem: Problem, target: Target, config: Config) -> str | None:
        tokens, m, tiles = config["tokens"], problem["m"], self.tiles(problem, config)
        if any(each < tokens and ceil_div(m, each) == ceil_div(m, tokens) for each in TOKENS.values):
            return "fewer tokens need no more tiles"
        if tokens < min(m, 64) or (tokens < min(m, 128) and tiles > 2 * target.sms):
            return "the weights would be decoded too many times"
        if config["multicast"] > 1 and tokens < 128:
            return "there are too few activations to be worth sharing"
        if config["persistent"] and tiles <= target.sms:
            return "each block has one tile anyway"
        if config["split"] > 1 and tiles * config["split"] > (1 if tokens > 64 else 4) * target.sms:
            return "fewer blocks along k fill the GPU"
        if tokens > 64 and config["groups"] == 1 and tiles > target.sms:
            return "one warpgroup cannot keep the tensor cores busy"
        return None


class WgmmaKernel(TiledKernel):
    """The GEMM in 16 bits."""

    name = "wgmma"

    @abstractmethod
    def chunk_bytes(self, problem: Problem, config: Config) -> int:
        """The size of the template's `Chunk`."""

    @abstractmethod
    def weight_bytes(self, problem: Problem) -> float:
        """The size of all the weights that a launch reads."""

    @abstractmethod
    def decoder(self, problem: Problem, config: Config) -> str:
        """The name of the cost model's amount for decoding the weights."""

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        return shared_bytes(config, self.chunk_bytes(problem, config), gated=self.gated)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if reason := self.wasteful_tiling(problem, target, config):
            return reason
        blocks, depth = self.tiles(problem, config) * config["split"], config["weight_stages"] * config["unroll"]
        if problem["m"] <= 64 and (config["unroll"] < 4 or config["weight_stages"] > 4 or blocks < target.sms / 4):
            return "too few loads of weights would be in flight"
        if config["tokens"] > 64 and (depth > 12 or config["unroll"] > 4):
            return "the tensor cores set the time, so a deeper pipeline of weights gains nothing"
        if not max(4, config["unroll"]) <= config["stages"] * _span(config) <= depth:
            return "the pipeline of activations is too short, or longer than that of the weights"
        return None

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        tokens, groups, unroll, k = config["tokens"], config["groups"], config["unroll"], problem["k"]
        nbytes, decoder = self.weight_bytes(problem), self.decoder(problem, config)
        split, multicast, persistent = config["split"], config["multicast"], config["persistent"]
        cycle, blocks, shared = target.cycle_us, self.tiles(problem, config) * split, self.shared_bytes(problem, config)
        resident = 1 if persistent else resident_blocks(target, 4 * groups + 4, 72 + tokens * 0.45, shared)
        busiest = ceil_div(blocks, target.usable_sms(split * multicast))
        waves = ceil_div(busiest, resident)
        chunks = ceil_div(ceil_div(k, 64 * unroll), split)
        k_blocks, mma = chunks * unroll, 64 * 64 * tokens / target.speeds.tensor_rate * cycle
        memory = target.read_us(nbytes)
        return {
            SERIAL: {
                "launch": 1.5,
                "no_overlap": 0.5 * (not config.get("overlap", 1)),
                "epilogue": waves * 6 * tokens * groups * cycle / math.gcd(tokens // 8, split),
                "block_start": 0.3 * (1 if persistent else waves),
                "sharing": 0.05 * (min(busiest, resident) > 1) * k_blocks * groups * (mma + 100 * cycle),
                "power": 0.05 * blocks / target.sms * k_blocks * groups * mma,
                "x_traffic": 0.05 * blocks / target.sms * k_blocks * tokens * 128 / SM_INTAKE * cycle / multicast,
                "multicast": 0.2 * (multicast > 1),
                "first_chunk": waves * unroll * groups * 30 * cycle,
                "two_weight_stages": 0.02 * busiest * chunks * (config["weight_stages"] == 2),
                "few_stages": 0.01 * busiest * k_blocks / ((config["stages"] - 1) * _span(config)),
                "wide_tiles": 0.05 * busiest * k_blocks * groups * mma * (tokens > 128),
                "full_registers": 0.05 * busiest * k_blocks * groups * mma * (tokens * groups >= 512),
                "filling": 0.3 * memory / chunks * (not persistent),
                "unaligned_k": 30 * busiest * k_blocks * groups * cycle * (k % 64 > 0),
                "one_owner": 3 * busiest * tokens * groups * cycle * (split == 3),
                "split": waves * 0.05 * (split - 1),
                "large_clusters": 0.03 * busiest * k_blocks * groups * mma * (split > 3),
                "persistent": 0.01 * busiest * k_blocks * groups * mma * persistent,
                "few_warpgroups": 0.05 * busiest * k_blocks * mma / min(busiest, resident),
                "split_sums": waves * 5 * tokens * groups * cycle * (split - 1) / split,
            },
            "memory": {
                "bytes": memory,
                "activations": memory * (2 * _batch(problem) * problem["m"] * k) / nbytes,
                "unaligned_k": 0.1 * memory * (k % 64 > 0),
            },
            "intake": {
                "weights": busiest * k_blocks * groups * 2200 / SM_INTAKE * cycle,
                "activations": busiest * k_blocks * tokens * 128 / SM_INTAKE * cycle / multicast,
            },
            "issue": {
                "mma": busiest * k_blocks * groups * mma,
                decoder: busiest * k_blocks * groups * 100 * cycle,
                "chunks": busiest * chunks * groups * 40 * cycle,
            },
            "chain": {"mma": waves * k_blocks * mma, decoder: waves * k_blocks * 200 * cycle},
            "latency": {"weights": waves * chunks * LATENCY / (config["weight_stages"] - 1)},
            "x_latency": {"activations": waves * k_blocks * 0.3 / ((config["stages"] - 1) * _span(config))},
        }

    def tilings(self, problem: Problem, target: Target, **others: Any) -> Iterator[Config]:
        """The configs for a shortlist. `others` holds the values of the knobs that the main loop does not know."""
        if unavailable(problem, target):
            return
        m = problem["m"]
        for tokens in TOKENS.values:
            few_rows = problem["n"] * ceil_div(m, tokens) <= 16 * target.sms  # then narrow tiles make more blocks
            if tokens >= max(2 * m, 17) or (tokens < min(m, 32 if m < 128 else 64) and not few_rows):
                continue
            for config in self.combinations(
                tokens=(tokens,),
                groups=GROUPS.values,
                stages=(4,),
                weight_stages=(2,) if tokens > 64 else (3,),
                unroll=(4,),
                split=(1, 2, 3, 4, 8),
                **others,
            ):
                tiles, split = self.tiles(problem, config), config["split"]
                if tiles * (split - 1) > 3 * target.sms or self._leaves_idle(problem, target, config):
                    continue
                if self.illegal(problem, target, config):
                    continue
                for each in (config, *self._deepest(problem, target, config)):
                    yield each
                    if split == 1 and tiles > target.sms:
                        yield each | {"persistent": 1}
                    if split == 1 and tokens >= 128:
                        yield each | {"persistent": int(tiles > target.sms), "multicast": 2}

    def _leaves_idle(self, problem: Problem, target: Target, config: Config) -> bool:
        """Whether a warpgroup has no rows, or most SMs have no block though the tiles or k could be divided further."""
        tiles, split, groups = self.tiles(problem, config), config["split"], config["groups"]
        if groups > 1 and tiles == self.tiles(problem, {**config, "groups": groups - 1}):
            return True
        divisible = groups > 1 or (split < 8 and 1024 * split <= problem["k"]) or config["tokens"] > 64
        return divisible and 3 * tiles * split <= target.sms

    def _deepest(self, problem: Problem, target: Target, config: dict[str, Any]) -> list[dict[str, Any]]:
        """The config with the deepest pipelines that fit, if they are deeper than its own."""
        deeper = (config | {"stages": stages, "weight_stages": 3} for stages in (6, 5, 4))
        fitting = (each for each in deeper if self.shared_bytes(problem, each) <= target.shared_bytes)
        return [each for each in itertools.islice(fitting, 1) if each != config]
