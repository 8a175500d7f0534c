"""The dispatcher as torch operators, which is how torch.compile sees it. Eager calls skip these and their cost."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp4tune.codegen.operands import Arguments
from fp4tune.families import get_family
from fp4tune.runtime.dispatch import allocator, dispatch

_library = torch.library.Library("fp4tune", "DEF")
_library.define(
    "run(str family, Tensor?[] inputs, Scalar[] factors, str? layout) -> Tensor", tags=(torch.Tag.needs_exact_strides,)
)


def _run(family: str, inputs: Sequence[Tensor | None], factors: Sequence[float], layout: str | None) -> Tensor:
    return dispatch(family, tuple(inputs), None, tuple(factors), layout)


def _describe(family: str, inputs: Sequence[Tensor], factors: Sequence[float], layout: str | None) -> Tensor:
    binding = get_family(family).bind(Arguments(tuple(inputs), (), layout), None)
    return allocator(binding, inputs[0].device)()


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fp4tune::run", _describe, lib=_library)


def traced(
    family: str,
    inputs: tuple[Tensor | None, ...],
    out: Tensor | None,
    factors: tuple[float, ...] = (),
    layout: str | None = None,
) -> Tensor:
    """`dispatch`, for code that is being compiled."""
    result: Tensor = torch.ops.fp4tune.run(family, [t if t is None else t.detach() for t in inputs], factors, layout)
    if out is None:
        return result
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError("out must have the shape, dtype and device of the result")
    return out.copy_(result)
