"""One budget for all the problems of a model, spent where its time goes."""

import time
from collections import defaultdict
from collections.abc import Mapping

from fp4tune.codegen.problem import Problem
from fp4tune.db.reader import Reader
from fp4tune.db.records import SERVING, Key, Winner
from fp4tune.families import get_family
from fp4tune.runtime.choice import StorePath, store_path
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.measure.measurer import Measurer
from fp4tune.tuner.search.events import Observer, Run
from fp4tune.tuner.search.settings import Settings

LEAST_SECONDS = 8.0  # a shorter search would be little more than its start-up and its final
# Rough figures for a recent data-centre GPU. Only the ratios between problems matter.
_LAUNCH_US, _BYTES_PER_US, _FLOPS_PER_US = 2.5, 2.5e6, 6e8


def shares(calls: Mapping[Problem, int]) -> dict[Problem, float]:
    """Each problem's part of the budget, largest first.

    Token counts (the first dimension) get equal parts. Within one, a problem gets its estimated part of the time.
    """
    times, totals = {}, defaultdict[int, float](float)
    for problem, count in calls.items():
        family = get_family(problem.family)
        us = _LAUNCH_US + max(family.read_bytes(problem) / _BYTES_PER_US, family.flops(problem) / _FLOPS_PER_US)
        times[problem] = count * us
        totals[problem.dims[0][1]] += count * us
    parts = {problem: us / totals[problem.dims[0][1]] / len(totals) for problem, us in times.items()}
    return dict(sorted(parts.items(), key=lambda item: -item[1]))


def stored_winners(problems: list[Problem], measurer: Measurer, db: StorePath) -> dict[Problem, Winner]:
    with Reader(store_path(db)) as store:
        winners = (store.winner(Key(problem, measurer.target, measurer.origin)) for problem in problems)
        return {winner.key.problem: winner for winner in winners if winner and winner.status in SERVING}


def spend(
    parts: Mapping[Problem, float],
    measurer: Measurer,
    budget: float | None,
    db: StorePath,
    observer: Observer | None,
    started: float,
) -> list[Run]:
    """Search problems in turn until the budget, which began at `started`, is gone. Unused time is passed on.

    If some problems have no finished search, only those are searched, and only their parts of the budget are spent.
    """
    finished = {problem for problem, each in stored_winners(list(parts), measurer, db).items() if each.status == "ok"}
    waiting = [problem for problem in parts if problem not in finished] or list(parts)
    if budget is None:
        return run_campaign(waiting, [measurer], Settings(), db, observer, started)
    theirs = sum(max(LEAST_SECONDS, budget * parts[problem]) for problem in waiting)
    deadline, now = started + min(budget, theirs + LEAST_SECONDS), started
    runs: list[Run] = []
    while waiting and (not runs or deadline - now >= LEAST_SECONDS / 2):
        seconds = _first_slice([parts[problem] for problem in waiting], deadline - now)
        runs += run_campaign([waiting.pop(0)], [measurer], Settings(budget=seconds), db, observer, now)
        now = time.monotonic()
    return runs


def _first_slice(parts: list[float], seconds: float) -> float:
    """The seconds for the first of some parts, which are in falling order.

    Parts too small for a search get LEAST_SECONDS each, and those that the time does not reach get nothing.
    """
    parts = parts[: max(1, int(seconds // LEAST_SECONDS))]
    while len(parts) > 1 and seconds * parts[-1] / sum(parts) < LEAST_SECONDS:
        parts, seconds = parts[:-1], seconds - LEAST_SECONDS
    return seconds * parts[0] / sum(parts)
