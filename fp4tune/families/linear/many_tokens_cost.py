"""The cost models of the kernels of `linear` and `swiglu` for many tokens."""

import itertools
from collections.abc import Iterable, Iterator

from fp4tune.codegen.cost import SERIAL, KernelCost, Work
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemm, gemm_cost, gemv_cost, wgmma, wgmma_cost
from fp4tune.families.linear import balanced, mma_gemm
from fp4tune.families.linear.balanced import BalancedKernel
from fp4tune.families.linear.cost import decoder_of
from fp4tune.families.linear.many_tokens import WgmmaKernel
from fp4tune.families.linear.mma_gemm import GemmKernel
from fp4tune.families.packed import layout_of, scales_late
from fp4tune.formats.layout import CODE_BYTES
from fp4tune.integers import ceil_div

_MOST_WORKSPACE = 400 << 10  # bytes for each SM that the split-K of a default `gemm` may take
_WARPGROUPS = ((1, 1), (2, 1), (3, 1), (1, 2))  # `balanced` has these along the rows and along k
_DEPTHS = ((10, 4), (6, 4), (6, 3), (5, 3), (4, 3), (3, 3), (3, 2))  # its stages of activations and of weights


class WgmmaCost(wgmma_cost.DenseWgmmaCost[WgmmaKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        gemm = wgmma_cost.Gemm(
            tiles=self.kernel.tiles(problem, config),
            tokens=config["tokens"],
            k=problem["k"],
            nbytes=layout_of(problem).nbytes * (1 + self.kernel.gated),
            x_bytes=2 * problem["m"] * problem["k"],
            shared_bytes=self.kernel.shared_bytes(problem, config),
            decoder=decoder_of(problem),
            overlap=config["overlap"],
        )
        return [wgmma_cost.work(target, config, gemm)]

    def shortlist(self, problem: Problem, target: Target) -> Iterable[Config]:
        return self.tilings(problem, target, overlap=(1,)) if problem["m"] >= 16 else ()


class BalancedCost(KernelCost[BalancedKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        division, layout, speeds = self.kernel.divide(problem, target, config), layout_of(problem), target.speeds
        warpgroups, senders = config["groups"] * config["k_groups"], config["split"] * config["k_groups"] - 1
        width, cycle = config["tokens"] / 64, 1e-3 / speeds.clock
        steps = division.passes * division.k_tiles  # the k-tiles that one warpgroup takes in a row
        k_tiles = division.row_tiles * config["k_groups"] * division.k_tiles  # that the busiest SM multiplies
        tile_bytes = 8 * (CODE_BYTES + layout.scale_tile_bytes)
        memory = layout.nbytes * (64 // self.kernel.columns) / (1e3 * speeds.sm_bandwidth * target.sms)
        decoder = "decode_unscaled" if scales_late(problem) else "decode_scaled"
        serial = {
            "launch": 1.0,
            "no_overlap": 0.5 * (not config["overlap"]),
            "warpgroups": 0.2 * warpgroups,
            "busy_sms": 0.3 * division.clusters * config["split"] / target.sms,
            "epilogue": 0.4 * warpgroups * width / min(senders + 1, 8 * width),
            "split": 0.2 * (senders > 0),
            "split_sums": 0.3 * division.passes * senders * width,
            "later_passes": 1.2 * (division.passes - 1),
            "spills": 0.03 * k_tiles * width * (warpgroups > 2 and division.passes > 1 and scales_late(problem)),
            "few_stages": 0.02 * steps * max(0, 3 - (config["stages"] - 2) * config["k_groups"]),
            "two_weight_stages": 0.02 * k_tiles * (config["weight_stages"] == 2),
        }
        return [
            {
                SERIAL: serial,
                "memory": {"bytes": memory},
                "intake": {
                    "weights": k_tiles * tile_bytes / gemv_cost.SM_INTAKE * cycle,
                    "activations": steps * config["k_groups"] * width * 64 * 256 / gemv_cost.SM_INTAKE * cycle / 2,
                },
                "issue": {
                    "mma": k_tiles * width * 160 * cycle,
                    decoder: k_tiles * 180 * cycle,
                    "late_scaling": k_tiles * width * 20 * cycle * scales_late(problem) * layout.tile_groups,
                    "zero_points": k_tiles * 10 * cycle * layout.zero_points,
                    "bubbles": steps * 200 * cycle,
                },
                "chain": {"mma": steps * width * 200 * cycle, decoder: steps * 250 * cycle},
                "latency": {"weights": steps / 2 * gemv_cost.LATENCY / (config["weight_stages"] - 1)},
            }
        ]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        """Each division, with the deepest pipelines that fit."""
        m = problem["m"]
        if wgmma.unavailable(problem, target) or m not in balanced.TOKENS.values:
            return
        if scales_late(problem) and layout_of(problem).tile_groups > 2:  # ptxas serialises wgmma on groups so short
            return
        for (groups, k_groups), split in itertools.product(_WARPGROUPS, balanced.SPLIT.values):
            division = {"kernel": self.kernel.name, "tokens": m, "groups": groups, "k_groups": k_groups, "split": split}
            configs = (division | {"stages": x, "weight_stages": w, "overlap": 1} for x, w in _DEPTHS)
            fitting = (each for each in configs if self.kernel.shared_bytes(problem, each) <= target.shared_bytes)
            if (config := next(fitting, None)) and not self.kernel.wasteful(problem, target, config):
                yield config


class GemmCost(KernelCost[GemmKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        layout, split, m = layout_of(problem), config["split"], problem["m"]
        wave, waves, rest = self.kernel.division(problem, target, config)
        whole, last = waves * wave // target.sms, ceil_div(rest * split, target.sms)  # blocks on the busiest SM
        k_tiles = whole * layout.k_tiles + last * ceil_div(layout.k_tiles, split)
        load = gemm_cost.Load(whole + last, k_tiles, layout.nbytes * self.kernel.matrices)
        work = gemm_cost.work(problem, target, config, load)
        sums = rest * split * min(m, config["tokens"]) * gemm.rows(config) * (split > 1)
        work[SERIAL]["second_launch"] = 2.0 * (split > 1)
        work[SERIAL]["split_sums"] = 4e-3 * sums / (target.sms * gemv_cost.SM_INTAKE * target.speeds.clock)
        return [work]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        if not mma_gemm.is_fastest(problem, target):
            return
        widths = (int(tokens) for tokens in gemm.TOKENS.values if mma_gemm.suits(problem["m"], int(tokens)))
        for tokens, (tiles, row_warps, k_warps) in itertools.product(widths, gemm.WARP_SHAPES):
            shape = {"tokens": tokens, "tiles": tiles, "row_warps": row_warps, "k_warps": k_warps}
            if gemm.illegal(problem, shape) or gemm.rows(shape) < min(tokens, 128):  # x would outweigh the weights
                continue
            for stages in gemm.useful_stages(problem, target, shape):
                config = {"kernel": self.kernel.name, **shape, "stages": stages}
                for split in self._splits(problem, target, config):
                    yield config | {"split": split, "overlap": int(target.has("pdl"))}

    def _splits(self, problem: Problem, target: Target, config: Config) -> list[int]:
        """No split, and the one that fills the last wave best at a price for each part."""
        k_tiles, (wave, _, rest) = layout_of(problem).k_tiles, self.kernel.division(problem, target, config)
        waves = _MOST_WORKSPACE * target.sms // (4 * config["tokens"] * gemm.rows(config) * wave)
        most = min(k_tiles / 3, waves * wave / max(1, rest))
        splits = (split for split in map(int, mma_gemm.SPLIT.values) if split <= max(1, most))
        return sorted({1, min(splits, key=lambda split: ceil_div(rest * split, target.sms) * (k_tiles / split + 4))})
