"""The plan that serves a problem: the most preferred config that compiles, loads, launches and is right.

All of this may be called from many threads. A thread waits only for another that is working on the same problem.
"""

import threading
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from fp4tune.codegen.kernel import Config, TemplateKernel, config_text
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.errors import CompileError, CudaError, Fp4tuneError, WrongResult, warn_once
from fp4tune.families import get_family
from fp4tune.runtime import checking, choice
from fp4tune.runtime.choice import Choice
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.plan import KernelPlan, Plan, load_plan
from fp4tune.runtime.user_program import Launcher, only_as_checked
from fp4tune.user_kernels.kernel import user_kernel

# The driver's statuses for a cubin or a launch that it will not accept. They leave the context usable.
_REJECTIONS = (
    "INVALID_VALUE",
    "INVALID_IMAGE",
    "INVALID_SOURCE",
    "INVALID_CLUSTER_SIZE",
    "LAUNCH_OUT_OF_RESOURCES",
    "NO_BINARY_FOR_GPU",
    "NOT_FOUND",
    "NOT_SUPPORTED",
)


class Serving(NamedTuple):
    problem: Problem
    device: int
    choice: Choice
    plan: Plan
    awaits_check: bool = False  # it was asked for during a capture, so it serves only that call


_serving: dict[tuple[Problem, int], Serving] = {}
_loaded: dict[tuple[Problem, int, str], Plan] = {}  # kept when choices change, because a cubin is never unloaded
_failed: dict[tuple[Problem, Target], list[Config]] = {}
_locks: dict[Hashable, Any] = {}


def plan_for(problem: Problem, device: int) -> Serving:
    """Choose, compile, load and check a problem's config on a GPU, unless that has been done."""
    known, target = _serving, local_target(device)  # if choices change meanwhile, the result goes to the old table
    with _locks.setdefault((problem, target), threading.RLock()):
        serving = known.get((problem, device)) or _first_that_works(choice.served_as(problem, target), device)
        if not serving.awaits_check:
            known[problem, device] = serving
        return serving


def _load(problem: Problem, device: int, config: Config) -> Plan:
    key = (problem, device, config_text(config))
    if key not in _loaded:
        plan = load_plan(problem, config, device)
        if (own := user_kernel(config)) and isinstance(plan, KernelPlan):
            other = cache(partial(_built_in_launcher, problem, device))
            plan.launch = only_as_checked(plan.launch, other, problem, own.contract(problem, local_target(device)))
        _loaded[key] = plan
    return _loaded[key]


def _built_in_launcher(problem: Problem, device: int) -> Launcher:
    """What serves the calls that are unlike those on which a user's winner was checked."""
    family, target = get_family(problem.family), local_target(device)
    warn_once(
        f"a built-in kernel serves the calls of {problem} that are not dense and aligned, or that yours cannot take"
    )

    def is_built_in(config: Config) -> bool:
        return isinstance(family.kernel(config), TemplateKernel) and not user_kernel(config)

    with _locks.setdefault((problem, target), threading.RLock()):
        plan = _first_that_works(problem, device, is_built_in).plan
    assert isinstance(plan, KernelPlan)
    return plan.launch


def retire(serving: Serving, error: Exception) -> bool:
    """Stop using a plan whose launch raised `error`. False if no other config could do better."""
    retired = _give_up(serving.problem, local_target(serving.device), serving.choice, error)
    if retired:
        choice.look_again()
    return retired


def _first_that_works(problem: Problem, device: int, fits: Callable[[Config], bool] = bool) -> Serving:
    target = local_target(device)
    for candidate in choice.candidates(problem, target, _failed.setdefault((problem, target), [])):
        if not fits(candidate.config):
            continue
        try:
            plan = _load(problem, device, candidate.config)
            is_checked = checking.check(problem, target, candidate.config, plan, device)
            return Serving(problem, device, candidate, plan, not is_checked)
        except Exception as error:
            if not _give_up(problem, target, candidate, error):
                raise
    raise AssertionError("the candidates end in an error, or in a default config that has not been given up")


def _give_up(problem: Problem, target: Target, chosen: Choice, error: Exception) -> bool:
    is_default = chosen.config == get_family(problem.family).default(problem, target)
    if not isinstance(error, WrongResult) and (is_default or not _is_fault_of_config(error)):
        return False
    text, reason = config_text(chosen.config), str(error).partition("\n")[0]
    _failed.setdefault((problem, target), []).append(chosen.config)
    warn_once(f"the {chosen.source} config of {problem} ({text}) failed, so the next best serves: {reason}")
    return True


def _is_fault_of_config(error: Exception) -> bool:
    """A missing compiler, a full GPU or an earlier kernel's crash would stop every config alike."""
    if isinstance(error, CudaError):
        return any(f"CUDA_ERROR_{status}" in str(error) for status in _REJECTIONS)
    if isinstance(error, Fp4tuneError):
        return isinstance(error, CompileError)
    return not isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | MemoryError)


def _forget() -> None:
    global _serving
    _serving = {}


choice.on_change(_forget)
