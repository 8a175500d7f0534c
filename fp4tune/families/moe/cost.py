"""The cost models of the expert layer's kernels. The two products are estimated one at a time, and added."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, TypeVar

from fp4tune.codegen.cost import SERIAL, KernelCost, Work, microseconds, resident_blocks
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv_cost, wgmma, wgmma_cost
from fp4tune.families.linear.cost import decoder_of
from fp4tune.families.moe import few_tokens, kernels, many_tokens
from fp4tune.families.moe.few_tokens import PersistentKernel
from fp4tune.families.moe.launches import ExpertKernel, Product, mean_tokens, pairs, products
from fp4tune.families.moe.many_tokens import WgmmaKernel
from fp4tune.families.moe.one_token import DirectKernel
from fp4tune.formats.layout import CODE_BYTES
from fp4tune.integers import ceil_div, round_up

E = TypeVar("E", bound=ExpertKernel)
_RIVALS = 12  # settings of each launch on a shortlist


class Segments(NamedTuple):
    """What a typical routing makes of the pairs."""

    experts: float  # that get any token
    total: float
    width: float  # the tokens that a segment is multiplied at, on average


@lru_cache(256)
def segments(problem: Problem, most: int, step: int) -> Segments:
    """Segments hold up to `most` tokens, and are multiplied at the next multiple of `step`.

    An expert's tokens are taken to be negative binomial: Poisson, around a popularity that varies as a router's does.
    """
    m, experts, mean = problem["m"], problem["experts"], min(mean_tokens(problem), problem["m"])
    if m == 1:
        return Segments(mean * experts, mean * experts, step)
    shape = 1 / (0.01 + 0.15 * (1 - mean / m) ** 2)
    counts = range(0, min(m, round(4 * mean) + 8) + 1, ceil_div(round(mean) + 1, 16))
    logs = [math.lgamma(t + shape) - math.lgamma(t + 1) + t * math.log(mean / (mean + shape)) for t in counts]
    odds = [math.exp(log - top) for top in [max(logs)] for log in logs]
    shares = [(t, experts * odd / total) for total in [sum(odds)] for t, odd in zip(counts, odds, strict=True) if t]
    count = sum(share * ceil_div(t, most) for t, share in shares)
    width = sum(share * round_up(t, step) for t, share in shares) / count
    return Segments(sum(share for _, share in shares), count, width)


def _tile_bytes(product: Product) -> int:
    """Of one k-tile of 16 rows."""
    return 2 * (CODE_BYTES + product.layout.scale_tile_bytes)


def _expert_bytes(product: Product) -> int:
    return product.layout.expert_bytes * (1 + product.gated)


class ExpertCost(KernelCost[E]):
    @abstractmethod
    def launch_work(self, problem: Problem, target: Target, product: Product, knobs: Config) -> Work: ...

    @abstractmethod
    def common_settings(self, problem: Problem, target: Target) -> list[dict[str, int]]:
        """The shortlist's values of the knobs that both launches share."""

    @abstractmethod
    def own_values(self, problem: Problem, product: Product) -> dict[str, tuple[int, ...]]:
        """The shortlist's values of each knob of one launch."""

    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        return [self.launch_work(problem, target, each, each.knobs(config)) for each in products(problem)]

    def _best_first(
        self, problem: Problem, target: Target, product: Product, common: dict[str, int]
    ) -> list[dict[str, int]]:
        values = self.own_values(problem, product)
        settings = (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))
        legal = [each for each in settings if not self.kernel.launch_illegal(problem, target, product, common | each)]
        kept = [each for each in legal if not self.kernel.launch_wasteful(problem, target, product, common | each)]

        def time(own: dict[str, int]) -> float:
            return microseconds(self.launch_work(problem, target, product, common | own), self.constants)

        return [product.named(**each) for each in sorted(kept or legal, key=time)[:_RIVALS]]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        for common in self.common_settings(problem, target):
            ups, downs = (self._best_first(problem, target, product, common) for product in products(problem))
            for up, down in (*itertools.product(ups, downs[:1]), *itertools.product(ups[:1], downs[1:])):
                yield self.kernel.config(common | up | down)


class DirectCost(ExpertCost[DirectKernel]):
    def launch_work(self, problem: Problem, target: Target, product: Product, knobs: Config) -> Work:
        speeds, top, k_tiles, unroll = target.speeds, problem["top"], product.layout.k_tiles, knobs["unroll"]
        cycle, warps = 1e-3 / speeds.clock, knobs["k_warps"] * (top if product.is_down else 1)
        blocks, k_iters = product.tiles * (1 if product.is_down else top), ceil_div(k_tiles, knobs["k_warps"])
        batches, busiest = ceil_div(k_iters, unroll), ceil_div(blocks, target.sms)
        resident = resident_blocks(target, warps, min(255, 2048 // knobs["warps"], 56 + 20 * unroll), 0)
        waves, issue = ceil_div(busiest, resident), busiest * warps / 4 * cycle
        memory = top * _expert_bytes(product) / (1e3 * speeds.sm_bandwidth * target.sms)
        tail = min(busiest, resident) * warps / 4 * min(unroll, k_iters) * 100 * cycle
        return {
            SERIAL: {
                "launch": 1.0,
                "last_iteration": 0.1 * tail,
                f"{decoder_of(problem)}_chain": 100 * k_iters * cycle,
                "up_arithmetic": 0.1 * issue * k_iters * 130 * (not product.is_down),
                "few_warps": memory / waves / (min(busiest, resident) * warps),
                "empty_slots": 0.1 * memory / waves * (waves - blocks / target.sms / resident),
                "idle_sms": 0.1 * memory * (1 - blocks / target.sms / busiest),
                "batches": 0.1 * max(0, batches - 2),
                "padding": 0.2 * memory * (knobs["k_warps"] * unroll * batches / k_tiles - 1),
                "tight_registers": 0.02 * memory * unroll * min(batches, 2) * knobs["warps"] / 128,
            },
            "memory": {"bytes": memory},
            "intake": {
                "weights": busiest * warps * k_iters * _tile_bytes(product) / gemv_cost.SM_INTAKE * cycle,
            },
            "issue": {decoder_of(problem): 130 * issue * k_iters, "warps": 100 * issue},
            "latency": {
                "loads": waves * ceil_div(batches, 2) * gemv_cost.LATENCY,
                "arithmetic": waves * k_iters * 250 * cycle,
                "waves": 0.3 * waves,
            },
        }

    def common_settings(self, problem: Problem, target: Target) -> list[dict[str, int]]:
        return [{}] if problem["m"] == 1 else []

    def own_values(self, problem: Problem, product: Product) -> dict[str, tuple[int, ...]]:
        return {"k_warps": (1, 2, 3, 4, 6, 8, 12, 16), "unroll": (1, 2, 3, 4, 6), "warps": (8, 16, 24, 32)}


class PersistentCost(ExpertCost[PersistentKernel]):
    def launch_work(self, problem: Problem, target: Target, product: Product, knobs: Config) -> Work:
        speeds, k_tiles, unroll = target.speeds, product.layout.k_tiles, knobs.get("unroll", 1)
        cycle, tiles, warps = 1e-3 / speeds.clock, knobs["tiles"], knobs["row_warps"] * knobs["k_warps"]
        routed, block_tiles = segments(problem, knobs["tokens"], 8), tiles * knobs["row_warps"]
        units = max(1, round(routed.total * ceil_div(product.tiles, block_tiles)))
        resident = min(max(1, self.kernel.resident(problem, target, product, knobs)), ceil_div(units, target.sms))
        turns = units / (resident * target.sms) + 0.5  # of the busiest block
        stages = ceil_div(k_tiles, unroll * knobs["k_warps"])
        steps = turns * ceil_div(k_tiles, knobs["k_warps"])  # k-tiles of one warp
        issue, bandwidth = resident * warps / 4 * cycle, 1e3 * speeds.sm_bandwidth * target.sms
        loads = turns * resident * k_tiles / gemv_cost.SM_INTAKE * cycle
        unit = routed.experts * _expert_bytes(product) / bandwidth / turns
        return {
            SERIAL: {
                "launch": 2.0,
                "pairs": 0.002 * pairs(problem),
                "last_unit": 0.1 * unit,
                "first_stage": 0.3 * unit / stages * (not product.is_down),
                "small_copies": unit / min(k_tiles, unroll * knobs["k_warps"]) / resident,
                "short_stage": 0.2 * turns * (stages * unroll * knobs["k_warps"] / k_tiles - 1),
                "third_stage": 0.05 * turns * (knobs["stages"] > 2),
                "wide_segments": 0.02 * turns * unit * (knobs["tokens"] > 8),
                "one_tile": 0.02 * turns * unit * (tiles == 1),
            },
            "memory": {
                "bytes": routed.experts * _expert_bytes(product) / bandwidth,
                "again": 0.5 * (routed.total - routed.experts) * _expert_bytes(product) / bandwidth,
            },
            "intake": {
                "weights": loads * block_tiles * _tile_bytes(product),
                "activations": 0.5 * loads * 256 * pairs(problem) / routed.total,
            },
            "issue": {
                decoder_of(problem): 100 * issue * steps * tiles,
                "mma": 3 * issue * steps * tiles * routed.width,
                "stages": 20 * issue * turns * stages,
                "units": 100 * issue * turns,
            },
            "latency": {
                "loads": turns * stages * gemv_cost.LATENCY / (knobs["stages"] - 1),
                "arithmetic": steps * tiles * 200 * cycle,
                "units": 0.2 * turns,
            },
        }

    def common_settings(self, problem: Problem, target: Target) -> list[dict[str, int]]:
        if (self.kernel.name == "bulk") != target.has("tma"):
            return []
        if mean_tokens(problem) > 32 and not wgmma.unavailable(problem, target):
            return []
        return [{"tokens": few_tokens._fitting_tokens(problem)}]

    def own_values(self, problem: Problem, product: Product) -> dict[str, tuple[int, ...]]:
        values = {"tiles": (1, 2), "row_warps": (1, 2, 4, 8), "k_warps": (1, 2, 3, 4, 8), "stages": (2, 3)}
        return values | ({"unroll": (1, 2, 3, 4)} if self.kernel.name == "bulk" else {})


class WgmmaCost(ExpertCost[WgmmaKernel]):
    def launch_work(self, problem: Problem, target: Target, product: Product, knobs: Config) -> Work:
        routed = segments(problem, knobs["tokens"], knobs["tokens"] // knobs["widths"])
        gemm = wgmma_cost.Gemm(
            tiles=max(1, round(routed.total * ceil_div(product.tiles, 4 * knobs["groups"]))),
            tokens=routed.width,
            k=product.layout.k,
            nbytes=routed.experts * _expert_bytes(product),
            x_bytes=2 * pairs(problem) * product.layout.k,
            shared_bytes=many_tokens._shared_bytes(product, knobs),
            decoder=decoder_of(problem),
            overlap=True,
        )
        work = wgmma_cost.work(target, knobs, gemm)
        work[SERIAL]["copies"] = 2 * pairs(problem) * problem["k"] / (1e3 * target.speeds.sm_bandwidth * target.sms)
        return work

    def common_settings(self, problem: Problem, target: Target) -> list[dict[str, int]]:
        if (mean := mean_tokens(problem)) < 4 or wgmma.unavailable(problem, target):
            return []
        return [
            {"tokens": tokens, "widths": widths, "stages": stages, "weight_stages": weight_stages, "unroll": 4}
            for tokens, widths in ((32, 2), (48, 3), (64, 4), (96, 3), (128, 4), (192, 4), (256, 4))
            if min(1.5 * mean, 128) <= tokens <= max(4 * mean, 48)
            for stages in (4, 5)
            for weight_stages in ((2, 3) if tokens > 64 else (3, 4))
        ]

    def own_values(self, problem: Problem, product: Product) -> dict[str, tuple[int, ...]]:
        return {"groups": (1, 2, 3)}


COSTS = DirectCost(kernels.DIRECT), PersistentCost(kernels.BULK), PersistentCost(kernels.RING), WgmmaCost(kernels.WGMMA)
