"""Launching a user's kernel, whose functions have ordinary parameters, and only for calls like those it passed."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import and_, itemgetter

import torch

from fp4tune.codegen.compile import entry_names
from fp4tune.codegen.kernel import Schedule
from fp4tune.codegen.operands import Signature
from fp4tune.codegen.problem import Problem
from fp4tune.runtime.devices import checked
from fp4tune.runtime.program import Program, current_stream, launch_buffer
from fp4tune.user_kernels.declarations import UserLaunch
from fp4tune.user_kernels.kernel import alignment_of

Launcher = Callable[[Sequence[int], tuple[int, ...], tuple[float, ...]], None]


class UserProgram(Program):
    """Its launches are given the strides of dense operands, whatever those of a call are."""

    def __init__(self, cubin: bytes, schedule: Schedule, signature: Signature, device: int) -> None:
        launches = [launch for launch in schedule.launches if isinstance(launch, UserLaunch)]
        linked = (replace(launch, function=name) for launch, name in zip(launches, entry_names(cubin), strict=True))
        super().__init__(cubin, replace(schedule, launches=tuple(linked)), signature, device)
        pointers = [*(each.name for each in signature.inputs), signature.output.name, "workspace"]
        self._numbers = tuple({each for launch in launches for each in launch.arguments if isinstance(each, int)})
        values = [*pointers, *signature.factors, *self._numbers]
        forms = dict.fromkeys(pointers, "Q") | dict.fromkeys(signature.factors, "f4x")
        self._steps = [
            (
                function,
                struct.pack("<7I4x", *launch.grid, *launch.block, launch.shared_bytes),
                struct.Struct("<32sQ16x" + "".join(forms.get(str(each), "q") for each in launch.arguments)).pack_into,
                _picker([values.index(each) for each in launch.arguments]),
            )
            for launch, (function, _, _) in zip(launches, self._launches, strict=True)
        ]

    def launch(
        self, pointers: Sequence[int], integers: tuple[int, ...], factors: tuple[float, ...], scratch: int = 0
    ) -> None:
        """`scratch` is the address of a workspace to use. Without one, it is allocated."""
        memory, config, _, context, context_reference = launch_buffer.parts
        self._get_context(context_reference)
        if context.value != self._context_address:  # a new thread, or another device is current
            with self._made_current():
                return self.launch(pointers, integers, factors, scratch)
        if self.workspace_bytes and not scratch:
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.device)
            scratch = workspace.data_ptr()
        values, stream = (*pointers, scratch, *factors, *self._numbers), current_stream(self.device)
        for function, geometry, pack, pick in self._steps:
            pack(memory, 0, geometry, stream, *pick(values))
            if status := self._launch(config, function, launch_buffer.arguments, None):
                checked((self._driver.CUresult(status),))
        return None


def _picker(indices: list[int]) -> Callable[[tuple[float, ...]], Sequence[float]]:
    return itemgetter(*indices) if len(indices) > 1 else lambda values: [values[index] for index in indices]


def only_as_checked(own: Launcher, other: Callable[[], Launcher], problem: Problem, signature: Signature) -> Launcher:
    """Launch `own` if the operands are dense and aligned, as those of its check were, and otherwise `other()`."""
    masks = [alignment_of(operand) - 1 for operand in (*signature.inputs, signature.output)]
    unused = tuple(f"_stride_{name}" for name, size in problem.dims if size == 1)  # any value of these is dense
    pick = _picker([index for index, name in enumerate(signature.integers) if not name.endswith(unused)])
    dense = pick(tuple(signature.integers.values()))

    def launch(pointers: Sequence[int], integers: tuple[int, ...], factors: tuple[float, ...]) -> None:
        usual = pick(integers) == dense and not any(map(and_, pointers, masks))
        (own if usual else other())(pointers, integers, factors)

    return launch
