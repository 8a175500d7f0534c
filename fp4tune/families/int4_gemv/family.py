"""A signed INT4 matrix, scaled in groups that run on from row to row, times a floating-point vector."""

from __future__ import annotations

from types import MappingProxyType

from fp4tune.accuracy import Expected, product
from fp4tune.checks import dtype_name, output_strides, require_contiguous, require_dtype, require_shape
from fp4tune.codegen.family import Family, Option
from fp4tune.codegen.operands import ELEMENTS, Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.families.int4_gemv.even import Int4GemvEven
from fp4tune.families.int4_gemv.mma import Int4GemvMma
from fp4tune.families.int4_gemv.tiling import GROUP
from fp4tune.formats.nibbles import random_bytes, random_normal, random_uniform, unpack_nibbles
from fp4tune.integers import ceil_div
from fp4tune.lazy_torch import Tensor, torch

DTYPE = Option("dtype", ("float32", "float16", "bfloat16"), "the type of the vector and of the result")


class Int4Gemv(Family):
    name = "int4-gemv"
    summary = "out = weights x, for a signed INT4 matrix with a float32 scale for each 128 elements"
    dimensions = MappingProxyType({"m": None, "k": None})
    options = (DTYPE,)
    kernels = (Int4GemvMma(), Int4GemvEven())

    def validate(self, problem: Problem) -> Problem:
        if problem["k"] % 8:
            raise ValueError(f"k must be a multiple of 8, the INT4 codes in a word, not {problem['k']}")
        return problem

    def signature(self, problem: Problem) -> Signature:
        m, k, (element, size) = problem["m"], problem["k"], ELEMENTS[problem.option("dtype")]
        scales_doc = "one for each 128 consecutive elements of the flattened matrix"
        return Signature(
            (
                Operand(
                    "weights", "u32", "[M][K / 8] two's-complement nibbles, lowest first", m * k // 2, 16, cold=True
                ),
                Operand("scales", "float", scales_doc, 4 * ceil_div(m * k, GROUP), 4, cold=True),
                Operand("x", element, "[K]", size * k, 16),
            ),
            Operand("out", element, "[M]", size * m, size),
            {"out_stride": 1},
        )

    def flops(self, problem: Problem) -> int:
        return 2 * problem["m"] * problem["k"]

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        weights, scales, x = arguments.inputs
        require_dtype("weights", weights, "int32", "uint32")
        require_dtype("scales", scales, "float32")
        require_dtype("x", x, *DTYPE.values)
        if weights.dim() != 2 or not weights.shape[1]:
            raise ValueError(f"weights must have shape [m, k/8], not {list(weights.shape)}")
        m, k, dtype = weights.shape[0], 8 * weights.shape[1], dtype_name(x.dtype)
        require_shape("x", x, (k,), "to match weights")
        if scales.numel() != (groups := ceil_div(m * k, GROUP)):
            raise ValueError(f"scales must have {groups} elements, one for each 128 weights, not {scales.numel()}")
        for name, tensor in zip(("weights", "scales", "x"), arguments.inputs, strict=True):
            require_contiguous(name, tensor)
        strides = output_strides(out, (m,), (1,), dtype)
        return Binding(self.problem((m, k), dtype=dtype) if m else None, strides, (m,), strides, x.dtype)

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        m, k = problem["m"], problem["k"]
        weights = random_bytes(generator, m, k // 2).view(torch.int32)
        scales = random_uniform(generator, ceil_div(m * k, GROUP)) / k**0.25
        return Arguments((weights, scales, random_normal(generator, k).to(getattr(torch, problem.option("dtype")))))

    def expected(self, arguments: Arguments) -> Expected:
        weights, scales, x = arguments.inputs
        m, words = weights.shape

        def decode(rows: slice) -> Tensor:
            codes = (unpack_nibbles(weights[rows]) ^ 8).double() - 8
            groups = torch.arange(rows.start * words, rows.stop * words, device=x.device) // (GROUP // 8)
            return (codes.view(-1, 8) * scales.flatten()[groups, None].double()).view(-1, 8 * words)

        return product(x.double()[None], m, decode).map(lambda tensor: tensor[0])
