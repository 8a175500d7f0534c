"""Searches spread over a Ray cluster, one GPU a task. Tasks stream their events, and only this process writes them."""

import contextlib
import logging
import socket
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fp4tune.codegen.family import Family
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db.records import History, Key, Origin
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.families import get_family, register_family
from fp4tune.runtime.choice import StorePath
from fp4tune.tuner.campaign import events_of, open_writer
from fp4tune.tuner.measure.live import GpuMeasurer
from fp4tune.tuner.measure.recording import Recording, ReplayMeasurer
from fp4tune.tuner.search.events import Event, Notice, Observer, Run
from fp4tune.tuner.search.settings import Settings
from fp4tune.tuner.search.trial_writer import TrialWriter

_ATTEMPTS = 3


def _task(
    family: Family,
    problem: Problem,
    histories: Mapping[Target, History],
    settings: Settings,
    recording: Recording | None,
) -> Iterator[Event | Exception]:
    """Which GPU a task gets is known only once it runs, so it brings the history of each."""
    started = time.monotonic()
    with contextlib.suppress(ValueError):  # known already, from an earlier pickle of its class
        register_family(family)
    try:
        with ReplayMeasurer(recording) if recording else GpuMeasurer() as measurer:
            measurer.require(problem)
            yield from events_of(measurer, problem, histories.get(measurer.target, History()), settings, started)
    except (Fp4tuneError, ValueError) as error:
        yield error


def _require_listening(address: str) -> None:
    """Fail at once if nothing listens at the address, which Ray itself would retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"bad Ray address {address!r}: on a node of the cluster, give auto or its head's HOST:PORT")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise Fp4tuneError(f"no Ray cluster answers at {address} ({error}): check it with `ray status`") from None


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    _require_listening(address)
    try:
        import ray
    except ImportError:
        raise Fp4tuneError("--ray needs Ray: pip install 'fp4tune[ray]'") from None
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise Fp4tuneError(f"cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def run_on_ray(
    address: str,
    problems: Sequence[Problem],
    settings: Settings,
    recording: Recording | None = None,
    db: StorePath = None,
    observer: Observer | None = None,
) -> list[Run]:
    if recording:
        for problem in problems:
            ReplayMeasurer(recording).require(problem)
    with _connected(address) as ray:
        slots = int(ray.cluster_resources().get("CPU" if recording else "GPU", 0))
        if not slots and not recording:
            raise NoGpuError(f"no GPU: the Ray cluster at {address} has none")
        with open_writer(problems, db, observer) as writer:
            _coordinate(ray, writer, max(1, slots), settings, recording)
            return list(writer.runs.values())


def _coordinate(ray: Any, writer: TrialWriter, slots: int, settings: Settings, recording: Recording | None) -> None:
    # Ray's own retry would start from the old history, and measure again what is stored.
    task = ray.remote(num_gpus=0 if recording else 1, max_retries=0)(_task)
    origin: Origin = "replayed" if recording else "measured"
    waiting, store = deque(writer.runs), writer.store
    running: dict[Any, Problem] = {}
    attempts: Counter[Problem] = Counter()
    while waiting or running:
        while waiting and len(running) < slots:
            problem = waiting.popleft()
            attempts[problem] += 1
            histories = {each: store.history(Key(problem, each, origin)) for each in store.targets(problem, origin)}
            running[task.remote(get_family(problem.family), problem, histories, settings, recording)] = problem
        for stream in ray.wait(list(running), num_returns=1, timeout=1)[0]:
            problem = running.pop(stream)
            try:
                event = ray.get(next(stream))
            except StopIteration:
                continue
            except ray.exceptions.RayError as error:
                if writer.runs[problem].winner:
                    continue
                if isinstance(error, ray.exceptions.RayTaskError) or attempts[problem] == _ATTEMPTS:
                    cause = str(error).strip().splitlines()[-1]
                    writer.note(problem, Fp4tuneError(f"the Ray task of {problem} failed: {cause}"))
                else:
                    writer.note(problem, Notice("a Ray worker was lost; its search resumes on another"))
                    waiting.appendleft(problem)
                continue
            running[stream] = problem  # at the end, so that no stream starves the others
            writer.note(problem, event)
