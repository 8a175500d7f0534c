"""Finding and erasing the host's functions in a CUDA file, which NVRTC cannot compile."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fp4tune.codegen import cpp

_DEVICE_WORDS = frozenset({"__device__", "__global__", "__constant__", "__shared__", "__managed__", "constexpr"})
_CUTLASS_WORDS = frozenset(
    {"CUTE_DEVICE", "CUTE_HOST_DEVICE", "CUTE_HOST_RTC", "CUTLASS_DEVICE", "CUTLASS_HOST_DEVICE", "CUTLASS_GLOBAL"}
)
_NOT_FUNCTIONS = frozenset({"struct", "class", "union", "enum", "typedef", "using", "static_assert", "_Pragma"})


class Function(NamedTuple):
    """The declaration or definition of a function outside any class."""

    start: int
    end: int
    head: str  # up to its body or its semicolon


def words_for(code: str, words: Iterable[str]) -> set[str]:
    """Some words, and the macros of masked text that expand to any of them."""
    defined, found = list(cpp.macros(code)), set(words)
    while more := {name for name, body in defined if name not in found and found & set(re.findall(r"\w+", body))}:
        found |= more
    return found


def functions(code: str) -> Iterator[Function]:
    """Those of masked text. In doubt a declaration is not listed, so that the compiler names the trouble."""
    declaring = {name for name, body in cpp.macros(code) if body.startswith("(")}
    code = cpp.DIRECTIVE.sub(lambda match: cpp.blank(match[0]), code)
    if code.count("{") != code.count("}"):  # the branches of an #if open or close different braces
        return
    start = at = 0
    while mark := re.compile(r"[({};]").search(code, at):
        head, at = code[start : mark.start()], mark.end()
        if mark[0] == "}" or (mark[0] == "{" and re.fullmatch(r"\s*((inline\s+)?namespace[\w\s:]*|extern\s*)", head)):
            start = at
            continue
        if mark[0] != ";":
            at = cpp.closing(code, mark.start()) or len(code)
        if mark[0] == ";" or (mark[0] == "{" and _is_function(head)):
            if _is_function(head) and (first := re.search(r"\w+", head)) and first[0] not in declaring:
                yield Function(start, at, head)
            start = at


def host_functions(code: str, keep_named: bool = False) -> list[tuple[int, int]]:
    """Where masked text has functions of the host, such as a launcher or `main`.

    nvcc can compile those, and a type may depend on one. So `keep_named` leaves out the ones that other code names.
    """
    device = words_for(code, _DEVICE_WORDS | _CUTLASS_WORDS)
    hosts = [each for each in functions(code) if device.isdisjoint(re.findall(r"\w+", each.head))]
    in_macros = {word for _, body in cpp.macros(code) for word in re.findall(r"\w+", body)}
    while keep_named:  # a function that is kept may name others
        ends, starts = [0, *(each.end for each in hosts)], [*(each.start for each in hosts), len(code)]
        named = {word for end, start in zip(ends, starts, strict=True) for word in re.findall(r"\w+", code[end:start])}
        unnamed = [each for each in hosts if _name(each.head) not in (named | in_macros) - {"main"}]
        hosts, keep_named = unnamed, unnamed != hosts
    return [(each.start, each.end) for each in hosts]


def _name(head: str) -> str:
    return ["", *re.findall(r"\w+", re.sub(r"<[^<>]*>\s*$", "", _simplified(head).partition("(")[0]))][-1]


def _simplified(head: str) -> str:
    head = re.sub(r"\btemplate\s*<(?:[^<>]|<[^<>]*>)*>|\boperator\s*[^\w\s(]+", " f ", head)
    return re.sub(r"\b(?:alignas|__align__|__attribute__)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", " ", head)


def _is_function(head: str) -> bool:
    """Whether the start of a declaration, up to its body or its semicolon, is that of a function."""
    before, bracket, _ = _simplified(head).partition("(")
    return bool(bracket) and not re.search(r"[={\[]", before) and _NOT_FUNCTIONS.isdisjoint(re.findall(r"\w+", before))


def erased(text: str) -> str:
    """The line breaks and the preprocessor directives of a text, and nothing else."""
    kept, at = [], 0
    for directive in cpp.DIRECTIVE.finditer(cpp.masked(text, literals=False)):
        kept += ["\n" * text.count("\n", at, directive.start()), directive[0]]
        at = directive.end()
    return "".join(kept) + "\n" * text.count("\n", at)
