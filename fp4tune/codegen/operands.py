"""What a kernel is passed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fp4tune.codegen.problem import Problem
from fp4tune.lazy_torch import torch

# The kernels' name for each floating-point type, and its size.
ELEMENTS = {"float32": ("float", 4), "float16": ("f16", 2), "bfloat16": ("bf16", 2)}


@dataclass(frozen=True)
class Operand:
    """A pointer in the kernels' `Operands` struct."""

    name: str
    element: str  # the C++ type pointed to
    doc: str
    nbytes: int  # when it is contiguous
    alignment: int  # of its address; it depends on the problem but never on the config
    optional: bool = False  # may be null
    cold: bool = False  # weights: timing rotates through copies of it, so that it comes from device memory
    copied: bool = False  # if it is misaligned, a call copies it; any other misaligned input is refused
    written: bool = False  # the kernel writes parts of it, as of a KV cache; `expected` does not cover those

    @property
    def qualifier(self) -> str:
        """What stands before the type of an input's pointer."""
        return "" if self.written else "const "


@dataclass(frozen=True)
class Signature:
    """The fields of the `Operands` struct, in order: inputs, output, workspace, integers (i64), factors (float)."""

    inputs: tuple[Operand, ...]
    output: Operand
    integers: Mapping[str, int]  # strides and counts, each with its value for contiguous operands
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
