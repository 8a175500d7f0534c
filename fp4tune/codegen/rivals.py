"""What a family can offer `fp4tune bench`, so that other libraries' kernels are timed beside its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem

TOLERANCE = 1e-2  # of the result's norm: other libraries round weights, and some of them sums, to 16 bits


@dataclass(frozen=True)
class Matmul:
    """x times the transpose of a 4-bit matrix, in the plain form that other libraries take."""

    x: Tensor  # [tokens, k]
    values: Tensor  # float32 [n, k]; a gate's rows lie above those of its up matrix
    format: str  # a name in the registry of weight formats
    group_size: int  # the weights that share a scale, or 0 for a whole row
    state: dict[str, Tensor] | None  # as QuantizedWeight.state_dict gives it; None if groups run across rows
    x_quantized: tuple[Tensor, Tensor] | None = None  # the codes and scales of x, if it is in that format too

    @property
    def dtype(self) -> torch.dtype:
        """The 16-bit type to compute in."""
        return torch.bfloat16 if self.x.dtype == torch.bfloat16 else torch.float16


class Peer(ABC):
    """Another library's version of a whole operation that is more than a matrix product."""

    name: str
    note: str = ""  # how what is timed differs from the operation

    @abstractmethod
    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot run this problem here, or None if it can."""

    @abstractmethod
    def checked_call(self, calls: Sequence[Arguments]) -> Callable[[int], Tensor]:
        """A function that runs one of the timed calls, on its own copy of the weights. Raises if a result is wrong."""


def joined_rows(parts: Sequence[Tensor]) -> Tensor:
    """Matrices one below the other. They are joined as bytes, because torch cannot concatenate float8 everywhere."""
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts]).view(parts[0].dtype)


def require_close(name: str, result: Tensor, exact: Tensor) -> None:
    if not (error := float((result - exact).norm() / exact.norm())) < TOLERANCE:
        raise RuntimeError(f"{name}'s result is off by {error:.2g} of its norm")
