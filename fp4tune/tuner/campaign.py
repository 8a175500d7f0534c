"""Searches of many problems, on one meter or on several at once."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from fp4tune.codegen.problem import Problem
from fp4tune.db.records import History, Key
from fp4tune.db.store import Store
from fp4tune.errors import Fp4tuneError
from fp4tune.runtime.choice import StorePath, store_path
from fp4tune.tuner.engine import Engine, Event
from fp4tune.tuner.ledger import Ledger, Observer, Run
from fp4tune.tuner.meter import Meter
from fp4tune.tuner.settings import Settings


@contextlib.contextmanager
def open_ledger(problems: Sequence[Problem], db: StorePath, observer: Observer | None) -> Iterator[Ledger]:
    with Store(store_path(db)) as store:
        store.require_writable()
        ledger = Ledger(store, list(problems), observer)
        try:
            yield ledger
        except KeyboardInterrupt:
            ledger.keep_best_so_far()
            raise


def events_of(
    meter: Meter, problem: Problem, history: History, settings: Settings | None, started: float
) -> Iterator[Event | Exception]:
    """A search, or without settings a check of the stored winner. A failure that ends it is its last event."""
    try:
        engine = Engine(meter, problem, history)
        yield from engine.search(settings, started) if settings else engine.verify()
    except Fp4tuneError as error:
        yield error


def run_campaign(
    problems: Sequence[Problem],
    meters: Sequence[Meter],
    settings: Settings | None,
    db: StorePath = None,
    observer: Observer | None = None,
    started: float | None = None,
) -> list[Run]:
    """Search each problem once, on whichever meter is free. The first one's budget runs from `started`."""
    for meter in meters:
        for problem in problems:
            meter.require(problem)
    with open_ledger(problems, db, observer) as ledger:
        starts = dict.fromkeys(meters, started or time.monotonic())

        def begin(meter: Meter, problem: Problem) -> Iterator[Event | Exception]:
            history = ledger.store.history(Key(problem, meter.target, meter.origin))
            return events_of(meter, problem, history, settings, starts.pop(meter, time.monotonic()))

        if len(meters) > 1:
            _side_by_side(ledger, meters, begin)
        else:
            for problem in ledger.runs:
                for event in begin(meters[0], problem):
                    ledger.note(problem, event)
        return list(ledger.runs.values())


def _side_by_side(
    ledger: Ledger, meters: Sequence[Meter], begin: Callable[[Meter, Problem], Iterator[Event | Exception]]
) -> None:
    """A thread drives each meter. This one alone uses the store."""
    waiting, running = deque(ledger.runs), 0
    inbox: queue.SimpleQueue[tuple[Meter, Problem, Event | Exception | None]] = queue.SimpleQueue()
    stopped = threading.Event()

    def drive(meter: Meter, problem: Problem, events: Iterator[Event | Exception]) -> None:
        try:
            for event in events:
                if stopped.is_set():
                    return
                inbox.put((meter, problem, event))
        except Exception as error:
            inbox.put((meter, problem, error))
        finally:
            inbox.put((meter, problem, None))

    def start_next(meter: Meter) -> int:
        if not waiting:
            return 0
        problem = waiting.popleft()
        threading.Thread(target=drive, args=(meter, problem, begin(meter, problem)), daemon=True).start()
        return 1

    try:
        running = sum(start_next(meter) for meter in meters)
        while running:
            meter, problem, event = inbox.get()
            if event is None:
                running += start_next(meter) - 1
            else:
                ledger.note(problem, event)
    finally:
        stopped.set()
