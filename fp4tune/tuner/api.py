"""Searching, recording and verifying, as the library and the command line offer them."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.pins import parse_pins
from fp4tune.codegen.problem import Problem, Shape
from fp4tune.codegen.target import Target
from fp4tune.db.reader import Reader
from fp4tune.db.records import SERVING, Winner, config_id
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.families import get_family
from fp4tune.files import require_output
from fp4tune.runtime.building import build
from fp4tune.runtime.choice import StorePath, store_path
from fp4tune.runtime.devices import device_count
from fp4tune.tuner.campaign import check_winners, run_campaign
from fp4tune.tuner.measure.live import GpuMeasurer
from fp4tune.tuner.measure.measurer import Floor, Measurer
from fp4tune.tuner.measure.recording import Recording, ReplayMeasurer, Sweep, find_recording, shipped_names
from fp4tune.tuner.search.events import Event, Observer, Run
from fp4tune.tuner.search.settings import Settings, parse_budget
from fp4tune.tuner.user_kernels import ARCH_WITHOUT_GPU, Standing, compile_first, standing
from fp4tune.user_kernels.kernel import UserKernel, read_kernel


@dataclass(frozen=True)
class SearchResult:
    problem: Problem
    target: Target
    origin: str  # "measured", or "replayed" if the times come from a recording
    config: Config
    us: float
    floor_us: float  # the time to read the operands and do nothing else
    default_us: float | None  # None if the default config failed
    trials: Mapping[str, int]  # how many had each outcome, resumed ones included
    yours: Standing | None = None  # how the kernel given as `kernel` did, whether or not it won
    pinned: tuple[Config, float] | None = None  # the best config with the knobs of `config`, and its time


@contextlib.contextmanager
def open_measurers(
    devices: Sequence[int] = (0,), replay: str | os.PathLike[str] | None = None
) -> Iterator[list[Measurer]]:
    if replay is not None:
        yield [ReplayMeasurer(find_recording(replay))]
        return
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(GpuMeasurer(device, len(devices))) for device in devices]


@contextlib.contextmanager
def suggesting_replay() -> Iterator[None]:
    try:
        yield
    except NoGpuError as error:
        if not str(error).startswith("no GPU:"):
            raise
        name = next(iter(shipped_names()), "RECORDING")
        raise NoGpuError(f"{error}. To search on recorded times instead, add --replay {name}") from None


def search(
    family: str,
    shape: Shape,
    *,
    trials: int | None = None,
    budget: str | float | None = None,
    seed: int = 0,
    sampler: str = "optuna",
    fresh: bool = False,
    replay: str | os.PathLike[str] | None = None,
    device: int = 0,
    db: StorePath = None,
    kernel: str | os.PathLike[str] | None = None,
    include: Sequence[str | os.PathLike[str]] = (),
    config: Config | str | None = None,
    promote: bool = False,
    **variant: object,
) -> SearchResult:
    """Find the fastest correct config of one shape and store it. Later calls of that shape launch it.

    With neither `trials` nor `budget` (seconds, or text such as "2m"), it tries a quarter of the configs within 30 s.
    Trials that are already stored count, and are not measured again unless `fresh` is set.
    `kernel` names a CUDA file of your own to search, and `include` the folders of its includes.
    `config` pins knobs, and only the others are searched. With `promote`, the best config that has the pins, or is of
    your kernel, becomes the winner even if another is faster.
    """
    started, problem = time.monotonic(), get_family(family).problem(shape, **variant)
    own = own_kernel(kernel, include, replay)
    seconds, pins = None if budget is None else parse_budget(budget), parse_pins({} if config is None else config)
    settings = Settings(trials, seconds, seed, sampler, fresh, own, pins, promote)
    if own and not device_count():
        compile_first(own, problem, Target.for_arch(ARCH_WITHOUT_GPU), pins)
        raise NoGpuError(f"no GPU: {own.path} compiles for {ARCH_WITHOUT_GPU}, but cannot be checked or timed here")
    with suggesting_replay(), open_measurers((device,), replay) as measurers:
        (run,) = run_campaign([problem], measurers, settings, db, started=started)
    for notice in run.notices:
        logging.getLogger("fp4tune").warning("fp4tune: %s", notice)
    if run.error:
        raise run.error
    assert run.winner
    winner, key = run.winner, run.winner.key
    pinned = run.final.pinned if run.final else None
    times, yours = (winner.us, winner.floor_us, winner.default_us), standing(run, own) if own else None
    return SearchResult(key.problem, key.target, key.origin, winner.config, *times, run.outcomes, yours, pinned)


def own_kernel(
    path: str | os.PathLike[str] | None, include: Sequence[str | os.PathLike[str]], replay: object
) -> UserKernel | None:
    """The user's kernel that a search's arguments name, if they name one."""
    if path is None:
        if include:
            raise ValueError("include folders are for a kernel of your own: name its file too")
        return None
    if replay is not None:
        raise ValueError("a recording has no times of your own kernel: leave out the replay")
    return read_kernel(path, [include] if isinstance(include, str | os.PathLike) else include)


def compile_winner(winner: Winner) -> str:
    """Compile the winner of a replay, in which nothing was compiled. Returns a sentence on how that went."""
    problem, target = winner.key.problem, winner.key.target
    if not isinstance(get_family(problem.family).kernel(winner.config), TemplateKernel):
        return "The winner is a library call, with nothing to compile."
    try:
        cubin = build(problem, target, winner.config)
    except Fp4tuneError as error:
        return f"The winner was not compiled. {error}"
    return f"The winner compiles for {target.arch}, to {len(cubin)} bytes."


def verify(
    measurer: Measurer, db: StorePath = None, observer: Observer | None = None
) -> list[tuple[Winner, Run | None]]:
    """Check each winner stored for the measurer's GPU. Returns each as it was, and its run if it can run."""
    with Reader(store_path(db)) as store:
        winners = [
            each for each in store.winners() if (each.key.target, each.key.origin) == (measurer.target, "measured")
        ]
    due = [winner for winner in winners if winner.status in (*SERVING, "unchecked")]
    runs = iter(check_winners(due, measurer, db, observer) if due else ())
    return [(winner, next(runs) if winner in due else None) for winner in winners]


def record(
    problems: Sequence[Problem], measurer: Measurer, path: Path, db: StorePath = None, observer: Observer | None = None
) -> list[Run]:
    """Sweep each problem's whole space, and add it to the recording at `path` as soon as it is done."""
    require_output(path)
    recording = (
        Recording.load(path) if path.exists() else Recording(measurer.target, measurer.compiler, measurer.driver)
    )
    if (recording.target, recording.compiler) != (measurer.target, measurer.compiler):
        raise ValueError(f"{path} was recorded on {recording.target.name} with {recording.compiler}: name another file")

    def save_when_done(run: Run, event: Event | Exception) -> None:
        nonlocal recording
        if (winner := run.winner) is event and run.disturbed:
            event = run.error = Fp4tuneError(f"{run.problem} is not recorded: run this again when the GPU is idle")
        elif winner is event and winner and winner.state == "final":
            trials = tuple(run.trials[config_id(config)] for config in measurer.space(run.problem))
            sweep = Sweep(Floor(winner.floor_us, winner.cold_l2), trials)
            recording = recording.with_sweep(run.problem, sweep)
            recording.save(path)
        if observer:
            observer(run, event)

    return run_campaign(problems, [measurer], Settings(sampler="exhaustive"), db, save_when_done)
