"""Which config serves a problem. This does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass

from fp4tune.codegen.families import get_family
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target

_listeners: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Choice:
    config: Config
    source: str


def choose(problem: Problem, target: Target) -> Choice:
    return Choice(get_family(problem.family).default(problem, target), "default")


def on_change(listener: Callable[[], None]) -> None:
    """Have `listener` called whenever earlier choices may no longer hold."""
    _listeners.append(listener)


def look_again() -> None:
    for listener in _listeners:
        listener()
