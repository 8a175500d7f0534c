"""Queries. They use sqlite3 alone, as importing sqlite-utils would cost a first dispatch more than all else."""

import json
import math
import os
import sqlite3
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, Self, TypeVar

from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db import schema, shipped
from fp4tune.db.records import History, Key, Origin, Search, Trial, Winner
from fp4tune.paths import user_path

T = TypeVar("T")
PATIENCE = 30.0  # seconds to wait for another process's lock
_SIMILAR = "family = :family AND variant = :variant AND gpu = :gpu AND arch = :arch AND sms = :sms AND origin = :origin"
SAME_KEY = f"{_SIMILAR} AND shape = :shape"
_LOGS = [f"log{i}" for i in range(schema.RANKED_DIMENSIONS)]
_WINNERS = "SELECT * FROM problems JOIN winners ON problem_id = id"
_SEARCHES = "SELECT * FROM problems JOIN searches ON problem_id = problems.id"


def key_columns(key: Key) -> dict[str, Any]:
    problem, target = key.problem, key.target
    logs = dict.fromkeys(_LOGS, 0.0) | {n: math.log2(size) for n, (_, size) in zip(_LOGS, problem.dims, strict=False)}
    return logs | {
        "family": problem.family,
        "shape": problem.shape_text,
        "variant": problem.variant_text,
        "gpu": target.name,
        "arch": target.arch,
        "sms": target.sms,
        "origin": key.origin,
    }


def _pairs(text: str) -> tuple[tuple[str, str], ...]:
    return tuple((name, value) for name, _, value in (pair.partition("=") for pair in text.split(",") if pair))


def _target(row: sqlite3.Row) -> Target:
    return Target(row["gpu"], row["arch"], row["sms"])


def _key(row: sqlite3.Row) -> Key:
    dims = tuple((name, int(size)) for name, size in _pairs(row["shape"]))
    return Key(Problem(row["family"], dims, _pairs(row["variant"])), _target(row), row["origin"])


_DECODERS: dict[str, Callable[[sqlite3.Row], Any]] = {
    "key": _key,
    "config": lambda row: {**json.loads(row["config"])},
    "cold_l2": lambda row: bool(row["cold_l2"]),
}


def _record(kind: Any) -> Callable[[sqlite3.Row], Any]:
    names = [field.name for field in fields(kind)]
    return lambda row: kind(*(_DECODERS[name](row) if name in _DECODERS else row[name] for name in names))


_winner, _search, _trial = _record(Winner), _record(Search), _record(Trial)


class Reader:
    """A store opened for reading. A file that does not exist reads as empty."""

    _writes = False

    def __init__(self, path: str | os.PathLike[str], patience: float | None = None) -> None:
        self.path = user_path(path)
        with schema.explained(self.path):
            self._connection = schema.connect(self.path, write=self._writes, patience=patience or PATIENCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def _select(self, decode: Callable[[sqlite3.Row], T], query: str, values: Mapping[str, Any] = {}) -> list[T]:
        with schema.explained(self.path):
            cursor = self._connection.cursor()
            cursor.row_factory = sqlite3.Row
            rows = cursor.execute(query, values).fetchall()
            try:
                return [decode(row) for row in rows]
            except (ValueError, TypeError, IndexError, AttributeError) as error:
                raise sqlite3.DataError(f"a row cannot be read: {error}") from error

    def winner(self, key: Key) -> Winner | None:
        """The winner of a key, even if it has failed since."""
        return next(iter(self._select(_winner, f"{_WINNERS} WHERE {SAME_KEY}", key_columns(key))), None)

    def winners(self) -> list[Winner]:
        return self._select(_winner, f"{_WINNERS} ORDER BY gpu, origin, family, variant, {', '.join(_LOGS)}")

    def neighbours(self, key: Key, most: int, within: float = 2.0**40) -> list[Winner]:
        """Winners of other shapes, nearest first, none with a dimension more than `within` times off."""
        near = " AND ".join(f"{log} BETWEEN :{log} - :reach AND :{log} + :reach" for log in _LOGS)
        distance = " + ".join(f"abs({log} - :{log})" for log in _LOGS)
        query = f"""{_WINNERS} JOIN (
                SELECT id AS near_id, {distance} AS distance FROM problems INDEXED BY problems_by_size
                WHERE {_SIMILAR} AND {near} ORDER BY distance LIMIT :candidates
            ) ON near_id = id WHERE shape != :shape AND state != 'failed' ORDER BY distance, id LIMIT :most"""
        # Some of the nearest problems may have no winner that serves.
        limits = {"most": most, "candidates": 4 * most + 64, "reach": math.log2(within) + 1e-9}
        return self._select(_winner, query, key_columns(key) | limits)

    def targets(self, problem: Problem | None = None, origin: Origin | None = None) -> list[Target]:
        """The GPUs that anything is stored for, or anything of this problem's family and variant."""
        query = """SELECT DISTINCT gpu, arch, sms FROM problems
            WHERE (:family IS NULL OR family = :family AND variant = :variant) AND origin = coalesce(:origin, origin)
            ORDER BY gpu, arch, sms"""
        values = {"family": problem and problem.family, "variant": problem and problem.variant_text, "origin": origin}
        return self._select(_target, query, values)

    def searches(self) -> list[Search]:
        return self._select(_search, f"{_SEARCHES} ORDER BY at, searches.id")

    def trials(self, search: Search) -> list[Trial]:
        query = "SELECT trials.* FROM trials JOIN searches ON search_id = id WHERE uid = :uid ORDER BY number"
        return self._select(_trial, query, {"uid": search.uid})

    def history(self, key: Key) -> History:
        query = f"""SELECT trials.*, compiler FROM problems
            JOIN searches ON problem_id = problems.id JOIN trials ON search_id = searches.id
            WHERE {SAME_KEY} ORDER BY searches.at, searches.id, number"""
        rows = self._select(lambda row: (_trial(row), row["compiler"]), query, key_columns(key))
        similar = shipped.similar(key)
        starts = [each for each in similar if each.key == key]
        starts += shipped.nearest_first(key.problem, (*self.neighbours(key, 8), *similar))[:8]
        return History(
            tuple(trial for trial, _ in rows),
            tuple(compiler for _, compiler in rows),
            self.winner(key),
            tuple(winner.config for winner in starts),
        )

    def counts(self) -> dict[str, int]:
        tables = ("winners", "searches", "trials")
        return {table: self._select(lambda row: row[0], f"SELECT count(*) FROM {table}")[0] for table in tables}

    def damage(self) -> str | None:
        """The first fault in the file's structure, or None."""
        (verdict,) = self._select(lambda row: str(row[0]), "PRAGMA quick_check(1)")
        return None if verdict == "ok" else verdict
