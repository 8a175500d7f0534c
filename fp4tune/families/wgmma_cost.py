"""The work of the wgmma main loop, for the cost models of the kernels that are built on it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from fp4tune.codegen.cost import SERIAL, KernelCost, resident_blocks
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.families.gemv_cost import LATENCY, SM_INTAKE
from fp4tune.integers import ceil_div

W = TypeVar("W", bound=wgmma.WgmmaKernel)


class Gemm(NamedTuple):
    tiles: int
    tokens: float  # that a tile is multiplied at, on average
    k: int
    nbytes: float  # of weights, in the whole launch
    x_bytes: float  # of activations, likewise
    shared_bytes: int
    decoder: str  # the name of the amount that decoding counts under
    overlap: bool


def work(target: Target, config: Config, gemm: Gemm) -> dict[str, dict[str, float]]:
    speeds, tokens, groups, unroll = target.speeds, gemm.tokens, config["groups"], config["unroll"]
    split, multicast, persistent = config.get("split", 1), config.get("multicast", 1), config.get("persistent", 1)
    cycle, blocks = 1e-3 / speeds.clock, gemm.tiles * split
    resident = 1 if persistent else resident_blocks(target, 4 * groups + 4, 72 + tokens * 0.45, gemm.shared_bytes)
    busiest = ceil_div(blocks, target.usable_sms(split * multicast))
    waves = ceil_div(busiest, resident)
    chunks = ceil_div(ceil_div(gemm.k, 64 * unroll), split)
    k_blocks, mma = chunks * unroll, 64 * 64 * tokens / speeds.tensor_rate * cycle
    memory = gemm.nbytes / (1e3 * speeds.sm_bandwidth * target.sms)
    return {
        SERIAL: {
            "launch": 1.5,
            "no_overlap": 0.5 * (not gemm.overlap),
            "epilogue": waves * 6 * tokens * groups * cycle / math.gcd(config["tokens"] // 8, split),
            "block_start": 0.3 * (1 if persistent else waves),
            "sharing": 0.05 * (min(busiest, resident) > 1) * k_blocks * groups * (mma + 100 * cycle),
            "power": 0.05 * blocks / target.sms * k_blocks * groups * mma,
            "x_traffic": 0.05 * blocks / target.sms * k_blocks * tokens * 128 / SM_INTAKE * cycle / multicast,
            "multicast": 0.2 * (multicast > 1),
            "first_chunk": waves * unroll * groups * 30 * cycle,
            "two_weight_stages": 0.02 * busiest * chunks * (config["weight_stages"] == 2),
            "few_stages": 0.01 * busiest * k_blocks / ((config["stages"] - 1) * wgmma._span(config)),
            "wide_tiles": 0.05 * busiest * k_blocks * groups * mma * (tokens > 128),
            "full_registers": 0.05 * busiest * k_blocks * groups * mma * (config["tokens"] * groups >= 512),
            "filling": 0.3 * memory / chunks * (not persistent),
            "unaligned_k": 30 * busiest * k_blocks * groups * cycle * (gemm.k % 64 > 0),
            "one_owner": 3 * busiest * tokens * groups * cycle * (split == 3),
            "split": waves * 0.05 * (split - 1),
            "large_clusters": 0.03 * busiest * k_blocks * groups * mma * (split > 3),
            "persistent": 0.01 * busiest * k_blocks * groups * mma * persistent,
            "few_warpgroups": 0.05 * busiest * k_blocks * mma / min(busiest, resident),
            "split_sums": waves * 5 * tokens * groups * cycle * (split - 1) / split,
        },
        "memory": {
            "bytes": memory,
            "activations": memory * gemm.x_bytes / gemm.nbytes,
            "unaligned_k": 0.1 * memory * (gemm.k % 64 > 0),
        },
        "intake": {
            "weights": busiest * k_blocks * groups * 2200 / SM_INTAKE * cycle,
            "activations": busiest * k_blocks * tokens * 128 / SM_INTAKE * cycle / multicast,
        },
        "issue": {
            "mma": busiest * k_blocks * groups * mma,
            gemm.decoder: busiest * k_blocks * groups * 100 * cycle,
            "chunks": busiest * chunks * groups * 40 * cycle,
        },
        "chain": {"mma": waves * k_blocks * mma, gemm.decoder: waves * k_blocks * 200 * cycle},
        "latency": {"weights": waves * chunks * LATENCY / (config["weight_stages"] - 1)},
        "x_latency": {"activations": waves * k_blocks * 0.3 / ((config["stages"] - 1) * wgmma._span(config))},
    }


class DenseWgmmaCost(KernelCost[W]):
    def tilings(self, problem: Problem, target: Target, **others: Any) -> Iterator[Config]:
        """The shortlist. `others` holds the values of the knobs that the main loop does not know."""
        if wgmma.unavailable(problem, target):
            return
        m = problem["m"]
        for tokens in map(int, wgmma.TOKENS.values):
            few_rows = problem["n"] * ceil_div(m, tokens) <= 16 * target.sms  # then narrow tiles make more blocks
            if tokens >= max(2 * m, 17) or (tokens < min(m, 32 if m < 128 else 64) and not few_rows):
                continue
            for config in self.combinations(
                tokens=(tokens,),
                groups=wgmma.GROUPS.values,
                stages=(4,),
                weight_stages=(2,) if tokens > 64 else (3,),
                unroll=(4,),
                multicast=(1,),
                split=(1, 2, 3, 4, 8),
                persistent=(0,),
                **others,
            ):
                tiles, split = self.kernel.tiles(problem, config), config["split"]
                if tiles * (split - 1) > 3 * target.sms or self._leaves_idle(problem, target, config):
                    continue
                if self.kernel.illegal(problem, target, config):
                    continue
                for each in (config, *self._deepest(problem, target, config)):
                    yield each
                    if split == 1 and tiles > target.sms:
                        yield each | {"persistent": 1}
                    if split == 1 and tokens >= 128:
                        yield each | {"persistent": int(tiles > target.sms), "multicast": 2}

    def _leaves_idle(self, problem: Problem, target: Target, config: Config) -> bool:
        """Whether a warpgroup has no rows, or most SMs have no block though the tiles or k could be divided further."""
        tiles, split, groups = self.kernel.tiles(problem, config), config["split"], config["groups"]
        if groups > 1 and tiles == self.kernel.tiles(problem, {**config, "groups": groups - 1}):
            return True
        divisible = groups > 1 or (split < 8 and 1024 * split <= problem["k"]) or config["tokens"] > 64
        return divisible and 3 * tiles * split <= target.sms

    def _deepest(self, problem: Problem, target: Target, config: dict[str, Any]) -> list[dict[str, Any]]:
        """The config with the deepest pipelines that fit, if they are deeper than its own."""
        deeper = (config | {"stages": stages, "weight_stages": 3} for stages in (6, 5, 4))
        fitting = (each for each in deeper if self.kernel.shared_bytes(problem, each) <= target.shared_bytes)
        return [each for each in itertools.islice(fitting, 1) if each != config]
