"""The config that a user means by pinning some knobs, or by naming a kernel of their own."""

from dataclasses import replace

from fp4tune.codegen.code_hash import source_hash
from fp4tune.codegen.kernel import Config, Kernel, TemplateKernel, config_text, product_of
from fp4tune.codegen.pins import Pins, allows, checked_pins, has_pins, parse_pins, pinned_space, pinned_values
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Origin, Trial, config_id
from fp4tune.families import get_family
from fp4tune.runtime.explain import Explanation, explanation, own_explanation, why_exact
from fp4tune.runtime.gpu_names import local_targets
from fp4tune.user_kernels.kernel import UserKernel, user_kernel


def pinned_explanation(
    store: Reader, problem: Problem, target: Target, pins: Pins, own: UserKernel | None, *, with_source: bool = False
) -> Explanation:
    """The first of these that has the pins, and is of `own` if that is given.

    They are the config that serves, the fastest stored trial, and the legal config that differs least from the one
    that serves or, for `own`, from the one in its file. Where FP8 is allowed, pins that only the FP8 kernel has, or
    only exact ones, also decide the arithmetic.
    """
    served = explanation(store, problem, target, with_source=with_source)
    if not pins and not own:
        return served
    family = get_family(problem.family)
    if own:
        start, kernels = own.space(problem, target)[0], list[Kernel]([own])
    else:
        start, kernels = served.config, [*family.kernels, *filter(None, [user_kernel(served.config)])]
    pins = checked_pins(pins, kernels, own.path if own else family.name)
    computes = {each.compute for each in kernels if allows(each, pins)}
    preface = "" if served.problem == problem else f"{why_exact(problem, target)} "
    if served.problem.compute not in computes and problem.compute == "fp8":  # the pins overrule the dispatcher
        served = own_explanation(store, problem.with_compute(computes.pop()), target, with_source=with_source)
        preface = "Only the exact kernels have these knobs. " * (served.problem != problem)
        start, served = served.config, replace(served, reason=preface + served.reason)
    problem = served.problem
    if with_source and pins.get("kernel") not in [each.name for each in kernels]:
        kernels = [each for each in kernels if isinstance(each, TemplateKernel)]

    def fits(config: Config) -> bool:
        return has_pins(config, pins) and config["kernel"] in [each.name for each in kernels]

    if fits(served.config):
        return served
    origin, trials = _stored_trials(store, problem, target)
    trials = [each for each in trials if not family.illegal(problem, target, each.config)]
    latest = {config_id(each.config): each for each in trials if fits(each.config)}
    lead = f"{preface}Pinned to {' with '.join(filter(None, [own.file if own else '', config_text(pins)]))}"
    if own and any(each.outcome == "wrong" and each.config["kernel"] == own.name for each in trials):
        lead += ", which gave wrong results in some trials"
    for trial in sorted((each for each in latest.values() if each.us), key=lambda each: (each.disturbed, each.us)):
        if trial.source_hash == source_hash(problem, target, trial.config):
            where = f"on {target.name}" if origin == "measured" else f"in a recording of {target.name}"
            reason = f"{lead}. This is the fastest such trial {where}: {trial.us:.2f} us."
            return Explanation(problem, target, trial.config, "pinned", reason, trial.us)
    failed = {name: each for name, each in latest.items() if not each.us}

    def remoteness(config: Config) -> tuple[bool, bool, int, float]:
        same_kernel = config["kernel"] == start["kernel"]
        changes = sum(value != start[name] for name, value in config.items()) if same_kernel else 0
        return config_id(config) in failed, not same_kernel, changes, family.estimate(problem, target, config) or 0.0

    # The start with only the pinned knobs changed counts too, although a search may not think it worth a trial.
    changed = product_of(pinned_values(family.kernel(start), {**parse_pins(start), **pins}))
    legal = [each for each in changed if not family.illegal(problem, target, each) and config_id(each) not in failed]
    config = min(legal or pinned_space(problem, target, kernels, pins), key=remoteness)
    failure = failed.get(config_id(config))
    verdict = f"It failed its trial: {failure.outcome.replace('_', ' ')}." if failure else "Not checked or timed."
    return Explanation(problem, target, config, "pinned", f"{lead}. {verdict}", None)


def _stored_trials(store: Reader, problem: Problem, target: Target) -> tuple[Origin, list[Trial]]:
    """As with winners, a replay's count only for a GPU that is not in this machine."""
    if (measured := store.history(Key(problem, target)).trials) or target in local_targets():
        return "measured", list(measured)
    return "replayed", list(store.history(Key(problem, target, "replayed")).trials)
