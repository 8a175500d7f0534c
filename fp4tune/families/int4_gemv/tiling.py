"""How both kernels of the INT4 GEMV tile a matrix whose groups of scales run on from row to row."""

import math

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.integers import ceil_div

GROUP = 128  # consecutive weights of the flattened matrix that share a scale


def row_k_tiles(problem: Problem) -> int:
    """The most k-tiles that one row touches. A k-tile is two groups."""
    return ceil_div(problem["k"] + GROUP - math.gcd(problem["k"], GROUP), 2 * GROUP)


def row_period(problem: Problem) -> int:
    """Rows that are this far apart start at the same offset into a group."""
    return GROUP // math.gcd(problem["k"], GROUP)


def row_blocks(problem: Problem, config: Config) -> int:
    """The blocks along m. Each takes rows that start at the same offset into a group."""
    period = row_period(problem)
    return min(period, problem["m"]) * ceil_div(problem["m"], period * config["rows"])
