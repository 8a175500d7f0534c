"""The end of an expert layer that has a shared expert: its sigmoid gate, and the sum with the routed experts."""

from __future__ import annotations

from fp4tune.accuracy import ACCUMULATION, Expected
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.step.common import (
    BlockPerToken,
    StepFamily,
    element_of,
    random_operand,
    require_like,
    require_rows,
    rows,
)
from fp4tune.lazy_torch import Tensor, torch


class SharedExpert(StepFamily):
    name = "shared-expert"
    summary = "out = scale * routed + sigmoid(x gate) * shared"
    kernels = (BlockPerToken("shared_expert"),)

    def signature(self, problem: Problem) -> Signature:
        x = rows(problem, "x", "[tokens][K]; or null, for no gate", optional=True)
        gate = Operand("gate", element_of(problem), "[K]; or null, for none", 2 * problem["k"], 16, True, copied=True)
        inputs = (rows(problem, "routed"), rows(problem, "shared"), x, gate)
        return Signature(inputs, rows(problem, "out"), {"tokens": problem["m"]}, ("scale",))

    def flops(self, problem: Problem) -> int:
        return 5 * problem["m"] * problem["k"]

    def default(self, problem: Problem, target: Target) -> Config:
        return BlockPerToken.default(problem)

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        routed, shared, x, gate = arguments.inputs
        require_rows("routed", routed)
        if (x is None) != (gate is None):
            raise ValueError("x and gate go together: pass both or neither")
        require_like("shared", shared, routed.shape, routed.dtype)
        require_like("x", x, routed.shape, routed.dtype)
        k = routed.shape[-1]
        require_like("gate", gate, (1, k) if gate is not None and gate.dim() == 2 else (k,), routed.dtype)
        return self._binding(routed, out, routed.shape, routed.dtype, {})

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        m, k = problem["m"], problem["k"]
        activations = (random_operand(problem, generator, m, k) for _ in range(3))
        return Arguments((*activations, random_operand(problem, generator, k, size=k**-0.5)), (2.5,))

    def expected(self, arguments: Arguments) -> Expected:
        routed, shared, x, gate = (None if each is None else each.double() for each in arguments.inputs)
        assert routed is not None and shared is not None
        routed = routed * arguments.factors[0]
        if x is None or gate is None:
            return Expected(routed + shared, ACCUMULATION * (routed.abs() + shared.abs()))
        terms = x * gate.flatten()
        slack = routed.abs() + shared.abs() * (1 + terms.abs().sum(-1, keepdim=True) / 4)  # no sigmoid is steeper
        return Expected(routed + terms.sum(-1, keepdim=True).sigmoid() * shared, ACCUMULATION * slack)
