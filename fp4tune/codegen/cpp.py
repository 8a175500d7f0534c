"""The little that must be known of C++ text without a compiler: tokens, comments, directives and functions."""

import re
from collections.abc import Iterator

_COMMENT = r"//(?:\\\n|[^\n])* | /\*.*?\*/"
_LITERAL = r"""(?:u8|[uUL])?R"(?P<mark>\w*)\(.*?\)(?P=mark)" | "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*'"""
_WORD = r"\d[\w.']* | \w+"  # taken whole, so that the quote in 1'000 opens no literal
_LEXEME = re.compile(f"(?P<comment>{_COMMENT}) | (?P<literal>{_LITERAL}) | {_WORD}", re.DOTALL | re.VERBOSE)
_TOKEN = re.compile(
    rf"""{_COMMENT} | (
        {_LITERAL}
        | (?<=define\ )\w+\(    # a macro with parameters has no space before its bracket
        | {_WORD}
        | \+\+ | -- | && | ::   # the operators that would mean something else if they were split
        | \n | \S
    )""",
    re.DOTALL | re.VERBOSE,
)
DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:\\\n|[^\n])*)", re.M)
_LINE = re.compile(r'^#line (\d+) "(.*)"$', re.M)


def tokens(code: str) -> list[str]:
    """C++ without its comments and layout. Only the line break that ends a preprocessor directive is kept.

    Stored hashes are taken over these, so a change here makes every stored time stale.
    """
    kept: list[str] = []
    in_directive = False
    for token, _ in _TOKEN.findall(code.replace("\\\n", "")):
        if token == "\n":
            kept += [token] * in_directive
            in_directive = False
        elif token:  # a comment gives none
            kept.append(token)
            in_directive |= token == "#"
    return kept


def blank(text: str) -> str:
    """Spaces for all but the line breaks."""
    return re.sub(r"[^\n]", " ", text)


def masked(text: str, *, literals: bool = True) -> str:
    """The text with spaces for its comments and, unless told otherwise, its strings. Every offset stays the same."""
    return _LEXEME.sub(lambda m: blank(m[0]) if m["comment"] or (literals and m["literal"]) else m[0], text)


def comments(text: str) -> Iterator[re.Match[str]]:
    return (match for match in _LEXEME.finditer(text) if match["comment"])


def place(text: str, offset: int) -> tuple[str, int]:
    """The file and the line of an offset, by the `#line` directives before it."""
    marks = list(_LINE.finditer(text, 0, offset))
    if not marks:
        return "", 1 + text.count("\n", 0, offset)
    return marks[-1][2], int(marks[-1][1]) + text.count("\n", marks[-1].end(), offset) - 1


def closing(code: str, start: int) -> int | None:
    """The offset just past the bracket that closes the one at `start`, in masked text."""
    depth = 0
    for match in re.compile(r"[(\[{]|([)\]}])").finditer(code, start):
        depth += -1 if match[1] else 1
        if not depth:
            return match.end()
    return None


def split_list(text: str, brackets: str = "()") -> list[str]:
    """The items between the commas that are outside all brackets, which are given in pairs."""
    items, depth = [""], 0
    for character in text:
        depth += (character in brackets[::2]) - (character in brackets[1::2])
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items] if text.strip() else []


def definitions(code: str, function: str) -> list[tuple[str, int]]:
    """The parameter list of each definition of a function in masked text, and the offset just inside its body."""
    found = []
    for match in re.finditer(rf"\b{re.escape(function)}\s*(?:<[^(){{}};]*>\s*)?(?=\()", code):
        end = closing(code, match.end())
        if end and (body := re.compile(r"\s*(?:noexcept\s*)?\{").match(code, end)):
            found.append((code[match.end() + 1 : end - 1], body.end()))
    return found


def macros(code: str) -> Iterator[tuple[str, str]]:
    """The name of each macro that masked text defines, and the rest of its directive."""
    for directive in DIRECTIVE.finditer(code):
        if directive[1] == "define" and (match := re.match(r"\s*(\w+)(.*)", directive[2], re.DOTALL)):
            yield match[1], match[2].replace("\\\n", " ")
