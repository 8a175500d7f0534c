"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

Db = Annotated[Path | None, Option(metavar="FILE", help="The store. Default: FP4TUNE_DB, or else one in your home.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
FamilyName = Annotated[str, Option("--family", metavar="NAME", help="The operation. `fp4tune families` lists them.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="SHAPE", help="Such as 7168x16384x1 or m=7168,k=16384. It may be repeated."),
]
ShapesFile = Annotated[
    Path | None, Option("--shapes", metavar="FILE", help="Shapes as CSV or plain lines; - for standard input.")
]
Gpu = Annotated[str | None, Option(metavar="NAME", help="A GPU by name, such as h100. It need not be in this machine.")]
Arch = Annotated[str | None, Option(metavar="SM", help="A GPU by architecture, such as sm_120a.")]
Device = Annotated[int | None, Option(metavar="N", help="A GPU of this machine. Default: 0.")]
Trials = Annotated[int | None, Option(metavar="N", help="Stop at this many trials, stored ones included.")]
Budget = Annotated[str | None, Option(metavar="TIME", help="Stop each shape in this time: 30s, 2m.")]

Variant = Mapping[str, str | bool | None]  # options of a family; one that is not given is None
_VARIANT = {
    "dtype": Annotated[str | None, Option(metavar="TYPE", help="Variant: the type of the activations and the result.")],
    "weights": Annotated[str | None, Option(metavar="FORMAT", help="Variant: nvfp4 or int4.")],
    "group_size": Annotated[str | None, Option(metavar="N", help="Variant: the weights that share a scale.")],
    "zero_points": Annotated[
        bool | None,
        Option("--zero-points/--no-zero-points", help="Variant: whether groups have zero points.", show_default=False),
    ],
    "scale_dtype": Annotated[str | None, Option(metavar="TYPE", help="Variant: the type of the scales.")],
}


def with_variant(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer a flag for each option in the place of the parameter `variant`, which gets their values."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        variant = {name: given.pop(name) for name in _VARIANT}
        command(variant=variant, **given)

    parameters = []
    for each in inspect.signature(command, eval_str=True).parameters.values():
        if each.name == "variant":
            parameters += [each.replace(name=name, annotation=kind, default=None) for name, kind in _VARIANT.items()]
        else:
            parameters.append(each)
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return gathered
