"""`fp4tune verify`."""

from typing import Any

from typer import Exit

from fp4tune.cli import options as o
from fp4tune.cli.printing import print_json, print_table, say, winner_json
from fp4tune.db.records import Winner, is_users
from fp4tune.tuner.search.events import Run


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
