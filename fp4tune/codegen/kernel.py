"""One algorithm for a family's operation: its knobs, which settings of them work, and how it is launched."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.lazy_torch import Tensor

# "kernel" names the algorithm. The other keys are exactly that algorithm's knobs, with int or str values.
Config = Mapping[str, Any]


def config_text(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


@dataclass(frozen=True)
class Setting:
    """What a knob and an option both declare: their values, and what those that were stored earlier mean now."""

    name: str
    values: tuple[Any, ...]
    doc: str
    older: Any = None  # the value of configs or problems that were stored before this setting existed
    retired: Mapping[Any, Any] = field(default_factory=dict, hash=False)  # values that are gone, and their successors

    def __post_init__(self) -> None:
        """Refuse an `older` or a `retired` that would turn what is stored into something illegal."""
        for old, successor in self.retired.items():
            if old in self.values:
                raise ValueError(f"{self.name} retires {old!r}, which is still one of its values")
            if successor not in self.values:
                raise ValueError(f"{self.name} replaces {old!r} with {successor!r}, which is not one of its values")
        if (older := self.older) not in (None, *self.values, *self.retired):
            raise ValueError(f"the older value of {self.name}, {older!r}, is neither one of its values nor retired")


class Knob(Setting):
    """A setting that a search varies. Integers are listed in ascending order. Strings become a C++ enum."""

    @property
    def ordered(self) -> bool:
        return isinstance(self.values[0], int)

    def at_most(self, limit: float) -> int:
        """The largest value that is within the limit, or else the smallest."""
        return max((value for value in self.values if value <= limit), default=self.values[0])

    def at_least(self, wanted: float) -> int:
        """The smallest value that is enough, or else the largest."""
        return min((value for value in self.values if value >= wanted), default=self.values[-1])


def product_of(values: Mapping[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """Every way to give each name one of its values. The last name changes fastest."""
    return (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))


@dataclass(frozen=True)
class TmaDescriptor:
    """A TMA tensor map over a contiguous input of 16-bit elements, which loads swizzled boxes of 64 columns."""

    operand: str
    rows: str  # the name of the signature's integer that gives the input's row count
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
    overlap: bool = False  # programmatic dependent launch (PDL): it may start before the previous kernel ends
    boxes: TmaDescriptor | None = None  # the function takes this TMA descriptor as a second parameter


@dataclass(frozen=True)
class Schedule:
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0


class Kernel:
    name: str
    knobs: tuple[Knob, ...] = ()
    compute = "exact"  # it serves the problems that have this value of that option, or no such option

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        """Why this config cannot run, or None if it can. Launch limits are checked elsewhere."""
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        """Why this legal config is not worth a trial, or None if it is."""
        return None

    def configs(self, problem: Problem, target: Target) -> Iterator[Config]:
        """Every combination of the knobs' values. A kernel may leave out illegal and wasteful ones, to save time."""
        return product_of({"kernel": [self.name], **{knob.name: knob.values for knob in self.knobs}})


class CarriedName(str):
    """The name of a kernel that no family lists, such as a user's. It carries the kernel wherever its config goes."""

    kernel: Kernel

    def __new__(cls, name: str, kernel: Kernel) -> CarriedName:
        made = super().__new__(cls, name)
        made.kernel = kernel
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return CarriedName, (str(self), self.kernel)


class TemplateKernel(Kernel, ABC):
    """CUDA that is rendered from a template."""

    template: str  # under fp4tune/templates, or an absolute path

    @abstractmethod
    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule: ...

    def whole_source(self, problem: Problem, target: Target, config: Config) -> str | None:
        """All that is compiled, for a kernel that brings its own text. None has `template` rendered."""
        return None


class LibraryKernel(Kernel, ABC):
    """A call into another library. It competes in a search, but has no source and cannot be exported."""

    @abstractmethod
    def run(self, problem: Problem, arguments: Arguments, out: Tensor) -> None: ...
