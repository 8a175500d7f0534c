"""A kernel as one file that needs no fp4tune: a standalone `.cu`, or a submission to GPU MODE."""

import hashlib
import re
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from fp4tune.codegen.compatibility import stored_problem
from fp4tune.codegen.family import Family
from fp4tune.codegen.kernel import Config, Schedule, TemplateKernel
from fp4tune.codegen.operands import Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.codegen.render import TEMPLATES, Source, environment, render
from fp4tune.codegen.target import ARCHITECTURES, Target
from fp4tune.export import user_kernel as exporting
from fp4tune.export.build_guard import build_guard
from fp4tune.user_kernels.kernel import alignment_of, user_kernel

_SUFFIXES = {"cu": ".cu.j2", "gpumode": ".gpumode.py.j2"}  # of a family's template for each format
FORMATS = tuple(_SUFFIXES)
FRAME = "export/standalone.cu.j2"
WORKSPACE_ALIGNMENT = 256  # what cudaMalloc gives
_WIDTH = 117


@dataclass(frozen=True)
class _Rendered:
    """One problem's kernel, as the templates see it."""

    problem: Problem
    config: Config
    provenance: str
    signature: Signature
    schedule: Schedule
    source: Source


def export(
    problem: Problem,
    target: Target,
    config: Config,
    *,
    format: str = "cu",
    provenance: str,
    filename: str | None = None,
    others: Sequence[tuple[Problem, Config, str]] = (),
    name: str | None = None,
) -> str:
    """The text of the file.

    `provenance` is the banner's sentence on where the config came from, and `filename` is what its nvcc line calls the
    file. A submission can hold the kernels of `others` too, each a problem with its config and provenance. `name`
    takes the place of the launcher's usual one.
    """
    family = get_family(problem.family)
    template = environment().get_template(template_name(family, format))
    kernels = [_render(family, target, *each) for each in ((problem, config, provenance), *others)]
    context = {
        "family": family,
        "target": target,
        "gpu": gpu_text(target),
        "comment": comment,
        "shape_text": shape_text,
    }
    if format == "gpumode":
        if own := next(filter(None, (user_kernel(each.config) for each in kernels)), None):
            cure = "export it as cu, or name a store without it"  # the harness passes operands that are not dense
            raise ValueError(f"the winner is your own {own.file}, which a submission cannot hold: {cure}")
        architectures = _architectures(family, target, kernels)
        return template.render(context, kernels=kernels, architectures=architectures, python_string=_python_string)
    if others:
        raise ValueError("a .cu file holds one shape: export each to its own file")

    name = name or launcher_name(problem, target)
    file = PurePath(filename or f"{name}.cu")
    language = "" if file.suffix == ".cu" else " -x cu"
    own, signature = user_kernel(config), kernels[0].signature
    gencode = gencode_flag(target)
    return template.render(
        {**family.template_values(problem), **context, **vars(kernels[0])},
        variant=dict(problem.variant),
        name=name,
        own_includes=exporting.includes(own) if own else None,
        own_alignments={each.name: alignment_of(each) for each in (*signature.inputs, signature.output) if own},
        tag=hashlib.sha256(f"{name} {kernels[0].source.hash} {kernels[0].schedule}".encode()).hexdigest()[:8],
        guard=build_guard(kernels[0].source, kernels[0].schedule),
        gencode=gencode,
        nvcc=f"nvcc -std=c++17 -O3 {gencode}{language}",
        source_file=_shell_word(file.name),
        program_file=_shell_word(f"{file.stem}_check"),
        WORKSPACE_ALIGNMENT=WORKSPACE_ALIGNMENT,
    )


def launcher_name(problem: Problem, target: Target) -> str:
    """What a `.cu` calls its launcher. It depends neither on the config nor on options at their older value."""
    shape = "x".join(str(size) for _, size in problem.dims)
    # Added options come and go from the name, so their values alone could not tell two variants apart.
    added = {option.name for option in get_family(problem.family).options if option.older is not None}
    variant = (f"{name}_{value}" if name in added else value for name, value in stored_problem(problem).variant)
    words = (problem.family, shape, *variant, target.arch.replace("_", ""))
    return re.sub(r"^(?=\d)|\W", "_", "_".join(words), flags=re.ASCII)


def template_name(family: Family, format: str) -> str:
    if format not in FORMATS:
        raise ValueError(f"unknown format {format!r}: choose from {', '.join(FORMATS)}")
    own = f"{family.export_folder}/{family.name}{_SUFFIXES[format]}"
    if (TEMPLATES / own).is_file():
        return own
    if format != "cu":
        raise ValueError(f"{family.name} has no {format} format: export it as cu")
    return FRAME


def _render(family: Family, target: Target, problem: Problem, config: Config, provenance: str) -> _Rendered:
    if problem.family != family.name:
        raise ValueError(f"one file cannot hold both {family.name} and {problem.family}")
    source, kernel = render(problem, target, config), family.kernel(config)
    if own := user_kernel(config):
        source = exporting.exported_source(own, problem, target, config)
    assert isinstance(kernel, TemplateKernel)  # render refuses any other
    schedule = kernel.schedule(problem, target, config)
    return _Rendered(problem, config, provenance, family.signature(problem), schedule, source)


def _architectures(family: Family, target: Target, kernels: list[_Rendered]) -> list[str]:
    """The architectures on which the same sources and launches are legal."""

    def runs(other: Target, kernel: _Rendered) -> bool:
        if family.illegal(kernel.problem, other, kernel.config):
            return False
        return _render(family, other, kernel.problem, kernel.config, kernel.provenance) == kernel

    candidates = dict.fromkeys((*ARCHITECTURES, target.arch))
    return [arch for arch in candidates if all(runs(replace(target, arch=arch), kernel) for kernel in kernels)]


def gpu_text(target: Target) -> str:
    return f"{target.name or 'any'} ({target.arch}, {target.sms} SMs{'' if target.name else ' assumed'})"


def gencode_flag(target: Target) -> str:
    return f"-gencode=arch={target.arch.replace('sm_', 'compute_')},code={target.arch}"


def shape_text(problem: Problem) -> str:
    named = [(name.upper(), size) for name, size in problem.dims]
    return ", ".join(f"{name} = {value}" for name, value in (*named, *problem.variant))


def _python_string(source: str) -> str:
    """A literal for text that ends in a newline, as readable as it can be."""
    return repr(source) if '"""' in source else f'r"""{source}"""'


def _shell_word(name: str) -> str:
    return shlex.quote(f"./{name}" if name.startswith("-") else name)


def comment(prefix: str, text: str, wrap: bool = True) -> str:
    """Any text as a line comment of C++ or Python, whose marker starts `prefix`. Nothing in it can become code."""
    marker, prefix = prefix.split()[0], prefix if prefix.endswith(" ") else f"{prefix} "
    text = "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)
    lines = textwrap.wrap(text, _WIDTH - len(prefix), break_on_hyphens=False) if wrap else [text.rstrip()]
    # In C++ a backslash at the end of a line, or its trigraph, would draw the next line into the comment.
    lines = [f"{line} {marker}" if line.endswith(("\\", "??/")) else line for line in lines or [""]]
    return (prefix + f"\n{marker:{len(prefix)}}".join(lines)).rstrip()
