"""`fp4tune bench`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from fp4tune.bench import plot as bench_plot
from fp4tune.bench.entries import Comparison, Rivals, locate
from fp4tune.cli import bench_vllm as v
from fp4tune.cli import options as o
from fp4tune.cli.printing import heading, print_json, print_table, say, subject_json
from fp4tune.codegen.kernel import config_text
from fp4tune.db.reader import Reader
from fp4tune.errors import Fp4tuneError
from fp4tune.families import DEFAULT_FAMILY
from fp4tune.paths import user_path
from fp4tune.runtime import devices
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.explain import Explanation, explanation


def bench(
    *,
    shape: o.Shapes = None,
    shapes: o.ShapesFile = None,
    family: o.FamilyName = DEFAULT_FAMILY,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw the times: a .png, .svg or .pdf.")] = None,
    config: o.Knobs = None,
    kernel: o.KernelFile = None,
    include: o.Include = None,
    against: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Also check and time a GPU MODE submission, or a function: FILE.py or FILE.py:NAME."
        ),
    ] = None,
    device: o.Device = None,
    vllm: v.Model = None,
    engine: v.Engine = None,
    stock: v.Stock = None,
    ours: v.Ours = None,
    batches: v.Batches = None,
    prefill: v.Prefill = None,
    side_by_side: v.SideBySide = False,
    serve: v.Serve = False,
    limit: v.Limit = None,
    profile: v.Profile = False,
    variant: o.Variant,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Time each shape's kernel beside the read floor and other libraries', or a whole model beside stock vLLM."""
    of_model: dict[str, Any] = {"engine": engine, "stock": stock, "ours": ours, "batches": batches, "prefill": prefill}
    of_model |= {"limit": limit, "side_by_side": side_by_side or None, "serve": serve or None}
    of_model |= {"profile": profile or None}
    of_shapes: dict[str, Any] = {"shape": shape, "shapes": shapes, "plot": plot, "device": device, "db": db, **variant}
    of_shapes |= {"config": config, "kernel": kernel, "include": include, "against": against}
    of_shapes |= {"family": None if family == DEFAULT_FAMILY else family}
    if misplaced := next(iter(_given(of_model if vllm is None else of_shapes)), None):
        raise ValueError(f"--{misplaced.replace('_', '-')} {'needs' if vllm is None else 'does not go with'} --vllm")
    if vllm is not None:
        raise Exit(v.bench_vllm(vllm, json=json, **_given(of_model)))
    if plot:
        bench_plot.require_plottable(user_path(plot))
    problems = o.named_problems(shape, shapes, family, variant)
    choose, function = o.chooser(config, kernel, include), None if against is None else locate(against)
    target = devices.local_target(device or 0)
    with Reader(store_path(db)) as store:
        choices = []
        for problem in problems:
            chosen = o.noting_exact(problem, choose(store, problem, target))
            served = explanation(store, problem, target)
            in_fp8 = chosen.problem.compute == served.problem.compute == "fp8"
            exact = explanation(store, problem.exact, target) if in_fp8 else None
            choices.append((chosen, Rivals(served if chosen != served else None, function, exact)))
    results, status = [], 0
    for chosen, rivals in choices:
        try:
            found = _compared(chosen, device or 0, rivals)
        except Fp4tuneError as error:
            say(f"error: {error}")
            status = 1
            continue
        if failure := next((each for each in found.entries if each.kind != "baseline" and not each.us), None):
            say(f"error: {chosen.problem}: {failure.name} {failure.note}")
            status = 1
        result = subject_json(chosen.problem, target) | {"config": dict(chosen.config), "source": chosen.source}
        results.append(result | {"cold_l2": found.cold_l2, "kernels": [vars(entry) for entry in found.entries]})
        if not json:
            print(f"{heading(chosen.problem, target)}\nconfig  {config_text(chosen.config)}")
            _print_times(results[-1])
    if json:
        print_json(results)
    if plot and results:
        bench_plot.plot(results, user_path(plot))
        say(f"Wrote {plot}.")
    raise Exit(status)


def _compared(chosen: Explanation, device: int, rivals: Rivals) -> Comparison:
    if rivals.served or rivals.function:
        from fp4tune.bench import isolated

        return isolated.compare(chosen, device, rivals)

    from fp4tune.bench import comparison

    comparison.use_device(device)
    with contextlib.redirect_stdout(sys.stderr):  # other libraries print as they compile
        return comparison.compare(chosen, device, rivals)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _print_times(result: dict[str, Any]) -> None:
    first, ours = (result["kernels"][0][field] for field in ("name", "us"))

    def row(name: str, us: float | None, spread_us: float | None, note: str, **_: object) -> list[str]:
        figures = (us, spread_us, us / ours if us and ours else None)
        return [name, *("-" if figure is None else f"{figure:.2f}" for figure in figures), note]

    print_table(("kernel", "us", "spread", f"x {first}", "note"), [row(**kernel) for kernel in result["kernels"]])
    if not result["cold_l2"]:
        print("The weights are so small that they stayed in the L2 cache while they were timed.")
    print(flush=True)
