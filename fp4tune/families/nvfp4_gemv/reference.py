"""Random operands for the NVFP4 GEMV, and its result in float64."""

from __future__ import annotations

from fp4tune.accuracy import Expected, product
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families import nvfp4_operands as nvfp4
from fp4tune.lazy_torch import torch


def example(problem: Problem, generator: torch.Generator) -> Arguments:
    m, k, l = problem["m"], problem["k"], problem["l"]
    (a, sfa), (b, sfb) = nvfp4.random(generator, m, k, l), nvfp4.random(generator, 1, k, l)
    return Arguments((a, b, sfa, sfb, None), (0.75 / k**0.25,))


def expected(arguments: Arguments) -> Expected:
    a, b, sfa, sfb, alpha = arguments.inputs
    result = product(nvfp4.values(b, sfb, slice(1)), len(a), lambda rows: nvfp4.values(a, sfa, rows))
    result = result.scaled(nvfp4.alpha_value(arguments.factors[0], alpha))
    return result.map(lambda tensor: tensor.transpose(0, -1))
