"""One problem's test data on the current GPU, to check and time candidates with."""

from typing import Any

import torch

from fp4tune.codegen.problem import Problem
from fp4tune.errors import Fp4tuneError
from fp4tune.families import get_family
from fp4tune.runtime.dispatch import allocator
from fp4tune.runtime.plan import Plan
from fp4tune.tuner.measure import timing


class ProblemData:
    def __init__(self, problem: Problem, seed: int = 0) -> None:
        self.problem, self.family = problem, get_family(problem.family)
        device = torch.device("cuda", torch.cuda.current_device())
        self.arguments = self.family.example(problem, torch.Generator(device).manual_seed(seed))
        self.binding = self.family.bind(self.arguments, None)
        self.out = allocator(self.binding, device)()
        self.expected = self.family.expected(self.arguments)
        if not self.expected.finite_in(self.out.dtype):
            raise Fp4tuneError(f"the test data of {problem} overflows its result, so it could verify nothing")

        operands = self.family.signature(problem).inputs
        cold_bytes = sum(operand.nbytes for operand in operands if operand.cold)
        self.cold_l2 = timing.l2_is_cold(cold_bytes)
        self.copies: list[tuple[Any, ...]] = [self.arguments.inputs] + [
            tuple(t.clone() if operand.cold else t for operand, t in zip(operands, self.arguments.inputs, strict=True))
            for _ in range(timing.copies_needed(cold_bytes) - 1)
        ]

    def _run(self, plan: Plan, copy: int) -> None:
        plan(self.copies[copy], self.out, self.binding.integers, self.arguments.factors)

    def mismatch(self, plan: Plan) -> str | None:
        """How a candidate's result is wrong, or None if every element is right and a second run repeats it."""
        self.out.fill_(float("nan"))  # so that an earlier candidate's result cannot stand in for an unwritten one
        self._run(plan, 0)
        if reason := self.expected.mismatch(self.out):
            return reason
        first = self.out.clone()
        self.out.fill_(float("nan"))
        self._run(plan, len(self.copies) - 1)
        return None if torch.equal(first, self.out) else "two runs gave different results"

    def replay(self, plan: Plan) -> timing.Replay:
        launches = timing.launches_needed(self.family.flops(self.problem))
        return timing.Replay(lambda copy: self._run(plan, copy), len(self.copies), launches)

    def floor(self) -> timing.Replay:
        return timing.read_floor(self.family.read_bytes(self.problem))
