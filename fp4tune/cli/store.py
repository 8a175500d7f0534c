"""The commands that work on a store: `list`, `remove`, `report`, `merge` and `verify`."""

from pathlib import Path, PurePath
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import heading, print_json, print_table, say, winner_json
from fp4tune.codegen.kernel import config_text
from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Winner, is_users
from fp4tune.files import require_output, write_atomically
from fp4tune.paths import user_path
from fp4tune.runtime.choice import store_path
from fp4tune.tuner.search.events import Run


def list_winners(
    family: o.OnlyFamily = None,
    gpu: o.OnlyGpu = None,
    shipped_only: Annotated[bool, Option("--shipped", help="List the winners that come with fp4tune instead.")] = False,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """List the stored winners."""
    wanted = o.key_filter(family, gpu)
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


def remove(
    *,
    shape: o.Shapes = None,
    family: o.OnlyFamily = None,
    gpu: o.OnlyGpu = None,
    kernel: Annotated[
        str | None,
        Option(metavar="NAME", help="A stored kernel of your own, such as gemv.cu or gemv.cu@8889c327e10cb649."),
    ] = None,
    variant: o.Variant,
    db: o.Db = None,
) -> None:
    """Remove a shape's stored winner, or a stored kernel with all its wins. The trials stay."""
    from fp4tune.db.store import Store

    wanted, path = o.key_filter(family, gpu, shape, variant), store_path(db)
    if (kernel is None) == (not shape):
        raise ValueError("name what to remove: either a winner with --shape, or a stored kernel with --kernel")
    if kernel is not None and (family or gpu):
        raise ValueError("--kernel removes a kernel for every shape and GPU: leave out --family and --gpu")
    with Reader(path) as reader:
        name = None if kernel is None else _stored_kernel(kernel, reader.kernel_names(), path)
        winners = [each for each in reader.winners() if (each.config["kernel"] == name if name else wanted(each.key))]
    if not name:
        winners = _removable(winners, path)
    with Store(path) as store, store.writing():
        for winner in winners:
            store.remove_winner(winner)
        if name:
            store.remove_kernel(name)
    for winner in winners:
        print(f"Removed the winner of {heading(winner.key.problem, winner.key.target)}: {config_text(winner.config)}")
    if name:
        print(f"Removed {name}.")


def _stored_kernel(typed: str, names: list[str], path: Path) -> str:
    found = [name for name in names if PurePath(typed.strip()).name in (name, name.rpartition("@")[0])]
    if len(found) > 1:
        raise ValueError(f"{path} holds {len(found)} versions of {typed}: name one of {', '.join(found)}")
    if not found:
        raise ValueError(f"{path} holds no kernel {typed!r}: it has {', '.join(names) or 'none'}")
    return found[0]


def _removable(winners: list[Winner], path: Path) -> list[Winner]:
    if len(gpus := sorted({each.key.target.name for each in winners})) > 1:
        raise ValueError(f"say which GPU with --gpu: {' or '.join(map(repr, gpus))}")
    if not winners:
        raise ValueError(f"{path} has no such winner: `fp4tune list` shows those that it has")
    for each in winners:
        if each.state == "failed" and not is_users(each.config):
            raise ValueError(
                f"the winner of {each.key.problem} has failed, and its row keeps that config from serving as a default "
                "or shipped one: search again to replace it"
            )
    return winners


def report(
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The page to write.")] = Path("report.html"),
    family: o.OnlyFamily = None,
    gpu: o.OnlyGpu = None,
    db: o.Db = None,
) -> None:
    """Write one HTML page about the stored searches."""
    from fp4tune.bench.report import report as page

    require_output(user_path(output))
    with Reader(store_path(db)) as store:
        text = page(store, o.key_filter(family, gpu))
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
    with Reader(store_path(db)) as store:
        unchecked = store.unchecked_kernels()
    if unchecked:
        names = ", ".join(map(repr, unchecked))
        say(f"note: the CUDA code of {names} is held back. If you trust it, `fp4tune verify` runs and checks it")
    if json:
        print_json(added)
    else:
        print(f"Added to {store_path(db)}:", ", ".join(f"{what} {count}" for what, count in added.items()))


def verify(device: o.Device = None, db: o.Db = None, json: o.Json = False) -> None:
    """Check and time this GPU's stored winners again.

    A user's kernel that is held back serves once it passes. One that fails stops serving, and the exit status is 1.
    """
    from fp4tune.cli.progress import Watcher
    from fp4tune.tuner import api

    with api.open_measurers([device or 0]) as (measurer,), Watcher() as watcher:
        checked = api.verify(measurer, db, watcher)
    rows = [_verdict(winner, run) for winner, run in checked]
    if json:
        print_json(rows)
    elif rows:
        cells = [
            (_subject(winner), f"{winner.us:.2f}", f"{row['us']:.2f}" if row["us"] else "", row["result"])
            for (winner, _), row in zip(checked, rows, strict=True)
        ]
        print_table(("problem", "stored us", "now us", "result"), cells)
    else:
        say(f"No winners are stored for {measurer.target.name}.")
    if any(row["result"] not in ("ok", "unknown family") for row in rows):
        raise Exit(1)


def _subject(winner: Winner) -> str:
    return f"{winner.key.problem} ({winner.config['kernel']})" if is_users(winner.config) else str(winner.key.problem)


def _verdict(before: Winner, run: Run | None) -> dict[str, Any]:
    if run and run.winner:
        return winner_json(run.winner) | {"stored_us": before.us, "result": "ok"}
    outcomes = [trial.outcome for trial in run.trials.values() if trial.config == before.config] if run else []
    result = outcomes[0] if outcomes else "not checked" if run else before.status
    status = "failed" if outcomes else before.status
    return winner_json(before) | {"us": None, "status": status, "stored_us": before.us, "result": result}
