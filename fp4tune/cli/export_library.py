"""`fp4tune export --format library`."""

import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fp4tune.cli import options as o
from fp4tune.cli.printing import print_table, say
from fp4tune.codegen.pins import parse_pins
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db.reader import Reader
from fp4tune.errors import NoGpuError
from fp4tune.export.library.folder import require_folder, write_folder
from fp4tune.export.library.functions import Function, named_functions, problems_by_layer, require_prefix
from fp4tune.export.library.manifest import Call, layers_of
from fp4tune.export.library.project import library_files
from fp4tune.families import DEFAULT_FAMILY, get_family
from fp4tune.families.packed import format_of
from fp4tune.formats.layout import require_compute
from fp4tune.lazy_torch import torch
from fp4tune.paths import user_path
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.explain import explanation, why_exact
from fp4tune.user_kernels.kernel import user_kernel

if TYPE_CHECKING:
    from fp4tune.layers.workload import LayerLaunch

FindTarget = Callable[[Reader, Problem], Target]
MOST_KERNELS = 5000
_TUNED = ("tuned", "recorded", "shipped")


class Contents(NamedTuple):
    """What the command line says that the library is to hold."""

    model: str | None
    shape: list[str] | None
    shapes: Path | None
    family: str
    variant: o.Variant
    tp: int | None
    tokens: Sequence[int]
    ignore_settings: list[str] | None
    with_weights: bool
    config: list[str] | None


def export_library(
    contents: Contents, output: Path | None, prefix: str, db: Path | None, find: FindTarget, choose: o.Chooser
) -> None:
    if output is None or str(output) == "-":
        raise ValueError("a library is a folder of files: name one with -o")
    require_prefix(prefix)
    require_folder(folder := user_path(output))
    calls, problems = _calls_and_problems(contents)
    layers = problems_by_layer(problems, contents.tokens)
    if (count := sum(map(len, layers.values()))) > MOST_KERNELS:
        raise ValueError(
            f"the library would have {count} kernels, and the limit is {MOST_KERNELS}: give fewer --tokens"
        )
    with Reader(store_path(db)) as store:
        target = _target(store, [problem for own in layers.values() for problem in own], find)
        # Pinning the FP8 kernel leaves the problems that are always exact with their usual configs.
        allows_fp8 = any(each.compute == "fp8" for own in layers.values() for each in own)
        pins = {name.lower(): value.lower() for name, value in parse_pins(*contents.config or ()).items()}
        choosers = {"fp8": choose, "exact": explanation if allows_fp8 and pins.get("kernel") == "fp8" else choose}
        kernels = {
            layer: [choosers[each.compute](store, each, target, with_source=True) for each in own]
            for layer, own in layers.items()
        }
    for each in (each for own in kernels.values() for each in own):
        if (theirs := user_kernel(each.config)) and (reason := theirs.unserved(each.problem, target)):
            raise ValueError(f"a library cannot hold {theirs.file}, since {reason}: export it as cu")
    functions = named_functions(kernels, prefix)
    manifest = layers_of(calls, functions)
    write_folder(folder, library_files(list(functions.values()), manifest, target, prefix, calls))
    _show(functions.values(), Counter(layer.function for layer in manifest))
    for layer, function in functions.items():
        if layer.compute != function.problem.compute:
            largest = function.problem.with_compute(layer.compute)
            say(f"note: {function.name} has no FP8 kernel. {why_exact(largest, target)}")
    source = shlex.quote(str(folder))
    say(f"Wrote {output} for {target.name or target.arch}.")
    say(f"To build it: cmake -S {source} -B build && cmake --build build -j")


def _calls_and_problems(contents: Contents) -> tuple[list[Call], list[Problem]]:
    """The calls of a model's forward pass, if there is a model, and the problems that must have a kernel."""
    if contents.model is not None and contents.shapes is None and _is_shape_file(contents.model):
        contents = contents._replace(model=None, shapes=Path(contents.model))
    has_shapes = contents.shape or contents.shapes is not None
    if contents.model is None:
        if not has_shapes:
            raise ValueError("there is nothing to export: name a model, or give --shape or --shapes")
        if contents.tp is not None:
            raise ValueError("--tp divides a model's layers: with shapes, give those of one rank")
        if contents.with_weights:
            raise ValueError("--with-weights writes a model's weights, and shapes have none: name the model")
        if contents.ignore_settings:
            raise ValueError("--ignore-setting names a setting of a model: with shapes, leave it out")
        problems = o.asked_problems(contents.shape, contents.shapes, contents.family, contents.variant)
        for problem in problems:
            say(str(problem))
        return [], problems
    if has_shapes:
        raise ValueError("name either a model or shapes, not both")
    given = {name: value for name, value in contents.variant.items() if value is not None}
    settled = ["family"] * (contents.family != DEFAULT_FAMILY)
    if settled := settled + sorted(given.keys() - {"dtype", "scale_range", "compute"}):
        raise ValueError(f"the checkpoint decides --{settled[0].replace('_', '-')}: leave it out")

    calls, unfit = [], list[str]()
    require_compute(compute := str(given.pop("compute", "exact")).strip().lower())
    for launch, dtype, operands in _launches(contents, given.get("dtype"), compute):  # type: ignore[arg-type]
        problem = launch.problem(min(contents.tokens), dtype)
        if "scale_range" in given and format_of(problem).has_wide_scales and problem.option("scale_range") != "wide":
            problem = get_family(problem.family).problem(problem.sizes, **dict(problem.variant) | given)
        rows = {name: layout.n for name, layout in launch.layers.items()}
        unfit += rows if launch.compute != compute else ()
        written = operands if contents.with_weights else {}
        calls.append(Call(problem.with_compute(launch.compute), rows, launch.act_order, written))
    if unfit:
        more = f" and {len(unfit) - 3} more" * (len(unfit) > 3)
        say(f"note: these layers stay exact, as their scales span more than FP8 can hold: {', '.join(unfit[:3])}{more}")
    if not calls:
        raise ValueError(f"{contents.model} has no 4-bit layer that a kernel would serve")
    return calls, [call.problem for call in calls]


def _launches(
    contents: Contents, dtype: str | None, compute: str
) -> Iterator[tuple["LayerLaunch", str, dict[str, Any]]]:
    """Each with the type of its activations and, if the weights or their range matter, its constant operands."""
    from fp4tune.integrations.transformers.planning import planned_launches

    model, tp = str(contents.model), contents.tp or 1
    if not contents.with_weights and compute == "exact":
        planned, dtype = planned_launches(model, tp, dtype, contents.ignore_settings)
        yield from ((launch, dtype, {}) for launch in planned)
        return
    if contents.with_weights and tp > 1:
        raise ValueError("--with-weights writes whole layers, and cannot divide them for --tp: leave one of them out")

    from fp4tune.checkpoints.checkpoint import Checkpoint
    from fp4tune.integrations.torch.operands import launches_with_operands
    from fp4tune.integrations.transformers.loading import load_model
    from fp4tune.layers.planning import activation_dtype
    from fp4tune.layers.shard import shard

    checkpoint = Checkpoint(model, ignore_settings=contents.ignore_settings)
    dtype = dtype or activation_dtype(checkpoint, None, on_gpu=True)
    dtype = get_family("linear").problem((1, 8, 16), dtype=dtype).option("dtype")  # as it is spelled in torch
    loaded = load_model(model, device="cpu", dtype=dtype, ignore_settings=contents.ignore_settings, compute=compute)
    for launch, operands in launches_with_operands(loaded, getattr(torch, dtype)):
        yield shard(launch, checkpoint, tp), dtype, operands  # a part of a matrix that fits FP8 fits too


def _is_shape_file(name: str) -> bool:
    path = user_path(name)
    return name == "-" or (path.is_file() and path.suffix.lower() in ("", ".txt", ".csv", ".tsv", ".md"))


def _target(store: Reader, problems: Sequence[Problem], find: FindTarget) -> Target:
    """One GPU for all the kernels. Where the user named no model, it is that of the first problem with a winner."""
    for problem in problems:
        try:
            if (target := find(store, problem)).name:
                return target
        except NoGpuError:
            continue
    return find(store, problems[0])


def _show(functions: Collection[Function], layers: Counter[str]) -> None:
    has_fp8 = any(each.fp8_buckets for each in functions)
    rows = [
        [
            each.name,
            str(layers[each.name] or "-"),
            str(len(each.kernels)),
            str(sum(k.source in _TUNED for k in each.kernels)),
            *[str(len(each.fp8_buckets))] * has_fp8,
        ]
        for each in functions
    ]
    print_table(["function", "layers", "kernels", "tuned", *["in fp8"] * has_fp8], rows)
