"""The commands that search shapes, record whole spaces, and check winners again."""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from fp4tune.cli import options as o
from fp4tune.cli.measuring import named_problems, run_and_print
from fp4tune.cli.printing import print_json, print_table, say, winner_json
from fp4tune.db.records import Winner
from fp4tune.families import DEFAULT_FAMILY
from fp4tune.paths import user_path
from fp4tune.runtime import devices as local
from fp4tune.tuner.search.settings import SAMPLERS, Settings, parse_budget

if TYPE_CHECKING:
    from fp4tune.tuner.search.trial_writer import Observer, Run


@o.with_variant
def search(
    *,
    shape: o.Shapes = None,
    shapes: o.ShapesFile = None,
    family: o.FamilyName = DEFAULT_FAMILY,
    trials: o.Trials = None,
    budget: o.Budget = None,
    seed: Annotated[int, Option(metavar="N", help="Of the sampler.")] = 0,
    sampler: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(SAMPLERS)}.")] = SAMPLERS[0],
    fresh: Annotated[bool, Option("--fresh", help="Measure stored trials again.")] = False,
    replay: Annotated[str | None, Option(metavar="NAME", help="Use recorded times: h100, or a file.")] = None,
    devices: Annotated[
        str | None, Option("--devices", "--device", metavar="LIST", help="Local GPUs: 0,1 or 0-3 or all. Default: 0.")
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="A Ray cluster: auto or HOST:PORT.")] = None,
    variant: o.Variant,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Find and store the fastest correct config of each shape.

    With neither --trials nor --budget, it tries a quarter of the configs within 30 s. Run it again to resume.
    """
    started = time.monotonic()
    settings = Settings(trials, None if budget is None else parse_budget(budget), seed, sampler.lower(), fresh)
    if devices is not None and (replay is not None or ray is not None):
        raise ValueError("--devices names GPUs of this machine, which --replay and --ray do not use: leave it out")
    problems = named_problems(shape, shapes, family, variant)

    from fp4tune.tuner import api, campaign, cluster
    from fp4tune.tuner.measure import recording

    def run_all(observer: Observer) -> list[Run]:
        if ray is not None:
            recorded = None if replay is None else recording.find_recording(replay)
            return cluster.run_on_ray(ray, problems, settings, recorded, db, observer)
        with api.open_measurers(_device_list(devices), replay) as measurers:
            return campaign.run_campaign(problems, measurers, settings, db, observer, started)

    with api.suggesting_replay():
        raise Exit(run_and_print(run_all, json))


@o.with_variant
def record(
    *,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The recording to create or add to.")],
    shape: o.Shapes = None,
    shapes: o.ShapesFile = None,
    family: o.FamilyName = DEFAULT_FAMILY,
    device: o.Device = None,
    variant: o.Variant,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Time every config of each shape, for `search --replay`."""
    problems = named_problems(shape, shapes, family, variant)

    from fp4tune.tuner import api

    with api.open_measurers([device or 0]) as (measurer,):
        raise Exit(
            run_and_print(lambda observer: api.record(problems, measurer, user_path(output), db, observer), json)
        )


def verify(device: o.Device = None, db: o.Db = None, json: o.Json = False) -> None:
    """Check and time this GPU's stored winners again.

    One that fails stops serving, and the exit status is 1.
    """
    from fp4tune.cli.progress import Watcher
    from fp4tune.tuner import api

    with api.open_measurers([device or 0]) as (measurer,), Watcher() as watcher:
        checked = api.verify(measurer, db, watcher)
    rows = [_verdict(winner, run) for winner, run in checked]
    if json:
        print_json(rows)
    elif rows:
        cells = [
            (str(winner.key.problem), f"{winner.us:.2f}", f"{row['us']:.2f}" if row["us"] else "", row["result"])
            for (winner, _), row in zip(checked, rows, strict=True)
        ]
        print_table(("problem", "stored us", "now us", "result"), cells)
    else:
        say(f"No winners are stored for {measurer.target.name}.")
    if any(row["result"] not in ("ok", "unknown family") for row in rows):
        raise Exit(1)


def _verdict(before: Winner, run: Run | None) -> dict[str, Any]:
    if run and run.winner:
        return winner_json(run.winner) | {"stored_us": before.us, "result": "ok"}
    outcomes = [trial.outcome for trial in run.trials.values() if trial.config == before.config] if run else []
    result = outcomes[0] if outcomes else "not checked" if run else before.status
    status = "failed" if outcomes else before.status
    return winner_json(before) | {"us": None, "status": status, "stored_us": before.us, "result": result}


def _device_list(text: str | None) -> list[int]:
    if text is None:
        return [0]
    if text.strip().lower() == "all":
        return list(range(max(1, local.device_count())))
    spans = [re.fullmatch(r"(?:cuda:)?(\d{1,4})(?:-(\d{1,4}))?", part) for part in re.split(r"[,\s]+", text.strip())]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else () for span in spans]
    if not all(ranges):
        raise ValueError(f"bad device list {text!r}: write 0 or 0,2 or 0-3 or all")
    return list(dict.fromkeys(index for indices in ranges for index in indices))
