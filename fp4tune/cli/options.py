"""The options that several commands share, and the problems that they name."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from fp4tune.cli.printing import say
from fp4tune.cli.shape_file import as_asked, read_shape_file
from fp4tune.codegen.pins import parse_pins
from fp4tune.codegen.problem import Problem
from fp4tune.db.records import Key
from fp4tune.families import DEFAULT_FAMILY, get_family
from fp4tune.families.packed import bucket
from fp4tune.runtime.explain import Explanation, explanation, why_exact
from fp4tune.runtime.gpu_names import names_gpu

_SHAPE = "The sizes, such as 7168x16384x1 or m=7168,k=16384. Repeat it for more shapes."

Db = Annotated[
    Path | None,
    Option(metavar="FILE", help="The SQLite store of trials and winners. Default: $FP4TUNE_DB, or one in your home."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
FamilyName = Annotated[str, Option("--family", metavar="NAME", help="The operation. `fp4tune families` lists them.")]
RequiredShapes = Annotated[list[str], Option("--shape", metavar="SHAPE", help=_SHAPE)]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="SHAPE", help=_SHAPE)]
ShapesFile = Annotated[
    Path | None,
    Option(
        "--shapes", metavar="FILE", help="A file of shapes (CSV or one a line, up to 4 MiB), or - for standard input."
    ),
]
Gpu = Annotated[str | None, Option(metavar="NAME", help="A GPU by name, such as h100. It need not be in this machine.")]
Arch = Annotated[str | None, Option(metavar="SM", help="A GPU by architecture, such as sm_120a.")]
Device = Annotated[int | None, Option(metavar="N", help="The number of a GPU in this machine. Default: 0.")]
Trials = Annotated[int | None, Option(metavar="N", help="The most configs to try for a shape, stored ones included.")]
Budget = Annotated[str | None, Option(metavar="TIME", help="The time limit for each shape, such as 30s or 2m.")]
IgnoredSettings = Annotated[
    list[str] | None,
    Option(
        "--ignore-setting",
        metavar="NAME",
        help="A quantization setting of the model that is unknown to fp4tune, and harmless. It may be repeated.",
    ),
]
Knobs = Annotated[
    list[str] | None,
    Option("--config", metavar="KNOBS", help="Pin knobs, as in rows=4,unroll=2 or kernel=mma. It may be repeated."),
]
KernelFile = Annotated[Path | None, Option("--kernel", metavar="FILE", help="Take this CUDA file of your own.")]
Include = Annotated[
    list[Path] | None, Option("--include", "-I", metavar="FOLDER", help="Where else --kernel's includes are.")
]
OnlyFamily = Annotated[str | None, Option("--family", metavar="NAME", help="Include only this family.")]
OnlyGpu = Annotated[str | None, Option("--gpu", metavar="NAME", help="Include only this GPU, such as h100.")]

# A parameter named `variant` becomes one flag for each option of a family. An option that is not given is None.
Variant = Mapping[str, str | bool | None]
Chooser = Callable[..., Explanation]  # takes what `explanation` takes
KeyFilter = Callable[[Key], bool]


def named_problems(shape: list[str] | None, file: Path | None, family: str, variant: Variant) -> list[Problem]:
    """The distinct problems that the user names, each echoed with its named dimensions."""
    problems = list(dict.fromkeys(map(settled, asked_problems(shape, file, family, variant))))
    for problem in problems:
        say(str(problem))
    return problems


def asked_problems(shape: list[str] | None, file: Path | None, family: str, variant: Variant) -> list[Problem]:
    """The distinct problems that the user names, before they are `settled`."""
    named = get_family(family)
    problems = [as_asked(named, each, variant) for each in shape or ()]
    if file is not None:
        found = read_shape_file(file, family, variant)
        problems += found.asked
        for note in found.notes:
            say(f"note: {note}")
    if not problems:
        sizes = ",".join(f"{name}=.." for name in named.dimensions)
        raise ValueError(f"no shape: give one with --shape {sizes}, or a file of them with --shapes")
    return list(dict.fromkeys(problems))


def settled(asked: Problem) -> Problem:
    """The valid problem, with a note if it is exact although the user allowed FP8."""
    if (problem := get_family(asked.family).validate(asked)).compute != asked.compute:
        say(f"note: {problem.family} {problem.shape_text}: {why_exact(asked)}")
    return problem


def shape_problems(shapes: list[str] | None, family: str, variant: Variant) -> list[Problem]:
    return [settled(as_asked(get_family(family), each, variant)) for each in shapes or ()]


def noting_exact(problem: Problem, chosen: Explanation) -> Explanation:
    """For a command that does not print a choice's reason: say it if the problem allows FP8 and the choice is exact."""
    if chosen.problem != problem:
        say(f"note: {problem.family} {problem.shape_text}: {chosen.reason}")
    return chosen


def chooser(config: list[str] | None, kernel: Path | None, include: list[Path] | None) -> Chooser:
    """What picks a problem's config: as the dispatcher would, unless knobs are pinned or a kernel is named."""
    if not (config or kernel or include):
        return explanation

    from fp4tune.runtime.pinned import pinned_explanation
    from fp4tune.tuner.api import own_kernel

    return partial(pinned_explanation, pins=parse_pins(*config or ()), own=own_kernel(kernel, include or (), None))


def token_counts(text: str) -> list[int]:
    """The counts in a list such as `1-64,2048`. A range stands for every bucket that serves a count in it."""
    counts = []
    for word in re.split(r"[,;\s]+", re.sub(r"\s*(-|\u2013|\.\.)\s*", "-", text.strip(" ,;[]"))):
        span = re.fullmatch(r"([1-9][0-9]{0,8})(?:-([1-9][0-9]{0,8}))?", word)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise ValueError(f"bad token counts {text!r}: write positive whole numbers or ranges, such as 1-64,2048")
        count, last = int(span[1]), int(span[2] or span[1])
        while count <= last:
            counts.append(count)
            count = bucket(count) + 1
    return counts


def key_filter(
    family: str | None, gpu: str | None, shapes: list[str] | None = None, variant: Variant | None = None
) -> KeyFilter:
    """A shape stands for one problem: that of the default family and options, unless others are given."""
    name = None if family is None else get_family(family).name
    problems = shape_problems(shapes, name or DEFAULT_FAMILY, variant or {})
    if not problems and (given := [option for option, value in (variant or {}).items() if value is not None]):
        raise ValueError(f"--{given[0].replace('_', '-')} picks the variant of a shape: give --shape too")
    return lambda key: (
        name in (None, key.problem.family)
        and (not problems or key.problem in problems)
        and (gpu is None or names_gpu(gpu, key.target.name))
    )
