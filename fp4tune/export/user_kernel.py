"""A user's kernel as part of an exported `.cu`, where it stands in a namespace beside the launcher's own names."""

import re
from typing import NamedTuple

from fp4tune.codegen import cpp
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.user_kernels import headers
from fp4tune.user_kernels.kernel import UserKernel


class UserCode(NamedTuple):
    name: str
    code: str
    includes: list[str]
    macros: list[str]  # that the code defines


def user_code(kernel: UserKernel, problem: Problem, target: Target, config: Config) -> UserCode:
    code = _without_includes(kernel.configured(problem, target, config))
    code = re.sub(r'\bextern\s*"C"', 'extern "C++"', code)  # so that two exports of it can be linked together
    macros = list(dict.fromkeys(name for name, _ in cpp.macros(kernel.code)))
    return UserCode(kernel.name, code, _includes(kernel), macros)


def _includes(kernel: UserKernel) -> list[str]:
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


def _without_includes(text: str) -> str:
    """Also without `#line` directives, so that the compiler's messages point into the export."""
    parts, at = [], 0
    for directive in cpp.DIRECTIVE.finditer(cpp.masked(text, literals=False)):
        if directive[1] in ("include", "line"):
            parts.append(text[at : directive.start()])
            at = directive.start() + len(directive[0].rstrip())
            at += text.startswith("\n", at)
    return "".join([*parts, text[at:]]).strip()
