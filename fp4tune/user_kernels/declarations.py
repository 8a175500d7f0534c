"""The `// fp4tune` comments of a CUDA file, parsed. docs/own-kernels.md describes them."""

import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fp4tune.codegen import cpp
from fp4tune.codegen.kernel import Knob, Launch, Schedule
from fp4tune.user_kernels.comments import KEYWORDS, Doubt, scan
from fp4tune.user_kernels.expressions import Stated, Value, literal, stated
from fp4tune.user_kernels.flags import Flags
from fp4tune.user_kernels.tensor_maps import DeclaredMap, TensorMap, read_tensor_map

MOST_ARGUMENTS = 64
_MOST_VALUES = 1024
# A line that defines one constant: a macro, or a variable, a type alias or a template's parameter with its value.
_CONSTANT = re.compile(
    r"[ \t]*(?:#[ \t]*define[ \t]+(\w+)[ \t]+(\S.*?)"
    r"|[^=;,#\n]*?\b(\w+)[ \t]*=[ \t]*([^=;,\s][^=;,\n]*?)[ \t]*[;,>]?)[ \t]*$",
    re.M,
)
_LAUNCH = re.compile(r"([A-Za-z_][\w:]*)\s*(?:<(?!<)(.*)>\s*)?<<<(.*)>>>\s*\((.*)\)\s*;?")
_POINTER_CAST = re.compile(r"^\([\w\s:]+\*\s*\)\s*|^\w+_cast\s*<[^<>]*\*\s*>\s*(?=\()")
_FORM = "write it as in CUDA: function<<<grid, block, shared_bytes>>>(arguments), or with `, pdl` after the bytes"


class Constant(NamedTuple):
    """A constant whose value fp4tune writes. The span is that of the value in the file's text."""

    name: str
    start: int
    end: int
    where: str


class DeclaredLaunch(NamedTuple):
    function: str
    template_arguments: tuple[str, ...]
    grid: tuple[Stated, ...]
    block: tuple[Stated, ...]
    shared_bytes: Stated
    arguments: tuple[Stated, ...]
    offset: int  # of the declaration in the text
    where: str
    pdl: bool
    packs: bool


@dataclass(frozen=True, kw_only=True)
class UserLaunch(Launch):
    """`function` is a C++ expression, such as `gemv<4>`. It takes `arguments`, and not the `Operands` struct."""

    block: tuple[int, int, int]
    arguments: tuple[int | str | TensorMap, ...]  # a string is the name of a pointer or a factor
    packs: bool = False  # it runs once for each weight, and is no part of a call


@dataclass(frozen=True)
class UserSchedule(Schedule):
    launches: tuple[UserLaunch, ...]
    packed_bytes: tuple[int, ...] = ()  # of each input that the kernel packs


@dataclass
class Declarations:
    constants: dict[str, Constant] = field(default_factory=dict)  # the knobs, and those that are set
    knobs: list[Knob] = field(default_factory=list)
    as_written: dict[str, Value] = field(default_factory=dict)  # the value that the file gives each knob
    formulas: dict[str, Stated] = field(default_factory=dict)  # of the constants that are set
    requirements: list[Stated] = field(default_factory=list)
    workspace: Stated | None = None
    launches: list[DeclaredLaunch] = field(default_factory=list)
    packed: dict[str, Stated] = field(default_factory=dict)  # the bytes of each input that the kernel packs
    tensor_maps: dict[str, DeclaredMap] = field(default_factory=dict)
    unsigned: str | None = None  # where the scales are declared to be
    flags: Flags = field(default_factory=Flags)
    doubts: list[str] = field(default_factory=list)  # on comments that were taken for prose, and may not be

    def expressions(self) -> Iterator[Stated]:
        """All but the launches' arguments, which may also name operands."""
        yield from (*self.formulas.values(), *self.requirements, *filter(None, [self.workspace]))
        yield from (*self.packed.values(), *(each for tma in self.tensor_maps.values() for each in tma.expressions))
        for launch in self.launches:
            yield from (*launch.grid, *launch.block, launch.shared_bytes)


def where(text: str, offset: int, folder: str) -> str:
    name, line = cpp.place(text, offset)
    return f"{os.path.normpath(os.path.join(folder, name))}:{line}"


def read_declarations(text: str, folder: str) -> Declarations:
    """Raises ValueError, naming the file and the line of the first declaration that is malformed."""
    found, code = Declarations(), cpp.masked(text)
    for each in scan(text, code):
        place = where(text, each.offset, folder)
        if isinstance(each, Doubt):
            found.doubts.append(f"{place}: {each.message}")
            continue
        offset, keyword, body = each
        try:
            if keyword not in KEYWORDS:
                raise ValueError(_unknown(keyword))
            if not body:
                raise ValueError(f"`fp4tune {keyword}` has nothing after it")
            if keyword in ("values", "set"):
                _add_constant(found, code, offset, place, keyword, body)
            elif keyword == "require":
                found.requirements.append(stated(body, place))
            elif keyword in ("launch", "pack"):
                found.launches.append(_launch(body, code, offset, place, packs=keyword == "pack"))
            elif keyword in ("tma", "packed"):
                _add_operand(found, place, keyword, body)
            elif keyword == "flags":
                found.flags.add(body)
            elif keyword == "scales":
                if body.lower().rstrip(".;") != "unsigned":
                    raise ValueError("write `fp4tune scales: unsigned`. For swizzled ones, pass sfa_swizzled for sfa")
                found.unsigned = place
            elif found.workspace:
                raise ValueError(f"the workspace is declared at {found.workspace.where} already")
            else:
                found.workspace = stated(body, place)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    for name in found.constants.keys() & found.flags.macros:
        raise ValueError(f"{found.constants[name].where}: fp4tune writes {name}, so `fp4tune flags` cannot define it")
    return found


def _add_operand(found: Declarations, place: str, keyword: str, body: str) -> None:
    taken = {*found.packed, *found.tensor_maps}
    if keyword == "tma":
        name, found.tensor_maps[name] = read_tensor_map(body, place)
    elif match := re.fullmatch(r"([A-Za-z_]\w*)\s*=(.+)", body, re.ASCII):
        name, found.packed[name] = match[1], stated(match[2].strip(), place)
    else:
        raise ValueError("give the packed input a name and a size in bytes, as in `qweight = n * k / 2`")
    if name in taken:
        raise ValueError(f"{name} is declared already")


def _unknown(keyword: str) -> str:
    if keyword in ("grid", "block", "threads", "shared", "pdl"):
        return f"`{keyword}` is part of `fp4tune launch`: {_FORM}"
    meant = difflib.get_close_matches(keyword, KEYWORDS, 1) or KEYWORDS
    return f"`fp4tune {keyword}` is no declaration: write {' or '.join(meant)}"


def _add_constant(found: Declarations, code: str, offset: int, place: str, keyword: str, body: str) -> None:
    """The constant is defined on the comment's own line or, if that has no code, on the next that has."""
    start = re.compile(r"\s*").match(code, code.rfind("\n", 0, offset) + 1).end()  # type: ignore[union-attr]
    if not (match := _CONSTANT.match(code, start)):
        example = "`constexpr int ROWS = 4;` or `#define ROWS 4`"
        raise ValueError(f"`fp4tune {keyword}` belongs on or above a line that defines one constant, such as {example}")
    group = 1 if match[1] else 3
    name = match[group]
    if name in found.constants:
        raise ValueError(f"{name} is declared at {found.constants[name].where} already")
    found.constants[name] = Constant(name, *match.span(group + 1), place)
    if keyword == "set":
        found.formulas[name] = stated(body, place)
        return
    if name == "kernel":
        raise ValueError("a knob cannot be called `kernel`: rename it")
    written = re.sub(r"^\((.*)\)$", r"\1", match[group + 1]).strip()
    values = dict.fromkeys([*_values(body), *_values(written, f"the value of {name}, ")])
    if len({type(value) for value in values}) > 1:
        raise ValueError(f"the values of {name}, with the {written} that it has here, mix numbers and words")
    number = literal(written)
    found.as_written[name] = written if number is None else number
    found.knobs.append(Knob(name, tuple(values if number is None else sorted(values)), ""))


def _values(text: str, subject: str = "") -> list[Value]:
    listed = re.sub(r"\s*\.\.\s*", "..", re.sub(r"^[\[{(](.*)[\]})]$", r"\1", text.rstrip(";,")))
    values: list[Value] = []
    for item in [text] if subject else re.split(r"\s*,\s*" if "," in listed else r"\s+", listed.strip(" \t,")):
        first, dots, last = item.partition("..")
        low, high = literal(first), literal(last if dots else first)
        if low is not None and high is not None and -(1 << 63) <= low <= high < 1 << 63:
            values += range(low, min(high, low + _MOST_VALUES) + 1)
        elif re.fullmatch(r"[A-Za-z_][\w:]*", item, re.ASCII):
            values.append(item)
        else:
            raise ValueError(f"{subject}`{item}` is not a whole number, a range such as 1..4, or one word")
        if len(values) > _MOST_VALUES:
            raise ValueError(f"a knob may have {_MOST_VALUES} values at most")
    return values


def _launch(body: str, code: str, offset: int, place: str, packs: bool) -> DeclaredLaunch:
    if not (match := _LAUNCH.fullmatch(body)):
        raise ValueError(f"cannot read the launch `{body[:200]}`: {_FORM}")
    function, geometry = match[1], cpp.split_list(match[3], "(){}")
    pdl = geometry[3:] == ["pdl"]
    if len(geometry) not in (2, 3, 4) or (geometry[3:] and geometry[3] not in ("stream", "0", "nullptr", "pdl")):
        raise ValueError(
            "a launch has a grid, a block, perhaps the shared bytes and then pdl: write dim3(x, y) for more axes"
        )
    if pdl and packs:
        raise ValueError("a launch that packs runs once, and cannot have pdl")
    if not cpp.definitions(code, function.rpartition(":")[2]):
        heads = re.findall(r"__global__([^;{]*)\{", re.sub(r"__\w+__\s*\((?:[^()]|\([^()]*\))*\)", " ", code))
        names = dict.fromkeys(name for head in heads for name in re.findall(r"(\w+)\s*\(", head)[:1])
        raise ValueError(f"no function {function} is defined. The __global__ ones are: {', '.join(names) or 'none'}")
    arguments = [_POINTER_CAST.sub("", each) for each in cpp.split_list(match[4], "()")]
    if len(arguments) > MOST_ARGUMENTS:
        raise ValueError(f"a launch may have {MOST_ARGUMENTS} arguments at most")
    return DeclaredLaunch(
        function,
        tuple(cpp.split_list(match[2] or "", "()")),
        _axes(geometry[0], place),
        _axes(geometry[1], place),
        stated(geometry[2] if len(geometry) > 2 else "0", place),
        tuple(stated(each, place) for each in arguments),
        offset,
        place,
        pdl,
        packs,
    )


def _axes(text: str, place: str) -> tuple[Stated, ...]:
    match = re.fullmatch(r"dim3\s*\((.*)\)|(?:dim3\s*)?\{(.*)\}", text)
    sizes = cpp.split_list(match[1] or match[2] or "") if match else [text]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"`{text}` must have one, two or three sizes")
    return tuple(stated(size, place) for size in [*sizes, "1", "1"][:3])
