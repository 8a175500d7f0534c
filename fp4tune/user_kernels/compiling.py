"""Compiling a user's kernel with NVRTC, and errors that point into the user's files."""

import os
import re

from fp4tune.codegen import cpp
from fp4tune.codegen.compile import Extras, compile_source
from fp4tune.codegen.jinja import read_template
from fp4tune.codegen.kernel import Schedule
from fp4tune.errors import CompileError
from fp4tune.integers import ceil_div
from fp4tune.user_kernels import headers
from fp4tune.user_kernels.kernel import UserKernel

_PRELUDES = {"fp4tune_prelude.cuh": "user/prelude.cuh", "fp4tune_checks.cuh": "user/checks.cuh"}
_MOST_LINES = 40
_ASSERTION = re.compile(r'(.*?): error: static assertion failed with "fp4tune: (.*)"')
_IN_PTX = re.compile(r"ptxas application ptx input, line (\d+); (?:error|fatal) *: ")
_REGISTER_FILE = 1 << 16


def extras(source: str, schedule: Schedule, shaken: bool = False) -> Extras:
    folders = headers.toolkit_folders()
    options = ["-default-device", *(f"--pre-include={name}" for name in _PRELUDES), *(f"-I{each}" for each in folders)]
    if shaken:  # the delays take registers, and a block must still fit
        warps = max(4 * ceil_div(launch.threads, 128) for launch in schedule.launches)
        options.append(f"--maxrregcount={min(255, _REGISTER_FILE // (32 * warps) // 8 * 8)}")
    files = {name: read_template(path) for name, path in _PRELUDES.items()} | headers.stand_ins(source)
    return Extras(tuple(options), tuple(files.items()), tuple(launch.function for launch in schedule.launches))


def explained(error: CompileError, kernel: UserKernel, source: str, arch: str, given: Extras) -> CompileError:
    """NVRTC's log with the user's paths and lines, as an editor can open them, and with the cure where we know it."""
    lead, _, log = str(error).partition(": ")
    if _IN_PTX.search(log):
        log = _ptx_located(source, arch, given) or log

    def located(match: re.Match[str]) -> str:
        return f"{os.path.normpath(os.path.join(kernel.folder, match[1]))}:{match[2]}: "

    log = re.sub(r"(?m)^(\S.*?)\((\d+)\): (?=error|warning|catastrophic|note)", located, log)
    messages = [each.strip("\n") for each in re.split(r"\n\n+", log) if each.strip()]
    errors = [each for each in messages if re.search(r"\b(error|fatal) *[:#]", each)] or messages
    # An error in the user's code makes the later checks fail too, so only the first kind that occurs is shown.
    theirs = [each for each in errors if not re.search(r"fp4tune_check::|^__nv_name_map|\"fp4tune: ", each)]
    unfit = [f"{match[1]}: {match[2]}" for each in errors if (match := _ASSERTION.match(each))]
    lines = "\n".join(theirs or _not_kernels(log, kernel) or unfit or errors).splitlines()
    lines[_MOST_LINES:] = ["..."] * (len(lines) > _MOST_LINES)
    cures = _cures(log, kernel, source) if theirs else ()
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
    named = dict.fromkeys(re.findall(r"#pragma nv_mangled_name ([\w:]+)(.*)", log))
    return [
        f"{launch.where}: {name}{rest} is not one __global__ function: check its template arguments, if it has any"
        for name, rest in named
        for launch in kernel.declared.launches
        if launch.function == name
    ]


def _cures(log: str, kernel: UserKernel, source: str) -> list[str]:
    if missing := re.search(r'not open source file "(.*?)"', log):
        if headers.is_toolkit_header(missing[1]) or missing[1].startswith("crt/"):
            folders = " or ".join(headers.toolkit_folders())
            return [f"CUDA's header {missing[1]} was not found{folders and f' in {folders}'}: {headers.INSTALL}."]
        return [f"If {missing[1]} is in another folder, name that with --include."]
    undefined, code = dict.fromkeys(re.findall(r'identifier "(\w+)" is undefined', log)), cpp.masked(source)
    gone = [name for name in undefined if cpp.definitions(kernel.code, name) and not cpp.definitions(code, name)]
    cures = [f"{name} has no __device__, so it was left out as a host function." for name in gone]
    if names := headers.left_out(source):
        cures.append(f"Not found, and left out as host code: {', '.join(names)}. Name your own folders with --include.")
    if "std::" in log and not headers.is_installed("cuda/std/version"):
        cures.append("Device code takes std:: from libcu++, which fp4tune's extra cu13 (cu12 for CUDA 12) brings.")
    if re.search(r"\bstd::|\"std\"|\bcuda[A-Z]|\b(torch|at)::|<<<", log):
        cures.append("Host functions are left out. Put other host code between #ifndef __CUDACC_RTC__ and #endif.")
    return cures
