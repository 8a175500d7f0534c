"""The cost model of the NVFP4 GEMV."""

import itertools
from collections.abc import Iterator
from typing import Any

from fp4tune.codegen.cost import KernelCost, Work
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv, gemv_cost
from fp4tune.families.nvfp4_gemv.kernels import ROWS, DotKernel, _k_tiles, _row_blocks


class DotCost(KernelCost[DotKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        k, rows, words = problem["k"], config["rows"], config["unroll"] * config["vector"] / 4
        k_share, depth = k / config["split"], 1 + config["prefetch"]
        division = gemv.divide(k_tiles := _k_tiles(problem, config), config)
        k_iters, loads = division.k_iters, (rows + 1) * words / 4
        stream = gemv_cost.Stream(
            nbytes=problem["l"] * problem["m"] * k * 9 / 16,
            block_bytes=rows * config["row_warps"] * k_share * 9 / 16,
            x_bytes=k_share * 9 / 16,
            k_iters=k_iters,
            depth=depth,
            instructions={"decode": 12 * rows * words, "activations": 14 * words},
            k_warps=division.warps,
            run_bytes=128 * words * division.warps,
            streams=rows,
            padding=gemv_cost.padding(k_tiles, config, division),
            sums=rows * config["row_warps"],
            registers=23 + 4.6 * loads if k_iters == 1 else 55 + 18 * loads if depth > 1 else 29 + 6.7 * loads,
        )
        return [gemv_cost.work(target, config, self.kernel.schedule(problem, target, config), stream)]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        m, k = problem["m"], problem["k"]
        widest = min(8 if k % 32 else 16, gemv.at_least(k / 64, gemv.VECTOR))
        fixed = {"decode": ("table",), "overlap": (int(target.has("pdl")),)}
        shapes = self.combinations(
            rows=[rows for rows in map(int, ROWS.values) if rows <= m],
            row_warps=(1, 2, 4),
            k_warps=gemv.K_WARPS.values,
            unroll=(1, 2) if m * widest >= 32 else (1, 2, 4),
            vector=(16, 8) if widest == 16 and k <= 4096 else (widest,),  # 8 pads a short row less
            cache=("bypass",),
            prefetch=(0,),
            split=(1,),
            **fixed,
        )
        # A tiny matrix in a large batch has no config that is worth a trial, so one plain config is always listed.
        yield (plain := next(shapes)) | {"rows": gemv.at_most(min(m, 4), ROWS), "vector": widest}
        for shape in itertools.chain([plain], shapes):
            if 2 <= shape["row_warps"] * shape["k_warps"] <= max(4, shape["k_warps"]):
                yield from self._variants(problem, target, shape)

    def _variants(self, problem: Problem, target: Target, shape: dict[str, Any]) -> Iterator[Config]:
        """The ways to split k and to load, for one shape of a block."""
        k_tiles = _k_tiles(problem, shape)
        for split in map(int, gemv.SPLIT.values):
            if self.kernel.wasteful(problem, target, config := shape | {"split": split}):
                return
            k_iters = gemv.divide(k_tiles, config).k_iters
            if k_iters > 2 and split < gemv.SPLIT.values[-1] and 8 * split * _row_blocks(problem, shape) <= target.sms:
                continue  # long loops on a small part of the SMs
            yield config
            if shape["k_warps"] >= 8:
                yield config | {"cache": "wide"}
            if not self.kernel.wasteful(problem, target, ahead := config | {"prefetch": 1}):
                yield ahead
