"""`fp4tune export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import say
from fp4tune.db.reader import Reader
from fp4tune.families import DEFAULT_FAMILY, get_family
from fp4tune.files import write_atomically
from fp4tune.paths import user_path
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.explain import explanation
from fp4tune.runtime.gpu_names import find_target


def export(
    *,
    shape: o.RequiredShapes,
    family: o.FamilyName = DEFAULT_FAMILY,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="The file to write. Default: standard output.")
    ] = None,
    format: Annotated[
        str, Option(metavar="NAME", help="cu for a CUDA file, or gpumode for a GPU MODE submission.")
    ] = "cu",
    gpu: o.Gpu = None,
    arch: o.Arch = None,
    device: o.Device = None,
    variant: o.Variant,
    db: o.Db = None,
) -> None:
    """Write a shape's kernel as one standalone file."""
    from fp4tune.codegen.export import export as exported

    problem, *more = dict.fromkeys(get_family(family).problem(each, **variant) for each in shape)
    with Reader(store_path(db)) as store:
        target = find_target(store, problem, gpu=gpu, arch=arch, device=device)
        chosen, *rest = (explanation(store, each, target, with_source=True) for each in (problem, *more))
    others = [(each.problem, each.config, each.reason) for each in rest]
    name = None if output is None or str(output) == "-" else output.name
    text = exported(
        problem, target, chosen.config, format=format.lower(), provenance=chosen.reason, filename=name, others=others
    )
    if output is None or name is None:
        print(text, end="")
    else:
        write_atomically(user_path(output), text)
        for each in (chosen, *rest):
            say(f"Wrote {output}: {each.problem} for {target.arch}. {each.reason}")
