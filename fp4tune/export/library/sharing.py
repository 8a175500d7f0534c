"""One header for each template that several sources were rendered from.

Where the renderings differ, a template's `if` becomes an `#if`, and a value that it filled in becomes a macro. Each
source defines its own macros, so that after preprocessing it has exactly the tokens that it was rendered with.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import TypeVar

from fp4tune.export.library.outline import Choice, Include, Lines, Part, plain_lines

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
_PIECE = re.compile(r'//.*|"(?:[^"\\]|\\.)*"|[\w.]+|[()\[\]{},;]|\s+|[^\w\s"()\[\]{},;]+|.')  # none splits a token


class SharedCode:
    """`sources` are outlines by any key. The headers go into `folder`, which their includers can find."""

    def __init__(self, sources: Mapping[str, list[Part]], folder: str, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self._macros: dict[str, dict[str, str | None]] = {}  # each one's value in the sources that reach it
        self._counts = Counter[str]()
        self._uses: dict[str, dict[str, list[Part]]] = defaultdict(dict)
        every_line = (line for parts in sources.values() for line in plain_lines(parts))
        self._taken = set(re.findall(r"\w+", "\n".join(set(every_line))))
        own = {key: self._extracted(key, parts) for key, parts in sources.items()}
        self.texts = {key: _text(plain_lines(parts)) for key, parts in own.items()}
        self.headers = {path: _text(self._merged(PurePath(path).stem, uses)) for path, uses in self._uses.items()}

    def definitions(self, key: str) -> str:
        """The macros that a source must define before it includes a header."""
        values = ((name, by_source.get(key)) for name, by_source in self._macros.items())
        return "".join(f"#define {name} {value}".rstrip() + "\n" for name, value in values if value is not None)

    def _extracted(self, key: str, parts: list[Part]) -> list[Part]:
        """The parts, with an `#include` in the place of each included template, which is noted for its header."""
        found: list[Part] = []
        for part in parts:
            if isinstance(part, Include):
                path = f"{self._folder}/{_header_stem(part.template)}{self._suffix}"
                inner = self._extracted(key, part.parts)
                is_same = self._uses[path].setdefault(key, inner) == inner  # a source may include a template twice
                part = (f'#include "{path}"',) if is_same else plain_lines(inner)
            elif isinstance(part, Choice):
                part = Choice(part.conditions, part.taken, self._extracted(key, part.parts))
            found.append(part)
        return found

    def _merged(self, stem: str, uses: Mapping[str, list[Part]]) -> list[str]:
        shapes = {tuple(isinstance(part, Choice) and part.conditions for part in parts) for parts in uses.values()}
        if len(shapes) > 1:  # an inline condition decided which statements ran
            return self._lines(stem, {key: plain_lines(parts) for key, parts in uses.items()})
        lines = []
        for column in zip(*uses.values(), strict=True):
            here = dict(zip(uses, column, strict=True))
            if choices := {key: part for key, part in here.items() if isinstance(part, Choice)}:
                lines += self._choice(stem, choices)
            else:
                lines += self._lines(stem, {key: plain_lines([part]) for key, part in here.items()})
        return lines

    def _choice(self, stem: str, choices: Mapping[str, Choice]) -> list[str]:
        conditions = next(iter(choices.values())).conditions
        groups = sorted(_grouped(choices, lambda choice: choice.taken).items())
        bodies = [self._merged(stem, {key: choices[key].parts for key in own}) for _, own in groups]
        tests = [
            self._macro(
                f"IS_{conditions[taken]}",
                {key: "1" if each.taken == taken else None for key, each in choices.items() if each.taken >= taken},
            )
            for taken, _ in groups[:-1]
        ]
        return _conditional(tests, bodies)

    def _lines(self, stem: str, texts: Mapping[str, Lines]) -> list[str]:
        """Lines that differ only in values are kept once. Other differences get an `#if`."""
        distinct = list(dict.fromkeys(texts.values()))
        if len(distinct) == 1:
            return list(distinct[0])
        head, tail = _common_ends(distinct)
        first, rests = distinct[0], {key: lines[head : len(lines) - tail] for key, lines in texts.items()}
        groups = list(_grouped(rests, lambda lines: tuple(map(_fixed_part, lines))).values())
        bodies = [
            [self._line(stem, dict(zip(own, row, strict=True))) for row in zip(*own.values(), strict=True)]
            for own in groups
        ]
        tests = []
        if len(groups) > 1:
            forms = {key: str(number) for number, own in enumerate(groups, 1) for key in own}
            name = self._numbered(f"{stem}_form", forms)
            tests = [f"{name} == {number}" for number in range(1, len(groups))]
        return [*first[:head], *_conditional(tests, bodies), *first[len(first) - tail :]]

    def _line(self, stem: str, lines: Mapping[str, str]) -> str:
        pieces = {key: _PIECE.findall(line) for key, line in lines.items()}
        first = next(iter(pieces.values()))
        if len({len(each) for each in pieces.values()}) == 1:
            columns = (dict(zip(pieces, column, strict=True)) for column in zip(*pieces.values(), strict=True))
            return "".join(self._value(stem, column) for column in columns)
        head, tail = _common_ends(list(pieces.values()))
        middle = self._value(stem, {key: "".join(each[head : len(each) - tail]) for key, each in pieces.items()})
        before, after = "".join(first[:head]), "".join(first[len(first) - tail :])
        return re.sub(r"(?<=[\w.])$", " ", before) + middle + re.sub(r"^(?=[\w.])", " ", after)

    def _value(self, stem: str, values: Mapping[str, str]) -> str:
        if len({value.strip() for value in values.values()}) == 1:
            return next(iter(values.values()))
        return self._numbered(f"{stem}_value", {key: value.strip() for key, value in values.items()})

    def _numbered(self, words: str, values: Mapping[str, str]) -> str:
        stem = re.sub(r"\W", "_", words).upper()
        for name, known in self._macros.items():
            if name.startswith(stem) and known == values:
                return name
        self._counts[stem] += 1
        return self._macro(f"{stem}_{self._counts[stem]}", values)

    def _macro(self, name: str, values: Mapping[str, str | None]) -> str:
        """This name, unless the code uses it, or it has another value in one of these sources."""
        known = self._macros.get(name, {})
        if name in self._taken or any(known.get(key, value) != value for key, value in values.items()):
            return self._macro(f"{name}_TOO", values)
        self._macros[name] = known | dict(values)
        return name


def _header_stem(template: str) -> str:
    path = PurePath(template)
    name = path.name if path.is_absolute() else re.sub(r"^export/(library/)?(check_)?", "", template)
    return re.sub(r"[^\w/]", "_", name.partition(".")[0], flags=re.ASCII)


def _grouped(items: Mapping[str, T], kind: Callable[[T], K]) -> dict[K, dict[str, T]]:
    groups: dict[K, dict[str, T]] = defaultdict(dict)
    for key, item in items.items():
        groups[kind(item)][key] = item
    return groups


def _common_ends(rows: Sequence[Sequence[str]]) -> tuple[int, int]:
    """How many items all the rows share at their start, and how many of the others at their end."""

    def shared(each: Iterable[Sequence[str]]) -> int:
        columns = list(zip(*each, strict=False))
        return next((place for place, column in enumerate(columns) if len(set(column)) > 1), len(columns))

    return (head := shared(rows)), shared(row[head:][::-1] for row in rows)


def _fixed_part(line: str) -> str:
    """What two lines must share for macros to stand for their differences: a directive, or a comment."""
    if line.lstrip().startswith("#") or line.endswith("\\") or "/*" in line or not line.strip():
        return line
    return "code" + "".join(piece for piece in _PIECE.findall(line) if piece.startswith("//"))


def _conditional(tests: Sequence[str], bodies: Sequence[list[str]]) -> list[str]:
    """The last body has no test."""
    if not tests:
        return bodies[0]
    heads = [f"#if {tests[0]}", *(f"#elif {test}" for test in tests[1:]), "#else"]
    if len(tests) == 1 and not any(bodies[0]):
        heads, bodies = [f"#if !({tests[0]})" if " " in tests[0] else f"#if !{tests[0]}"], bodies[1:]
    elif not any(bodies[-1]):
        heads, bodies = heads[:-1], bodies[:-1]
    return [*(line for head, body in zip(heads, bodies, strict=True) for line in (head, *body)), "#endif"]


def _text(lines: Iterable[str]) -> str:
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n") + "\n"
