"""What would serve a problem, on a GPU that need not be in this machine."""

from dataclasses import dataclass, replace

from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem, Shape
from fp4tune.codegen.target import Target
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Winner, config_id, is_users
from fp4tune.families import get_family
from fp4tune.families.packed import MOST_EXACT_TOKENS
from fp4tune.runtime import choice
from fp4tune.runtime.choice import Choice, StorePath
from fp4tune.runtime.gpu_names import find_target, local_targets


@dataclass(frozen=True)
class Explanation:
    problem: Problem
    target: Target
    config: Config
    source: str  # "tuned", "recorded", "shipped", "nearest" or "default"
    reason: str  # a sentence on where the config came from
    us: float | None  # its time at this shape, if there is one


def explain(
    family: str,
    shape: Shape,
    *,
    gpu: str | None = None,
    arch: str | None = None,
    device: int | None = None,
    db: StorePath = None,
    **variant: object,
) -> Explanation:
    """The config that a call of this shape gets, and why. It is for GPU 0 unless another is named."""
    problem = get_family(family).problem(shape, **variant)
    with Reader(choice.store_path(db)) as store:
        return explanation(store, problem, find_target(store, problem, gpu=gpu, arch=arch, device=device))


def explanation(store: Reader, problem: Problem, target: Target, *, with_source: bool = False) -> Explanation:
    """With `with_source`, a winner that is a library call gives way to the fastest template that was timed."""
    found = own_explanation(store, choice.served_as(problem, target, store), target, with_source=with_source)
    return found if found.problem == problem else replace(found, reason=f"{why_exact(problem, target)} {found.reason}")


def why_exact(problem: Problem, target: Target | None = None) -> str:
    """A sentence on why the exact kernels serve a problem that allows FP8."""
    if target and not target.has("wgmma"):
        cause = f"{target.arch} has no FP8 wgmma"
    elif problem["m"] <= MOST_EXACT_TOKENS:
        cause = f"FP8 needs more than {MOST_EXACT_TOKENS} tokens"
    elif get_family(problem.family).validate(problem).compute == "exact":
        cause = "FP8 does not take these weights"
    else:
        cause = "FP8 is not faster here"
    return f"{cause}, so the exact kernels serve."


def own_explanation(store: Reader, problem: Problem, target: Target, *, with_source: bool = False) -> Explanation:
    """As `explanation`, but a problem that allows FP8 gets an FP8 kernel."""
    family = get_family(problem.family)
    for each in choice.choices(store, problem, target, recorded=target not in local_targets()):
        if not with_source or isinstance(family.kernel(each.config), TemplateKernel):
            return _explained(problem, target, each)
        searched = each.winner if each.source in ("tuned", "recorded") else None
        if searched and (found := _best_template(store, searched, each.source)):
            return found
    raise ValueError(f"{problem} has no kernel with a source on {target.arch}")


def _explained(problem: Problem, target: Target, chosen: Choice) -> Explanation:
    winner, us = chosen.winner, None
    if winner is None:
        reason = f"The default config for {target.name or target.arch}: not tuned."
    elif chosen.source == "nearest":
        reason = f"Not tuned at this shape: the winner of {winner.key.problem.shape_text} on {target.name}."
    else:
        us, reason = winner.us, _timed_on(winner.key, winner.us)
        if chosen.source == "shipped":
            reason = f"Shipped with fp4tune. {reason}"
        reason += f", {winner.us / winner.floor_us:.2f} x the read floor." + {
            "stale": " The template has changed since.",
            "interrupted": " The search was interrupted.",
            "disturbed": " Something else was using the GPU during the search.",
        }.get(winner.status, "")
    return Explanation(problem, target, chosen.config, chosen.source, reason, us)


def _timed_on(key: Key, us: float) -> str:
    if key.origin == "replayed":
        return f"Chosen from times recorded on {key.target.name}, not measured on this machine: {us:.2f} us"
    return f"Tuned on {key.target.name}: {us:.2f} us"


def _best_template(store: Reader, winner: Winner, source: str) -> Explanation | None:
    problem, target = winner.key.problem, winner.key.target
    family = get_family(problem.family)
    latest = {config_id(trial.config): trial for trial in store.history(winner.key).trials}
    for trial in sorted((each for each in latest.values() if each.us), key=lambda each: (each.disturbed, each.us)):
        config = trial.config
        if is_users(config) or family.illegal(problem, target, config):  # a user's kernel serves only as a winner
            continue
        if isinstance(family.kernel(config), TemplateKernel):
            faster = f"{winner.config['kernel']}, which has no source, took {winner.us:.2f} us"
            reason = f"{_timed_on(winner.key, trial.us or 0.0)}. This is the fastest template; {faster}."
            return Explanation(problem, target, config, source, reason, trial.us)
    return None
