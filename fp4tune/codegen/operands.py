"""What a kernel is passed, and checks on the tensors that callers offer for it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fp4tune.codegen.problem import Problem

# The kernels' name for each floating-point type, and its size.
ELEMENTS = {"float32": ("float", 4), "float16": ("f16", 2), "bfloat16": ("bf16", 2)}


@dataclass(frozen=True)
class Operand:
    """A pointer in the kernels' `Operands` struct."""

    name: str
    element: str  # the C++ type pointed to
    doc: str
    nbytes: int  # when densely packed
    alignment: int  # of its address; it depends on the problem but never on the config
    optional: bool = False  # may be null
    cold: bool = False  # weights: timing rotates through copies of it, so that it comes from device memory


@dataclass(frozen=True)
class Signature:
    """The fields of the `Operands` struct, in order: inputs, output, workspace, integers (i64), factors (float)."""

    inputs: tuple[Operand, ...]
    output: Operand
    integers: Mapping[str, int]  # strides and counts, each with its value for dense operands
    factors: tuple[str, ...] = ()

    @property
    def struct_format(self) -> str:
        """The struct's layout in the notation of the `struct` module."""
        return f"{len(self.inputs) + 2}Q{len(self.integers)}q{len(self.factors)}f"


class Arguments(NamedTuple):
    """The values of one call."""

    inputs: tuple[Any, ...]  # a tensor for each of the signature's inputs, or None for an absent one
    factors: tuple[float, ...] = ()
    layout: Hashable = None  # what else the family needs to know that the tensors do not tell


@dataclass(frozen=True)
class Binding:
    """What a family makes of a call's shapes, strides and dtypes."""

    problem: Problem | None  # None if the result is empty
    integers: tuple[int, ...]
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    out_dtype: torch.dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_dtype(name: str, tensor: Tensor, *allowed: str) -> None:
    if dtype_name(tensor.dtype) not in allowed:
        raise TypeError(f"{name} must be {' or '.join(allowed)}, not {dtype_name(tensor.dtype)}")


def require_shape(name: str, tensor: Tensor, shape: Sequence[int], reason: str) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)} {reason}, not {list(tensor.shape)}")


def require_contiguous(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}: pass {name}.contiguous()")


def output_strides(out: Tensor | None, shape: Sequence[int], dense: Sequence[int], dtype: str) -> tuple[int, ...]:
    """The strides that the result will have: those of `out`, checked, or else `dense`."""
    if out is None:
        return tuple(dense)
    require_dtype("out", out, dtype)
    require_shape("out", out, shape, "to hold the result")
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)) and out.numel():
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory")
    return out.stride()
