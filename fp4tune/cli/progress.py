"""The progress of searches: bars on a terminal, and a line every few seconds in a log."""

import signal
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from fp4tune.codegen.problem import Problem
from fp4tune.db.records import Trial, Winner
from fp4tune.tuner.search.events import Event, Notice, Observer, Run, Started

_QUIET_SECONDS = 5.0


class Watcher:
    def __init__(self) -> None:
        self.runs: dict[Problem, Run] = {}
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[best]}"),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[Problem, TaskID] = {}
        self._spoke = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def _say(self, text: str) -> None:
        self._console.print(text)
        self._spoke = time.monotonic()

    def __call__(self, run: Run, event: Event | Exception) -> None:
        problem = run.problem
        self.runs[problem] = run
        ended = isinstance(event, Exception) or (isinstance(event, Winner) and event.state != "failed")
        if (ended or isinstance(event, Started)) and problem in self._tasks:
            self._bars.remove_task(self._tasks.pop(problem))
        if isinstance(event, Started):
            self._tasks[problem] = self._bars.add_task(str(problem), total=event.planned, best="")
            if event.search.sampler != "verify":
                resumed = f", {len(event.resumed)} of them already stored" if event.resumed else ""
                trials = max(event.planned, len(event.resumed))
                self._say(f"{problem}: trying up to {trials} of {event.search.space} configs{resumed}")
        elif isinstance(event, Trial) and run.started:
            times = [trial.us for trial in run.trials.values() if trial.us]
            best = f"best {min(times):.2f} us" if times else "none has passed"
            self._bars.update(self._tasks[problem], completed=len(run.trials), best=best)
            if self._bars.disable and time.monotonic() - self._spoke > _QUIET_SECONDS:
                self._say(f"{problem}: {len(run.trials)}/{run.started.planned} trials, {best}")
        elif isinstance(event, Notice):
            self._say(f"warning: {problem}: {event.text}")
        elif isinstance(event, Exception):
            self._say(f"error: {event}")


def watched(run_all: Callable[[Observer], list[Run]]) -> tuple[list[Run], int]:
    """Run searches with progress bars. Returns their runs, which may have been interrupted, and the exit status."""
    watcher = Watcher()
    # A job scheduler's SIGTERM keeps the best so far, as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with watcher:
            runs = run_all(watcher)
    except KeyboardInterrupt:
        return list(watcher.runs.values()), 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return runs, int(any(run.error for run in runs))
