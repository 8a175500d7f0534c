"""One algorithm for a family's operation: its knobs, which settings of them work, and how it is launched."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from fp4tune.codegen.operands import Arguments
    from fp4tune.codegen.problem import Problem
    from fp4tune.codegen.target import Target

# "kernel" names the algorithm. The other keys are exactly that algorithm's knobs, with int or str values.
Config = Mapping[str, Any]


def config_text(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


@dataclass(frozen=True)
class Knob:
    """Integer values are listed in ascending order. Strings are unordered, and become a C++ enum."""

    name: str
    values: tuple[int, ...] | tuple[str, ...]
    doc: str

    @property
    def ordered(self) -> bool:
        return isinstance(self.values[0], int)


@dataclass(frozen=True)
class TmaDescriptor:
    """A tensor map over a dense input of 16-bit elements, in swizzled boxes of 64 columns."""

    operand: str
    rows: str  # the name of the integer that counts them
    columns: int
    box_rows: int


@dataclass(frozen=True)
class Launch:
    """One launch of an `extern "C"` function that takes the family's `Operands` struct."""

    function: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1  # blocks along x; the source fixes it with __cluster_dims__
    overlap: bool = False  # may start before the kernel ahead of it ends (sm_90 and later)
    boxes: TmaDescriptor | None = None  # the function takes this tensor map as a second parameter


@dataclass(frozen=True)
class Schedule:
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0


class Kernel:
    name: str
    knobs: tuple[Knob, ...] = ()

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        """Why this config cannot run, or None if it can. Launch limits are checked elsewhere."""
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        """Why this legal config is not worth a trial, or None if it is."""
        return None


class TemplateKernel(Kernel, ABC):
    """CUDA that is rendered from a template."""

    template: str  # under fp4tune/templates, or an absolute path

    @abstractmethod
    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule: ...


class LibraryKernel(Kernel, ABC):
    """A call into another library. It competes in a search, but has no source and cannot be exported."""

    @abstractmethod
    def run(self, problem: Problem, arguments: Arguments, out: Tensor) -> None: ...
