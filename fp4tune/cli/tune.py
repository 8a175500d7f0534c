"""The command that tunes a whole model."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import print_json, print_table, problem_json, say, winner_json
from fp4tune.codegen.problem import Problem
from fp4tune.db.records import Winner
from fp4tune.errors import NoGpuError
from fp4tune.formats import get_format
from fp4tune.formats.layout import require_compute
from fp4tune.tuner.search.settings import parse_budget

if TYPE_CHECKING:
    from fp4tune.layers.workload import Use


def tune(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, a safetensors file or a Hugging Face id.")],
    tokens: Annotated[
        list[str] | None, Option(metavar="LIST", help="Tokens in a forward pass, such as 1-64,512. Default: 1,16.")
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="The time limit for all the shapes together, such as 5m.")
    ] = None,
    tp: Annotated[int, Option(metavar="N", min=1, help="Tune the shapes of one of N tensor-parallel ranks.")] = 1,
    vllm: Annotated[bool, Option("--vllm", help="Tune the shapes of `vllm serve`, not those of load_model.")] = False,
    expert_parallel: Annotated[
        bool, Option("--expert-parallel", help="With --vllm: each rank has some experts, not a part of each.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the shapes, and measure nothing.")] = False,
    dtype: Annotated[str | None, Option(metavar="TYPE", help="The activations' type. Default: the model's.")] = None,
    compute: Annotated[
        str | None,
        Option(metavar="VALUE", help="fp8 tunes the FP8 kernels too. Default: exact, or with --vllm what vLLM allows."),
    ] = None,
    ignore_settings: o.IgnoredSettings = None,
    device: o.Device = None,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Tune every shape of a 4-bit checkpoint. Run it again to resume."""
    counts, seconds = o.token_counts(",".join(tokens or ["1,16"])), None if budget is None else parse_budget(budget)
    if expert_parallel and not vllm:
        raise ValueError("--expert-parallel describes vLLM's ranks: add --vllm")
    if compute is not None:
        require_compute(compute := compute.strip().lower())

    from fp4tune.cli.progress import watched
    from fp4tune.integrations.transformers.planning import workload
    from fp4tune.layers.planning import workload as vllm_workload
    from fp4tune.tuner import api
    from fp4tune.tuner.budget import shares, spend, stored_winners

    if vllm:
        uses = vllm_workload(
            model, counts, tp, dtype, expert_parallel=expert_parallel, ignore_settings=ignore_settings, compute=compute
        )
    else:
        uses = workload(model, counts, tp, dtype, ignore_settings, compute)
    if dry_run:
        return _show(uses, shares({use.problem: use.calls for use in uses}), None, json)
    started = time.monotonic()
    try:
        with api.open_measurers([device or 0]) as (measurer,):
            uses = [use for use in uses if use.problem.compute == "exact" or measurer.target.has("wgmma")]
            parts = shares({use.problem: use.calls for use in uses})
            say(f"{model}: {len(uses)} shapes")
            _, status = watched(lambda observer: spend(parts, measurer, seconds, db, observer, started))
            winners = stored_winners(list(parts), measurer, db)
    except NoGpuError as error:
        raise NoGpuError(f"{error}. To list the shapes without one, add --dry-run") from None
    _show(uses, parts, winners, json)
    if status == 130 or len(winners) < len(uses):
        cause = {0: "The budget is spent", 1: "A search failed", 130: "Interrupted"}[status]
        say(f"{cause}: {len(winners)} of {len(uses)} shapes are tuned. The same command resumes.")
    raise Exit(status)


def _show(
    uses: Sequence[Use], parts: Mapping[Problem, float], winners: Mapping[Problem, Winner] | None, json: bool
) -> None:
    if json:
        return print_json([_use_json(use, parts[use.problem], (winners or {}).get(use.problem)) for use in uses])
    rows = []
    for m in dict.fromkeys(use.problem["m"] for use in uses):
        here = [use for use in uses if use.problem["m"] == m]
        for use in here:
            problem = use.problem
            cells = [str(m), ", ".join(use.layers), str(use.calls), problem.family, f"{problem['n']}x{problem['k']}"]
            last = [f"{parts[problem]:.0%}"] if winners is None else _times([(1, winners.get(problem))])
            rows.append([*cells, _format(problem), *last])
        if winners is not None:
            served = _served(here, winners)
            rows.append([str(m), "all", str(sum(calls for calls, _ in served)), "", "", "", *_times(served)])
    last = ["budget"] if winners is None else ["before us", "after us", "speedup"]
    print_table(["tokens", "layer", "calls", "family", "n x k", "variant", *last], rows)


def _served(uses: Sequence[Use], winners: Mapping[Problem, Winner]) -> list[tuple[int, Winner | None]]:
    """Each call once, with the faster winner where it allows FP8."""
    calls = {use.problem: use.calls for use in uses}
    for problem in [each for each in calls if each.compute == "fp8"]:
        fp8, exact = winners.get(problem), winners.get(problem.exact)
        slower = problem if fp8 and exact and exact.us <= fp8.us else problem.exact
        calls[slower] -= calls[problem]
    return [(count, winners.get(problem)) for problem, count in calls.items() if count]


def _format(problem: Problem) -> str:
    words = [problem.option("weights")]
    if len(get_format(words[0]).group_sizes) > 1:
        words += [f"group {problem.option('group_size')}", f"{problem.option('scale_dtype')} scales"]
        words += ["zero points"] * (problem.option("zero_points") == "yes")
    if experts := dict(problem.dims).get("experts"):
        words += [f"{problem['top']} of {experts} experts", problem.option("activation")]
    return ", ".join([*words, problem.option("dtype"), *["fp8"] * (problem.compute == "fp8")])


def _times(winners: list[tuple[int, Winner | None]]) -> list[str]:
    """The cells for the time of some calls with the default configs, their time with the winners, and the ratio."""
    tuned = [(calls, winner) for calls, winner in winners if winner]
    if len(tuned) < len(winners):
        return ["", "not tuned", ""]
    after = sum(calls * winner.us for calls, winner in tuned)
    if not all(winner.default_us for _, winner in tuned):
        return ["", f"{after:.2f}", ""]
    before = sum(calls * (winner.default_us or 0) for calls, winner in tuned)
    return [f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}"]


def _use_json(use: Use, share: float, winner: Winner | None) -> dict[str, Any]:
    own = {"layers": list(use.layers), "calls": use.calls, "share": share, "us": None, "default_us": None}
    return problem_json(use.problem) | own | (winner_json(winner) if winner else {})
