"""Records to rows and back. A row may hold anything, so every column is checked as it is read."""

import json
import math
import re
import sqlite3
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar, get_args

from fp4tune.codegen.compatibility import current_config, current_problem, stored_problem
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import LARGEST_DIMENSION, Problem
from fp4tune.codegen.target import Target
from fp4tune.db.records import Key, Origin, Outcome, Search, State, Trial, Winner
from fp4tune.db.schema import INDEXED_DIMENSIONS

Record = TypeVar("Record", Search, Trial, Winner)
LOGS = [f"log{i}" for i in range(INDEXED_DIMENSIONS)]
_LARGEST = 1e11  # of a time in microseconds, and of a date in seconds


def key_columns(key: Key) -> dict[str, Any]:
    problem, target = stored_problem(key.problem), key.target
    logs = dict.fromkeys(LOGS, 0.0) | {name: math.log2(size) for name, size in zip(LOGS, problem.sizes, strict=False)}
    return logs | {
        "family": problem.family,
        "shape": problem.shape_text,
        "variant": problem.variant_text,
        "gpu": target.name,
        "arch": target.arch,
        "sms": target.sms,
        "origin": key.origin,
    }


def columns(record: Search | Trial | Winner) -> dict[str, Any]:
    """All but the key and whether a winner is held back, which have tables of their own."""
    values = {name: value for name, value in vars(record).items() if name not in ("key", "held_back")}
    return values | ({"config": json.dumps(dict(values["config"]))} if "config" in values else {})


def sizes(shape: str) -> list[int]:
    found = [int(pair.partition("=")[2]) for pair in shape.split(",") if pair]
    if found and not (min(found) > 0 and max(found) <= LARGEST_DIMENSION):
        raise ValueError("a size of its shape is out of range")
    return found


def target(row: sqlite3.Row) -> Target:
    return Target(_column(row, "gpu"), _column(row, "arch"), _column(row, "sms"))


def search(row: sqlite3.Row) -> Search:
    return _record(Search, row, key=_key(row))


def trial(row: sqlite3.Row) -> Trial:
    return _record(Trial, row, optional=("us", "spread_us"), config=_config(row))


def winner(row: sqlite3.Row) -> Winner:
    return _record(Winner, row, optional=("default_us",), key=_key(row), config=_config(row), held_back=False)


def kernel_name(row: sqlite3.Row) -> str:
    """The name of a stored user's kernel, which carries the kernel unless its declarations cannot be read."""
    from fp4tune.user_kernels.kernel import digest, parsed  # late, as most stores hold none

    name, source = _column(row, "name"), _column(row, "source")
    file, _, stored_digest = name.rpartition("@")
    if digest(source) != stored_digest:
        raise ValueError(f"the source of {name} is not the one that was checked")
    try:
        return parsed(file, source).name
    except ValueError:  # a later release may have more declarations
        return str(name)


def _record(kind: type[Record], row: sqlite3.Row, optional: tuple[str, ...] = (), **values: Any) -> Record:
    for name in (field.name for field in fields(kind) if field.name not in values):
        values[name] = None if name in optional and row[name] is None else _column(row, name)
    if "cold_l2" in values:
        values["cold_l2"] = bool(values["cold_l2"])
    return kind(**values)


def _pairs(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (pair.partition("=") for pair in text.split(",") if pair)}


def _key(row: sqlite3.Row) -> Key:
    shape = _column(row, "shape")
    dims, variant = zip(_pairs(shape), sizes(shape), strict=True), _pairs(_column(row, "variant"))
    problem = Problem(_column(row, "family"), tuple(dims), tuple(variant.items()))
    return Key(current_problem(problem), target(row), _column(row, "origin"))


def _config(row: sqlite3.Row) -> Config:
    config = {**json.loads(_column(row, "config"))}
    if not isinstance(config.get("kernel"), str):
        raise ValueError("its config names no kernel")
    if not all(f"{name}{value}".isprintable() for name, value in config.items()):
        raise ValueError("its config holds characters that cannot be printed")
    return current_config(_column(row, "family"), config)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable()


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < _LARGEST


def _is_time(value: Any) -> bool:
    """Times are divided by one another, so none may be near zero."""
    return _is_amount(value) and value > 1 / _LARGEST


_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("family", "shape", "variant", "gpu", "uid", "sampler", "compiler", "driver", "name"), _is_name),
    **dict.fromkeys(("config", "detail", "source_hash", "binary_hash", "source"), _is_text),
    **dict.fromkeys(("seed", "space", "cold_l2"), _is_count),
    **dict.fromkeys(("spread_us", "at"), _is_amount),
    **dict.fromkeys(("us", "floor_us", "default_us"), _is_time),
    "sms": lambda value: _is_count(value) and value > 0,
    "arch": lambda value: _is_text(value) and bool(re.fullmatch(r"sm_[0-9]{2,4}a?", value)),
    "origin": get_args(Origin).__contains__,
    "outcome": get_args(Outcome).__contains__,
    "state": get_args(State).__contains__,
}


def _column(row: sqlite3.Row, name: str) -> Any:
    if not _CHECKS[name](value := row[name]):
        raise ValueError(f"its {name} is {value!r:.40}")
    return value
