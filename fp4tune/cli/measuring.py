"""What the commands that measure share: reading their shapes, and running searches until they end or are stopped."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fp4tune.cli.printing import heading, print_json, say, winner_json, winner_lines
from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family

if TYPE_CHECKING:
    from fp4tune.tuner.search.trial_writer import Observer, Run


def named_problems(
    shape: list[str] | None, file: Path | None, family: str, variant: Mapping[str, object]
) -> list[Problem]:
    """The distinct problems that the user names, each echoed with its named dimensions."""
    from fp4tune.cli.shape_file import read_shape_file

    named = get_family(family)
    problems = [named.problem(each, **variant) for each in shape or ()]
    if file is not None:
        found = read_shape_file(file, family, variant)
        problems += found.problems
        for note in found.notes:
            say(f"note: {note}")
    if not problems:
        raise ValueError("no shape: give one, as in --shape 7168x16384x1, or a file of them with --shapes")
    for problem in (distinct := list(dict.fromkeys(problems))):
        say(str(problem))
    return distinct


@contextlib.contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """A job scheduler's SIGTERM keeps the best so far, as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def run_and_print(run_all: Callable[[Observer], list[Run]], json: bool) -> int:
    """Returns the exit status."""
    from fp4tune.cli.progress import Watcher
    from fp4tune.tuner.api import compile_winner

    status, watcher = 0, Watcher()
    try:
        with watcher, sigterm_interrupts():
            runs = run_all(watcher)
    except KeyboardInterrupt:
        status, runs = 130, list(watcher.runs.values())
        say("Interrupted. The finished trials and the best so far are stored; the same command resumes.")
    results, show = [], say if json else print
    for run in runs:
        if not (winner := run.winner):
            continue
        results.append(winner_json(winner) | {"trials": run.outcomes, "warnings": run.notices})
        outcomes = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in run.outcomes.items())
        lines = [] if json else [*winner_lines(winner), f"trials  {outcomes}"]
        if winner.key.origin == "replayed":
            lines.append("note    These times are recorded. Nothing was measured on this machine.")
            lines.append(f"note    {compile_winner(winner)}")
        if lines:
            show("\n  ".join([heading(run.problem, winner.key.target), *lines]))
    if json:
        print_json(results)
    return status or int(any(run.error for run in runs))
