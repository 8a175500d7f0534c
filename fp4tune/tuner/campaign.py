"""Searches of many problems, on one GPU of this machine or on several at once."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from fp4tune.codegen.problem import Problem
from fp4tune.db.records import History, Key, Winner
from fp4tune.db.store import Store
from fp4tune.errors import Fp4tuneError, warn_once
from fp4tune.runtime.choice import StorePath, store_path
from fp4tune.tuner.measure.measurer import Measurer
from fp4tune.tuner.search.engine import Engine
from fp4tune.tuner.search.events import Event, Observer, Run
from fp4tune.tuner.search.pinned_engine import PinnedEngine, history_of, narrowed_space
from fp4tune.tuner.search.settings import Settings
from fp4tune.tuner.search.trial_writer import TrialWriter
from fp4tune.tuner.search.user_engine import UserEngine
from fp4tune.tuner.user_kernels import compile_first


@contextlib.contextmanager
def open_writer(problems: Sequence[Problem], db: StorePath, observer: Observer | None) -> Iterator[TrialWriter]:
    with Store(store_path(db)) as store:
        store.require_writable()
        writer = TrialWriter(store, list(problems), observer)
        try:
            yield writer
        except KeyboardInterrupt:
            writer.keep_best_so_far()
            raise


def events_of(
    measurer: Measurer, problem: Problem, history: History, settings: Settings | None, started: float
) -> Iterator[Event | Exception]:
    """The events of a search or, without settings, of a check of the stored winner. An error is the last event."""
    try:
        if settings and (settings.kernel or settings.pins):
            engine: Engine = (UserEngine if settings.kernel else PinnedEngine)(measurer, problem, history, settings)
        else:
            engine = Engine(measurer, problem, history_of(history, None))
        yield from engine.search(settings, started) if settings else engine.verify()
    except Fp4tuneError as error:
        yield error


def run_campaign(
    problems: Sequence[Problem],
    measurers: Sequence[Measurer],
    settings: Settings,
    db: StorePath = None,
    observer: Observer | None = None,
    started: float | None = None,
) -> list[Run]:
    """Search each problem once, on whichever measurer is free. The first one's budget runs from `started`.

    On GPUs without FP8 wgmma, a problem that allows FP8 is searched as the exact one, which is what serves there.
    """
    if not any(each.target.has("wgmma") for each in measurers) and any(each.compute == "fp8" for each in problems):
        warn_once(f"{measurers[0].target.arch} has no FP8 wgmma, so the exact kernels are searched")
        problems = list(dict.fromkeys(each.exact for each in problems))
    for measurer in measurers:
        for problem in problems:
            measurer.require(problem)
            if settings.pins or settings.promote:
                narrowed_space(measurer, problem, settings)
            if settings.kernel:
                compile_first(settings.kernel, problem, measurer.target, settings.pins)
    with open_writer(problems, db, observer) as writer:
        starts = dict.fromkeys(measurers, started or time.monotonic())

        def begin(measurer: Measurer, problem: Problem) -> Iterator[Event | Exception]:
            history = writer.store.history(Key(problem, measurer.target, measurer.origin))
            return events_of(measurer, problem, history, settings, starts.pop(measurer, time.monotonic()))

        if len(measurers) > 1:
            _side_by_side(writer, measurers, begin)
        else:
            for problem in writer.runs:
                for event in begin(measurers[0], problem):
                    writer.note(problem, event)
        return list(writer.runs.values())


def check_winners(winners: Sequence[Winner], measurer: Measurer, db: StorePath, observer: Observer | None) -> list[Run]:
    """Check and time stored winners again, one after the other. Two may be of the same problem."""
    runs = []
    with open_writer([], db, observer) as writer:
        for winner in winners:
            problem, waiting = winner.key.problem, writer.store.waiting(winner.key)
            # Another process may have replaced it since it was listed, and then there is nothing to check.
            current = winner if winner in (waiting, writer.store.winner(winner.key)) else None
            runs.append(Run(problem, waiting=winner == waiting))
            writer.runs = {problem: runs[-1]}
            for event in events_of(measurer, problem, History(winner=current), None, time.monotonic()):
                writer.note(problem, event)
    return runs


def _side_by_side(
    writer: TrialWriter,
    measurers: Sequence[Measurer],
    begin: Callable[[Measurer, Problem], Iterator[Event | Exception]],
) -> None:
    """Drive each measurer from a thread of its own. Only the calling thread uses the store."""
    waiting, running = deque(writer.runs), 0
    inbox: queue.SimpleQueue[tuple[Measurer, Problem, Event | Exception | None]] = queue.SimpleQueue()
    stopped = threading.Event()

    def drive(measurer: Measurer, problem: Problem, events: Iterator[Event | Exception]) -> None:
        try:
            for event in events:
                if stopped.is_set():
                    return
                inbox.put((measurer, problem, event))
        except Exception as error:
            inbox.put((measurer, problem, error))
        finally:
            inbox.put((measurer, problem, None))

    def start_next(measurer: Measurer) -> int:
        if not waiting:
            return 0
        problem = waiting.popleft()
        threading.Thread(target=drive, args=(measurer, problem, begin(measurer, problem)), daemon=True).start()
        return 1

    try:
        running = sum(start_next(measurer) for measurer in measurers)
        while running:
            measurer, problem, event = inbox.get()
            if event is None:
                running += start_next(measurer) - 1
            else:
                writer.note(problem, event)
    finally:
        stopped.set()
