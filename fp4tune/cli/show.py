"""`fp4tune show`."""

from typing import Annotated

from typer import Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import heading, print_json, resource_lines, resources_json, say, subject_json
from fp4tune.codegen.kernel import config_text
from fp4tune.db.reader import Reader
from fp4tune.families import DEFAULT_FAMILY
from fp4tune.runtime import listings
from fp4tune.runtime.building import resources_of
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.gpu_names import find_target
from fp4tune.user_kernels.kernel import user_kernel


def show(
    *,
    shape: o.RequiredShapes,
    family: o.FamilyName = DEFAULT_FAMILY,
    config: o.Knobs = None,
    kernel: o.KernelFile = None,
    include: o.Include = None,
    ptx: Annotated[bool, Option("--ptx", help="Print the config's PTX.")] = False,
    sass: Annotated[bool, Option("--sass", help="Print its machine code. This needs nvdisasm.")] = False,
    gpu: o.Gpu = None,
    arch: o.Arch = None,
    device: o.Device = None,
    variant: o.Variant,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Say which config serves a shape, and why."""
    problems, choose = o.shape_problems(shape, family, variant), o.chooser(config, kernel, include)
    with Reader(store_path(db)) as store:
        found = [choose(store, p, find_target(store, p, gpu=gpu, arch=arch, device=device)) for p in problems]
    wanted = {"ptx": listings.ptx} if ptx else {}
    wanted |= {"sass": listings.sass} if sass else {}
    listed = [{name: make(each.problem, each.target, each.config) for name, make in wanted.items()} for each in found]
    if json:
        print_json(
            [
                subject_json(each.problem, each.target)
                | {"config": dict(each.config), "source": each.source, "reason": each.reason, "us": each.us}
                | {"resources": resources_json(each.problem, each.target, each.config)}
                | texts
                for each, texts in zip(found, listed, strict=True)
            ]
        )
        return
    for each, texts in zip(found, listed, strict=True):
        lines = [heading(each.problem, each.target), f"config  {config_text(each.config)}"]
        lines += [f"source  {each.source}. {each.reason}"]
        lines += resource_lines(resources_of(each.problem, each.target, each.config))
        if not kernel and (own := user_kernel(each.config)):
            lines += [f"note    This is the store's copy of {own.file}. It serves dense, aligned tensors."]
        (say if texts else print)("\n  ".join(lines))  # a listing has standard output to itself
        print(*texts.values(), sep="", end="")
