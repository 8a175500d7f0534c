"""The cost model of the NVFP4 GEMV."""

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
        registers = 23 + 4.6 * loads if k_iters == 1 else 29 + 6.7 * loads
        if depth > 1 and k_iters > 1:
            registers = 29 + 13 * loads if k_iters == 2 else 55 + 18 * loads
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
            registers=registers,
        )
        work = gemv_cost.work(target, config, self.kernel.schedule(problem, target, config), stream)
        # A block that takes whole rows at once reads consecutive memory.
        work["memory"]["scattered"] = 0.05 * work["memory"]["bytes"] * (1 - 1 / k_iters)
        work["memory"]["short_tile"] = 0.1 * work["memory"]["bytes"] * (64 * config["vector"] * k_tiles / k - 1)
        return [work]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        for shape in self._shapes(problem, target):
            k_tiles = _k_tiles(problem, shape)
            for config in gemv_cost.splits(k_tiles, _row_blocks(problem, shape), target, shape):
                # Long loops of few warps are fast on some shapes and a third slower on others, for no cause found.
                if gemv.divide(k_tiles, config).k_iters > 4 and config["k_warps"] != gemv.K_WARPS.values[-1]:
                    continue
                # A large batch of tiny matrices has no config that is worth a trial, and still needs a default.
                if problem["m"] < 8 or not self.kernel.wasteful(problem, target, config):
                    yield config
                if not self.kernel.wasteful(problem, target, ahead := config | {"prefetch": 1}):
                    yield ahead

    def _shapes(self, problem: Problem, target: Target) -> Iterator[dict[str, Any]]:
        """The blocks on the shortlist, before k is split."""
        m, k = problem["m"], problem["k"]
        widest = min(8 if k % 32 else 16, gemv.at_least(k / 64, gemv.VECTOR))
        for k_warps in map(int, gemv.K_WARPS.values):
            yield from self.combinations(
                rows=[rows for rows in map(int, ROWS.values) if rows <= m],
                row_warps={1: (2, 4), 2: (1, 2)}.get(k_warps, (1,)),
                k_warps=(k_warps,),
                unroll=(1, 2),
                vector=(16, 8) if widest == 16 and k <= 4096 else (widest,),  # 8 pads a short row less
                cache=("wide" if k_warps >= 8 else "bypass",),
                prefetch=(0,),
                split=(1,),
                decode=("table",),
                overlap=(int(target.has("pdl")),),
            )
