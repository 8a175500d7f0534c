"""Two NVFP4 matrix products that share their left operand, joined by a SiLU and a product."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from fp4tune.checks import output_strides
from fp4tune.codegen.family import Family
from fp4tune.codegen.kernel import Config, Knob, Launch, LibraryKernel, Schedule, TemplateKernel
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import nvfp4_operands as nvfp4
from fp4tune.families import wgmma
from fp4tune.formats.layout import require_whole_blocks
from fp4tune.integers import ceil_div, round_up

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fp4tune.codegen.accuracy import Expected
    from fp4tune.codegen.rivals import Matmul


class WgmmaKernel(wgmma.WgmmaKernel):
    template = "nvfp4_dual_gemm/wgmma.cu.j2"
    gated = True
    knobs = (*wgmma.KNOBS, Knob("vector", (8, 16), "bytes of codes in one copy"))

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
        m, l, panels = problem["m"], problem["l"], problem["k"] // 64
        main = self.launch("dual_gemm", problem, target, config, overlap=panels > 0)
        if main.grid[0] <= target.usable_sms(main.cluster):
            # Blocks start while `expand` holds some SMs, and would pair up on the others if memory let them.
            main = replace(main, shared_bytes=max(main.shared_bytes, round_up(target.shared_bytes // 2 + 1, 1024)))
        expand = Launch("expand", (l * ceil_div(m, 32) * ceil_div(panels, 4), 1, 1), 256)
        return Schedule((expand, main), 128 * l * m * panels) if panels else Schedule((main,))

    def default(self, problem: Problem, target: Target, **others: int) -> Config:
        config = super().default(problem, target, **others)
        if config["vector"] == 16 or problem["m"] > 64 or problem["k"] < 4096 or problem["n"] < 16 * target.sms:
            return config
        # Narrow copies set the pace, and small blocks, several on each SM, have the most warps to make them.
        config = {**config, "groups": 1, "persistent": 0}
        room = 3 * target.sms / self.tiles(problem, config)
        return config | {"split": 4 if room >= 4 else 2 if room >= 2 else 1}


class MmaKernel(TemplateKernel):
    name = "mma"
    template = "nvfp4_dual_gemm/mma.cu.j2"
    knobs = (
        Knob("tokens", (8, 16, 32, 64, 128), "rows of a in a block"),
        Knob("warps", (2, 4, 8), "warps in a block"),
        Knob("tiles", (1, 2, 4), "tiles of 8 columns for each warp"),
        Knob("unroll", (1, 2), "panels of 64 k in the loop's body"),
    )

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["tokens"] * config["tiles"] > 256:
            return "the sums would not fit in registers"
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

        codes = [torch.atleast_3d(t.view(torch.float4_e2m1fn_x2)) for t in arguments.inputs[:3]]
        scales = [swizzle_scales(torch.atleast_3d(t).movedim(2, 0)) for t in arguments.inputs[3:6]]
        alphas = [nvfp4.alpha_value(*pair) for pair in zip(arguments.factors, arguments.inputs[6:], strict=True)]
        for i in range(problem["l"]):
            a, sfa = codes[0][..., i], scales[0][i]
            gate, up = (
                torch._scaled_mm(a, b[..., i].T, sfa, sfb[i], out_dtype=torch.float32).mul_(alpha)
                for b, sfb, alpha in zip(codes[1:], scales[1:], alphas, strict=True)
            )
            torch.mul(torch.nn.functional.silu(gate, inplace=True), up, out=torch.atleast_3d(out)[..., i])


class Nvfp4DualGemm(Family):
    name = "nvfp4-dual-gemm"
    summary = "out = silu(alpha1 * a b1^T) * (alpha2 * a b2^T), for NVFP4 a, b1 and b2, in fp16"
    dimensions = MappingProxyType({"m": None, "n": None, "k": None, "l": 1})
    _hopper = WgmmaKernel()
    kernels = (_hopper, MmaKernel(), ScaledMmKernel())

    def validate(self, problem: Problem) -> Problem:
        require_whole_blocks(problem["k"])
        return problem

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

    def default(self, problem: Problem, target: Target) -> Config:
        m, k, columns = problem["m"], problem["k"], problem["l"] * problem["n"]
        tiny = k <= 256 and ceil_div(m, 16) * columns <= 16 * target.sms
        if tiny or (k <= 128 and m <= 64 and columns <= 64 * target.sms):
            # Too little work to pay for a second launch.
            return {"kernel": "mma", "tokens": 8 if m <= 8 else 16, "warps": 4, "tiles": 1, "unroll": 2}
        if target.has("wgmma"):
            return self._hopper.default(problem, target, vector=8 if k % 32 else 16)
        tokens = min(128, max(8, 1 << (m - 1).bit_length()))
        full = ceil_div(m, tokens) * columns >= 96 * target.sms
        warps = 8 if full or tokens == 128 else 4
        return {"kernel": "mma", "tokens": tokens, "warps": warps, "tiles": 2 if full else 1, "unroll": 1}

    def flops(self, problem: Problem) -> int:
        return 4 * problem["m"] * problem["n"] * problem["k"] * problem["l"]

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        import torch

        inputs = arguments.inputs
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

    def matmuls(self, problem: Problem, example: Arguments) -> list[Matmul]:
        from fp4tune.families.nvfp4_matmuls import matmuls

        a, b1, b2, sfa, sfb1, sfb2 = example.inputs[:6]
        return matmuls((a, sfa), [(b1, sfb1), (b2, sfb2)])

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        k, l = problem["k"], problem["l"]
        codes, scales = zip(*(nvfp4.random(generator, problem[rows], k, l) for rows in "mnn"), strict=True)
        return Arguments((*codes, *scales, None, None), (0.75 / k**0.5, -1.25 / k**0.5))

    def expected(self, arguments: Arguments) -> Expected:
        from fp4tune.codegen.accuracy import gated, product

        inputs, a = arguments.inputs, nvfp4.values(arguments.inputs[0], arguments.inputs[3])

        def times(i: int) -> Expected:
            result = product(a, len(inputs[i]), lambda rows: nvfp4.values(inputs[i], inputs[3 + i], rows))
            return result.scaled(nvfp4.alpha_value(arguments.factors[i - 1], inputs[5 + i]))

        return gated(times(1), times(2)).map(lambda tensor: tensor.movedim(0, 2) if tensor.dim() == 3 else tensor)
