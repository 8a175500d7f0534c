"""A signed INT4 matrix, scaled in groups that run on from row to row, times a floating-point vector."""

from __future__ import annotations

import math
from types import MappingProxyType
from typing import TYPE_CHECKING

from fp4tune.checks import dtype_name, output_strides, require_contiguous, require_dtype, require_shape
from fp4tune.codegen.family import Family, Option
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.operands import ELEMENTS, Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import gemv
from fp4tune.integers import ceil_div

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fp4tune.codegen.accuracy import Expected
    from fp4tune.codegen.rivals import Matmul

GROUP = 128
DTYPE = Option("dtype", ("float32", "float16", "bfloat16"), "of the vector and the result")


def _pieces(problem: Problem) -> int:
    """The most pairs of groups that one row touches."""
    return ceil_div(problem["k"] + GROUP - math.gcd(problem["k"], GROUP), 2 * GROUP)


def _row_blocks(problem: Problem, config: Config) -> int:
    """A block takes rows that start equally far into a group."""
    period = GROUP // math.gcd(problem["k"], GROUP)
    return min(period, problem["m"]) * ceil_div(problem["m"], period * config["rows"])


class MmaKernel(TemplateKernel):
    name = "mma"
    template = "int4_gemv/mma.cu.j2"
    knobs = (
        Knob("rows", (8, 16, 32, 64), "rows in a block"),
        gemv.K_WARPS,
        gemv.UNROLL,
        gemv.VECTOR,
        gemv.CACHE,
        gemv.PREFETCH,
        gemv.SPLIT,
    )

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["rows"] * config["unroll"] * (1 + config["prefetch"]) > 64:
            return "the loads would take too many registers"
        if config["vector"] < 16 and gemv.is_large(problem["m"] * problem["k"], target):
            return "a matrix this large needs loads of whole cache lines"
        if config["rows"] >= 2 * max(problem["m"], 8):
            return "a smaller block holds all the rows"
        return gemv.wasteful(_pieces(problem), _row_blocks(problem, config), target, config)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        threads = 32 * gemv.divide(_pieces(problem), config).warps
        whole = Launch("int4_gemv", (_row_blocks(problem, config), 1, 1), threads)
        return gemv.schedule(whole, config["rows"], problem["m"], target, config)


class Int4Gemv(Family):
    name = "int4-gemv"
    summary = "out = weights x, for a signed INT4 matrix with a float32 scale for each 128 elements"
    dimensions = MappingProxyType({"m": None, "k": None})
    options = (DTYPE,)
    kernels = (MmaKernel(),)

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

    def default(self, problem: Problem, target: Target) -> Config:
        """A small matrix is loaded by many light warps. In a large one, all blocks run at once and stream."""
        pieces, for_each_sm = _pieces(problem), problem["m"] / target.sms
        small = for_each_sm < 16 or (for_each_sm < 40 and for_each_sm * pieces < 512)
        # Long rows that start inside a group are read faster by blocks of few rows, with no prefetch.
        askew = problem["k"] % GROUP > 0 and pieces > 28 and for_each_sm < 64
        rows = 32 if pieces <= 2 and for_each_sm > 400 else 8 if small or askew else 16
        waves = _row_blocks(problem, {"rows": rows}) / target.sms
        k_warps = gemv.at_least(pieces, gemv.K_WARPS)
        if pieces > 6:
            warps = (24 if small else 32) if askew else 48 if small else 16  # on each SM
            k_warps = min(k_warps, gemv.at_most(max(2, warps / waves), gemv.K_WARPS))
        split = gemv.at_most(min(1.5 / waves, pieces / 6, max(gemv.LARGEST_CLUSTER, pieces / 32)), gemv.SPLIT)
        turns = pieces / (k_warps * split)
        prefetch = turns > (3 if waves * split > 0.1 else 1) if small else turns > 1 and not askew
        return {
            "kernel": "mma",
            "rows": rows,
            "k_warps": k_warps,
            "unroll": 1,
            "vector": 16,
            "cache": "wide",
            "prefetch": int(prefetch),
            "split": split,
        }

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

    def matmuls(self, problem: Problem, example: Arguments) -> list[Matmul]:
        from fp4tune.families.int4_gemv.matmuls import matmul

        return [matmul(example, GROUP)]

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        import torch

        from fp4tune.formats.nibbles import random_bytes, random_normal, random_uniform

        m, k = problem["m"], problem["k"]
        weights = random_bytes(generator, m, k // 2).view(torch.int32)
        scales = random_uniform(generator, ceil_div(m * k, GROUP)) / k**0.25
        return Arguments((weights, scales, random_normal(generator, k).to(getattr(torch, problem.option("dtype")))))

    def expected(self, arguments: Arguments) -> Expected:
        import torch

        from fp4tune.codegen.accuracy import product
        from fp4tune.formats.nibbles import unpack_nibbles

        weights, scales, x = arguments.inputs
        m, words = weights.shape

        def decode(rows: slice) -> Tensor:
            codes = (unpack_nibbles(weights[rows]) ^ 8).double() - 8
            groups = torch.arange(rows.start * words, rows.stop * words, device=x.device) // (GROUP // 8)
            return (codes.view(-1, 8) * scales.flatten()[groups, None].double()).view(-1, 8 * words)

        return product(x.double()[None], m, decode).map(lambda tensor: tensor[0])
