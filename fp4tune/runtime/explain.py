"""What would serve a problem, on a GPU that need not be in this machine."""

import re
from dataclasses import dataclass

from fp4tune.codegen.families import get_family
from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem, Shape
from fp4tune.codegen.target import Target
from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Winner, config_id
from fp4tune.errors import NoGpuError
from fp4tune.runtime import choice, devices
from fp4tune.runtime.choice import Choice, StorePath

_WELL_KNOWN = (
    Target("A100", "sm_80", 108),
    Target("RTX 3090", "sm_86", 82),
    Target("L4", "sm_89", 58),
    Target("L40S", "sm_89", 142),
    Target("RTX 4090", "sm_89", 128),
    Target("H100", "sm_90a", 132),
    Target("H200", "sm_90a", 132),
    Target("B200", "sm_100a", 148),
    Target("RTX 5090", "sm_120a", 170),
)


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
    """`with_source` passes over library calls, for the fastest template that was timed."""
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
    for trial in sorted((trial for trial in latest.values() if trial.us), key=lambda trial: trial.us or 0.0):
        config = trial.config
        if not family.illegal(problem, target, config) and isinstance(family.kernel(config), TemplateKernel):
            faster = f"{winner.config['kernel']}, which has no source, took {winner.us:.2f} us"
            reason = f"{_timed_on(winner.key, trial.us or 0.0)}. This is the fastest template; {faster}."
            return Explanation(problem, target, config, source, reason, trial.us)
    return None


def local_targets() -> list[Target]:
    found = []
    for index in range(devices.device_count()):
        try:
            found.append(devices.local_target(index))
        except NoGpuError:  # too old
            continue
    return found


def names_gpu(text: str, name: str) -> bool:
    """Whether `text` is a run of whole words of a GPU's name: `h100` and `rtx4090` are, and `a10` is not A100."""
    wanted, words = "".join(re.findall(r"[^\W_]+", text.lower())), re.findall(r"[^\W_]+", name.lower())
    return any("".join(words[i:j]) == wanted for i in range(len(words)) for j in range(i + 1, len(words) + 1))


def find_target(
    store: Reader, problem: Problem, *, gpu: str | None = None, arch: str | None = None, device: int | None = None
) -> Target:
    """The GPU that the user means: one in this machine, then one with a winner for the problem, then any other."""
    if sum(given is not None for given in (gpu, arch, device)) > 1:
        raise ValueError("name the GPU in one way: gpu, arch or device")
    if device is not None or (gpu is None and arch is None and devices.device_count()):
        return devices.local_target(device or 0)
    stored = store.targets()
    tuned = [each for each in stored if store.winner(Key(problem, each))]
    recorded = [each for each in stored if store.winner(Key(problem, each, "replayed"))]
    ours = shipped.targets()
    served = [each for each in ours if shipped.winner(Key(problem, each))]
    if arch is not None:
        typical, candidates = Target.for_arch(arch), (*local_targets(), *tuned, *recorded, *served)
        return next((each for each in candidates if each.arch == typical.arch), typical)
    for group in (local_targets(), tuned, recorded, *((served, stored, ours, _WELL_KNOWN) if gpu is not None else ())):
        found = list(dict.fromkeys(each for each in group if gpu is None or names_gpu(gpu, each.name)))
        found = [each for each in found if each.name.lower() == (gpu or "").strip().lower()] or found
        if len({each.name for each in found}) > 1:
            raise ValueError(f"say which GPU with --gpu: {' or '.join(repr(each.name) for each in found)}")
        if found:
            return found[0]
    if gpu is None:
        raise NoGpuError(f"no GPU, and no stored winner for {problem}: name a GPU, as in --gpu h100 or --arch sm_90a")
    known = ", ".join(dict.fromkeys(each.name for each in (*local_targets(), *stored, *ours, *_WELL_KNOWN)))
    raise ValueError(f"unknown GPU {gpu!r}: choose from {known}, or give its architecture with --arch")
