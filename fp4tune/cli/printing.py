"""How the commands print. Results go to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from fp4tune.codegen.kernel import Config, config_text
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db.records import Winner
from fp4tune.families import get_family
from fp4tune.runtime.building import resources_of
from fp4tune.runtime.resources import Resources


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Never wrapped or cut, so that a row can be found with grep and a shape can be copied."""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    for row in (titles, *rows):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def time_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def problem_json(problem: Problem) -> dict[str, Any]:
    return {"family": problem.family, "shape": dict(problem.dims), "variant": dict(problem.shown_variant)}


def subject_json(problem: Problem, target: Target) -> dict[str, Any]:
    return problem_json(problem) | {"gpu": target.name, "arch": target.arch, "sms": target.sms}


def resources_json(
    problem: Problem, target: Target, config: Config, *, compile: bool = True
) -> list[dict[str, Any]] | None:
    used = resources_of(problem, target, config, compile=compile)
    return None if used is None else list(map(asdict, used))


def resource_lines(used: Sequence[Resources] | None, label_width: int = 8) -> list[str]:
    """A line for each launch."""
    launches = used or ()
    return [f"{'uses':{label_width}}{f'{each.function}: ' * (len(launches) > 1)}{each}" for each in launches]


def winner_json(winner: Winner, *, compile: bool = False) -> dict[str, Any]:
    """Without `compile`, its resources are None unless its cubin is in the cache."""
    names = ("us", "spread_us", "floor_us", "default_us", "cold_l2", "source_hash", "compiler", "driver", "status")
    return (
        subject_json(winner.key.problem, winner.key.target)
        | {"origin": winner.key.origin, "config": dict(winner.config)}
        | {name: getattr(winner, name) for name in names}
        | {"stored_at": time_text(winner.at)}
        | {"resources": resources_json(winner.key.problem, winner.key.target, winner.config, compile=compile)}
    )


def winner_lines(winner: Winner) -> list[str]:
    problem = winner.key.problem
    rate = get_family(problem.family).read_bytes(problem) / winner.us / 1000
    figures = [f"{winner.us:.2f} us", f"{rate:.0f} GB/s"]
    figures.append(f"{winner.us / winner.floor_us:.2f} x the floor ({winner.floor_us:.2f} us)")
    if winner.default_us:
        figures.append(f"{winner.us / winner.default_us:.2f} x the default ({winner.default_us:.2f} us)")
    lines = [f"config  {config_text(winner.config)}", f"time    {', '.join(figures)}"]
    lines += resource_lines(resources_of(problem, winner.key.target, winner.config))
    if not winner.cold_l2:
        lines.append("note    The weights are so small that they stayed in the L2 cache while they were timed.")
    return lines


def heading(problem: Problem, target: Target) -> str:
    return f"{problem} on {target.name or target.arch}"
