"""`fp4tune run`."""

from fp4tune.cli import options as o
from fp4tune.cli.printing import heading
from fp4tune.codegen.kernel import config_text
from fp4tune.db.reader import Reader
from fp4tune.errors import Fp4tuneError
from fp4tune.families import DEFAULT_FAMILY
from fp4tune.runtime import devices
from fp4tune.runtime.choice import store_path


def run(
    *,
    shape: o.Shapes = None,
    shapes: o.ShapesFile = None,
    family: o.FamilyName = DEFAULT_FAMILY,
    config: o.Knobs = None,
    kernel: o.KernelFile = None,
    include: o.Include = None,
    device: o.Device = None,
    variant: o.Variant,
    db: o.Db = None,
) -> None:
    """Launch each shape's config once and check its result, for Nsight Compute or compute-sanitizer to watch."""
    problems, choose = o.named_problems(shape, shapes, family, variant), o.chooser(config, kernel, include)
    target = devices.local_target(device or 0)
    with Reader(store_path(db)) as store:
        choices = [o.noting_exact(problem, choose(store, problem, target)) for problem in problems]

    from fp4tune.bench import comparison

    comparison.use_device(device or 0)
    for chosen in choices:
        print(f"{heading(chosen.problem, target)}\n  config  {config_text(chosen.config)}", flush=True)
        if reason := comparison.profiled_call(chosen, device or 0):
            raise Fp4tuneError(f"it failed on {chosen.problem}: {reason}")
        print("  result  right")
