"""`fp4tune search` and `record`. `tune` and `ship` run their searches in the same way."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import heading, print_json, say, winner_json, winner_lines
from fp4tune.cli.user_kernel import compile_only, standing_json, standing_lines
from fp4tune.codegen.kernel import config_text
from fp4tune.codegen.pins import checked_pins, parse_pins
from fp4tune.codegen.target import Target
from fp4tune.db.reader import Reader
from fp4tune.families import DEFAULT_FAMILY, get_family
from fp4tune.paths import user_path
from fp4tune.runtime import devices as local
from fp4tune.runtime.choice import served_as, store_path
from fp4tune.runtime.explain import why_exact
from fp4tune.tuner.measure import recording
from fp4tune.tuner.search.events import Observer, Run
from fp4tune.tuner.search.settings import SAMPLERS, Settings, parse_budget
from fp4tune.tuner.user_kernels import ARCH_WITHOUT_GPU, standing
from fp4tune.user_kernels.kernel import UserKernel


def search(
    *,
    shape: o.Shapes = None,
    shapes: o.ShapesFile = None,
    family: o.FamilyName = DEFAULT_FAMILY,
    kernel: Annotated[
        Path | None, Option(metavar="FILE", help="Tune this CUDA file of your own, against the built-in winner.")
    ] = None,
    include: o.Include = None,
    config: o.Knobs = None,
    promote: Annotated[
        bool, Option("--promote", help="Make the best of --config or --kernel the winner, even if another is faster.")
    ] = False,
    arch: Annotated[
        str | None, Option(metavar="SM", help="Only compile --kernel, for an architecture such as sm_120a.")
    ] = None,
    trials: o.Trials = None,
    budget: o.Budget = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of the sampler's random choices.")] = 0,
    sampler: Annotated[str, Option(metavar="NAME", help=f"How to pick configs: {', '.join(SAMPLERS)}.")] = SAMPLERS[0],
    fresh: Annotated[bool, Option("--fresh", help="Time the configs that are already stored again.")] = False,
    replay: Annotated[
        str | None, Option(metavar="NAME", help="Search on recorded times, with no GPU: h100, or a recording's file.")
    ] = None,
    devices: Annotated[
        str | None,
        Option(
            "--devices",
            "--device",
            metavar="LIST",
            help="The GPUs to spread the shapes over: 0,1 or 0-3 or all. Default: 0.",
        ),
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the shapes over a Ray cluster: auto or HOST:PORT.")
    ] = None,
    variant: o.Variant,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Find and store the fastest correct config of each shape.

    With neither --trials nor --budget, it tries a quarter of the configs within 30 s, or all those of --kernel. Run it
    again to resume.
    """
    started = time.monotonic()
    settings = Settings(trials, None if budget is None else parse_budget(budget), seed, sampler.lower(), fresh)
    if devices is not None and (replay is not None or ray is not None):
        raise ValueError("--devices names GPUs of this machine, which --replay and --ray do not use: leave it out")
    if arch is not None and kernel is None:
        raise ValueError("--arch is for compiling a --kernel: a search runs on the GPU that is in this machine")
    problems = o.named_problems(shape, shapes, family, variant)

    from fp4tune.tuner import api, campaign, cluster

    own = api.own_kernel(kernel, include or (), replay)
    settings = replace(settings, kernel=own, pins=parse_pins(*config or ()), promote=promote)
    if own and (arch is not None or (ray is None and devices is None and not local.device_count())):
        why = "There is no GPU" if arch is None else "--arch was given"
        return compile_only(own, problems, Target.for_arch(arch or ARCH_WITHOUT_GPU), settings.pins, why, json)

    def run_all(observer: Observer) -> list[Run]:
        if ray is not None:
            for problem in problems:
                kernels = [own] if own else get_family(problem.family).kernels
                checked_pins(settings.pins, kernels, own.path if own else problem.family)
                if own:  # this checks its names and arguments. The GPUs to compile for are not known yet
                    own.scope(problem, Target.for_arch(ARCH_WITHOUT_GPU))
            recorded = None if replay is None else recording.find_recording(replay)
            return cluster.run_on_ray(ray, problems, settings, recorded, db, observer)
        with api.open_measurers(_device_list(devices), replay) as measurers:
            return campaign.run_campaign(problems, measurers, settings, db, observer, started)

    with api.suggesting_replay():
        raise Exit(run_and_print(run_all, json, db, own))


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
    problems = o.named_problems(shape, shapes, family, variant)

    from fp4tune.tuner import api

    with api.open_measurers([device or 0]) as (measurer,):
        raise Exit(run_and_print(partial(api.record, problems, measurer, user_path(output), db), json, db))


def run_and_print(
    run_all: Callable[[Observer], list[Run]], json: bool, db: Path | None, kernel: UserKernel | None = None
) -> int:
    """Run searches with progress bars, print their winners, and return the exit status."""
    from fp4tune.cli.progress import watched
    from fp4tune.tuner.api import compile_winner

    runs, status = watched(run_all)
    if status == 130:
        narrowed = kernel or any(run.started and run.started.narrowed for run in runs)
        kept = "The finished trials" if narrowed else "The finished trials and the best so far"
        say(f"Interrupted. {kept} are stored; the same command resumes.")
    results, show = [], say if json else print
    for run in runs:
        if not (winner := run.winner):
            continue
        results.append(winner_json(winner, compile=True) | {"trials": run.outcomes, "warnings": run.notices})
        if kernel and (yours := standing(run, kernel)):
            results[-1] |= standing_json(run, yours)
            lines = [] if json else standing_lines(run, kernel, yours)
        else:
            lines = [] if json else [*winner_lines(winner), f"trials  {run.outcomes_text}"]
        if pinned := run.final and run.final.pinned:
            config, us = pinned
            results[-1]["pinned"] = {"config": dict(config), "us": us}
            if lines and not kernel:
                lost = f"{us:.2f} us, {us / winner.us:.2f} x the winner above: {config_text(config)}"
                lines.append(f"pinned  {'The winner has the pinned knobs.' if config == winner.config else lost}")
        if winner.key.origin == "replayed":
            lines.append("note    These times are recorded. Nothing was measured on this machine.")
            lines.append(f"note    {compile_winner(winner)}")
        elif lines and run.problem.compute == "fp8":
            with Reader(store_path(db)) as store:
                if served_as(run.problem, winner.key.target, store) != run.problem:
                    lines.append(f"note    {why_exact(run.problem)} If both have a winner, their times decide.")
        if lines:
            show("\n  ".join([heading(run.problem, winner.key.target), *lines]))
    if json:
        print_json(results)
    return status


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
