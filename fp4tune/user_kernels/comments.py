"""Finding the declarations among a file's comments, and where each one ends."""

import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from fp4tune.codegen import cpp
from fp4tune.user_kernels.expressions import literal, parse

# These count even without their colon. The others do not, or prose in a stored kernel could become a declaration.
_LENIENT = ("values", "set", "require", "workspace", "launch")
KEYWORDS = (*_LENIENT, "flags", "tma", "scales", "pack", "packed")
_NO_FORMULAS = ("launch", "flags", "tma", "scales", "pack")
_MOST_LINES = 200  # that a declaration wraps onto
_OPENING = re.compile(r"(?<!`)\bfp4tune\b[\s:]*(?!fp4tune)([A-Za-z]+)\s*(:?)", re.I)
_BARE_KEYWORD = re.compile(rf"({'|'.join(KEYWORDS)})\s*:", re.I)
_MARKERS = re.compile(r"^\s*(//[/!]*|/\*[*!]*|\*(?!/))|\*+/$|\\$")
# What comes before a declaration whose whole line is commented out: another comment's marker, perhaps after code.
_DISABLED = re.compile(r"/[/*].*|(?!fp4tune)(#\s*define\b.*|.*[;{}]|.*\w\s*=\s*\w.*)\s*/[/*]+\s*", re.I)
_OPERATOR = r"(?:[-+*/%&|^<>?:]|[=!]=)"


class Found(NamedTuple):
    offset: int
    keyword: str
    body: str


class Doubt(NamedTuple):
    """Text that may be a declaration or part of one, and may be prose."""

    offset: int
    message: str


class _Line(NamedTuple):
    """A line of comment without its markers, or the part of it from one declaration up to the next."""

    offset: int
    text: str
    before: str  # what stands ahead of it in the same line of comment


def scan(text: str, code: str) -> Iterator[Found | Doubt]:
    """`code` is the masked text."""
    lines = list(_lines(text))
    for index, line in enumerate(lines):
        if not (match := _OPENING.match(line.text)):
            if _BARE_KEYWORD.match(line.text) and index and lines[index - 1].text.lower().endswith("fp4tune"):
                yield Doubt(line.offset, f"put `fp4tune` and `{line.text[:40]}` on one line")
            continue
        keyword, body = match[1].lower(), _without_remark(line.text[match.end() :])
        beside_code = code[code.rfind("\n", 0, line.offset) + 1 : line.offset].strip()
        if not line.before or (beside_code and match[2]):
            if match[2] or keyword in _LENIENT or _resembles_declaration(keyword, body):
                yield from _completed(
                    Found(line.offset, keyword, body), lines[index + 1 : index + 1 + _MOST_LINES], code
                )
            elif keyword in KEYWORDS and re.match(r"-|unsigned$|.*(=|<<<)", body):
                yield Doubt(line.offset, f"put a colon after `fp4tune {keyword}`")
        elif _resembles_declaration(keyword, body, colon=bool(match[2])) and not _DISABLED.fullmatch(line.before):
            cure = "start a line of comment with it or, if it is no declaration, put it in `backquotes`"
            yield Doubt(line.offset, f"`fp4tune {keyword}` comes after other words: {cure}")


def _lines(text: str) -> Iterator[_Line]:
    for comment in cpp.comments(text):
        for line in re.finditer(r".+", comment[0]):
            words = _MARKERS.sub("", line[0].rstrip()).strip()
            openings = (each for each in _OPENING.finditer(words) if each[2] or _is_like_a_keyword(each[1].lower()))
            starts = sorted({0, *(each.start() for each in openings)})
            for start, end in zip(starts, [*starts[1:], len(words)], strict=True):
                yield _Line(comment.start() + line.start(), words[start:end].strip(), words[:start][:1000])


def _is_like_a_keyword(word: str) -> bool:
    return bool(difflib.get_close_matches(word, _LENIENT, 1, 0.85))


def _resembles_declaration(word: str, rest: str, colon: bool = False) -> bool:
    """Whether `fp4tune word rest` is more than a sentence about fp4tune."""
    if colon and word in KEYWORDS:
        return True
    return _is_like_a_keyword(word) and (colon or bool(re.search(r"\b\d|[<>=%]", rest)))


def _without_remark(text: str) -> str:
    return text.partition("//")[0].strip()


def _completed(found: Found, later: list[_Line], code: str) -> Iterator[Found | Doubt]:
    """A declaration with the lines of comment that it wraps onto."""
    offset, keyword, body = found
    last = offset
    for line in later:
        if code[last : line.offset].strip() or _OPENING.match(line.text):
            break
        more, adjacent = _without_remark(line.text), code.count("\n", last, line.offset) <= 1
        if re.fullmatch(r"[-=*~_#]{3,}|", more):  # empty, or a rule
            continue
        if (keyword != "flags" and _is_unfinished(body)) or _goes_on(keyword, body, more, adjacent):
            body = f"{body}{_separator(keyword, body, more)}{more}".strip()
            last = line.offset
            continue
        if adjacent and _may_go_on(keyword, body, more):
            cure = "make it part of that, or a declaration of its own, or put an empty line above it"
            yield Doubt(line.offset, f"`{more[:60]}` may be meant to go on from `fp4tune {keyword}`: {cure}")
        break
    else:
        if len(later) == _MOST_LINES and last == later[-1].offset:
            yield Doubt(offset, f"`fp4tune {keyword}` runs over {_MOST_LINES} lines, the limit")
    yield Found(offset, keyword, body)


def _is_unfinished(body: str) -> bool:
    is_open = any(body.count(start) > body.count(end) for start, end in ("()", "[]", "{}", ("<<<", ">>>")))
    return is_open or not body or bool(re.search(rf"({_OPERATOR}|\.\.)$", body))


def _goes_on(keyword: str, body: str, more: str, adjacent: bool) -> bool:
    """Whether a line can only be the rest of a body that would also be whole without it."""
    if keyword == "flags":
        return not body or (adjacent and bool(re.match(r"--?[A-Za-z]", more)))
    if keyword == "tma":
        return body.endswith(",")
    if keyword != "values":
        joined_by_operator = re.match(_OPERATOR, more) and (adjacent or more.startswith(("&&", "||")))
        return keyword not in _NO_FORMULAS and bool(joined_by_operator) and _reads_as_expression(f"{body} {more}")
    has_comma = body.endswith(",") or more.startswith(",")
    if _is_number_list(body):
        return _is_number_list(more) and (has_comma or adjacent)
    return has_comma and _is_word_list(more)


def _may_go_on(keyword: str, body: str, more: str) -> bool:
    if bare := _BARE_KEYWORD.match(more):
        return _resembles_declaration(bare[1].lower(), more)
    if keyword in _NO_FORMULAS:
        return "<<<" in more or (keyword == "tma" and bool(re.match(r",|(box|strides)\s*\[|swizzle \S+$", more)))
    if keyword != "values":
        condition = re.sub(r"^(and|or)\s", "", more)
        starts_with_operator = re.match(rf"(&&|\|\|)|{_OPERATOR}{{1,2}}\s*[\w(]", more)
        is_formula = re.search(rf"^\d|{_OPERATOR}", condition) and _reads_as_expression(condition)
        return bool(starts_with_operator or is_formula)
    if body.endswith(",") or more.startswith((",", "..")):
        return True
    if _is_number_list(body):
        return bool(re.match(r"((and|or)\s+)?-?\d", more))
    return _is_word_list(more if "," in body else ",".join(more.split()))


def _separator(keyword: str, body: str, more: str) -> str:
    """A comma where a list that has them was wrapped without one."""
    needs_comma = keyword == "values" and "," in body + more and re.fullmatch(r"\w[-\w]", body[-1:] + more[0])
    return ", " if needs_comma else " "


def _is_number_list(text: str) -> bool:
    items = re.findall(r"[^\s,;.]+", text)
    return bool(items) and all(literal(item) is not None for item in items)


def _is_word_list(text: str) -> bool:
    return all(re.fullmatch(r"\s*[A-Za-z_][\w:]*\s*", item) for item in text.strip(",;").split(","))


def _reads_as_expression(text: str) -> bool:
    """Whether it is an expression, or the start of one that wraps again."""
    rest = " 1" * bool(re.search(rf"({_OPERATOR}|[(,])$", text)) + " : 1" * (text.count("?") - text.count(":"))
    try:
        parse(text.removesuffix(";") + rest + ")" * (text.count("(") - text.count(")")))
    except ValueError:
        return False
    return True
