"""The commands that work on a store: `list`, `report`, `merge` and `verify`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import print_json, print_table, say, winner_json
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
