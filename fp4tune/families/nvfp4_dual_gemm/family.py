"""Two NVFP4 matrix products that share their left operand, joined by a SiLU and a product."""

from __future__ import annotations

from types import MappingProxyType

from fp4tune.accuracy import Expected, gated, product
from fp4tune.checks import output_strides, require_count
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.families import nvfp4_operands as nvfp4
from fp4tune.families.nvfp4_dual_gemm.mma import DualGemmMma
from fp4tune.families.nvfp4_dual_gemm.scaled_mm import DualGemmScaledMm
from fp4tune.families.nvfp4_dual_gemm.wgmma import DualGemmWgmma
from fp4tune.lazy_torch import Tensor, torch


class Nvfp4DualGemm(nvfp4.Nvfp4Family):
    name = "nvfp4-dual-gemm"
    summary = "out = silu(alpha1 * a b1^T) * (alpha2 * a b2^T), for NVFP4 a, b1 and b2, in fp16"
    dimensions = MappingProxyType({"m": None, "n": None, "k": None, "l": 1})
    kernels = (DualGemmWgmma(), DualGemmMma(), DualGemmScaledMm())

    def signature(self, problem: Problem) -> Signature:
        m, n, k, l = (problem[name] for name in "mnkl")
        a, sfa = nvfp4.describe("a", "[M]", m, k, l, cold=False)
        (b1, sfb1), (b2, sfb2) = (nvfp4.describe(name, "[N]", n, k, l, cold=True) for name in ("b1", "b2"))
        matrices = (a, b1, b2, sfa, sfb1, sfb2)
        strides = {f"{operand.name}_stride_l": operand.nbytes // l for operand in matrices}
        return Signature(
            (*matrices, nvfp4.describe_alpha("alpha1"), nvfp4.describe_alpha("alpha2")),
            Operand("out", "f16", "[L][M][N]", 2 * m * n * l, 2),
            strides | {"out_stride_m": n, "out_stride_n": 1, "out_stride_l": m * n},
            ("alpha1", "alpha2"),
        )

    def flops(self, problem: Problem) -> int:
        return 4 * problem["m"] * problem["n"] * problem["k"] * problem["l"]

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        inputs = arguments.inputs
        require_count(self.name, "inputs", inputs, ("a", "b1", "b2", "sfa", "sfb1", "sfb2", "alpha1", "alpha2"))
        a, b1, b2 = (nvfp4.check(name, inputs[i], inputs[3 + i]) for i, name in enumerate(("a", "b1", "b2")))
        b1.require_like(a, "k", "l")
        b2.require_like(b1, "rows", "k", "l")
        nvfp4.check_alpha("alpha1", inputs[6])
        nvfp4.check_alpha("alpha2", inputs[7])
        m, n = a.rows, b1.rows
        shape = (m, n, a.l)[: 2 + a.batched]
        strides = output_strides(out, shape, (n, 1, m * n)[: len(shape)], "float16")
        integers = (*(x.code_stride for x in (a, b1, b2)), *(x.scale_stride for x in (a, b1, b2)), *(*strides, 0)[:3])
        return Binding(self.problem((m, n, a.k, a.l)) if m and n else None, integers, shape, strides, torch.float16)

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        k, l = problem["k"], problem["l"]
        codes, scales = zip(*(nvfp4.random(generator, problem[rows], k, l) for rows in "mnn"), strict=True)
        return Arguments((*codes, *scales, None, None), (0.75 / k**0.5, -1.25 / k**0.5))

    def expected(self, arguments: Arguments) -> Expected:
        inputs, a = arguments.inputs, nvfp4.values(arguments.inputs[0], arguments.inputs[3])

        def times(i: int) -> Expected:
            result = product(a, len(inputs[i]), lambda rows: nvfp4.values(inputs[i], inputs[3 + i], rows))
            return result.scaled(nvfp4.alpha_value(arguments.factors[i - 1], inputs[5 + i]))

        return gated(times(1), times(2)).map(lambda tensor: tensor.movedim(0, 2) if tensor.dim() == 3 else tensor)
