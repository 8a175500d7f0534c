"""What the kernel benchmarks share."""

import statistics
from collections.abc import Iterable, Sequence

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.runtime.plan import load_plan
from fp4tune.tuner.bench import Bench
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.ledger import Run
from fp4tune.tuner.meter import Meter
from fp4tune.tuner.settings import Settings
from fp4tune.tuner.timing import Replay


def tune(meter: Meter, problems: Iterable[Problem], trials: int | None) -> list[Run]:
    """The search that users run, into the usual store. Candidates that fail are printed."""
    runs = run_campaign(list(problems), [meter], Settings(trials=trials))
    for run in runs:
        if run.error:
            raise run.error
        for trial in run.trials.values():
            if trial.us is None:
                print(f"{run.problem}: {dict(trial.config)} was {trial.outcome}: {trial.detail}")
    return runs


def winner(run: Run) -> Config:
    assert run.winner
    return run.winner.config


def checked_replay(bench: Bench, config: Config) -> Replay:
    plan = load_plan(bench.problem, config, 0)
    if reason := bench.mismatch(plan):
        raise RuntimeError(f"{bench.problem}: {reason}")
    return bench.replay(plan)


def shape_of(problem: Problem) -> str:
    return "x".join(str(size) for _, size in problem.dims)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(f'{cell:.2f}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def mean(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.3f}"
