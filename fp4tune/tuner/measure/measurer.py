"""What a search needs from whatever measures: a GPU behind a worker process, or a recording."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Self

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db.records import Origin, Outcome
from fp4tune.families import get_family

RACE = "it has a race"  # begins the detail of a wrong trial whose result depends on timing


@dataclass(frozen=True)
class Candidate:
    """A config that is ready to run."""

    config: Config
    cubin: bytes | None = None
    binary_hash: str = ""  # candidates that share one are the same machine code, launched alike
    shaken: bytes | None = None  # of a user's kernel: its cubin with the delays that make races show


class Time(NamedTuple):
    us: float  # the median, for one call
    spread_us: float = 0.0  # the interquartile range


class Floor(NamedTuple):
    us: float
    cold_l2: bool = True


class Rejected(Exception):
    """A candidate failed. The search records that as its trial, and goes on."""

    def __init__(self, outcome: Outcome, detail: str, config: Config | None = None) -> None:
        super().__init__(outcome, detail, config)
        self.outcome, self.detail, self.config = outcome, detail, config


class Measurer(ABC):
    """Measures one problem at a time: the one last given to `begin`."""

    target: Target
    origin: Origin
    compiler: str
    driver: str
    lookahead: int  # how many candidates to build ahead of the one being measured

    @abstractmethod
    def begin(self, problem: Problem) -> None:
        """Start getting ready for a problem, without waiting."""

    @abstractmethod
    def floor(self) -> Floor:
        """Wait until the problem's test data is ready, and return the time to read it."""

    @abstractmethod
    def build(self, config: Config) -> Future[Candidate]:
        """Start compiling a config. The future raises Rejected if it does not compile."""

    @abstractmethod
    def measure(self, candidate: Candidate, best_us: float | None) -> Time:
        """Check and time a candidate, or raise Rejected. One far slower than `best_us` may be timed roughly."""

    @abstractmethod
    def final(self, candidates: Sequence[Candidate]) -> tuple[list[Time], float]:
        """Check the candidates again and time them in turns with the floor. Rejected names a config that failed."""

    def require(self, problem: Problem) -> None:  # noqa: B027
        """Raise at once if this problem cannot be measured here."""

    def space(self, problem: Problem) -> list[Config]:
        """The configs to search, with the default first."""
        return get_family(problem.family).space(problem, self.target)

    def default(self, problem: Problem) -> Config:
        """The config that a search starts from, and compares its winner with."""
        return get_family(problem.family).default(problem, self.target)

    def ready(self) -> bool:
        return True

    def can_measure(self, config: Config) -> bool:
        """Whether a legal config from outside the space can be measured too."""
        return True

    def load_of_others(self) -> int:
        """How busy something else was keeping the GPU when it was last looked at, in percent. 0 if it was idle."""
        return 0

    def suspect_load(self) -> None:  # noqa: B027
        """Look again before the next problem. Looking takes a second, so it is otherwise done only once."""

    def warnings(self) -> list[str]:
        """What the user should know about this problem's times."""
        return []

    def close(self) -> None:  # noqa: B027
        """Stop whatever runs. Another thread may call this to end a measurement."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
