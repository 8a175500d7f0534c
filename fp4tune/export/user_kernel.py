"""A user's kernel as part of an exported `.cu`, where it stands in a namespace beside the launcher's own names."""

import re

from fp4tune.codegen import cpp
from fp4tune.codegen.jinja import environment, read_template
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import Source, link
from fp4tune.codegen.target import Target
from fp4tune.user_kernels import headers
from fp4tune.user_kernels.kernel import UserKernel
from fp4tune.user_kernels.source import configured


def includes(kernel: UserKernel) -> list[str]:
    """The file's #include lines, which cannot stand inside a namespace.

    A header from neither CUDA nor the standard library is optional: it served host code, or an #if that is not taken.
    """
    names = (match["name"] for match in headers.INCLUDE.finditer(cpp.masked(kernel.text, literals=False)))
    return [
        f"#include <{name}>"
        if name.isidentifier() or headers.is_toolkit_header(name)
        else f"#if __has_include(<{name}>)\n#include <{name}>\n#endif"
        for name in dict.fromkeys(names)
        if re.fullmatch(r"[\w./+-]+", name) and name not in ("cuda_runtime.h", "stdint.h", "string.h")
    ]


def exported_source(kernel: UserKernel, problem: Problem, target: Target, config: Config) -> Source:
    """It defines the dimensions, `Operands`, and `user::fp4tune_launch(op, stream)`. It leaves no macro behind."""
    signature = kernel.scope(problem, target).signature
    code = _without_includes(configured(kernel, problem, target, config))
    code = re.sub(r'\bextern\s*"C"', 'extern "C++"', code)  # so that two exports of it can be linked together
    macros = list(dict.fromkeys(name for name, _ in cpp.macros(kernel.code)))
    constants, operands, body = (
        environment()
        .get_template(name)
        .render(
            problem=problem,
            knobs=(),
            signature=signature,
            file=kernel.name,
            code=code,
            macros=macros,
            launches=kernel.schedule(problem, target, config).launches,
        )
        for name in ("constants.cu.j2", "operands.cu.j2", "user/exported.cu.j2")
    )
    ours = link(constants, operands)
    saved = "".join(f'#pragma push_macro("{name}")\n' for name in macros)
    # The dimensions come last, so that the user's code cannot mean them by a name of its own.
    parts = (read_template("user/launch.cuh"), saved + body, ours.text)
    return Source("", "", "", "\n".join(parts).rstrip())


def _without_includes(text: str) -> str:
    """Also without `#line` directives, so that the compiler's messages point into the export."""
    parts, at = [], 0
    for directive in cpp.DIRECTIVE.finditer(cpp.masked(text, literals=False)):
        if directive[1] in ("include", "line"):
            parts.append(text[at : directive.start()])
            at = directive.start() + len(directive[0].rstrip())
            at += text.startswith("\n", at)
    return "".join([*parts, text[at:]]).strip()
