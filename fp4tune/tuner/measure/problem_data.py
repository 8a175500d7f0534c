"""One problem's test data on the current GPU, to check and time candidates with."""

import copy
from functools import cached_property
from typing import Any

import torch

from fp4tune.codegen.operands import Signature
from fp4tune.codegen.problem import Problem
from fp4tune.errors import Fp4tuneError
from fp4tune.families import get_family
from fp4tune.integers import ceil_div
from fp4tune.runtime.dispatch import allocator
from fp4tune.runtime.plan import KernelPlan, Plan
from fp4tune.runtime.user_program import UserProgram
from fp4tune.tuner.measure import timing
from fp4tune.user_kernels.contract import Contract
from fp4tune.user_kernels.fitting import accepted, operands


class ProblemData:
    """`arguments` and `expected` are those of the first timed call. `copies` holds the inputs to cycle through."""

    def __init__(
        self, problem: Problem, seed: int = 0, device: torch.device | None = None, contract: Contract | None = None
    ) -> None:
        """With the `contract` of a user's kernel, the calls are those that it accepts."""
        self.problem, self.family, self.contract, self._seed = problem, get_family(problem.family), contract, seed
        device = device or torch.device("cuda", torch.cuda.current_device())
        generator = torch.Generator(device).manual_seed(seed)
        self.calls = list(self.family.timed_calls(problem, self.family.example(problem, generator), generator))
        if contract:
            self.calls = [accepted(problem, contract, call) for call in self.calls]
        self.arguments = self.calls[0]
        self.binding = self.family.bind(self.arguments, None)
        self.out = allocator(self.binding, device)()
        self.expected, *self._later_expected = (self.family.expected(call) for call in self.calls)
        if not all(each.finite_in(self.out.dtype) for each in (self.expected, *self._later_expected)):
            raise Fp4tuneError(f"the test data of {problem} overflows its result, so it could verify nothing")
        self._restricted: ProblemData | None = None
        self._packer: UserProgram | None = None  # whose packed weights the copies hold
        if not contract:
            self._rotate(self.family.signature(problem), [call.inputs for call in self.calls])
        else:
            self._operands = [operands(problem, contract, call) for call in self.calls]
            if not contract.packed:
                self._rotate_own(contract.signature, {})

    def _rotate(self, signature: Signature, calls: list[tuple[Any, ...]]) -> None:
        cold = {i: t for i, t in enumerate(calls[0]) if signature.inputs[i].cold and t is not None}
        # Only bytes that are read push others out of the L2, and calls may read a small part of the cold operands.
        held_bytes = sum(signature.inputs[i].nbytes or t.nbytes for i, t in cold.items())
        cold_bytes = min(held_bytes, self.family.bytes_read(self.problem, self.calls))
        needed = timing.quantized_copies_needed(cold_bytes, len(calls) * self.family.flops(self.problem), held_bytes)
        self._weight_copies = min(needed, ceil_div(timing.MOST_COPIES, len(calls)))
        self.cold_l2 = timing.l2_is_cold(cold_bytes, self._weight_copies)
        more = self._weight_copies - 1
        clones = {i: timing.clones(t, more) for i, t in cold.items()} if more else {}
        weights = [cold] + [{i: each[number] for i, each in clones.items()} for number in range(more)]
        self.copies: list[tuple[Any, ...]] = [
            tuple(own.get(i, t) for i, t in enumerate(inputs)) for inputs in calls for own in weights
        ]

    def _rotate_own(self, signature: Signature, packed: dict[str, torch.Tensor]) -> None:
        self._rotate(signature, [tuple((each | packed)[x.name] for x in signature.inputs) for each in self._operands])

    def fitted(self, plan: Plan) -> "ProblemData":
        """The data that a plan can run on. That is this, unless a user's kernel has limits or operands of its own."""
        program = plan.program if isinstance(plan, KernelPlan) else None
        if self.contract or not isinstance(program, UserProgram):
            return self
        if not (contract := program.contract).absent and not contract.unserved:
            return self
        if not self._restricted or self._restricted.contract != contract:
            self._restricted = ProblemData(self.problem, self._seed, self.out.device, contract)
        if contract.packed and self._restricted._packer is not program:
            # The layout may depend on the config, and the graphs of earlier ones keep their own copies.
            data = self._restricted = copy.copy(self._restricted)
            packed = {name: self.out.new_empty(size, dtype=torch.uint8) for name, size in program.packed_bytes.items()}
            program.pack(data._operands[0] | packed)
            data._packer, data.copies = program, []
            data._rotate_own(contract.signature, packed)
        return self._restricted

    def run(self, plan: Plan, index: int = 0) -> None:
        """One call, on one of the copies. The plan must be one that this data is fitted to."""
        plan(self.copies[index], self.out, self.binding.integers, self.calls[index // self._weight_copies].factors)

    def mismatch(self, plan: Plan) -> str | None:
        """How a candidate's result is wrong, or None if it is right on every call and a second run repeats it."""
        if (data := self.fitted(plan)) is not self:
            return data.mismatch(plan)
        for number, expected in enumerate((self.expected, *self._later_expected)):
            self.out.fill_(float("nan"))  # so that an earlier result cannot stand in for an unwritten one
            self.run(plan, number * self._weight_copies)
            if reason := expected.mismatch(self.out):
                return reason
            if number == 0:
                first = self.out.clone()
        self.out.fill_(float("nan"))
        self.run(plan, self._weight_copies - 1)  # the first call again, on the last copy of the weights
        return None if torch.equal(first, self.out) else "two runs gave different results"

    def replay(self, plan: Plan) -> timing.Replay:
        if (data := self.fitted(plan)) is not self:
            return data.replay(plan)
        launches = timing.launches_needed(self.family.flops(self.problem), self.floor_bytes)
        return timing.Replay(lambda index: self.run(plan, index), len(self.copies), launches)

    @cached_property
    def floor_bytes(self) -> int:
        """What a timed call reads, on average."""
        return sum(self.family.bytes_read(self.problem, [call]) for call in self.calls) // len(self.calls)

    def floor(self) -> timing.Replay:
        return timing.read_floor(self.floor_bytes)
