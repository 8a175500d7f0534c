"""A kernel as one file that needs no fp4tune."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import PurePath

from fp4tune.codegen.compatibility import stored_problem
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.export.build_guard import build_guard
from fp4tune.export.interface import Interface, schedule_of
from fp4tune.export.submission import Request, submission
from fp4tune.export.user_kernel import user_export
from fp4tune.families import get_family
from fp4tune.user_kernels.kernel import user_kernel

FORMATS = ("cu", "gpumode")


def export(
    problem: Problem,
    target: Target,
    config: Config,
    *,
    format: str = "cu",
    provenance: str,
    filename: str | None = None,
    others: Sequence[Request] = (),
    name: str | None = None,
) -> str:
    """The text of the file.

    `provenance` is the banner's sentence on where the config came from, and `filename` is what its nvcc line calls the
    file. A submission can hold the kernels of `others` too. A library gives the `name` of the launcher.
    """
    if format not in FORMATS:
        raise ValueError(f"unknown format {format!r}: choose from {', '.join(FORMATS)}")
    if format == "gpumode":
        return submission([(problem, config, provenance), *others], target)
    if others:
        raise ValueError("a .cu file holds one shape: export each to its own file")

    source, schedule = render(problem, target, config), schedule_of(problem, target, config)
    in_library, name = name is not None, name or launcher_name(problem, target)
    interface = Interface(name, problem, target, config, schedule)
    values = {
        "provenance": provenance,
        "file": PurePath(filename or f"{name}.cu"),
        "tag": hashlib.sha256(f"{name} {source.hash} {schedule}".encode()).hexdigest()[:8],
        "guard": build_guard(source, schedule, target),
    }
    if own := user_kernel(config):
        return user_export(interface, own, problem, target, config, in_library=in_library, **values)
    return interface.render("export/single_file.cu.j2", source=source, **values)


def launcher_name(problem: Problem, target: Target) -> str:
    """What a `.cu` calls its launcher. It depends neither on the config nor on options at their older value."""
    shape = "x".join(str(size) for _, size in problem.dims)
    # Added options come and go from the name, so their values alone could not tell two variants apart.
    added = {option.name for option in get_family(problem.family).options if option.older is not None}
    variant = (f"{name}_{value}" if name in added else value for name, value in stored_problem(problem).variant)
    words = (problem.family, shape, *variant, target.arch.replace("_", ""))
    return re.sub(r"^(?=\d)|\W", "_", "_".join(words), flags=re.ASCII)
