"""The commands that need no GPU."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import heading, print_json, print_table, say, subject_json, winner_json
from fp4tune.codegen.kernel import config_text
from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Winner
from fp4tune.families import DEFAULT_FAMILY, all_families, get_family
from fp4tune.files import require_output, write_atomically
from fp4tune.paths import user_path
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.explain import explanation
from fp4tune.runtime.gpu_names import find_target, names_gpu

_Shapes = Annotated[list[str], Option("--shape", metavar="SHAPE", help="Such as 7168x16384x1 or m=7168,k=16384.")]
_OnlyFamily = Annotated[str | None, Option("--family", metavar="NAME", help="Only this family.")]
_OnlyGpu = Annotated[str | None, Option("--gpu", metavar="NAME", help="Only this GPU, such as h100.")]


@o.with_variant
def export(
    *,
    shape: _Shapes,
    family: o.FamilyName = DEFAULT_FAMILY,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Default: standard output.")] = None,
    format: Annotated[str, Option(metavar="NAME", help="cu, or gpumode for a contest submission.")] = "cu",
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


@o.with_variant
def show(
    *,
    shape: _Shapes,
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
                for each in found
            ]
        )
        return
    for each in found:
        print(heading(each.problem, each.target))
        print(f"  config  {config_text(each.config)}\n  source  {each.source}. {each.reason}")


def _filter(family: str | None, gpu: str | None) -> Callable[[Key], bool]:
    name = None if family is None else get_family(family).name
    return lambda key: name in (None, key.problem.family) and (gpu is None or names_gpu(gpu, key.target.name))


def list_winners(
    family: _OnlyFamily = None,
    gpu: _OnlyGpu = None,
    shipped_only: Annotated[bool, Option("--shipped", help="Those that come with fp4tune, not the store's.")] = False,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """List the stored winners."""
    wanted = _filter(family, gpu)
    if shipped_only:
        winners = [winner for target in shipped.targets() for winner in shipped.winners(target)]
    else:
        with Reader(store_path(db)) as store:
            winners = store.winners()
    winners = [winner for winner in winners if wanted(winner.key)]
    if json:
        print_json([winner_json(winner) for winner in winners])
    elif winners:
        titles = ("family", "shape", "variant", "gpu", "origin", "us", "x floor", "x default", "status")
        print_table(titles, [_row(winner) for winner in winners])
    else:
        place = "come with fp4tune" if shipped_only else f"in {store_path(db)}"
        say(f"No {'such ' if family or gpu else ''}winners {place}. `fp4tune search --shape ...` finds one.")


def _row(winner: Winner) -> tuple[str, ...]:
    key, us = winner.key, winner.us
    figures = [
        f"{us:.2f}",
        f"{us / winner.floor_us:.2f}",
        f"{us / winner.default_us:.2f}" if winner.default_us else "-",
    ]
    subject = (key.problem.family, key.problem.shape_text, key.problem.variant_text or "-", key.target.name)
    return (*subject, key.origin, *figures, winner.status)


def families(json: o.Json = False) -> None:
    """List the operations, with their dimensions, variants and knobs."""
    if json:
        print_json(
            [
                {
                    "name": family.name,
                    "summary": family.summary,
                    "dimensions": dict(family.dimensions),
                    "options": {option.name: option.values for option in family.options},
                    "kernels": {each.name: {knob.name: knob.values for knob in each.knobs} for each in family.kernels},
                }
                for family in all_families()
            ]
        )
        return
    for family in all_families():
        print(f"{family.name}{' (default)' if family.name == DEFAULT_FAMILY else ''}: {family.summary}")
        print("  shape:", ", ".join(f"{name}={size}" if size else name for name, size in family.dimensions.items()))
        for option in family.options:
            print(f"  --{option.name.replace('_', '-')} {'|'.join(option.values)}: {option.doc}")
        for kernel in family.kernels:
            print(f"  kernel {kernel.name}")
            for knob in kernel.knobs:
                print(f"    {knob.name} {'|'.join(map(str, knob.values))}: {knob.doc}")


def report(
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The page to write.")] = Path("report.html"),
    family: _OnlyFamily = None,
    gpu: _OnlyGpu = None,
    db: o.Db = None,
) -> None:
    """Write one HTML page about the stored searches."""
    from fp4tune.bench.report import report as page

    require_output(user_path(output))
    with Reader(store_path(db)) as store:
        text = page(store, _filter(family, gpu))
    write_atomically(user_path(output), text)
    say(f"Wrote {output}.")


def merge(
    sources: Annotated[list[Path], Argument(metavar="STORE...", help="The stores to read. They do not change.")],
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Add other stores' trials and winners to this one."""
    from fp4tune.db.store import merge_files

    added = merge_files(store_path(db), [user_path(source) for source in sources])
    if json:
        print_json(added)
    else:
        print(f"Added to {store_path(db)}:", ", ".join(f"{what} {count}" for what, count in added.items()))


def doctor(db: o.Db = None, json: o.Json = False) -> None:
    """Check the GPU, driver, compiler, store and cache."""
    from fp4tune.cli.diagnostics import examine

    findings = list(examine(store_path(db)))
    if json:
        print_json([vars(finding) for finding in findings])
    else:
        for finding in findings:
            print(f"{finding.part:8}{'ok' if finding.ok else 'problem':9}{finding.detail}")
    raise Exit(int(not all(finding.ok for finding in findings)))
