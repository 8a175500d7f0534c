"""What `fp4tune search --kernel` prints."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fp4tune.cli.printing import heading, print_json, resource_lines, resources_json, say, subject_json
from fp4tune.codegen.kernel import Config, config_text
from fp4tune.codegen.pins import Pins
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.runtime.building import resources_of
from fp4tune.tuner.search.events import Run
from fp4tune.tuner.user_kernels import Entrant, Standing, compile_first
from fp4tune.user_kernels.contract import Contract
from fp4tune.user_kernels.kernel import UserKernel, user_kernel

_WIDTH = 10  # of a line's label


def compile_only(
    kernel: UserKernel, problems: Sequence[Problem], target: Target, pins: Pins, why: str, json: bool
) -> None:
    results = [(problem, compile_first(kernel, problem, target, pins)) for problem in problems]
    note = f"{why}, so {kernel.path} was only compiled. Nothing was checked, timed or stored."
    if json:
        say(note)
        print_json(
            [
                subject_json(problem, target)
                | {"config": dict(each.config), "configs": each.configs, "status": "compiled"}
                | {"resources": list(map(asdict, each.resources))}
                for problem, each in results
            ]
        )
        return
    for problem, each in results:
        lines = [f"compiled  {_knobs(each.config)}, the first of {each.configs} legal configs"]
        lines += [*resource_lines(each.resources, _WIDTH), *_limits(kernel.contract(problem, target))]
        print("\n  ".join([heading(problem, target), *lines]))
    print(note)


def standing_json(run: Run, standing: Standing) -> dict[str, Any]:
    assert run.winner
    target = run.winner.key.target

    def described(entrant: Entrant) -> dict[str, Any]:
        used = resources_json(run.problem, target, entrant.config)
        return {"config": dict(entrant.config), "us": entrant.us, "resources": used}

    entrants = {"yours": standing.best, "yours_first": standing.first, "built_in": standing.built_in}
    own = user_kernel(standing.best.config)
    unserved = own and own.unserved(run.problem, target)
    return {name: entrant and described(entrant) for name, entrant in entrants.items()} | {"unserved": unserved}


def standing_lines(run: Run, kernel: UserKernel, standing: Standing) -> list[str]:
    assert run.winner
    winner, best = run.winner, standing.best
    rows = {"yours": best, "untuned": standing.first, "built-in": standing.built_in}
    earlier = (own := user_kernel(winner.config)) is not None and own.name != kernel.name
    if earlier:
        rows["stored"] = Entrant(winner.config, winner.us)
    width = max(len(f"{entrant.us:.2f}") for entrant in rows.values() if entrant)
    lines = [
        f"{label:{_WIDTH}}{entrant.us:{width}.2f} us  {entrant.us / winner.floor_us:5.2f} x the floor  "
        + (_knobs(entrant.config) if label in ("yours", "untuned") else config_text(entrant.config))
        for label, entrant in rows.items()
        if entrant
    ]
    lines.append(f"{'floor':{_WIDTH}}{winner.floor_us:{width}.2f} us")
    lines += resource_lines(resources_of(run.problem, winner.key.target, best.config), _WIDTH)
    lines.append(f"{'trials':{_WIDTH}}{run.outcomes_text}")
    for outcome in run.outcomes:
        trial = next(each for each in run.trials.values() if each.outcome == outcome)
        if outcome != "timed":
            detail = f"\n{'':{_WIDTH + 2}}".join(["", *trial.detail.replace("; [", "\n[").splitlines()[:6]])
            lines.append(f"{'failed':{_WIDTH}}{_knobs(trial.config)} ({outcome.replace('_', ' ')}):{detail}")
    if not winner.cold_l2:
        lines.append(
            f"{'note':{_WIDTH}}The weights are so small that they stayed in the L2 cache while they were timed."
        )
    lines += _limits(kernel.contract(run.problem, winner.key.target))
    if run.disturbed:
        verdict = "Not settled, as something else was using the GPU. Search again when it is idle."
    elif winner.config["kernel"] == kernel.name:
        verdict = f"Yours. The store holds its source as {kernel.name}, and serves and exports it."
    else:
        holder = "Your earlier kernel, from the store" if earlier else "The built-in kernel"
        verdict = f"{holder}. Yours takes {best.us / winner.us:.2f} x its time."
    return [*lines, f"{'winner':{_WIDTH}}{verdict}"]


def _limits(contract: Contract) -> list[str]:
    if contract.unserved:
        return [f"{'serves':{_WIDTH}}No call, as {contract.unserved}. `fp4tune export --kernel` writes it."]
    limits = [f"{name} is {1 if name in contract.signature.factors else 'null'}" for name in contract.absent]
    return [f"{'serves':{_WIDTH}}Only calls in which {' and '.join(limits)}."] if limits else []


def _knobs(config: Config) -> str:
    if not user_kernel(config):
        return config_text(config)
    return config_text({name: value for name, value in config.items() if name != "kernel"}) or "no knobs"
