"""Kernels as a `submission.py` for GPU MODE's harness."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fp4tune.codegen.compile import entry_names
from fp4tune.codegen.jinja import TEMPLATES
from fp4tune.codegen.kernel import Config, Schedule
from fp4tune.codegen.operands import Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import Source, render
from fp4tune.codegen.target import ARCHITECTURES, Target
from fp4tune.export.interface import schedule_of
from fp4tune.export.text import rendered
from fp4tune.families import get_family
from fp4tune.families.nvfp4_operands import Nvfp4Family
from fp4tune.runtime.building import build
from fp4tune.user_kernels.kernel import UserKernel, user_kernel
from fp4tune.user_kernels.tensor_maps import PARAMETER_BYTES

Request = tuple[Problem, Config, str]  # with a sentence on where the config came from
_HOST_IO = re.compile(r"(?m)^[ \t]*#[ \t]*include[ \t]*<\w*stream>.*\n")  # which served the host code that is left out


class _Entry(NamedTuple):
    """One problem's kernel, as the template sees it."""

    problem: Problem
    provenance: str
    signature: Signature
    source: Source
    schedule: Schedule


class _OwnEntry(NamedTuple):
    """The same of a user's kernel."""

    problem: Problem
    provenance: str
    source: str
    cubin: str
    schedule: Schedule
    scratch: dict[str, int]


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
        if user_kernel(config) and not isinstance(family, Nvfp4Family):
            raise ValueError(f"a submission for {family.name} cannot hold a kernel of your own: export it as cu")
    built_in = [request for request in requests if not user_kernel(request[1])]
    own = [_own_entry(kernel, request, target) for request in requests if (kernel := user_kernel(request[1]))]
    entries = [_entry(request, target) for request in built_in]
    if any(launch.boxes for entry in entries for launch in entry.schedule.launches):
        raise ValueError("the kernel takes a TMA descriptor, which a submission cannot pass: export it as cu")

    def is_same_on(other: Target) -> bool:
        legal = not any(family.illegal(problem, other, config) for problem, config, _ in built_in)
        return legal and [_entry(request, other) for request in built_in] == entries

    others = dict.fromkeys((*ARCHITECTURES, target.arch))
    text = rendered(
        template,
        family=family,
        target=target,
        kernels=entries,
        own=own,
        architectures=[target.arch] if own else [each for each in others if is_same_on(replace(target, arch=each))],
        factors=family.signature(requests[0][0]).factors,
        MAP_BYTES=PARAMETER_BYTES,
    )
    if lines := list(dict.fromkeys(line.strip()[:120] for line in text.splitlines() if "stream" in line.lower())):
        quoted = "".join(f"\n  {line}" for line in lines[:8])
        raise ValueError(f'GPU MODE rejects a submission that has the word "stream", and these lines would:{quoted}')
    return text


def _own_entry(kernel: UserKernel, request: Request, target: Target) -> _OwnEntry:
    problem, config, provenance = request
    cubin, schedule = build(problem, target, config), kernel.schedule(problem, target, config)
    named = zip(schedule.launches, entry_names(cubin), strict=True)
    # A harness passes new weights at each call, so a kernel that packs them does so each time.
    launches = sorted((replace(launch, function=name) for launch, name in named), key=lambda each: not each.packs)
    sizes = dict(zip(kernel.contract(problem, target).packed, schedule.packed_bytes, strict=True))
    scratch = {name: size for name, size in (sizes | {"workspace": schedule.workspace_bytes}).items() if size}
    source = _HOST_IO.sub("", kernel.configured(problem, target, config)).strip() + "\n"
    ordered = replace(schedule, launches=tuple(launches))
    return _OwnEntry(problem, provenance, source, zlib.compress(cubin).hex(), ordered, scratch)


def _entry(request: Request, target: Target) -> _Entry:
    problem, config, provenance = request
    signature, source = get_family(problem.family).signature(problem), render(problem, target, config)
    return _Entry(problem, provenance, signature, source, schedule_of(problem, target, config))
