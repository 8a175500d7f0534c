"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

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

Dtype = Annotated[str | None, Option(metavar="TYPE", help="Variant: the type of the activations and the result.")]
Weights = Annotated[str | None, Option(metavar="FORMAT", help="Variant: nvfp4 or int4.")]
GroupSize = Annotated[str | None, Option(metavar="N", help="Variant: the weights that share a scale.")]
ZeroPoints = Annotated[
    bool | None,
    Option("--zero-points/--no-zero-points", help="Variant: whether groups have zero points.", show_default=False),
]
ScaleDtype = Annotated[str | None, Option(metavar="TYPE", help="Variant: the type of the scales.")]


def variant(
    dtype: str | None, weights: str | None, group_size: str | None, zero_points: bool | None, scale_dtype: str | None
) -> dict[str, str | None]:
    return {
        "dtype": dtype,
        "weights": weights,
        "group_size": group_size,
        "zero_points": {None: None, True: "yes", False: "no"}[zero_points],
        "scale_dtype": scale_dtype,
    }
