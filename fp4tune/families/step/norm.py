"""RMSNorm, with or without the residual add before it."""

from __future__ import annotations

from fp4tune.accuracy import ACCUMULATION, Expected
from fp4tune.checks import require_dtype
from fp4tune.codegen.family import Option
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.packed import DTYPE
from fp4tune.families.step.common import (
    BlockPerToken,
    StepFamily,
    element_of,
    random_operand,
    require_like,
    require_rows,
    rows,
    unused,
)
from fp4tune.lazy_torch import Tensor, torch

NORM = Option("norm", ("plain", "gemma", "float32"), "the weight w: applied after a rounding, as 1 + w, or in float32")


class RmsNorm(StepFamily):
    name = "rms-norm"
    summary = "out = rms_norm(x + residual) * weight, and that sum"
    options = (DTYPE, NORM, Option("residual", ("yes", "no"), "whether one is added first"))
    kernels = (BlockPerToken("rms_norm"),)

    def signature(self, problem: Problem) -> Signature:
        adds = problem.option("residual") == "yes"
        residual = rows(problem, "residual") if adds else unused("residual", element_of(problem))
        doc = "[2][tokens][K]: the norm, and then x + residual" if adds else "[tokens][K]"
        out = Operand("out", residual.element, doc, 2 * (1 + adds) * problem["m"] * problem["k"], 16)
        inputs = (rows(problem, "x"), norm_weight(problem, "weight"), residual)
        return Signature(inputs, out, {"tokens": problem["m"]}, ("eps",))

    def flops(self, problem: Problem) -> int:
        return 4 * problem["m"] * problem["k"]

    def default(self, problem: Problem, target: Target) -> Config:
        return BlockPerToken.default(problem)

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        x, weight, residual = arguments.inputs
        norm = bind_norm(x, residual, "weight", weight, gemma=arguments.layout == "gemma")
        shape = x.shape if residual is None else (2, *x.shape)
        return self._binding(x, out, shape, x.dtype, {}, norm=norm, residual=residual is not None)

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        x, residual = (random_operand(problem, generator, problem["m"], problem["k"]) for _ in range(2))
        inputs = (x, random_norm_weight(problem, generator), residual if problem.option("residual") == "yes" else None)
        return Arguments(inputs, (0.125,), problem.option("norm"))

    def expected(self, arguments: Arguments, *, rounds: bool = False) -> Expected:
        x, weight, residual = arguments.inputs
        return normalized(x, residual, weight, arguments.factors[0], gemma=arguments.layout == "gemma", rounds=rounds)

    def reference(self, arguments: Arguments) -> Tensor:
        return self.expected(arguments, rounds=True).exact


def norm_weight(problem: Problem, name: str) -> Operand:
    element, size = ("float", 4) if problem.option("norm") == "float32" else (element_of(problem), 2)
    return Operand(name, element, "[K]", size * problem["k"], 16, copied=True)


def random_norm_weight(problem: Problem, generator: torch.Generator) -> Tensor:
    weight = random_operand(problem, generator, problem["k"])
    return weight.float() / 3 if problem.option("norm") == "float32" else weight


def bind_norm(x: Tensor, residual: Tensor | None, name: str, weight: Tensor, *, gemma: bool) -> str:
    """Check a norm's operands, and give its value of the option `norm`."""
    require_rows("x", x)
    require_like("residual", residual, x.shape, x.dtype)
    require_dtype(name, weight, *DTYPE.values, "float32")
    require_like(name, weight, x.shape[-1:], x.dtype, *([] if gemma else [torch.float32]))
    return "gemma" if gemma else "float32" if weight.dtype == torch.float32 else "plain"


def normalized(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *, gemma: bool, rounds: bool
) -> Expected:
    """The norm, stacked on the sum if there is a residual. With `rounds`, a plain norm rounds where the kernel does."""
    total = x.double() if residual is None else x.double() + residual
    unit, gain = total * (total.square().mean(-1, keepdim=True) + eps).rsqrt(), weight.double() + gemma
    exact = (unit.to(weight.dtype) if rounds and not gemma else unit) * gain
    # The bound of a rounded result has room for a second rounding, unless that one is of a subnormal number.
    info = torch.finfo(x.dtype)
    slack = ACCUMULATION * exact.abs() + info.smallest_normal * info.eps * gain.abs()
    if residual is None:
        return Expected(exact, slack)
    return Expected(torch.stack((exact, total)), torch.stack((slack, torch.zeros_like(slack))))
