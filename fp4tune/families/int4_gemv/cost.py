"""The cost models of the INT4 GEMV."""

from collections.abc import Iterator

from fp4tune.codegen.cost import SERIAL, KernelCost, Work
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv, gemv_cost
from fp4tune.families.int4_gemv.kernels import EvenKernel, MmaKernel, _k_tiles
from fp4tune.integers import ceil_div, round_up


class MmaCost(KernelCost[MmaKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        m, k, rows, unroll = problem["m"], problem["k"], config["rows"], config["unroll"]
        k_share, depth = k / config["split"], 1 + config["prefetch"]
        division = gemv.divide(k_tiles := _k_tiles(problem), config)
        k_iters, registers = division.k_iters, 10 + 24 * unroll + 2.75 * rows
        stream = gemv_cost.Stream(
            nbytes=m * k * 17 / 32,
            block_bytes=rows * k_share * 17 / 32,
            x_bytes=k_share * (4 if problem.option("dtype") == "float32" else 2),
            k_iters=k_iters,
            depth=depth,
            instructions={"decode": 12 * rows * unroll, "activations": 60 * unroll},
            k_warps=division.warps,
            run_bytes=128 * unroll * division.warps,
            streams=rows // 8,
            padding=gemv_cost.padding(k_tiles, config, division),
            sums=rows,
            registers=registers * (0.72 if k_iters == 1 else 1.48 if depth > 1 else 1),
        )
        return [gemv_cost.work(target, config, self.kernel.schedule(problem, target, config), stream)]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        k_tiles = _k_tiles(problem)
        shapes = self.combinations(
            rows=[rows for rows in (8, 16, 32) if rows < 2 * max(8, problem["m"])],
            k_warps=gemv.K_WARPS.values,
            unroll=(1, 2),
            vector=(16,),
            cache=("wide",),
            prefetch=(0,),
            split=(1,),
            overlap=(int(target.has("pdl")),),
        )
        for shape in shapes:
            for config in gemv_cost.splits(k_tiles, ceil_div(problem["m"], shape["rows"]), target, shape):
                variants = (config, config | {"prefetch": 1}) if config["split"] <= 2 else (config,)
                yield from (each for each in variants if not self.kernel.wasteful(problem, target, each))


class EvenCost(KernelCost[EvenKernel]):
    def work(self, problem: Problem, target: Target, config: Config) -> list[Work]:
        m, k, rows = problem["m"], problem["k"], config["rows"]
        division = gemv.divide(k_tiles := _k_tiles(problem), {**config, "split": 1})
        stream = gemv_cost.Stream(
            nbytes=m * k * 17 / 32,
            block_bytes=rows * k * 17 / 32,
            x_bytes=k * (4 if problem.option("dtype") == "float32" else 2),
            k_iters=division.k_iters,
            depth=1,
            instructions={"decode": 12 * round_up(rows, 8), "activations": 60},
            k_warps=division.warps,
            run_bytes=128 * division.warps,
            streams=1,
            padding=gemv_cost.padding(k_tiles, config, division),
            sums=rows,
            registers=2048 // self.kernel.warps_per_sm(config) // 8 * 8,
        )
        schedule = self.kernel.schedule(problem, target, config)
        work = gemv_cost.work(target, config, schedule, stream)
        work[SERIAL]["cold_start"] = 0.1 * (not config["warm"])
        work[SERIAL]["warming"] = 0.03 * config["warm"] * schedule.launches[0].grid[0] / target.sms
        work["memory"]["short_fetches"] = 0.01 * work["memory"]["bytes"] * (not config["wide"])
        return [work]

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        values, pdl = {knob.name: knob.values for knob in self.kernel.knobs}, int(target.has("pdl"))
        for config in self.combinations(**values | {"wide": (1,), "overlap": (pdl,), "warm": range(1 + pdl)}):
            if not self.kernel.wasteful(problem, target, config):
                yield config | {"wide": int(self._has_whole_pieces(problem, config))}

    def _has_whole_pieces(self, problem: Problem, config: Config) -> bool:
        """Whether a block's part of a row, in one iteration, is made of pieces of 256 bytes."""
        warps = self.kernel.warps(problem, config)
        return warps == _k_tiles(problem) or (warps % 2 == 0 and problem["k"] % 512 == 0)
