"""Finding and erasing the host's functions in a CUDA file, which NVRTC cannot compile."""

import re

from fp4tune.codegen import cpp

_DEVICE_WORDS = frozenset({"__device__", "__global__", "__constant__", "__shared__", "__managed__", "constexpr"})
_NOT_FUNCTIONS = frozenset({"struct", "class", "union", "enum", "typedef", "using", "static_assert", "_Pragma"})


def host_functions(code: str) -> list[tuple[int, int]]:
    """Where masked text declares or defines functions of the host, such as a launcher or `main`, outside any class.

    NVRTC compiles only device code. In doubt a declaration is not listed, so that the compiler names the trouble.
    """
    defined = list(cpp.macros(code))
    device = set(_DEVICE_WORDS)
    while more := {name for name, body in defined if name not in device and device & set(re.findall(r"\w+", body))}:
        device |= more
    declaring = {name for name, body in defined if body.startswith("(")}
    code = cpp.DIRECTIVE.sub(lambda match: cpp.blank(match[0]), code)
    if code.count("{") != code.count("}"):  # the branches of an #if open or close different braces
        return []
    spans, start, at = [], 0, 0
    while mark := re.compile(r"[({};]").search(code, at):
        head, at = code[start : mark.start()], mark.end()
        if mark[0] == "}" or (mark[0] == "{" and re.fullmatch(r"\s*((inline\s+)?namespace[\w\s:]*|extern\s*)", head)):
            start = at
            continue
        if mark[0] != ";":
            at = cpp.closing(code, mark.start()) or len(code)
        if mark[0] == ";" or (mark[0] == "{" and _is_function(head)):
            words = re.findall(r"\w+", head)
            if _is_function(head) and words and device.isdisjoint(words) and words[0] not in declaring:
                spans.append((start, at))
            start = at
    return spans


def _is_function(head: str) -> bool:
    """Whether the start of a declaration, up to its body or its semicolon, is that of a function."""
    head = re.sub(r"\btemplate\s*<(?:[^<>]|<[^<>]*>)*>|\boperator\s*[^\w\s(]+", " f ", head)
    head = re.sub(r"\b(?:alignas|__align__|__attribute__)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", " ", head)
    before, bracket, _ = head.partition("(")
    return bool(bracket) and not re.search(r"[={\[]", before) and _NOT_FUNCTIONS.isdisjoint(re.findall(r"\w+", before))


def erased(text: str) -> str:
    """The line breaks and the preprocessor directives of a text, and nothing else."""
    kept, at = [], 0
    for directive in cpp.DIRECTIVE.finditer(cpp.masked(text, literals=False)):
        kept += ["\n" * text.count("\n", at, directive.start()), directive[0]]
        at = directive.end()
    return "".join(kept) + "\n" * text.count("\n", at)
