"""Kernels as a `submission.py` for GPU MODE's harness."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fp4tune.codegen.jinja import TEMPLATES
from fp4tune.codegen.kernel import Config, Schedule
from fp4tune.codegen.operands import Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import Source, render
from fp4tune.codegen.target import ARCHITECTURES, Target
from fp4tune.export.interface import schedule_of
from fp4tune.export.text import rendered
from fp4tune.families import get_family
from fp4tune.user_kernels.kernel import user_kernel

Request = tuple[Problem, Config, str]  # with a sentence on where the config came from


class _Entry(NamedTuple):
    """One problem's kernel, as the template sees it."""

    problem: Problem
    provenance: str
    signature: Signature
    source: Source
    schedule: Schedule


def submission(requests: Sequence[Request], target: Target) -> str:
    family = get_family(requests[0][0].family)
    template = f"{family.export_folder}/{family.name}.gpumode.py.j2"
    if not (TEMPLATES / template).is_file():
        raise ValueError(f"{family.name} has no gpumode format: export it as cu")
    by_shape: dict[object, Problem] = {}
    for problem, config, _ in requests:
        if problem.family != family.name:
            raise ValueError(f"one file cannot hold both {family.name} and {problem.family}")
        if (first := by_shape.setdefault(problem.dims, problem)) != problem:
            raise ValueError(f"a submission finds a kernel by its shape, so it cannot hold both {first} and {problem}")
        if own := user_kernel(config):
            cure = "export it as cu, or name a store without it"  # the harness passes operands that are not dense
            raise ValueError(f"the winner is your own {own.file}, which a submission cannot hold: {cure}")
    entries = [_entry(request, target) for request in requests]
    if any(launch.boxes for entry in entries for launch in entry.schedule.launches):
        raise ValueError("the kernel takes a TMA descriptor, which a submission cannot pass: export it as cu")

    def is_same_on(other: Target) -> bool:
        legal = not any(family.illegal(problem, other, config) for problem, config, _ in requests)
        return legal and [_entry(request, other) for request in requests] == entries

    architectures = [
        each for each in dict.fromkeys((*ARCHITECTURES, target.arch)) if is_same_on(replace(target, arch=each))
    ]
    return rendered(template, family=family, target=target, kernels=entries, architectures=architectures)


def _entry(request: Request, target: Target) -> _Entry:
    problem, config, provenance = request
    signature, source = get_family(problem.family).signature(problem), render(problem, target, config)
    return _Entry(problem, provenance, signature, source, schedule_of(problem, target, config))
