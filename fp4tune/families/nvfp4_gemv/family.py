"""An NVFP4 matrix times an NVFP4 vector."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING

from fp4tune.checks import output_strides
from fp4tune.codegen.family import Family
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv
from fp4tune.families import nvfp4_operands as nvfp4
from fp4tune.formats.layout import require_whole_blocks
from fp4tune.integers import ceil_div

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fp4tune.codegen.accuracy import Expected
    from fp4tune.codegen.rivals import Matmul

ROWS = Knob("rows", (1, 2, 4, 8), "rows that a warp multiplies by each piece of the vector")


def _pieces(problem: Problem, config: Config) -> int:
    """Loads by a whole warp in one row."""
    return ceil_div(problem["k"] // 2, 32 * config["vector"])


def _row_blocks(problem: Problem, config: Config) -> int:
    return problem["l"] * ceil_div(problem["m"], config["rows"] * config["row_warps"])


class DotKernel(TemplateKernel):
    name = "dot"
    template = "nvfp4_gemv/dot.cu.j2"
    knobs = (
        ROWS,
        Knob("row_warps", (1, 2, 4), "groups of those rows in a block"),
        gemv.K_WARPS,
        gemv.UNROLL,
        gemv.VECTOR,
        gemv.CACHE,
        gemv.PREFETCH,
        gemv.SPLIT,
        Knob("decode", ("table", "hardware"), "byte tables and dp4a, or Blackwell's E2M1 conversion"),
    )

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["decode"] == "hardware" and not target.has("cvt_e2m1"):
            return f"{target.arch} has no E2M1 conversion"
        if problem["k"] % (2 * config["vector"]):
            return f"rows of {problem['k'] // 2} bytes are not aligned for {config['vector']}-byte loads"
        if config["rows"] > problem["m"]:
            return "the matrix has fewer rows than a warp takes"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        in_flight = config["rows"] * config["unroll"] * config["vector"]
        if in_flight * (1 + config["prefetch"]) > 128:
            return "the loads would take too many registers"
        if gemv.is_large(problem["m"] * problem["k"] * problem["l"], target):
            if in_flight < 32:
                return "too few bytes are in flight for a matrix this large"
            if config["vector"] == 4 and problem["k"] > 512:
                return "each scale would be loaded twice"
        if config["row_warps"] > 1 and config["row_warps"] * config["k_warps"] > 4:
            return "the block is large enough without more rows"
        return gemv.wasteful(_pieces(problem, config), _row_blocks(problem, config), target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        threads = 32 * gemv.divide(_pieces(problem, config), config).warps * config["row_warps"]
        whole = Launch("nvfp4_gemv", (_row_blocks(problem, config), 1, 1), threads)
        return gemv.schedule(whole, config["rows"] * config["row_warps"], problem["m"] * problem["l"], target, config)


class Nvfp4Gemv(Family):
    name = "nvfp4-gemv"
    summary = "out = alpha * a b, for an NVFP4 matrix a and an NVFP4 vector b, in fp16"
    dimensions = MappingProxyType({"m": None, "k": None, "l": 1})
    kernels = (DotKernel(),)

    def validate(self, problem: Problem) -> Problem:
        require_whole_blocks(problem["k"])
        return problem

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

    def default(self, problem: Problem, target: Target) -> Config:
        m, k, l = problem["m"], problem["k"], problem["l"]
        vector = min(8 if k % 32 else 16, gemv.at_least(k / 64, gemv.VECTOR))
        pieces, for_each_sm = ceil_div(k // 2, 32 * vector), m * l / target.sms
        loads = for_each_sm * pieces  # by a warp, on each SM
        rows = gemv.at_most(min(m, loads / 18, 8 if vector < 16 and pieces <= 2 and loads > 128 else 4), ROWS)
        # A block that reads whole rows at once waits for memory only once, and suits it best.
        k_warps = 1 if pieces <= 4 and loads > 256 else gemv.at_least(pieces, gemv.K_WARPS)
        if k > 16384:  # then all blocks should run at once, in about 32 warps on each SM
            k_warps = gemv.at_most(max(2, 32 * rows / for_each_sm), gemv.K_WARPS)
        elif k_warps > 4 and 40 < loads / rows < 60:  # a few blocks would be left for a second wave
            k_warps //= 2
        split = gemv.at_most(min(2 * rows / for_each_sm, pieces / 8), gemv.SPLIT)
        return {
            "kernel": "dot",
            "rows": rows,
            "row_warps": 1 if k_warps > 1 else 2 if m * l < 1 << 24 else 4,
            "k_warps": k_warps,
            "unroll": 1,
            "vector": vector,
            "cache": "bypass",
            "prefetch": int(pieces > k_warps * split and for_each_sm * k_warps * split <= 17 * rows),
            "split": split,
            "decode": "table",
        }

    def flops(self, problem: Problem) -> int:
        return 2 * problem["m"] * problem["k"] * problem["l"]

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        import torch

        a_codes, b_codes, sfa, sfb, alpha = arguments.inputs
        a, b = nvfp4.check("a", a_codes, sfa), nvfp4.check("b", b_codes, sfb, first_row_only=True)
        b.require_like(a, "k", "l")
        nvfp4.check_alpha("alpha", alpha)
        shape = (a.rows, 1, a.l)[: 2 + a.batched]
        strides = output_strides(out, shape, (1, 1, a.rows)[: len(shape)], "float16")
        integers = (a.code_stride, b.code_stride, a.scale_stride, b.scale_stride, strides[0], strides[-1])
        return Binding(self.problem((a.rows, a.k, a.l)) if a.rows else None, integers, shape, strides, torch.float16)

    def matmuls(self, problem: Problem, example: Arguments) -> list[Matmul]:
        from fp4tune.families.nvfp4_matmuls import matmuls

        a, b, sfa, sfb = example.inputs[:4]
        return matmuls((b, sfb), [(a, sfa)])

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        m, k, l = problem["m"], problem["k"], problem["l"]
        (a, sfa), (b, sfb) = nvfp4.random(generator, m, k, l), nvfp4.random(generator, 1, k, l)
        return Arguments((a, b, sfa, sfb, None), (0.75 / k**0.25,))

    def expected(self, arguments: Arguments) -> Expected:
        from fp4tune.codegen.accuracy import product

        a, b, sfa, sfb, alpha = arguments.inputs
        result = product(nvfp4.values(b, sfb, slice(1)), len(a), lambda rows: nvfp4.values(a, sfa, rows))
        result = result.scaled(nvfp4.alpha_value(arguments.factors[0], alpha))
        return result.map(lambda tensor: tensor.transpose(0, -1))
