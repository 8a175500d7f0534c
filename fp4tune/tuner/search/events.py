"""What a search reports as it goes, and how it stands."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.db.records import Search, Trial, Winner


@dataclass(frozen=True)
class Started:
    search: Search
    planned: int  # trials in all, the resumed ones included
    resumed: tuple[Trial, ...]
    narrowed: bool = False  # to pinned knobs or a user's kernel, so the usual configs come in only at the final


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Disturbed(Notice):
    """Something else was using the GPU, so no time of this search can be trusted, before or after this event."""


@dataclass(frozen=True)
class Final:
    """The microseconds of each config in the final. The winner follows."""

    times: tuple[tuple[Config, float], ...]
    pinned: tuple[Config, float] | None = None  # the fastest that has the pinned knobs, if any are pinned


# A Winner ends the stream, unless its state is "failed": that withdraws the stored one.
Event = Started | Trial | Notice | Final | Winner


@dataclass
class Run:
    """How one problem's search stands."""

    problem: Problem
    started: Started | None = None
    trials: dict[str, Trial] = field(default_factory=dict)  # the latest trial of each config, resumed ones included
    notices: list[str] = field(default_factory=list)
    final: Final | None = None
    winner: Winner | None = None
    error: Exception | None = None
    disturbed: bool = False  # something else was using the GPU
    waiting: bool = False  # it is the check of a kernel that waits beside the stored winner

    @property
    def outcomes(self) -> dict[str, int]:
        return dict(Counter(trial.outcome for trial in self.trials.values()))

    @property
    def outcomes_text(self) -> str:
        return ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in self.outcomes.items())


Observer = Callable[[Run, Event | Exception], None]
