"""The classes for writing a family outside the package, and `call` to run it. Provisional. This imports no torch."""

from fp4tune.accuracy import Expected
from fp4tune.codegen.family import Family, Option
from fp4tune.codegen.kernel import Knob, Launch, LibraryKernel, Schedule, TemplateKernel
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.families import get_family, register_family
from fp4tune.lazy_torch import Tensor

__all__ = [
    "Arguments",
    "Binding",
    "Expected",
    "Family",
    "Knob",
    "Launch",
    "LibraryKernel",
    "Operand",
    "Option",
    "Schedule",
    "Signature",
    "TemplateKernel",
    "call",
    "register_family",
]


def call(
    family: str,
    *inputs: Tensor | None,
    factors: tuple[float, ...] = (),
    layout: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Run a family's operation, on the inputs and factors of its signature. `layout` goes to the family as it is.

    The result has no gradient: a backward pass through it raises.
    """
    import torch

    from fp4tune.runtime.dispatch import dispatch, traced

    if torch.compiler.is_compiling():
        return traced(family, inputs, out, factors, layout)
    if not inputs or not (isinstance(inputs[0], torch.Tensor) and isinstance(inputs[len(inputs) > 1], torch.Tensor)):
        raise TypeError(f"the first two inputs of {get_family(family).name}, or its only one, must be tensors")
    return dispatch(family, inputs, out, tuple(map(float, factors)), layout)
