"""Random operands for the INT4 GEMV, and its result in float64."""

from __future__ import annotations

from fp4tune.accuracy import Expected, product
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.formats.nibbles import random_bytes, random_normal, random_uniform, unpack_nibbles
from fp4tune.integers import ceil_div
from fp4tune.lazy_torch import Tensor, torch

GROUP = 128  # consecutive weights of the flattened matrix that share a scale


def example(problem: Problem, generator: torch.Generator) -> Arguments:
    m, k = problem["m"], problem["k"]
    weights = random_bytes(generator, m, k // 2).view(torch.int32)
    scales = random_uniform(generator, ceil_div(m * k, GROUP)) / k**0.25
    return Arguments((weights, scales, random_normal(generator, k).to(getattr(torch, problem.option("dtype")))))


def expected(arguments: Arguments) -> Expected:
    weights, scales, x = arguments.inputs
    m, words = weights.shape

    def decode(rows: slice) -> Tensor:
        codes = (unpack_nibbles(weights[rows]) ^ 8).double() - 8
        groups = torch.arange(rows.start * words, rows.stop * words, device=x.device) // (GROUP // 8)
        return (codes.view(-1, 8) * scales.flatten()[groups, None].double()).view(-1, 8 * words)

    return product(x.double()[None], m, decode).map(lambda tensor: tensor[0])
