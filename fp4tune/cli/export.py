"""`fp4tune export`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import say
from fp4tune.db.reader import Reader
from fp4tune.families import DEFAULT_FAMILY
from fp4tune.files import decoded, write_atomically
from fp4tune.paths import user_path
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.gpu_names import find_target
from fp4tune.user_kernels.kernel import read_kernel

_TOKENS = "1-4096"
_PREFIX = "fp4"


def export(
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            help="For a library: a folder, a safetensors file or a Hugging Face id; or a file of shapes.",
        ),
    ] = None,
    *,
    shape: o.Shapes = None,
    shapes: o.ShapesFile = None,
    family: o.FamilyName = DEFAULT_FAMILY,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="PATH", help="The file, or a library's folder. Default: standard output."),
    ] = None,
    format: Annotated[
        str,
        Option(
            metavar="NAME", help="cu for a CUDA file, gpumode for a GPU MODE submission, or library for a C library."
        ),
    ] = "cu",
    tokens: Annotated[
        list[str] | None,
        Option(metavar="LIST", help=f"For a library: the token counts that get kernels. Default: {_TOKENS}."),
    ] = None,
    tp: Annotated[
        int | None,
        Option(metavar="N", min=1, help="For a model's library: the shapes of one of N tensor-parallel ranks."),
    ] = None,
    prefix: Annotated[
        str | None,
        Option(metavar="NAME", help=f"For a library: what its C and CMake names start with. Default: {_PREFIX}."),
    ] = None,
    with_weights: Annotated[
        bool, Option("--with-weights", help="For a model's library: also write its packed weights, as one file.")
    ] = False,
    config: o.Knobs = None,
    kernel: o.KernelFile = None,
    include: o.Include = None,
    ignore_settings: o.IgnoredSettings = None,
    gpu: o.Gpu = None,
    arch: o.Arch = None,
    device: o.Device = None,
    variant: o.Variant,
    db: o.Db = None,
) -> None:
    """Write a shape's kernel as one standalone file, or a model's kernels as a C library."""
    from fp4tune.export.single_file import FORMATS
    from fp4tune.export.single_file import export as exported

    if format.lower() not in (*FORMATS, "library"):
        raise ValueError(f"unknown format {format!r}: choose from {', '.join(FORMATS)}, library")
    choose = o.chooser(config, kernel, include)
    if format.lower() == "library":
        from fp4tune.cli.export_library import Contents, export_library

        counts = o.token_counts(",".join(tokens or [_TOKENS]))
        contents = Contents(model, shape, shapes, family, variant, tp, counts, ignore_settings, with_weights, config)
        find = partial(find_target, gpu=gpu, arch=arch, device=device)
        return export_library(contents, output, _PREFIX if prefix is None else prefix, db, find, choose)
    flags = {"--tokens": tokens, "--tp": tp, "--prefix": prefix, "--ignore-setting": ignore_settings}
    flags |= {"--with-weights": with_weights or None}
    for what, given in {f"a model ({model})": model, **flags}.items():
        if given is not None:
            raise ValueError(f"{what} goes only with --format library, and one file holds the kernel of a --shape")

    if output is not None:
        _require_no_input(user_path(output), shapes, kernel, include or [])
    if shape and shapes is None:
        problem, *more = dict.fromkeys(o.shape_problems(shape, family, variant))
    else:
        problem, *more = o.named_problems(shape, shapes, family, variant)
    with Reader(store_path(db)) as store:
        target = find_target(store, problem, gpu=gpu, arch=arch, device=device)
        chosen, *rest = (choose(store, each, target, with_source=True) for each in (problem, *more))
    others = [(each.problem, each.config, each.reason) for each in rest]
    name = None if output is None or str(output) == "-" else output.name
    text = exported(
        chosen.problem,
        target,
        chosen.config,
        format=format.lower(),
        provenance=chosen.reason,
        filename=name,
        others=others,
    )
    if output is None or name is None:
        print(text, end="")
    else:
        write_atomically(user_path(output), text)
        for each in (chosen, *rest):
            say(f"Wrote {output}: {each.problem} for {target.arch}. {each.reason}")


def _require_no_input(output: Path, shapes: Path | None, kernel: Path | None, include: list[Path]) -> None:
    """An export could not bring back the file of shapes, or the source of a user's own kernel."""
    if not output.is_file():
        return
    own = [] if kernel is None else [kernel, *read_kernel(kernel, include).files]
    for path, what in [(shapes, "the file of shapes"), *((each, "a kernel of your own") for each in own)]:
        if path is not None and user_path(path).exists() and output.samefile(user_path(path)):
            raise ValueError(f"{output} is {what}, and would be overwritten: name another file")
    text = decoded(output.read_bytes()) if output.suffix in (".cu", ".cuh") else ""
    if re.search(r"(?i)fp4tune\s+launch\s*:", text) and "// Generated by fp4tune." not in text:
        raise ValueError(f"{output} is a kernel of your own, and would be overwritten: name another file")
