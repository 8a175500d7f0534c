"""The INT4 GEMV's kernel whose many block sizes let the rows divide evenly among the SMs. It has no split-K."""

from collections.abc import Iterator
from dataclasses import replace

from fp4tune.codegen.cost import SERIAL, ModelledKernel, Work
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target, register_limit
from fp4tune.families import gemv
from fp4tune.families.int4_gemv.tiling import row_blocks, row_k_tiles, row_period
from fp4tune.integers import round_up

_K_WARPS = replace(gemv.K_WARPS, values=(1, 2, 4, 6, 8, 10, 12, 16, 20, 32))
_STAGED_X_BYTES = 2112  # for each warp: the size of the device code's StagedX


class Int4GemvEven(ModelledKernel):
    name = "even"
    template = "int4_gemv/even.cu.j2"
    knobs = (
        Knob("rows", (8, 12, 16, 20, 24, 28, 32), "rows in a block"),
        _K_WARPS,
        Knob("wide", (0, 1), "load codes with a 256-byte L2 prefetch"),
        gemv.OVERLAP,
        Knob("warm", (0, 1), "with overlap, fetch the first k-tiles into L2 before the PDL wait"),
    )

    def warps(self, problem: Problem, config: Config) -> int:
        return gemv.divide(row_k_tiles(problem), config).warps

    def warps_per_sm(self, config: Config) -> int:
        """The warps that an SM has registers for. The template gives a thread 64, 96 or 128 registers."""
        return 32 if config["rows"] <= 16 else 20 if config["rows"] <= 28 else 16

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        period = row_period(problem)
        if problem["m"] % period:
            return "the matrix ends inside a group"
        if config["rows"] * period > problem["m"]:
            return "too few rows start at the same offset into a group to fill a block"
        if config["warm"] and not config["overlap"]:
            return "warm fetches before the PDL wait, so it needs overlap"
        return gemv.cannot_overlap(target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        warps = self.warps(problem, config)
        if _K_WARPS.at_least(warps) < config["k_warps"]:
            return "a smaller k_warps gives the same kernel"
        if warps > self.warps_per_sm(config):
            return "the loads would take too many registers"
        if row_blocks(problem, config) * warps < 8 * target.sms:
            return "there are too few warps to keep the memory busy"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        warps, grid = self.warps(problem, config), (row_blocks(problem, config), 1, 1)
        launch = Launch("int4_gemv", grid, 32 * warps, warps * _STAGED_X_BYTES, overlap=bool(config["overlap"]))
        return Schedule((launch,))

    def work(self, problem: Problem, target: Target, config: Config) -> Work:
        m, k, rows = problem["m"], problem["k"], config["rows"]
        stream = gemv.Stream(
            nbytes=m * k * 17 / 32,
            block_bytes=rows * k * 17 / 32,
            x_bytes=k * (4 if problem.option("dtype") == "float32" else 2),
            k_tiles=row_k_tiles(problem),
            depth=1,
            instructions={"decode": 12 * round_up(rows, 8), "activations": 60},
            run_bytes=128,
            streams=1,
            sums=rows,
            registers=register_limit(self.warps_per_sm(config)),
        )
        schedule = self.schedule(problem, target, config)
        work = gemv.work(target, config, schedule, stream)
        work[SERIAL]["cold_start"] = 0.1 * (not config["warm"])
        work[SERIAL]["warming"] = 0.03 * config["warm"] * schedule.launches[0].grid[0] / target.sms
        # A warp with one k-tile lets the next kernel start at once. The fuller the SMs, the more unevenly that lands.
        filled = schedule.launches[0].grid[0] * self.warps(problem, config) / (target.sms * self.warps_per_sm(config))
        is_one_step = self.warps(problem, config) == row_k_tiles(problem)
        work[SERIAL]["uneven_start"] = 0.3 * config["warm"] * is_one_step * min(1, filled) ** 2
        work["memory"]["short_fetches"] = 0.01 * work["memory"]["bytes"] * (not config["wide"])
        return work

    def shortlist(self, problem: Problem, target: Target) -> Iterator[Config]:
        values, pdl = {knob.name: knob.values for knob in self.knobs}, int(target.has("pdl"))
        for config in self.combinations(**values | {"wide": (1,), "overlap": (pdl,), "warm": range(1 + pdl)}):
            if not self.wasteful(problem, target, config):
                yield config | {"wide": int(self._has_whole_pieces(problem, config))}

    def _has_whole_pieces(self, problem: Problem, config: Config) -> bool:
        """Whether a block's part of a row, in one iteration, is made of pieces of 256 bytes."""
        warps = self.warps(problem, config)
        return warps == row_k_tiles(problem) or (warps % 2 == 0 and problem["k"] % 512 == 0)
