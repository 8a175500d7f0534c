"""Compiling a user's kernel with NVRTC or nvcc, and errors that point into the user's files."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from fp4tune.codegen import cpp
from fp4tune.codegen.compile import Extras, compile_source
from fp4tune.codegen.jinja import read_template
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.nvcc import find_nvcc, nvcc_version
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.errors import CompileError
from fp4tune.integers import ceil_div
from fp4tune.user_kernels import headers
from fp4tune.user_kernels.kernel import UserKernel

NVCC_OPTIONS = ("--expt-relaxed-constexpr", "--extended-lambda")  # NVRTC allows both without being asked
_PRELUDES = {"fp4tune_prelude.cuh": "user/prelude.cuh", "fp4tune_checks.cuh": "user/checks.cuh"}
_MOST_LINES = 40
_ASSERTION = re.compile(r'(.*?): error: static assertion failed with "fp4tune: (.*)"')
_IN_PTX = re.compile(r"ptxas application ptx input, line (\d+); (?:error|fatal) *: ")
_CPP_20 = re.compile(r"\b(concept|requires|consteval|constinit|std::(bit_cast|span))\b|<=>|(?i:c\+\+20)")
_OURS = re.compile(r'fp4tune_check::|fp4tune_entry|^__nv_name_map|"fp4tune: ')  # errors in what follows the user's code
_REGISTER_FILE = 1 << 16


class CompilerInput(NamedTuple):
    source: str
    extras: Extras


def compiler_inputs(
    kernel: UserKernel, problem: Problem, target: Target, config: Config, shaken: bool = False
) -> Iterator[CompilerInput]:
    """What to try in turn: NVRTC, and then nvcc if it is installed. CUTLASS is written for nvcc, which goes first."""
    flags, launches = kernel.declared.flags, kernel.schedule(problem, target, config).launches
    options, entries = compiler_options(kernel), tuple(launch.function for launch in launches)
    if shaken:  # the delays take registers, and a block must still fit
        warps = max(4 * ceil_div(launch.threads, 128) for launch in launches)
        most = min(255, _REGISTER_FILE // (32 * warps) // 8 * 8)
        options = [*(each for each in options if each != flags.options.get("maxrregcount")), f"--maxrregcount={most}"]
    has_cutlass = _cutlass_folder(kernel) is not None
    if not (has_cutlass and find_nvcc()):
        source = kernel.whole_source(problem, target, config, shaken)
        more = [*(f"--pre-include={name}" for name in _PRELUDES), *(f"-I{each}" for each in headers.toolkit_folders())]
        files = {name: read_template(path) for name, path in _PRELUDES.items()} | headers.stand_ins(source, has_cutlass)
        yield CompilerInput(source, Extras(("-default-device", *options, *more), tuple(files.items()), entries))
    if find_nvcc():
        source = read_template("user/checks.cuh") + kernel.whole_source(problem, target, config, shaken, nvcc=True)
        yield CompilerInput(source, Extras((*options, *NVCC_OPTIONS), (), entries, nvcc_version()))


def compiler_options(kernel: UserKernel) -> list[str]:
    """The flags that both compilers get."""
    options, cutlass = {"std": "-std=c++17"} | kernel.declared.flags.options, _cutlass_folder(kernel)
    return [*options.values(), *([f"-I{cutlass}"] if cutlass else [])]


def _cutlass_folder(kernel: UserKernel) -> str | None:
    return headers.cutlass_folder(kernel.declared.flags.cutlass) if headers.uses_cutlass(kernel.text) else None


def nvcc_may_mend(error: CompileError) -> bool:
    """False if NVRTC got through the user's code, and the fault lies in a launch's declaration or in the PTX."""
    log = str(error).partition(": ")[2]
    return not _IN_PTX.search(log) and bool(_theirs(_errors(log)))


def _errors(log: str) -> list[str]:
    messages = [each.strip("\n") for each in re.split(r"\n\n+", log) if each.strip()]
    return [each for each in messages if re.search(r"\b(error|fatal) *[:#]", each)] or messages


def _theirs(errors: list[str]) -> list[str]:
    return [each for each in errors if not _OURS.search(each)]


def explained(error: CompileError, kernel: UserKernel, source: str, arch: str, given: Extras) -> CompileError:
    """The compiler's log with the user's paths and lines, as an editor can open them, and with any cure we know."""
    lead, _, log = str(error).partition(": ")
    if _IN_PTX.search(log):
        log = _ptx_located(source, arch, given) or log

    def located(match: re.Match[str]) -> str:
        return f"{os.path.normpath(os.path.join(kernel.folder, match[1]))}:{match[2]}: "

    log = re.sub(r"(?m)^(\S.*?)[(:](\d+)(?:\)|:\d+): (?=error|fatal|warning|catastrophic|note)", located, log)
    errors = _errors(log)
    theirs = _theirs(errors)  # an error in the user's code makes the later checks fail too, and those are not shown
    unfit = [f"{match[1]}: {match[2]}" for each in errors if (match := _ASSERTION.match(each))]
    lines = "\n".join(theirs or _not_kernels(log, kernel) or unfit or errors).splitlines()
    lines[_MOST_LINES:] = ["..."] * (len(lines) > _MOST_LINES)
    cures = _cures(log, kernel, source, bool(given.nvcc)) if theirs else ()
    return CompileError("\n".join([f"{kernel.path}: {lead}", *lines, *cures]))


def _ptx_located(source: str, arch: str, given: Extras) -> str | None:
    """The assembler's errors, such as those of inline PTX, at lines of the source and not of the PTX."""
    given = given._replace(options=(*given.options, "-lineinfo"))
    try:
        text = compile_source(source, arch.replace("sm_", "compute_"), given).decode(errors="replace")
    except CompileError:
        return None
    ptx, files = text.split("\n"), dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', text))
    ours = {os.path.abspath(name): name for name in re.findall(r'(?m)^#line \d+ "(.*)"$', source)}

    def located(match: re.Match[str]) -> str:
        marks = (re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line) for line in reversed(ptx[: int(match[1])]))
        if not (mark := next(filter(None, marks), None)):
            return match[0]
        name = files.get(mark[1], "")
        return f"{ours.get(os.path.abspath(name), name)}({mark[2]}): error: "

    try:
        compile_source(source, arch, given)
    except CompileError as error:
        return _IN_PTX.sub(located, str(error).partition(": ")[2])
    return None


def _not_kernels(log: str, kernel: UserKernel) -> list[str]:
    """A message for each launch of what is not exactly one `__global__` function."""
    named = dict.fromkeys(re.findall(r"(?:#pragma nv_mangled_name |fp4tune_entry.*?&)([\w:]+)([^;\n]*)", log))
    return [
        f"{launch.where}: {name}{rest} is not one __global__ function: check its template arguments, if it has any"
        for name, rest in named
        for launch in kernel.declared.launches
        if launch.function == name
    ]


def _cures(log: str, kernel: UserKernel, source: str, by_nvcc: bool) -> list[str]:
    if headers.uses_cutlass(kernel.text) and not _cutlass_folder(kernel):
        return [f"CuTe's headers were not found: {headers.INSTALL_CUTLASS}."]
    if missing := re.search(r'not open source file "(.*?)"|error: (\S+): No such file', log):
        name = missing[1] or missing[2]
        if headers.is_toolkit_header(name) or name.startswith("crt/"):
            folders = " or ".join(headers.toolkit_folders())
            return [f"CUDA's header {name} was not found{folders and f' in {folders}'}: {headers.INSTALL}."]
        return [f"If {name} is in another folder, name that with --include."]
    undefined, code = dict.fromkeys(re.findall(r'identifier "(\w+)" is undefined', log)), cpp.masked(source)
    hosts = [name for name in undefined if cpp.definitions(kernel.code, name) and not cpp.definitions(code, name)]
    hosts += re.findall(r'calling a __host__ function\("(\w+)', log)
    cures = [f"{name} has no __device__, so it is a host function." for name in dict.fromkeys(hosts)]
    if names := headers.left_out(kernel.text):
        cures.append(f"Not found, and left out as host code: {', '.join(names)}. Name your own folders with --include.")
    if "std" not in kernel.declared.flags.options and _CPP_20.search(kernel.code + log):
        cures.append("For C++20, add the line `// fp4tune flags: -std=c++20`.")
    if "std::" in log and not by_nvcc and not headers.is_installed("cuda/std/version"):
        cures.append("Device code takes std:: from libcu++, which fp4tune's extra cu13 (cu12 for CUDA 12) brings.")
    if re.search(r"\b(torch|at|c10)::", log) or (not by_nvcc and re.search(r'\bstd::|"std"|\bcuda[A-Z]|<<<', log)):
        cures.append("Host functions are left out. Put other host code between #ifndef __CUDACC_RTC__ and #endif.")
    if not find_nvcc():
        cures.append("If nvcc compiles this file, install the CUDA toolkit or set CUDA_HOME: fp4tune then uses nvcc.")
    return cures
