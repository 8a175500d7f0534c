"""The kernels' sources. Each holds only device code, which nvcc compiles several times faster than host code."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fp4tune.codegen import library
from fp4tune.codegen.kernel import Schedule, TemplateKernel
from fp4tune.codegen.render import Source, render, template_context
from fp4tune.export.library.functions import Function
from fp4tune.export.library.interface import library_environment
from fp4tune.export.library.outline import Include, Part, outline
from fp4tune.export.library.sharing import SharedCode
from fp4tune.export.single_file import comment, shape_text
from fp4tune.families import get_family
from fp4tune.runtime.explain import Explanation

_HELPERS = "common/helpers.cuh"


def kernel_name(function: Function, chosen: Explanation) -> str:
    return f"m{chosen.problem['m']}" if function.takes_tokens else "kernel"


def schedule_of(chosen: Explanation) -> Schedule:
    return _kernel(chosen).schedule(chosen.problem, chosen.target, chosen.config)


def kernel_files(functions: Iterable[Function]) -> dict[str, str]:
    """By their paths under src."""
    files: dict[str, str] = {}
    kernels = {f"{each.name}/{kernel_name(each, chosen)}.cu": chosen for each in functions for chosen in each.kernels}
    sources = {path: render(chosen.problem, chosen.target, chosen.config) for path, chosen in kernels.items()}
    for path, chosen in kernels.items():
        if Path(_kernel(chosen).template).is_absolute():  # its own names may be those of another kernel's helpers
            files[path] = _banner(chosen) + sources.pop(path).text
    if not sources:
        return files
    shared = SharedCode({path: _outline(kernels[path]) for path in sources}, "common", ".cuh")
    helpers, wanted = _helpers(sources)
    for path, source in sources.items():
        parts = (source.constants + "\n", shared.definitions(path) + wanted[path], f'#include "{_HELPERS}"\n')
        files[path] = _banner(kernels[path]) + "\n".join(filter(None, (*parts, shared.texts[path])))
    return files | shared.headers | {_HELPERS: helpers}


def _kernel(chosen: Explanation) -> TemplateKernel:
    kernel = get_family(chosen.problem.family).kernel(chosen.config)
    assert isinstance(kernel, TemplateKernel)  # a library call has given way to a template
    return kernel


def _banner(chosen: Explanation) -> str:
    summary = f"{chosen.problem.family}: {shape_text(chosen.problem)}"
    return f"{comment('//', summary)}\n{comment('//', chosen.reason)}\n\n"


def _outline(chosen: Explanation) -> list[Part]:
    kernel = _kernel(chosen)
    context = template_context(kernel, chosen.problem, chosen.target, chosen.config)
    operands = library_environment().get_template("operands.cu.j2").render(context)
    body = library_environment(with_marks=True).get_template(kernel.template).render(context)
    return [tuple(operands.split("\n")), Include(kernel.template, outline(body))]


def _helpers(sources: Mapping[str, Source]) -> tuple[str, dict[str, str]]:
    """One header with the definitions from templates/lib that any kernel uses, and the macros that each kernel needs.

    A definition adds nothing to the code of a kernel that does not use it. But one that reads a knob would not compile
    in a kernel without that knob, so a kernel has to ask for it.
    """
    knobs = {name for source in sources.values() for name in re.findall(r"constexpr \w+ (\w+) =", source.constants)}
    texts = {path: source.text for path, source in sources.items()}
    kept = ["// The kernels' basic types, a wrapper for each PTX instruction, and small helpers."]
    wanted = dict.fromkeys(sources, "")
    for each in library.paragraphs((*library.TYPES, *library.PTX, *library.HELPERS)):
        users = [path for path, text in texts.items() if each.defines and each.text in text]
        if users and each.mentions & knobs and len(users) < len(sources):
            knobs |= each.defines
            macro = f"USES_{min(each.defines).upper()}"
            kept.append(f"#if {macro}\n{each.text}\n#endif")
            wanted |= {path: f"{wanted[path]}#define {macro} 1\n" for path in users if f" {macro} " not in wanted[path]}
        elif users:
            kept.append(each.text)
    return "\n\n".join(kept) + "\n", wanted
