"""`fp4tune show`."""

from fp4tune.cli import options as o
from fp4tune.cli.printing import heading, print_json, resource_lines, resources_json, subject_json
from fp4tune.codegen.kernel import config_text
from fp4tune.db.reader import Reader
from fp4tune.families import DEFAULT_FAMILY, get_family
from fp4tune.runtime.building import resources_of
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.explain import explanation
from fp4tune.runtime.gpu_names import find_target
from fp4tune.user_kernels.kernel import user_kernel


def show(
    *,
    shape: o.RequiredShapes,
    family: o.FamilyName = DEFAULT_FAMILY,
    gpu: o.Gpu = None,
    arch: o.Arch = None,
    device: o.Device = None,
    variant: o.Variant,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Say which config serves a shape, and why."""
    problems = [get_family(family).problem(each, **variant) for each in shape]
    with Reader(store_path(db)) as store:
        found = [explanation(store, p, find_target(store, p, gpu=gpu, arch=arch, device=device)) for p in problems]
    if json:
        print_json(
            [
                subject_json(each.problem, each.target)
                | {"config": dict(each.config), "source": each.source, "reason": each.reason, "us": each.us}
                | {"resources": resources_json(each.problem, each.target, each.config)}
                for each in found
            ]
        )
        return
    for each in found:
        print(heading(each.problem, each.target))
        print(f"  config  {config_text(each.config)}\n  source  {each.source}. {each.reason}")
        for line in resource_lines(resources_of(each.problem, each.target, each.config)):
            print(f"  {line}")
        if kernel := user_kernel(each.config):
            print(f"  note    This is the store's copy of {kernel.file}. It serves dense, aligned tensors.")
