"""A config made ready to run. The dispatcher and the tuner both launch through this, so what was timed is what runs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fp4tune.codegen.kernel import Config, LibraryKernel, TemplateKernel
from fp4tune.codegen.operands import Arguments, Operand
from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.runtime.building import build
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.program import Program
from fp4tune.runtime.user_program import Launcher, UserProgram
from fp4tune.user_kernels.kernel import UserKernel

# Takes a call's inputs, output, integers (from its Binding) and factors.
Plan = Callable[[tuple[Any, ...], Tensor, tuple[int, ...], tuple[float, ...]], None]


class KernelPlan:
    """The plan of a generated kernel. A caller that has already checked the addresses passes them to `launch`."""

    def __init__(self, program: Program, operands: tuple[Operand, ...]) -> None:
        self.program, self.operands = program, operands
        self.launch: Launcher = program.launch

    def __call__(
        self, inputs: tuple[Any, ...], out: Tensor, integers: tuple[int, ...], factors: tuple[float, ...]
    ) -> None:
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in inputs]
        require_aligned(self.operands, pointers)
        self.launch((*pointers, out.data_ptr()), integers, factors)


def load_plan(problem: Problem, config: Config, device: int, cubin: bytes | None = None) -> Plan:
    """Load a legal config on a device, compiling it unless its cubin is given."""
    family, target = get_family(problem.family), local_target(device)
    kernel, signature = family.kernel(config), family.signature(problem)
    if isinstance(kernel, LibraryKernel):
        return lambda inputs, out, _, factors: kernel.run(problem, Arguments(inputs, factors), out)
    assert isinstance(kernel, TemplateKernel)
    cubin = cubin or build(problem, target, config)
    if isinstance(kernel, UserKernel):
        contract = kernel.contract(problem, target)
        program = UserProgram(cubin, kernel.schedule(problem, target, config), contract, device)
        return KernelPlan(program, contract.signature.inputs)
    return KernelPlan(Program(cubin, kernel.schedule(problem, target, config), signature, device), signature.inputs)


def require_aligned(operands: Sequence[Operand], pointers: Sequence[int]) -> None:
    for operand, pointer in zip(operands, pointers, strict=True):
        if pointer % operand.alignment:
            name = operand.name
            raise ValueError(f"{name} must start at a multiple of {operand.alignment} bytes: pass {name}.clone()")
