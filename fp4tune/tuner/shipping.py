"""Writing a store's winners into the files that come with the package."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db import shipped
from fp4tune.db.records import Key, Winner
from fp4tune.families import get_family
from fp4tune.files import write_atomically
from fp4tune.runtime import choice
from fp4tune.user_kernels.kernel import user_kernel

SHAPES = shipped.FOLDER / "shapes.txt"
TRIALS = 32  # with the cost model, enough to come within 2% of the best


@dataclass(frozen=True)
class Written:
    path: Path
    winners: list[Winner]  # all that the file now holds
    notes: list[str]


def missing(problems: Iterable[Problem], target: Target, stored: Iterable[Winner]) -> list[Problem]:
    """The problems that have no sound and fresh winner for this GPU, either shipped or stored."""
    winners = (*shipped.winners(target), *stored)
    done = {each.key for each in winners if each.key.target == target and each.status == "ok"}
    return [problem for problem in problems if Key(problem, target) not in done]


def write_shipped(stored: Iterable[Winner]) -> list[Written]:
    """Put measured winners into the file of their GPU. Its other lines stay, as long as their configs can run."""
    measured = [each for each in stored if each.key.origin == "measured"]
    written = []
    for target in dict.fromkeys(each.key.target for each in measured):
        kept, notes = {each.key.problem: each for each in shipped.winners(target)}, []
        for winner in (each for each in measured if each.key.target == target):
            problem = winner.key.problem
            if reason := _unfit(winner):
                notes.append(f"the store's winner of {problem} is left out: {reason}")
                if winner.state == "failed" and problem in kept and kept[problem].config == winner.config:
                    notes.append(f"the shipped winner of {kept.pop(problem).key.problem} is removed: it has failed")
            else:
                kept[problem] = winner
        for problem, winner in list(kept.items()):
            if (status := winner.status) == "stale":
                notes.append(f"the shipped winner of {problem} is stale")
            elif status != "ok":
                notes.append(f"the shipped winner of {kept.pop(problem).key.problem} is removed: {status}")
        path = shipped.path_of(target)
        if kept or path.exists():
            write_atomically(path, shipped.file_text(target, kept.values()))
        written.append(Written(path, list(kept.values()), notes))
    shipped.forget()
    choice.look_again()
    return written


def _unfit(winner: Winner) -> str | None:
    if (status := winner.status) != "ok":
        return f"its status is {status}"
    if user_kernel(winner.config):
        return "it is a user's own kernel"
    if not type(get_family(winner.key.problem.family)).__module__.startswith("fp4tune."):
        return "its family is not part of fp4tune"
    return None
