"""A user's kernel as an exported `.cu`: its own text or, where nvcc cannot build that, the cubin that was checked."""

import re
import shlex
from typing import Any

from fp4tune.codegen import cpp
from fp4tune.codegen.compile import FLAGS, entry_names
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.nvcc import find_nvcc, run_nvcc
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.errors import CompileError, warn_once
from fp4tune.export.interface import Interface
from fp4tune.runtime.building import build
from fp4tune.user_kernels import compiling, headers
from fp4tune.user_kernels.host_code import functions, words_for
from fp4tune.user_kernels.kernel import UserKernel
from fp4tune.user_kernels.tensor_maps import PARAMETER_BYTES, TensorMap

_LINKS_ALONE = ("static", "inline", "__inline__", "__forceinline__", "constexpr", "consteval", "__global__")


def user_export(
    interface: Interface,
    kernel: UserKernel,
    problem: Problem,
    target: Target,
    config: Config,
    *,
    in_library: bool,
    **values: Any,
) -> str:
    """The text of the file. A library's build gives it none of the kernel's flags."""
    arguments = (each for launch in kernel.schedule(problem, target, config).launches for each in launch.arguments)
    values |= {
        "kernel": kernel,
        "code": _linkable(kernel.configured(problem, target, config, nvcc=True)),
        "tensor_maps": list(dict.fromkeys(each for each in arguments if isinstance(each, TensorMap))),
        "MAP_BYTES": PARAMETER_BYTES,
    }

    def rendered(options: list[str], cubin: bytes = b"", **more: object) -> str:
        needs_cutlass = not cubin and headers.uses_cutlass(kernel.text)
        words = map(shlex.quote, options)
        return interface.render(
            "export/user/file.cu.j2", options=words, cubin=cubin, needs_cutlass=needs_cutlass, **values, **more
        )

    options = compiling.compiler_options(kernel)
    if in_library and options != list(FLAGS):
        reason = "it needs flags that a library's build does not have"
    else:
        options += [] if in_library else compiling.NVCC_OPTIONS
        text = rendered(options)
        if not (reason := _why_it_does_not_build(text, target, options)):
            return text
    cubin = build(problem, target, config)  # this names the error of a kernel that no compiler takes
    warn_once(f"the export of {kernel.file} holds a cubin in the place of the source, because {reason}")
    values["guard"] = None  # the build compiles no device code
    return rendered(list(FLAGS), cubin, entries=entry_names(cubin), reason=reason)


def _why_it_does_not_build(text: str, target: Target, options: list[str]) -> str:
    """NVRTC takes some code that nvcc does not, such as a table or a method that lacks `__device__`."""
    try:
        if find_nvcc():
            run_nvcc("export.cu", text, target.arch, [*options, "-c"])
    except CompileError as error:
        lead, _, log = str(error).partition(": ")
        return f"{lead}: {[*re.findall(r'(?:error|fatal) *: (.*)', log), log][0]}"
    return ""


def _linkable(text: str) -> str:
    """The same code, such that two exports of it link together, and without `#line`, so that messages point into it.

    nvcc gives each `__device__` function a body on the host too, which only `inline` lets two objects share.
    """
    code = cpp.masked(text)
    is_device, links_alone = words_for(code, ["__device__"]), words_for(code, _LINKS_ALONE)
    edits = [
        (*each.span(), 'extern "C++"') for each in re.finditer(r'\bextern\s*"C"', text) if code[each.start()] == "e"
    ]
    edits += [(each.start(), each.end() + 1, "") for each in cpp.DIRECTIVE.finditer(code) if each[1] == "line"]
    for start, end, head in functions(code):
        words = {word[0]: start + word.start() for word in reversed(list(re.finditer(r"\w+", head)))}
        places = [words[word] for word in is_device & words.keys()]
        if places and links_alone.isdisjoint(words):
            edits.append((min(places), min(places), "inline "))
        elif not places and "constexpr" in words and "__host__" not in words and code[end - 1] == "}":
            # Device code could otherwise call it only under a flag.
            edits.append((words["constexpr"], words["constexpr"], "__host__ __device__ "))
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text.strip()
