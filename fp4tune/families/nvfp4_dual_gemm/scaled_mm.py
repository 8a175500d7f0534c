"""The NVFP4 dual GEMM on Blackwell's own FP4 tensor cores, through torch."""

from fp4tune.codegen.kernel import Config, LibraryKernel
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import nvfp4_operands as nvfp4
from fp4tune.lazy_torch import Tensor, torch


class DualGemmScaledMm(LibraryKernel):
    name = "scaled_mm"

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if not target.has("fp4_mma"):
            return f"{target.arch} has no FP4 tensor cores"
        if problem["k"] % 32 or problem["n"] % 16:
            return "torch._scaled_mm needs k % 32 == 0 and n % 16 == 0"
        return None

    def run(self, problem: Problem, arguments: Arguments, out: Tensor) -> None:
        from fp4tune.formats.swizzle import swizzle_scales

        def operand(codes: Tensor, scales: Tensor, batch: int) -> tuple[Tensor, Tensor]:
            matrix = (torch.atleast_3d(tensor.view(torch.uint8))[..., batch] for tensor in (codes, scales))
            codes, scales = nvfp4.with_unsigned_scales(*matrix)
            return codes.view(torch.float4_e2m1fn_x2), swizzle_scales(scales)

        inputs = arguments.inputs
        alphas = [nvfp4.alpha_value(*pair) for pair in zip(arguments.factors, inputs[6:], strict=True)]
        for i in range(problem["l"]):
            (a, sfa), *weights = (operand(*pair, i) for pair in zip(inputs[:3], inputs[3:6], strict=True))
            gate, up = (
                torch._scaled_mm(a, b.T, sfa, sfb, out_dtype=torch.float32).mul_(alpha)
                for (b, sfb), alpha in zip(weights, alphas, strict=True)
            )
            torch.mul(torch.nn.functional.silu(gate, inplace=True), up, out=torch.atleast_3d(out)[..., i])
