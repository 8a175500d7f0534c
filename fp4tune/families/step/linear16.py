"""Few tokens times a 16-bit weight, read where it lies."""

from __future__ import annotations

import math
from types import MappingProxyType

from fp4tune.accuracy import ACCUMULATION, Expected, product
from fp4tune.codegen.family import Option
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.packed import DTYPE
from fp4tune.families.step.common import StepFamily, element_of, random_operand, require_like, require_matrix, rows
from fp4tune.integers import ceil_div
from fp4tune.lazy_torch import Tensor, torch

BLOCK_TOKENS = 16  # the most; further blocks read the weight again
CONSTANT = Option("constant", ("no", "yes"), "whether the weight may be read while the kernel ahead runs", older="no")


class Linear16Mma(TemplateKernel):
    name = "mma"
    template = "step/plain_linear.cu.j2"
    knobs = (
        Knob("strips", (1, 2, 4), "of 8 rows, in a block"),
        Knob("k_warps", (4, 8, 16), "warps that share k"),
        Knob("unroll", (2, 4, 8), "k-tiles of 64 bytes that a warp loads at once"),
        Knob("warm", (0, 1, 4), "rounds of loads that are brought into L2 before the PDL wait"),
    )

    def __init__(self, element_bytes: int = 2) -> None:
        self.element_bytes = element_bytes

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["warm"] and is_constant(problem):
            return "a constant weight is loaded early, and needs no warming"
        return "warm needs programmatic dependent launch" if config["warm"] and not target.has("pdl") else None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        if config["strips"] * config["unroll"] > 16:
            return "the loads would not fit in the registers"
        round_ = 64 // self.element_bytes * config["k_warps"] * config["unroll"]
        return "a round is longer than the rows" if round_ * max(1, config["warm"]) >= 2 * problem["k"] else None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        return Schedule((product_launch(problem.family, problem["m"], problem["n"], target, config),))


def is_constant(problem: Problem) -> bool:
    return dict(problem.variant).get("constant") == "yes"


def product_launch(function: str, m: int, n: int, target: Target, config: Config) -> Launch:
    blocks = ceil_div(m, BLOCK_TOKENS) * ceil_div(n, 8 * config["strips"])
    sums = 4 * min(m, BLOCK_TOKENS) * 8 * config["strips"] * config["k_warps"]
    return Launch(function, (blocks, 1, 1), 32 * config["k_warps"], sums, overlap=target.has("pdl"))


class Linear16(StepFamily):
    name = "linear16"
    summary = "out = x weight^T + bias, for few tokens and a row-major 16-bit weight"
    dimensions = MappingProxyType({"m": None, "n": None, "k": None})
    options: tuple[Option, ...] = (DTYPE, CONSTANT)
    kernels = (Linear16Mma(),)
    longest_row = math.inf

    def signature(self, problem: Problem) -> Signature:
        (m, n, k), element = problem.sizes, element_of(problem)
        weight = Operand("weight", element, "[N][K]", 2 * n * k, 16, cold=True)
        inputs = (rows(problem, "x"), weight, Operand("bias", element, "[N]; or null", 2 * n, 2, optional=True))
        return Signature(inputs, Operand("out", element, "[tokens][N]", 2 * m * n, 2), {"tokens": m})

    def flops(self, problem: Problem) -> int:
        return 2 * math.prod(problem.sizes)

    def default(self, problem: Problem, target: Target) -> Config:
        """Two strips halve the loads of x, and few rows need more warps each.

        Warming gains where it covers a small weight, or much of each of many short rows. A constant weight gains most
        from blocks so small that some start beside the kernel ahead, and that the SMs hold all at once.
        """
        (m, n, k), element_bytes = problem.sizes, self.kernels[0].element_bytes
        strips, k_warps = 2 if n > (16 if m > 8 else 32) * target.sms else 1, 16 if n <= 16 * target.sms else 8
        is_short = strips == 2 and k * element_bytes <= 2048
        k_warps, unroll = (4, 2) if is_short else (k_warps, 32 // k_warps)
        warm = int(target.has("pdl") and not is_constant(problem) and (is_short or n * k * element_bytes < 1 << 23))
        if is_constant(problem) and strips == 2 and not is_short and m <= 8 and n <= 128 * target.sms:
            k_warps, unroll = 4, 8 if n <= 64 * target.sms else 2
        return {"kernel": "mma", "strips": strips, "k_warps": k_warps, "unroll": unroll, "warm": warm}

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        x, weight, bias = arguments.inputs
        n = require_matrix("weight", weight, x)
        require_like("bias", bias, (n,), x.dtype)
        return self._binding(x, out, (*x.shape[:-1], n), x.dtype, {"n": n}, constant=arguments.layout == "constant")

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        m, n, k = problem.sizes
        x, bias = random_operand(problem, generator, m, k), random_operand(problem, generator, n)
        layout = "constant" if is_constant(problem) else None
        return Arguments((x, random_operand(problem, generator, n, k, size=k**-0.5), bias), (), layout)

    def expected(self, arguments: Arguments) -> Expected:
        x, weight, bias = arguments.inputs
        return affine(x, weight, bias).map(lambda tensor: tensor.view(*x.shape[:-1], len(weight)))


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Expected:
    """x weight^T + bias, as [tokens, n]."""
    y = product(x.reshape(-1, x.shape[-1]).double(), len(weight), lambda part: weight[part].double())
    return y if bias is None else Expected(y.exact + bias, y.slack + ACCUMULATION * bias.double().abs())
