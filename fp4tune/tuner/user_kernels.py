"""What comes before and after the search of a user's kernel: the checks that need no GPU, and how it did."""

from dataclasses import dataclass

from fp4tune.codegen.kernel import Config
from fp4tune.codegen.pins import Pins
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.errors import CompileError
from fp4tune.runtime.building import build
from fp4tune.runtime.resources import Resources, cannot_launch, resources
from fp4tune.tuner.search.events import Run
from fp4tune.tuner.search.pinned_engine import own_space
from fp4tune.user_kernels.kernel import UserKernel, user_kernel

ARCH_WITHOUT_GPU = "sm_90a"


@dataclass(frozen=True)
class Compiled:
    config: Config  # the first
    configs: int  # how many are legal
    resources: list[Resources]


@dataclass(frozen=True)
class Entrant:
    config: Config
    us: float


@dataclass(frozen=True)
class Standing:
    """Times from one final."""

    best: Entrant  # of the user's kernel
    first: Entrant | None  # the config that the file has; None if it failed
    built_in: Entrant | None  # the fastest; None if all failed


def compile_first(kernel: UserKernel, problem: Problem, target: Target, pins: Pins | None = None) -> Compiled:
    """Raise if the declarations, the argument lists or the first config are at fault. This runs nothing."""
    space = own_space(kernel, problem, target, pins or {})
    cubin, schedule = build(problem, target, space[0]), kernel.schedule(problem, target, space[0])
    if reason := cannot_launch(cubin, schedule, target):
        raise CompileError(f"{kernel.declared.launches[0].where}: {reason}")
    return Compiled(space[0], len(space), resources(cubin, schedule, target))


def standing(run: Run, kernel: UserKernel) -> Standing | None:
    """None if the search ended before its final."""
    if not run.winner or not run.final:
        return None
    ranked = sorted((Entrant(*each) for each in run.final.times), key=lambda each: each.us)
    own = [each for each in ranked if each.config["kernel"] == kernel.name]
    first = kernel.space(run.problem, run.winner.key.target)[0]
    return Standing(
        next((each for each in own if each.config == run.winner.config), own[0]),
        next((each for each in own if each.config == first), None),
        next((each for each in ranked if not user_kernel(each.config)), None),
    )
