"""Which config serves a problem. This does not import torch."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Winner
from fp4tune.db.schema import StoreLocked, default_path
from fp4tune.errors import Fp4tuneError, warn_once
from fp4tune.families import get_family
from fp4tune.families.packed import PackedFamily
from fp4tune.paths import user_path

T = TypeVar("T")
StorePath = str | os.PathLike[str] | None
REACH = 8  # the winner of a shape that is more than this many times off in any dimension is no neighbour
_NEIGHBOURS = 16
_STAND_INS = 8
_PATIENCE = 2.0  # seconds that a first call waits for a writer

_listeners: list[Callable[[], None]] = []
_store: Path | None = None


@dataclass(frozen=True)
class Choice:
    config: Config
    source: str  # "tuned", "shipped", "nearest" or "default"; for a GPU that is not in this machine, also "recorded"
    winner: Winner | None = None  # where the config came from, unless it is the default


def store_path(given: StorePath = None) -> Path:
    return user_path(given) if given is not None else _store or default_path()


def use_store(path: StorePath) -> None:
    """Read and write winners in this file from now on. None goes back to FP4TUNE_DB, or else the user's data folder."""
    global _store
    _store = None if path is None else user_path(path).absolute()
    look_again()


class _ForgivingStore:
    """The store as the dispatcher sees it: one that cannot be read is empty, and costs a warning.

    Each query opens the file anew, so that nothing stays open while the dispatcher compiles.
    """

    def __init__(self) -> None:
        self._locked: Path | None = None  # the store that was locked when it was last tried

    def _read(self, query: Callable[[Reader], T]) -> T | None:
        try:
            path = store_path()
            # After one full wait for a lock, later queries only look whether it is free.
            with Reader(path, 0 if path == self._locked else _PATIENCE) as store:
                found = query(store)
        except RuntimeError as error:  # a StoreError, or there is no home folder to look in
            self._locked = path if isinstance(error, StoreLocked) else None
            warn_once(f"using shipped and default configs, because {error}")
            return None
        self._locked = None
        return found

    def winner(self, key: Key) -> Winner | None:
        return self._read(lambda store: store.winner(key))

    def neighbours(self, key: Key, most: int, within: float) -> list[Winner]:
        return self._read(lambda store: store.neighbours(key, most, within)) or []


_forgiving_store = _ForgivingStore()


def choose(problem: Problem, target: Target) -> Choice:
    """The config that the dispatcher tries first."""
    return next(candidates(problem, target))


def served_as(problem: Problem, target: Target, store: Reader | None = None) -> Problem:
    """The problem itself, or the exact one if it allows FP8 where that is not faster.

    If both have a winner, their times decide, and otherwise the family's estimate does.
    """
    family = get_family(problem.family)
    if problem.compute == "exact" or not isinstance(family, PackedFamily) or not target.has("wgmma"):
        return problem.exact
    keys = (Key(each, target) for each in (problem, problem.exact))
    fp8, exact = ((store or _forgiving_store).winner(key) or _shipped(key) for key in keys)
    if fp8 and exact and not {fp8.state, exact.state} & {"failed", "disturbed"}:
        return problem if fp8.us < exact.us else problem.exact
    return problem if family.fp8_is_faster(problem, target) else problem.exact


def candidates(problem: Problem, target: Target, rejected: Sequence[Config] = ()) -> Iterator[Choice]:
    """The configs that the dispatcher tries until one runs, each of them once.

    `rejected` are those that it has given up, and may grow meanwhile.
    No fault in the store or the shipped winners raises.
    """
    seen: list[Config] = []
    for choice in choices(_forgiving_store, problem, target, rejected):
        if choice.config not in (*seen, *rejected):
            seen.append(choice.config)
            if choice.source not in ("tuned", "shipped"):
                _log_untuned(problem)
            yield choice


def choices(
    store: Reader | _ForgivingStore,
    problem: Problem,
    target: Target,
    rejected: Sequence[Config] = (),
    *,
    recorded: bool = False,
) -> Iterator[Choice]:
    """The legal configs that could serve, in order of preference. The default is last, unless it failed a check."""
    family, key = get_family(problem.family), Key(problem, target)
    failed: list[Config] = []

    def serves(winner: Winner) -> bool:
        return winner.config not in failed and not family.illegal(problem, target, winner.config)

    exact = {"tuned": key} | ({"recorded": Key(problem, target, "replayed")} if recorded else {})
    disturbed: list[Choice] = []  # chosen from unreliable times, so the shipped winner goes first
    for source, each in exact.items():
        if winner := store.winner(each):
            if winner.state == "failed":
                failed.append(winner.config)
            elif winner.held_back:
                if serves(winner):
                    name = winner.config["kernel"]
                    warn_once(f"{name} is held back from {problem} until it passes a check here: run `fp4tune verify`")
            elif winner.state == "disturbed" and serves(winner):
                disturbed.append(Choice(winner.config, source, winner))
            elif serves(winner):
                yield Choice(winner.config, source, winner)
    if (winner := _shipped(key)) and serves(winner):
        yield Choice(winner.config, "shipped", winner)
    yield from disturbed
    default = family.default(problem, target)
    for winner in store.neighbours(key, _NEIGHBOURS, REACH):
        if serves(winner) and suits(problem, target, winner.config, default):
            yield Choice(winner.config, "nearest", winner)
    if default not in failed:
        yield Choice(default, "default")
        if default not in rejected:
            return
    for config in _stand_ins(problem, target, [*failed, default]):
        yield Choice(config, "default")
    raise Fp4tuneError(f"the default config of {problem} failed its check on this GPU, and no other can serve")


def _stand_ins(problem: Problem, target: Target, failed: list[Config]) -> list[Config]:
    """The templates for a default that failed: the best config of each, since a kernel's configs often fail alike."""
    family = get_family(problem.family)
    configs = [*(config for _, config in family.ranked(problem, target)), *family.space(problem, target)]
    for kernel in family.kernels:  # even one that no search would try
        configs += islice((c for c in kernel.configs(problem, target) if not family.illegal(problem, target, c)), 1)
    configs = [each for each in configs if each not in failed and isinstance(family.kernel(each), TemplateKernel)]
    firsts = {each["kernel"]: each for each in reversed(configs)}
    return sorted(configs, key=lambda each: each is not firsts[each["kernel"]])[:_STAND_INS]


def suits(problem: Problem, target: Target, config: Config, default: Config) -> bool:
    """Whether a legal config that won at another shape should serve this one in the place of its default.

    A search must think it worth a trial. If the family has a cost model, that must also rate it no slower.
    """
    family = get_family(problem.family)
    if family.kernel(config).wasteful(problem, target, config):
        return False
    its_us, default_us = (family.estimate(problem, target, each) for each in (config, default))
    if default_us is None:
        return family.serves_neighbours
    return its_us is not None and its_us <= default_us


def _shipped(key: Key) -> Winner | None:
    """The shipped winner of exactly this key. On other shapes the default mostly beats a shipped winner."""
    try:
        return shipped.winner(key)
    except Fp4tuneError as error:
        warn_once(f"using no shipped winners, because {error}")
        return None


def _log_untuned(problem: Problem) -> None:
    """Add a line that `search --shapes` reads to the file that FP4TUNE_UNTUNED names."""
    if not (name := os.environ.get("FP4TUNE_UNTUNED")):
        return
    try:
        path = Path(os.path.expanduser(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+", encoding="utf-8", errors="replace") as file:
            file.seek(0)
            text = file.read()
            if str(problem) not in text.splitlines():
                file.write(("\n" if text and not text.endswith("\n") else "") + f"{problem}\n")
    except OSError as error:
        warn_once(f"cannot log untuned shapes to {name}: {error.strerror}")


def on_change(listener: Callable[[], None]) -> None:
    """Have `listener` called whenever earlier choices may no longer hold."""
    _listeners.append(listener)


def look_again() -> None:
    for listener in _listeners:
        listener()
