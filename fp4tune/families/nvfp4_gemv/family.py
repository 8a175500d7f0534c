"""An NVFP4 matrix times an NVFP4 vector."""

from __future__ import annotations

from types import MappingProxyType

from fp4tune.accuracy import Expected, product
from fp4tune.checks import output_strides
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.families import nvfp4_operands as nvfp4
from fp4tune.families.nvfp4_gemv.dot import Nvfp4GemvDot
from fp4tune.lazy_torch import Tensor, torch


class Nvfp4Gemv(nvfp4.Nvfp4Family):
    name = "nvfp4-gemv"
    summary = "out = alpha * a b, for an NVFP4 matrix a and an NVFP4 vector b, in fp16"
    dimensions = MappingProxyType({"m": None, "k": None, "l": 1})
    kernels = (Nvfp4GemvDot(),)

    def signature(self, problem: Problem) -> Signature:
        m, k, l = problem["m"], problem["k"], problem["l"]
        a, sfa = nvfp4.describe("a", "[M]", m, k, l, cold=True)
        b, sfb = nvfp4.describe("b", "", 1, k, l, cold=False)
        strides = {f"{operand.name}_stride_l": operand.nbytes // l for operand in (a, b, sfa, sfb)}
        return Signature(
            (a, b, sfa, sfb, nvfp4.describe_alpha("alpha")),
            Operand("out", "f16", "[L][M]", 2 * m * l, 2),
            strides | {"out_stride_m": 1, "out_stride_l": m},
            ("alpha",),
        )

    def flops(self, problem: Problem) -> int:
        return 2 * problem["m"] * problem["k"] * problem["l"]

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        a_codes, b_codes, sfa, sfb, alpha = arguments.inputs
        a, b = nvfp4.check("a", a_codes, sfa), nvfp4.check("b", b_codes, sfb, first_row_only=True)
        b.require_like(a, "k", "l")
        nvfp4.check_alpha("alpha", alpha)
        shape = (a.rows, 1, a.l)[: 2 + a.batched]
        strides = output_strides(out, shape, (1, 1, a.rows)[: len(shape)], "float16")
        integers = (a.code_stride, b.code_stride, a.scale_stride, b.scale_stride, strides[0], strides[-1])
        return Binding(self.problem((a.rows, a.k, a.l)) if a.rows else None, integers, shape, strides, torch.float16)

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        m, k, l = problem["m"], problem["k"], problem["l"]
        (a, sfa), (b, sfb) = nvfp4.random(generator, m, k, l), nvfp4.random(generator, 1, k, l)
        return Arguments((a, b, sfa, sfb, None), (0.75 / k**0.25,))

    def expected(self, arguments: Arguments) -> Expected:
        a, b, sfa, sfb, alpha = arguments.inputs
        result = product(nvfp4.values(b, sfb, slice(1)), len(a), lambda rows: nvfp4.values(a, sfa, rows))
        result = result.scaled(nvfp4.alpha_value(arguments.factors[0], alpha))
        return result.map(lambda tensor: tensor.transpose(0, -1))
