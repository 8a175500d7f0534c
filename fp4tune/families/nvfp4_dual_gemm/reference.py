"""Random operands for the NVFP4 dual GEMM, and its result in float64."""

from __future__ import annotations

from fp4tune.accuracy import Expected, gated, product
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families import nvfp4_operands as nvfp4
from fp4tune.lazy_torch import torch


def example(problem: Problem, generator: torch.Generator) -> Arguments:
    k, l = problem["k"], problem["l"]
    codes, scales = zip(*(nvfp4.random(generator, problem[rows], k, l) for rows in "mnn"), strict=True)
    return Arguments((*codes, *scales, None, None), (0.75 / k**0.5, -1.25 / k**0.5))


def expected(arguments: Arguments) -> Expected:
    inputs, a = arguments.inputs, nvfp4.values(arguments.inputs[0], arguments.inputs[3])

    def times(i: int) -> Expected:
        result = product(a, len(inputs[i]), lambda rows: nvfp4.values(inputs[i], inputs[3 + i], rows))
        return result.scaled(nvfp4.alpha_value(arguments.factors[i - 1], inputs[5 + i]))

    return gated(times(1), times(2)).map(lambda tensor: tensor.movedim(0, 2) if tensor.dim() == 3 else tensor)
