"""Reading a file of shapes: lines of `[family] shape [option=value ...]`, or a table under a header."""

import csv
import difflib
import io
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from fp4tune.codegen.family import Family
from fp4tune.codegen.problem import Problem, Shape
from fp4tune.families import all_families, get_family
from fp4tune.files import decoded
from fp4tune.paths import user_path

MOST_BYTES = 4 << 20
LONGEST_LINE = 10_000
_BLANK = r"""[,;|"' \t]*|\s*+("?sep=.?"?|(?=.*---)[|:\s-]*+|```\w*)\s*"""  # also Excel's hint and Markdown's rules
_COMMENT_LINE = r'\s*"?(#(?!n/a|[a-z/0]+[!?][,;\t"])|//)'  # but not a spreadsheet's #N/A or #REF!
_COMMENT = r'\s(#|//)[^"]*+$'
_TOTAL = r"\W*+(grand )?(total|sum|average)s?\W*?([,;\t|:]|$)"
_EMPTY = ("", "-", "na", "n/a", "nan", "none", "null")


class ShapeFile(NamedTuple):
    asked: list[Problem]  # as `as_asked` gives them
    notes: list[str]  # on what was skipped

    @property
    def problems(self) -> list[Problem]:
        return [get_family(each.family).validate(each) for each in self.asked]


def as_asked(family: Family, shape: Shape, variant: Mapping[str, object]) -> Problem:
    """A problem that is valid, except that it keeps a compute=fp8 where `Family.validate` would make it exact."""
    problem = family.problem(shape, **variant)
    return problem.with_compute("fp8") if str(variant.get("compute")).strip().lower() == "fp8" else problem


def read_shape_file(path: Path, family: str, variant: Mapping[str, object]) -> ShapeFile:
    """`-` is standard input. Reading stops at the size limit, because a pipe may never end."""
    if str(path) == "-":
        content = sys.stdin.buffer.read(MOST_BYTES + 1) if sys.stdin else b""  # it is None if it was closed
        return read_shapes(content, "standard input", family, variant)
    with user_path(path).open("rb") as file:
        return read_shapes(file.read(MOST_BYTES + 1), str(path), family, variant)


def read_shapes(content: bytes, name: str, family: str, variant: Mapping[str, object]) -> ShapeFile:
    """`family` and `variant` apply where a line names no others. Raises ValueError, naming the line that is bad."""
    if len(content) > MOST_BYTES:
        raise ValueError(f"{name} is larger than {MOST_BYTES >> 20} MiB, the limit for a file of shapes")
    text = decoded(content)
    if "\0" in text:
        raise ValueError(f"{name} is not text: save it as CSV, in UTF-8")
    parser = _ShapeParser(io.StringIO(text, newline=None), family, variant)
    try:
        parser.parse()
    except ValueError as error:
        raise ValueError(f"{name}, line {parser.line_number}: {str(error)[:400]}") from None
    if not parser.problems:
        raise ValueError(f"{name} holds no shapes: write one on each line, such as 7168x16384")
    return ShapeFile(parser.problems, [f"{name}, line {number}: {note}" for note, number in parser.notes.items()])


class _ShapeParser:
    def __init__(self, lines: Iterable[str], family: str, variant: Mapping[str, object]) -> None:
        self.problems: list[Problem] = []
        self.notes: dict[str, int] = {}  # each with the first line that it is about
        self.line_number, self._as_written = 0, ""
        self._lines, self._family, self._variant = map(self._clean, lines), family, variant
        self._header: list[str] = []
        self._delimiter, self._margins = "", set[int]()
        self._columns_of = {each.name: {*each.dimensions, *(o.name for o in each.options)} for each in all_families()}
        self._dimensions = {name for each in all_families() for name in each.dimensions}
        self._options = set().union(*self._columns_of.values()) - self._dimensions
        self._columns = {"family", "shape", *self._dimensions, *self._options}

    def parse(self) -> None:
        for line in self._lines:
            bare, is_comment = re.sub(_COMMENT, "", line).rstrip(" \n"), re.match(_COMMENT_LINE, line)
            # In a header, `#` may name a column of row numbers, and `Layer #` is no comment.
            if (not is_comment or re.match(r'"?#"?[,;\t|]', line)) and self._read_header(line, bare):
                continue
            if is_comment or re.fullmatch(_BLANK, bare):
                if self._header and self._header[0] not in self._columns and re.match(r'"?#\d', line):
                    self._note("skipping the rows that start with #, as comments")
            elif re.match(_TOTAL, bare) or (not self._header and not self.problems and self._is_title(bare)):
                self._note(f"skipping {self._as_written.strip()[:60]!r}, which is no shape")
            elif sum(map(bool, self._header)) > 1 and not re.match(r"[\w-]+ \w+=", line):
                self._read_row(bare if self._delimiter == " " else line)
            else:  # the dispatcher appends such lines, to a table too
                self._read_plain_line(bare)

    def _clean(self, line: str) -> str:
        self.line_number, self._as_written = self.line_number + 1, line
        if len(line) > LONGEST_LINE:
            raise ValueError(f"it is longer than {LONGEST_LINE} characters, the limit for a line")
        return re.sub("[\ufeff\u200b\x1a]", "", unicodedata.normalize("NFKC", line)).lower().lstrip(" ")

    def _note(self, text: str) -> None:
        self.notes.setdefault(text, self.line_number)

    def _read_header(self, line: str, bare: str) -> bool:
        has_comment = re.search(r"\d", bare) or re.split(r"\W", bare)[-1] in self._columns
        for delimiter in ",;\t| " if re.search("[a-z]", line) else "":
            cells = _cells([bare if has_comment or delimiter == " " else line], delimiter)
            # "M (rows)" is m, and "Group size" is group_size.
            names = [re.sub(r"[\s-]+", "_", cell.partition("(")[0].strip() or cell) for cell in cells]
            names = ["shape" if name == "shapes" and len(names) > 1 else name for name in names]
            known = [name for name in names if name in self._columns]
            is_sentence = delimiter == " " and (len(known) < 2 or re.search(r"\d", bare))
            if not is_sentence and ("shape" in known or len(self._dimensions & set(known)) > 1):
                _require_distinct(known)
                if unused := [name for name in names if name and name not in known]:
                    self._refuse_misspelt(unused, known)
                    self._note(f"ignoring the columns {', '.join(unused)}")
                self._header, self._delimiter = names, delimiter
                return True
        return False

    def _refuse_misspelt(self, unused: list[str], known: list[str]) -> None:
        """To ignore such a column would give every row another variant than the one that it states."""
        absent = sorted({"family", *self._options} - set(known))
        for name in unused:
            if meant := difflib.get_close_matches(name, absent, 1, 0.8):
                raise ValueError(f"the column {name} may be meant as {meant[0]}: call it that, or something less alike")

    def _is_title(self, line: str) -> bool:
        """Whether a line is words, and nothing that could be a mistyped shape."""
        first = re.split(r"[\s,;:]", line.strip(",;|\"' \t"))[0].replace("_", "-")
        like_a_shape = r"^\W*+\d|\d\s*+[x\xd7*]\s*+\d|\b\w\s*+=\s*+\d|\d\s*[,;\t]\s*+\d++\W*+$"
        return not re.search(like_a_shape, line) and not (first in self._columns_of and re.search(r"[\s,;]\d", line))

    def _read_row(self, line: str) -> None:
        cells, row = _cells(itertools.chain([line], self._lines), self._delimiter), {}
        for place, cell in enumerate(cells):
            name = self._header[place] if place < len(self._header) else None
            if name is not None and not self._columns & set(self._header[place:]):
                name = ""  # after the last column that is used
            elif name is not None and name not in self._columns:
                continue  # any text, such as `expert #1`
            # A spreadsheet's #REF! or #### in the place of a value is no comment.
            value, *comment = re.split(r"\s(?:#|//)|^(?://|#(?!(?:n/a|[a-z/0]+[!?]|#+|\d+)$))", cell)
            if name is None and value and not value.startswith("#"):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(self._header)}")
            if name and value.strip() not in _EMPTY:
                row[name] = value.strip()
            if comment or (name is None and value):
                break
        family = get_family(row.get("family", self._family)).name
        # A column of expert layers, such as `activation`, or of one family alone means something else in another's row.
        of_experts = self._columns_of["moe"] - self._columns_of["linear"]
        for name in sorted(set(row) - self._columns_of[family]):
            if name in of_experts or sum(name in columns for columns in self._columns_of.values()) == 1:
                self._note(f"ignoring the column {name} for {family}")
                del row[name]
        sizes = {name: _number(cell) for name, cell in row.items() if name in self._dimensions}
        if sizes and "shape" in row:
            raise ValueError("it has both a shape and single sizes: keep one of them")
        self._add(row.get("family"), row.get("shape") or sizes, row)  # type: ignore[arg-type]

    def _read_plain_line(self, line: str) -> None:
        self._margins.add(len(re.findall("[,;]", re.split(r"\w", line)[0])))
        if len(self._margins) > 1 and not self._header:
            raise ValueError("it starts in another column than the lines above: is a cell empty?")
        if (
            '"' in line
            and sum(cell[:1].isdigit() for cell in _cells([line], ",")) > 1
            and not re.search("[;\t|]", line)
        ):
            line = ",".join(map(_number, _cells([line], ",")))  # as in "4,608",512
        names = "|".join(re.escape(name).replace("_", "[_-]") for name in self._options)
        option, line = rf"(?<![a-z])({names})\s*[=:]\s*([\w.-]+)[\s,;]*", line.replace('"', "")
        pairs = [(name.replace("-", "_"), value) for name, value in re.findall(option, line)]
        _require_distinct([name for name, _ in pairs])
        line = re.sub(option, "", line).strip(",;|' \t")
        named = re.match(r"([a-z][\w-]{2,})[\s,;:|]++(?!=)", line)
        family = named[1] if named and named[1] not in self._dimensions else None
        shape = re.sub(r"(?<=\d)\.0+\b(?<!\.000)", "", line[named.end() :] if named and family else line)
        if re.search("[;\t|]", shape):  # cells, in which a space or a point may separate thousands
            shape = ";".join(map(_number, _cells([re.sub("[\t|]", ";", shape)], ";")))
        self._add(family, shape, dict(pairs))

    def _add(self, named: str | None, shape: Shape, cells: Mapping[str, str]) -> None:
        family = get_family(named or self._family)
        given = {name: v for name, v in self._variant.items() if not named or name in self._columns_of[family.name]}
        given |= {name: cell for name, cell in cells.items() if name in self._options}
        self.problems.append(as_asked(family, shape, given))


def _require_distinct(names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"it names {repeated[0]} twice: keep one")


def _cells(lines: Iterable[str], delimiter: str) -> list[str]:
    """The first record's cells. A quoted cell may take further lines."""
    try:
        cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"{error}: is a closing quote missing?") from None
    if any(re.search(r"\n.*\d\s?[,;\t |x\xd7*]\s?\d", cell) for cell in cells):
        raise ValueError("a quoted cell runs over rows of the table: is a closing quote missing?")
    return [cell.strip().strip("'") for cell in cells]


def _number(cell: str) -> str:
    """A size as a spreadsheet formats it: 7,168 or 7 168 or 7168.0."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise ValueError(f"{cell} could be {cell[:-4]} or {cell[:-4]}000: write it with digits alone")
    if re.fullmatch(r"[1-9]\d{0,2}([.,' \u2019])\d{3}(\1\d{3})*", cell):
        return re.sub(r"\D", "", cell)
    if whole := re.fullmatch(r"(\d+|[1-9]\d{0,2}(?:[., ]\d{3})+)[.,](0{1,2}|0{4,})|(\d{4,})[.,]000", cell):
        return re.sub(r"\D", "", whole[1] or whole[3])
    return cell
