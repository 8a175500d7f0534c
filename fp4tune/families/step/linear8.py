"""Few tokens in FP8 times an FP8 weight, read where it lies."""

from __future__ import annotations

import math

from fp4tune.accuracy import ACCUMULATION, Expected
from fp4tune.checks import require_contiguous, require_dtype
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.families.packed import DTYPE
from fp4tune.families.step.common import element_of, random_operand, require_like, require_matrix
from fp4tune.families.step.linear16 import Linear16, Linear16Mma, affine
from fp4tune.formats.nibbles import random_normal
from fp4tune.lazy_torch import Tensor, torch


class Linear8(Linear16):
    name = "linear8"
    summary = "out = (x_scale x) (weight_scale weight)^T + bias, for few tokens and a row-major FP8 weight"
    options = (DTYPE,)
    kernels = (Linear16Mma(element_bytes=1),)
    vector = 16

    def signature(self, problem: Problem) -> Signature:
        (m, n, k), element = problem.sizes, element_of(problem)
        inputs = (
            Operand("x", "u8", "[tokens][K], E4M3", m * k, 16, copied=True),
            Operand("weight", "u8", "[N][K], E4M3", n * k, 16, cold=True),
            Operand("x_scale", "float", "[tokens], x_scale_stride apart, which is 0 if all have one scale", 4 * m, 4),
            Operand("weight_scale", "float", "[N], weight_scale_stride apart, which may be 0 too", 4 * n, 4),
            Operand("bias", element, "[N]; or null", 2 * n, 2, optional=True),
        )
        integers = {"tokens": m, "x_scale_stride": 1, "weight_scale_stride": 1}
        return Signature(inputs, Operand("out", element, "[tokens][N]", 2 * m * n, 2), integers)

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        x, weight, x_scale, weight_scale, bias = arguments.inputs
        if arguments.layout not in DTYPE.values:
            raise TypeError(f"dtype must be {' or '.join(DTYPE.values)}, not {arguments.layout}")
        n, dtype = require_matrix("weight", weight, x, ("float8_e4m3fn",)), getattr(torch, str(arguments.layout))
        require_like("bias", bias, (n,), dtype)
        strides = _stride("x_scale", x_scale, math.prod(x.shape[:-1])), _stride("weight_scale", weight_scale, n)
        return self._binding(x, out, (*x.shape[:-1], n), dtype, {"n": n}, strides, dtype=dtype)

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        m, n, k = problem.sizes
        x, weight = (random_normal(generator, rows, k).mul_(50).clamp_(-448, 448) for rows in (m, n))
        x_scale, weight_scale = (random_normal(generator, rows).div_(4).exp_().div_(50) for rows in (m, n))
        codes = (each.to(torch.float8_e4m3fn) for each in (x, weight))
        inputs = (*codes, x_scale, weight_scale / k**0.5, random_operand(problem, generator, n))
        return Arguments(inputs, (), problem.option("dtype"))

    def expected(self, arguments: Arguments) -> Expected:
        x, weight, x_scale, weight_scale, bias = arguments.inputs
        y, scales = affine(x, weight, None), x_scale.double().view(-1, 1) * weight_scale.double().view(1, -1)
        added = torch.zeros((), device=x.device) if bias is None else bias.double()
        scaled = Expected(y.exact * scales + added, y.slack * scales.abs() + ACCUMULATION * added.abs())
        return scaled.map(lambda tensor: tensor.view(*x.shape[:-1], len(weight)))


def _stride(name: str, scale: Tensor, rows: int) -> int:
    require_dtype(name, scale, "float32")
    require_contiguous(name, scale)
    if scale.numel() != 1 and scale.numel() != rows:
        raise ValueError(f"{name} must hold one number, or one for each of {rows} rows, not {list(scale.shape)}")
    return 0 if scale.numel() == 1 else 1
