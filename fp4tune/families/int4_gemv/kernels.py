"""The kernels of the INT4 GEMV: their knobs, limits and launches."""

from __future__ import annotations

import math
from dataclasses import replace

from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv
from fp4tune.families.int4_gemv.reference import GROUP
from fp4tune.integers import ceil_div

_EVEN_K_WARPS = replace(gemv.K_WARPS, values=(1, 2, 4, 6, 8, 10, 12, 16, 20, 32))
_STAGED_X_BYTES = 2112  # for each warp: the size of StagedX, in templates/int4_gemv/staged_x.cu.j2


def _k_tiles(problem: Problem) -> int:
    """The most k-tiles that one row touches. A k-tile is two groups."""
    return ceil_div(problem["k"] + GROUP - math.gcd(problem["k"], GROUP), 2 * GROUP)


def _period(problem: Problem) -> int:
    """Rows that are this far apart start equally far into a group."""
    return GROUP // math.gcd(problem["k"], GROUP)


def _row_blocks(problem: Problem, config: Config) -> int:
    """The blocks along m. Each takes rows that start equally far into a group."""
    period = _period(problem)
    return min(period, problem["m"]) * ceil_div(problem["m"], period * config["rows"])


class MmaKernel(TemplateKernel):
    name = "mma"
    template = "int4_gemv/mma.cu.j2"
    knobs = (
        Knob("rows", (8, 16, 32, 64), "rows in a block"),
        gemv.K_WARPS,
        gemv.UNROLL,
        gemv.VECTOR,
        gemv.CACHE,
        gemv.PREFETCH,
        gemv.SPLIT,
        gemv.OVERLAP,
    )

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        return gemv.cannot_overlap(target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["rows"] * config["unroll"] * (1 + config["prefetch"]) > 64:
            return "the loads would take too many registers"
        if config["vector"] < 16 and gemv.is_large(problem["m"] * problem["k"], target):
            return "a matrix this large needs loads of whole cache lines"
        if config["rows"] >= 2 * max(problem["m"], 8):
            return "a smaller block holds all the rows"
        return gemv.wasteful(_k_tiles(problem), _row_blocks(problem, config), target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        threads = 32 * gemv.divide(_k_tiles(problem), config).warps
        whole = Launch("int4_gemv", (_row_blocks(problem, config), 1, 1), threads, overlap=bool(config["overlap"]))
        return gemv.schedule(whole, config["rows"], problem["m"], target, config)


class EvenKernel(TemplateKernel):
    """Its many block sizes let the rows divide evenly among the SMs. It has no split-K."""

    name = "even"
    template = "int4_gemv/even.cu.j2"
    knobs = (
        Knob("rows", (8, 12, 16, 20, 24, 28, 32), "rows in a block"),
        _EVEN_K_WARPS,
        Knob("wide", (0, 1), "a miss makes L2 fetch 256 bytes of codes"),
        gemv.OVERLAP,
        Knob("warm", (0, 1), "with overlap, fetch the first k-tiles into L2 before the PDL wait"),
    )

    def warps(self, problem: Problem, config: Config) -> int:
        return gemv.divide(_k_tiles(problem), {**config, "split": 1}).warps

    def warps_per_sm(self, config: Config) -> int:
        """The warps that an SM has registers for. The template gives a thread 64, 96 or 128."""
        return 32 if config["rows"] <= 16 else 20 if config["rows"] <= 28 else 16

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        period = _period(problem)
        if problem["m"] % period:
            return "the matrix ends inside a group"
        if config["rows"] * period > problem["m"]:
            return "too few rows start equally far into a group to fill a block"
        if config["warm"] and not config["overlap"]:
            return "without overlap there is no wait to fetch ahead of"
        return gemv.cannot_overlap(target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        warps = self.warps(problem, config)
        if gemv.at_least(warps, _EVEN_K_WARPS) < config["k_warps"]:
            return "a smaller k_warps gives the same kernel"
        if warps > self.warps_per_sm(config):
            return "the loads would take too many registers"
        if _row_blocks(problem, config) * warps < 8 * target.sms:
            return "there are too few warps to keep the memory busy"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        warps, grid = self.warps(problem, config), (_row_blocks(problem, config), 1, 1)
        launch = Launch("int4_gemv", grid, 32 * warps, warps * _STAGED_X_BYTES, overlap=bool(config["overlap"]))
        return Schedule((launch,))
