"""What the store holds."""

import json
import time
from dataclasses import dataclass, field, replace
from typing import Literal

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import get_family

Origin = Literal["measured", "replayed"]
Outcome = Literal["timed", "wrong", "compile_failed", "crashed", "timed_out"]
# A winner won a final, was the best when its search was interrupted, won while something else was using the GPU, or has
# since failed a check and no longer serves.
State = Literal["final", "interrupted", "disturbed", "failed"]
SERVING = ("ok", "interrupted", "stale", "disturbed")  # the statuses of winners that the dispatcher uses, best first
UNSTEADY = 0.1  # on an idle GPU, the spread of a time is far below this part of it
_DISTURBED = "something else was using the GPU"  # begins the detail of a trial that is marked


def config_id(config: Config) -> str:
    """A text that is equal for equal configs, whatever the order of their knobs."""
    return json.dumps(dict(config), sort_keys=True)


def is_users(config: Config) -> bool:
    """Whether a config names a user's kernel, even one whose source is missing."""
    return "@" in config["kernel"]


@dataclass(frozen=True)
class Key:
    problem: Problem
    target: Target
    origin: Origin = "measured"


@dataclass(frozen=True)
class Search:
    """One run of a search. A search that resumes another is a new one with the same key."""

    uid: str
    key: Key
    sampler: str
    seed: int
    space: int  # how many configs there were to choose from
    floor_us: float
    cold_l2: bool
    compiler: str
    driver: str
    at: float = field(default_factory=time.time, compare=False)


@dataclass(frozen=True)
class Trial:
    config: Config
    outcome: Outcome
    us: float | None = None
    spread_us: float | None = None
    detail: str = ""
    source_hash: str = ""
    binary_hash: str = ""  # of the machine code and its launches; empty when there is no machine code
    at: float = field(default_factory=time.time, compare=False)

    @property
    def marked(self) -> bool:
        return self.detail.startswith(_DISTURBED)

    @property
    def disturbed(self) -> bool:
        """Whether other work on the GPU may have changed the result, which must then be measured again."""
        return self.marked or (self.us is not None and (self.spread_us or 0.0) > UNSTEADY * self.us)

    def marked_disturbed(self) -> "Trial":
        """Other work slows a kernel down, but it does not make one wrong or keep it from compiling."""
        if self.marked or self.outcome not in ("timed", "timed_out"):
            return self
        return replace(self, detail="; ".join(filter(None, (_DISTURBED, self.detail))))


@dataclass(frozen=True)
class Winner:
    key: Key
    config: Config
    us: float
    spread_us: float
    floor_us: float
    default_us: float | None
    cold_l2: bool
    source_hash: str
    compiler: str
    driver: str
    state: State = "final"
    at: float = field(default_factory=time.time, compare=False)
    held_back: bool = False  # a user's kernel that has not passed today's check in this store. It is no column

    @property
    def status(self) -> str:
        """One of SERVING, or else "unchecked", "failed", "illegal" or "unknown family"."""
        from fp4tune.codegen.code_hash import source_hash  # late, as choosing a config needs no Jinja

        problem, target = self.key.problem, self.key.target
        try:
            family = get_family(problem.family)
        except ValueError:
            return "unknown family"
        if self.state == "failed":
            return "failed"
        if not is_current(problem) or family.illegal(problem, target, self.config):
            return "illegal"
        if self.held_back:
            return "unchecked"
        if self.source_hash != source_hash(problem, target, self.config):
            return "stale"
        return "ok" if self.state == "final" else self.state


def is_current(problem: Problem) -> bool:
    """Whether a stored problem is one that its family still makes."""
    try:
        return get_family(problem.family).problem(dict(problem.dims), **dict(problem.variant)) == problem
    except ValueError:
        return False


@dataclass(frozen=True)
class History:
    """What a search starts from."""

    trials: tuple[Trial, ...] = ()  # oldest first
    compilers: tuple[str, ...] = ()  # the compiler of each trial
    winner: Winner | None = None
    neighbours: tuple[Config, ...] = ()  # the shipped winner, then the winners of other shapes, nearest first
