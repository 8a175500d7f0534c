"""Files of shapes, as people and spreadsheets save them: plain lines, or a table under a header."""

import codecs
import csv
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field

from fp4tune.codegen.problem import Problem, Shape
from fp4tune.families import all_families, get_family

_DELIMITERS = (",", ";", "\t", "|", " ")
_BLANKS = ",;|\"' \t"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TOTAL = r"\W*(grand )?(total|sum|average)s?\W*?(?:[,;\t|:]|$)"
_COMMENT = r'\s*"?(#(?!n/a|[a-z/0]+[!?][,;\t"])|//)'  # but not a spreadsheet's #REF!
_EMPTY = ("", "-", "na", "n/a", "nan", "none", "null")


@dataclass
class ShapeFile:
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what was passed over


@dataclass(frozen=True)
class _Header:
    delimiter: str
    names: list[str]


def read_shapes(content: bytes, name: str, family: str, variant: Mapping[str, object]) -> ShapeFile:
    """`family` and `variant` hold where a line names no others. Raises ValueError with the line that cannot be read."""
    found, header, margins = ShapeFile(), None, set()
    for number, raw in enumerate(re.split(r"\r*\n|\r", _decode(content, name)), 1):
        line = _content(raw)
        if not line.strip(_BLANKS) or re.fullmatch(r'"?sep=.?"?|[|:\s-]*---[|:\s-]*|```\w*', line.strip()):
            continue
        try:
            if columns := _header(line):
                header = columns
                if unused := [each for each in header.names if each and each not in _column_names()]:
                    found.notes.append(f"{name}, line {number}: ignoring the columns {', '.join(unused)}")
            elif re.match(_TOTAL, line) or (not header and not found.problems and _is_title(line)):
                found.notes.append(f"{name}, line {number}: skipping {raw.strip()[:60]!r}, which is no shape")
            elif header and not re.match(r"[\w-]+ \w+=", line):  # the dispatcher may have added lines to a table
                found.problems.append(_table_row(line, header, family, variant))
            else:
                margins.add(len(re.findall("[,;]", re.split(r"\w", line)[0])))
                if len(margins) > 1:
                    raise ValueError("it starts in another column than the lines above: is a cell empty?")
                found.problems.append(_plain_line(line, family, variant))
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{name}, line {number}: {str(error)[:400]}") from None
    if not found.problems:
        raise ValueError(f"{name} holds no shapes: write one on each line, such as 7168x16384")
    return found


def _decode(content: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(f"{name} is not text: save it as CSV, in UTF-8")
    return text


def _content(line: str) -> str:
    """A line in lower case, without its comment and invisible characters."""
    line = re.sub("[\ufeff\u200b\x1a]", "", unicodedata.normalize("NFKC", line)).lower()
    return "" if re.match(_COMMENT, line) else re.sub(r"\s(#|//)(?!.*[\"]).*", "", line).rstrip(" ")


def _option_names() -> set[str]:
    return {option.name for family in all_families() for option in family.options}


def _dimension_names() -> set[str]:
    return {name for family in all_families() for name in family.dimensions}


def _column_names() -> set[str]:
    return {"family", "shape", *_dimension_names(), *_option_names()}


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().strip("'") for cell in row]


def _header(line: str) -> _Header | None:
    for delimiter in _DELIMITERS:
        # "M (rows)" is m, and "Group size" is group_size.
        names = [re.sub(r"[\s-]+", "_", re.sub(r"\s*\(.*\)$", "", cell)) for cell in _cells(line, delimiter)]
        names = ["shape" if name == "shapes" and len(names) > 1 else name for name in names]
        known = [name for name in names if name in _column_names()]
        sentence = delimiter == " " and (len(known) < 2 or any(re.search(r"\d", name) for name in names))
        if not sentence and ("shape" in names or len(_dimension_names() & set(names)) > 1):
            if len(set(known)) < len(known):
                raise ValueError("the header names a column twice")
            return _Header(delimiter, names)
    return None


def _is_title(line: str) -> bool:
    """Words, and nothing that could be a shape with a slip in it."""
    if re.search(r"\d\s*[x\xd7*]\s*\d|\b\w\s*=\s*\d", line) or re.match(r"\W*\d+\W+\d+\W*(\d+\W*)*$", line):
        return False
    first = re.split(r"[\s,;:]", line.strip(_BLANKS))[0].replace("_", "-")
    if any(first == family.name for family in all_families()) and re.search(r"[\s,;]\d", line):
        return False
    return not re.match(r"\W*\d", line) and not re.search(r"\d\s*[,;\t]\s*\d+\W*$", line)


def _number(cell: str) -> str:
    """A size as a spreadsheet formats it: 7,168 or 7 168 or 7168.0."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise ValueError(f"{cell} could be {cell[:-4]} or {cell[:-4]}000: write it with digits alone")
    if re.fullmatch(r"[1-9]\d{0,2}([.,' \u2019])\d{3}(\1\d{3})*", cell):
        return re.sub(r"\D", "", cell)
    if whole := re.fullmatch(r"(\d+|[1-9]\d{0,2}(?:[., ]\d{3})+)[.,](0{1,2}|0{4,})|(\d{4,})[.,]000", cell):
        return re.sub(r"\D", "", whole[1] or whole[3])
    return cell


def _table_row(line: str, header: _Header, family: str, variant: Mapping[str, object]) -> Problem:
    cells = _cells(line, header.delimiter)
    if [name for name in header.names if name] == ["shape"]:
        return _plain_line(line, family, variant)
    if any(cells[len(header.names) :]):
        raise ValueError(f"it has {len(cells)} cells, and the header {len(header.names)}")
    row = {name: cell for name, cell in zip(header.names, cells, strict=False) if cell not in _EMPTY}
    sizes = {name: _number(cell) for name, cell in row.items() if name in _dimension_names()}
    if sizes and "shape" in row:
        raise ValueError("it has both a shape and single sizes: keep one of them")
    options = {name: cell for name, cell in row.items() if name in _option_names()}
    shape: Shape = row.get("shape") or sizes  # type: ignore[assignment]
    return _problem(row.get("family"), shape, options, family, variant)


def _plain_line(line: str, family: str, variant: Mapping[str, object]) -> Problem:
    """[family] shape [option=value ...]"""
    options = {}

    def take_option(match: re.Match[str]) -> str:
        if (name := match[1].replace("-", "_")) not in _option_names():
            return match[0]
        options[name] = match[2]
        return ""

    line = re.sub(r"([a-z][\w-]+)\s*[=:]\s*([\w.]+)[\s,;]*", take_option, line.replace('"', "")).strip(_BLANKS)
    named = re.match(r"([a-z][\w-]{2,})[\s,;:|]+(?!=)", line)
    shape = re.sub(r"(?<=\d)\.0+\b(?<!\.000)", "", line[named.end() :] if named else line).replace("|", ";")
    if re.search("[;\t]", shape):  # cells, in which a space or a point may separate thousands
        shape = ";".join(_number(cell.strip()) for cell in re.split(" *[;\t] *", shape))
    return _problem(named[1] if named else None, shape, options, family, variant)


def _problem(
    named: str | None, shape: Shape, options: Mapping[str, str], fallback: str, variant: Mapping[str, object]
) -> Problem:
    family = get_family(named or fallback)
    own = {option.name for option in family.options}
    given = {name: value for name, value in variant.items() if name in own or not named}
    return family.problem(shape, **given | dict(options))
