"""Finds machine code that touches the registers of a wgmma that may still be running.

ptxas does not rule this out, and warns of nothing. It is a race, which the emulation cannot see and a run may miss.
"""

import importlib.metadata
import re
import subprocess
import tempfile
from functools import cache

_REGISTER = re.compile(r"(?<!\w)R(\d+)")
_WRITTEN = re.compile(r"\S+ (?:U?P[T\d], )?R(\d+)")


@cache
def _nvdisasm():
    return next(file for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm").locate()


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([_nvdisasm(), "-c", file.name], capture_output=True, text=True, check=True).stdout


def _parse(listing):
    """The instructions, each with whether it has a predicate; the place of each label; and those of the kernels."""
    code, labels = [], {}
    for label, predicate, text in re.findall(r"^(\S+):|/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(.*?) *;", listing, re.M):
        if label:
            labels[label] = len(code)
        else:
            code.append((text, bool(predicate)))
    return code, labels, [place for label, place in labels.items() if label.startswith(".text.")]


def _written(text):
    if not (match := _WRITTEN.match(text)):
        return set()
    name = text.split()[0]
    width = 4 if re.search(r"\.128|88\.4", name) else 2 if re.search(r"\.64|WIDE|CS2R", name) else 1
    return set(range(int(match[1]), int(match[1]) + width))


def hazards(listing):
    """The instructions that, on some path, write a running wgmma's left operand, or use its sums."""
    code, labels, starts = _parse(listing)
    found, seen = set(), set()
    # A state is a place and the groups of running wgmma, oldest first. The last group is not yet committed.
    waiting = [(start, (frozenset(),)) for start in starts]
    while waiting:
        if (state := waiting.pop()) in seen or state[0] == len(code):
            continue
        seen.add(state)
        place, groups = state
        text, predicated = code[place]
        name, registers = text.split()[0], [int(each) for each in _REGISTER.findall(text)]
        if name.startswith(("HGMMA", "QGMMA")):
            sums = {("sum", registers[0] + i) for i in range(int(name.split("x")[1]) // 2)}
            operand = {("operand", registers[1] + i) for i in range(4)}
            groups = (*groups[-8:-1], groups[-1] | sums | operand, *[frozenset()] * ("gsb0" in text))
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(text.split()[-1], 16) :]
        elif frozenset().union(*groups) & {*(("sum", r) for r in registers), *(("operand", r) for r in _written(text))}:
            found.add(text)
        if name.startswith("BRA"):
            waiting.append((labels[re.search(r"`\((.*)\)", text)[1]], groups))
        if predicated or re.search(r"P\d,", text) or not name.startswith(("BRA", "EXIT")):
            waiting.append((place + 1, groups))
    return found
