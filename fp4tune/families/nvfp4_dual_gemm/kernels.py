"""The kernels of the NVFP4 dual GEMM: their knobs, limits and launches."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from fp4tune.codegen.kernel import Config, Knob, Launch, LibraryKernel, Schedule, TemplateKernel
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import nvfp4_operands as nvfp4
from fp4tune.families import wgmma
from fp4tune.integers import ceil_div, round_up

if TYPE_CHECKING:
    from torch import Tensor


class WgmmaKernel(wgmma.WgmmaKernel):
    template = "nvfp4_dual_gemm/wgmma.cu.j2"
    gated = True
    knobs = (*wgmma.KNOBS, Knob("vector", (8, 16), "bytes of codes in one cp.async"))

    def chunk_bytes(self, problem: Problem, config: Config) -> int:
        return 64 * config["groups"] * (36 * config["unroll"] + 4 * bool(problem["k"] % 64))

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if problem["k"] % (2 * config["vector"]):
            return f"rows of {problem['k'] // 2} bytes are not aligned for {config['vector']}-byte copies"
        return super().illegal(problem, target, config)

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["vector"] == 8 and problem["k"] % 32 == 0:
            return "wider copies are possible"
        return super().wasteful(problem, target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        m, l, k_tiles = problem["m"], problem["l"], problem["k"] // 64
        main = self.launch("dual_gemm", problem, target, config, overlap=k_tiles > 0)
        if main.grid[0] <= target.usable_sms(main.cluster):
            # With PDL, blocks start while `expand` still holds some SMs, and two could land on one of the others.
            # Asking for over half of the shared memory keeps them on an SM each.
            main = replace(main, shared_bytes=max(main.shared_bytes, round_up(target.shared_bytes // 2 + 1, 1024)))
        expand = Launch("expand", (l * ceil_div(m, 32) * ceil_div(k_tiles, 4), 1, 1), 256)
        return Schedule((expand, main), 128 * l * m * k_tiles) if k_tiles else Schedule((main,))


class MmaKernel(TemplateKernel):
    name = "mma"
    template = "nvfp4_dual_gemm/mma.cu.j2"
    knobs = (
        Knob("tokens", (8, 16, 32, 64, 128), "rows of a in a block"),
        Knob("warps", (2, 4, 8), "warps in a block"),
        Knob("tiles", (1, 2, 4), "tiles of 8 columns for each warp"),
        Knob("unroll", (1, 2), "k-tiles of 64 in the body of the main loop"),
    )

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["tokens"] * config["tiles"] > 256:
            return "the accumulators would not fit in registers"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["tokens"] >= 2 * max(8, problem["m"]):
            return "a smaller block holds all the rows"
        if config["tokens"] > 16 * config["warps"]:
            return "too few threads would expand a"
        if config["tokens"] * config["tiles"] < min(problem["m"], 256 if target.has("wgmma") else 64):
            return "the operands would be decoded too many times"
        return None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        columns = ceil_div(problem["n"], 8 * config["tiles"] * config["warps"])
        blocks = problem["l"] * ceil_div(problem["m"], config["tokens"]) * columns
        return Schedule((Launch("dual_gemm", (blocks, 1, 1), 32 * config["warps"]),))


class ScaledMmKernel(LibraryKernel):
    """Blackwell's own FP4 tensor cores, through torch."""

    name = "scaled_mm"

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if not target.has("fp4_mma"):
            return f"{target.arch} has no FP4 tensor cores"
        if problem["k"] % 32 or problem["n"] % 16:
            return "torch._scaled_mm needs k % 32 == 0 and n % 16 == 0"
        return None

    def run(self, problem: Problem, arguments: Arguments, out: Tensor) -> None:
        import torch

        from fp4tune.formats.swizzle import swizzle_scales

        def operand(codes: Tensor, scales: Tensor, batch: int) -> tuple[Tensor, Tensor]:
            matrix = (torch.atleast_3d(tensor.view(torch.uint8))[..., batch] for tensor in (codes, scales))
            codes, scales = nvfp4.with_unsigned_scales(*matrix)
            return codes.view(torch.float4_e2m1fn_x2), swizzle_scales(scales)

        inputs = arguments.inputs
        alphas = [nvfp4.alpha_value(*pair) for pair in zip(arguments.factors, inputs[6:], strict=True)]
        for i in range(problem["l"]):
            (a, sfa), *weights = (
                operand(codes, scales, i) for codes, scales in zip(inputs[:3], inputs[3:6], strict=True)
            )
            gate, up = (
                torch._scaled_mm(a, b.T, sfa, sfb, out_dtype=torch.float32).mul_(alpha)
                for (b, sfb), alpha in zip(weights, alphas, strict=True)
            )
            torch.mul(torch.nn.functional.silu(gate, inplace=True), up, out=torch.atleast_3d(out)[..., i])
