"""`fp4tune trials`."""

import csv as csv_module
import math
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from typer import Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import heading, print_json, print_table, say, subject_json, time_text
from fp4tune.codegen.kernel import config_text
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key
from fp4tune.runtime.choice import store_path

Row = dict[str, Any]
_GROUPS = ("shape", "variant", "config")  # the fields whose members become columns of their own


def trials(
    *,
    shape: o.Shapes = None,
    family: o.OnlyFamily = None,
    gpu: o.OnlyGpu = None,
    variant: o.Variant,
    csv: Annotated[bool, Option("--csv", help="Print them as CSV, with a column for each knob.")] = False,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """List every stored trial: as a table with the fastest first, or as CSV or JSON in the order that they ran."""
    if csv and json:
        raise ValueError("give either --csv or --json")
    wanted, by_key = o.key_filter(family, gpu, shape, variant), dict[Key, list[Row]]()
    with Reader(store_path(db)) as store:
        for key, row in _rows(store, wanted):
            by_key.setdefault(key, []).append(row)
    rows = [row for own in by_key.values() for row in own]
    if not rows:
        say(f"No {'such ' if shape or family or gpu else ''}trials in {store_path(db)}.")
    if json:
        print_json(rows)
    elif csv:
        _print_csv(rows)
    else:
        for key, own in by_key.items():
            print(heading(key.problem, key.target) + (", replayed" if key.origin == "replayed" else ""))
            own.sort(key=lambda row: row["us"] or math.inf)
            print_table(("us", "spread", "x floor", "outcome", "search", "config", "detail"), list(map(_cells, own)))
            print()


def _rows(store: Reader, wanted: o.KeyFilter) -> Iterator[tuple[Key, Row]]:
    for number, search in enumerate(store.searches(), 1):
        for place, trial in enumerate(store.trials(search) if wanted(search.key) else (), 1):
            row = subject_json(search.key.problem, search.key.target)
            row |= {"origin": search.key.origin, "search": number, "trial": place, "config": dict(trial.config)}
            row |= {name: getattr(trial, name) for name in ("outcome", "us", "spread_us", "disturbed", "detail")}
            row |= {name: getattr(search, name) for name in ("floor_us", "cold_l2", "sampler", "compiler", "driver")}
            yield search.key, row | {"stored_at": time_text(trial.at)}


def _one_line(text: str) -> str:
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def _cells(row: Row) -> list[str]:
    figures = (row["us"], row["spread_us"], row["us"] and row["us"] / row["floor_us"])
    texts = ["-" if figure is None else f"{figure:.2f}" for figure in figures]
    return [*texts, row["outcome"], str(row["search"]), config_text(row["config"]), _one_line(row["detail"])[:120]]


def _print_csv(rows: Sequence[Row]) -> None:
    """A knob's column is called `config.rows`, so no knob can take another column's name."""
    columns: list[tuple[str, str | None]] = []
    for field in rows[0] if rows else ():
        members = dict.fromkeys(name for row in rows for name in row[field]) if field in _GROUPS else [None]
        columns += [(field, member) for member in members]
    writer = csv_module.writer(sys.stdout, lineterminator="\n")
    if rows:
        writer.writerow(_cell(field if member is None else f"{field}.{member}") for field, member in columns)
    for row in rows:
        writer.writerow(_cell(row[field] if member is None else row[field].get(member)) for field, member in columns)


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe, also after a semicolon, where many split."""
    return re.sub(r"""(^|;)(?=[ "]*[-+=@])""", r"\1'", _one_line(value)) if isinstance(value, str) else value
