"""Rendering a template so that the result still shows its includes and the branches that it took."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

_MARK = "\x01"  # starts a line that tells of the template, and is no part of the code
_OPAQUE = ("for", "macro", "call", "filter", "set")  # what such a block renders counts as plain text
_FILLER = r"\b(problem|config|variant|schedule|signature|format|layout|get|is|defined)\b"
_OPERATORS = {"!=": " not ", ">=": " from ", "<=": " up to ", ">": " over ", "<": " under "}


@dataclass(frozen=True)
class Include:
    template: str
    parts: list[Part]


@dataclass(frozen=True)
class Choice:
    """An `if` statement, with the parts of the branch that was rendered."""

    conditions: tuple[str, ...]  # of the `if` and each `elif`, as words for a macro's name
    taken: int  # the place of the condition that held, or their count if none did
    parts: list[Part]


Lines = tuple[str, ...]
Part = Lines | Include | Choice


def marked(template: str) -> str:
    """A template's text, with added lines that `outline` finds in its result."""
    lines: list[str] = []
    choices: list[int] = []  # for each open `if`, the place of the line that lists its conditions
    opaque = 0
    for line in _logical_lines(template):
        keyword, rest = statement.groups() if (statement := re.match(r"(?s)\s*%%\s*(\w+)(.*)", line)) else ("", "")
        if keyword in _OPAQUE and (keyword != "set" or "=" not in rest):
            lines += [line] if opaque else [f"{_MARK}edge", line]
            opaque += 1
        elif keyword.startswith("end") and keyword.removeprefix("end") in _OPAQUE:
            opaque -= 1
            lines += [line] if opaque else [line, f"{_MARK}edge"]
        elif opaque:
            lines.append(line)
        elif keyword == "include":
            lines += [f"{_MARK}include ${{ {rest.strip()} }}", line, f"{_MARK}end"]
        elif keyword in ("if", "elif"):
            if keyword == "if":
                choices.append(len(lines))
                lines.append(f"{_MARK}if")
            lines[choices[-1]] += f" {_words(rest)}"
            lines += [line, f"{_MARK}taken {len(lines[choices[-1]].split()) - 2}"]
        elif keyword == "endif":
            choices.pop()
            lines += [line, f"{_MARK}end"]
        else:
            lines.append(line)
    return "\n".join(lines)


def outline(rendered: str) -> list[Part]:
    """The parts of what a marked template rendered."""
    return _parts(iter(rendered.rstrip("\n").split("\n")))[0]


def plain_lines(parts: list[Part]) -> Lines:
    return tuple(line for part in parts for line in (part if isinstance(part, tuple) else plain_lines(part.parts)))


def _parts(lines: Iterator[str]) -> tuple[list[Part], int | None]:
    """The parts up to the next `end`, and the branch that they are, if they say."""
    parts: list[Part] = []
    text: list[str] = []
    taken = None
    for line in lines:
        if not line.startswith(_MARK):
            text.append(line)
            continue
        kind, _, rest = line[1:].partition(" ")
        if kind == "end":
            break
        if kind == "taken":
            taken = int(rest)
            continue
        parts.append(tuple(text))
        text = []
        if kind == "include":
            parts.append(Include(rest, _parts(lines)[0]))
        elif kind == "if":
            conditions, (inner, branch) = tuple(rest.split()), _parts(lines)
            parts.append(Choice(conditions, len(conditions) if branch is None else branch, inner))
    return [*parts, tuple(text)], taken


def _logical_lines(template: str) -> Iterator[str]:
    """A line statement goes on until its brackets are closed."""
    lines = iter(template.split("\n"))
    for line in lines:
        while line.lstrip().startswith("%%") and _is_open(line):
            line += "\n" + next(lines)
        yield line


def _is_open(statement: str) -> bool:
    bare = re.sub(r'"[^"]*"|\'[^\']*\'', "", statement)
    return sum(map(bare.count, "([{")) > sum(map(bare.count, ")]}"))


def _words(condition: str) -> str:
    text = re.sub("|".join(_OPERATORS), lambda match: _OPERATORS[match[0]], re.sub(_FILLER, " ", condition))
    return "_".join(re.findall(r"[A-Za-z0-9]+", text)).upper() or "SO"
