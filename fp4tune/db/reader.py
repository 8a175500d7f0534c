"""Queries. They use sqlite3 alone, as importing sqlite-utils would be the slowest part of choosing a config."""

import json
import math
import os
import sqlite3
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

from fp4tune.codegen.compatibility import stored_variants
from fp4tune.codegen.problem import Problem, by_distance, distance
from fp4tune.codegen.target import Target
from fp4tune.db import rows, schema, shipped
from fp4tune.db.records import History, Key, Origin, Search, Trial, Winner, config_id, is_users
from fp4tune.paths import user_path

T = TypeVar("T")
Record = TypeVar("Record", Trial, Winner)
PATIENCE = 30.0  # seconds to wait for another process's lock
_REACHES = (1.1, 1.4, 2.0, 4.0)  # the steps in which the look for neighbours widens
_STARTING_POINTS = 8  # winners of other shapes that a search is offered
_SAME_VARIANT = "family = :family AND variant IN (SELECT value FROM json_each(:variants))"
_SIMILAR = f"{_SAME_VARIANT} AND gpu = :gpu AND arch = :arch AND sms = :sms AND origin = :origin"
_SAME_KEY = f"{_SIMILAR} AND shape = :shape"
_SEARCHES = "SELECT * FROM problems JOIN searches ON problem_id = problems.id"
_TRIALS = """SELECT trials.*, family, compiler FROM problems
    JOIN searches ON problem_id = problems.id JOIN trials ON search_id = searches.id"""


def _lookup(key: Key) -> dict[str, Any]:
    """The values for `_SIMILAR` and `_SAME_KEY`."""
    return rows.key_columns(key) | {"variants": json.dumps(stored_variants(key.problem))}


class Reader:
    """A store opened for reading. A file that does not exist reads as empty."""

    _writes = False

    def __init__(self, path: str | os.PathLike[str], patience: float = PATIENCE) -> None:
        self.path = user_path(path)
        self._kernels: dict[str, str] = {}  # the names of users' kernels, each with one that carries the kernel
        with schema.explained(self.path):
            self._connection = schema.connect(self.path, write=self._writes, patience=patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def _select(self, decode: Callable[[sqlite3.Row], T], query: str, values: Mapping[str, Any] = {}) -> list[T]:
        with schema.explained(self.path):
            cursor = self._connection.cursor()
            cursor.row_factory = sqlite3.Row
            found = cursor.execute(query, values).fetchall()
            try:
                return [decode(row) for row in found]
            except (ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
                raise sqlite3.DataError(f"a row cannot be read: {error}") from error

    def _with_source(self, record: Record) -> Record:
        """A config of a user's kernel gets that kernel. It is illegal if the store lacks the source."""
        if not is_users(record.config):
            return record
        if (name := record.config["kernel"]) not in self._kernels:
            query = "SELECT * FROM kernels WHERE name = :name"
            found = self._select(rows.kernel_name, query, {"name": name}) if self._has("kernels") else []
            self._kernels[name] = found[0] if found else name
        return replace(record, config={**record.config, "kernel": self._kernels[name]})

    def _has(self, table: str) -> bool:
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name = :table"
        return bool(self._select(len, query, {"table": table}))

    def _as_seen_here(self, winner: Winner) -> Winner:
        """A winner that is a user's kernel is held back, unless it has passed the check in this store."""
        if not is_users(winner.config):
            return winner
        with schema.explained(self.path):
            values = _lookup(winner.key) | {"config": config_id(winner.config), "stamp": schema.stamp(self.path)}
        query = f"""SELECT id FROM problems JOIN passes ON problem_id = id
            WHERE {_SAME_KEY} AND config = :config AND stamp = :stamp"""
        return replace(winner, held_back=not (self._has("passes") and self._select(len, query, values)))

    def kernel_names(self) -> list[str]:
        """Of the users' kernels whose source is stored."""
        query = "SELECT name FROM kernels ORDER BY name"
        return self._select(lambda row: str(row[0]), query) if self._has("kernels") else []

    def _problem_ids(self, key: Key) -> list[int]:
        """A key has several if one of its values was retired."""
        return self._select(lambda row: int(row[0]), f"SELECT id FROM problems WHERE {_SAME_KEY}", _lookup(key))

    def unchecked_kernels(self) -> list[str]:
        """The names of the users' kernels that are held back for some key."""
        found = (each for table in ("winners", "waiting") for each in self._winners("config LIKE '%@%'", table=table))
        return sorted({each.config["kernel"] for each in found if each.status == "unchecked"})

    def _winners(self, condition: str, values: Mapping[str, Any] = {}, table: str = "winners") -> list[Winner]:
        """One winner for each key. A key has several rows if one of its values was retired, and the newest counts."""
        query = f"SELECT * FROM problems JOIN {table} ON problem_id = id WHERE {condition} ORDER BY at"
        found = self._select(rows.winner, query, values) if table == "winners" or self._has(table) else []
        return list({winner.key: self._as_seen_here(self._with_source(winner)) for winner in found}.values())

    def winner(self, key: Key) -> Winner | None:
        """The winner of a key, even if it is held back or has failed since."""
        return next(iter(self._winners(_SAME_KEY, _lookup(key))), None)

    def waiting(self, key: Key) -> Winner | None:
        """The user's kernel that is to take the winner's place once it has passed the check."""
        return next(iter(self._winners(_SAME_KEY, _lookup(key), "waiting")), None)

    def winners(self) -> list[Winner]:
        """Every winner, each followed by the kernel that waits for its place, if there is one."""

        def order(winner: Winner) -> tuple[Any, ...]:
            key = winner.key
            return key.target.name, key.origin, key.problem.family, key.problem.variant_text, key.problem.sizes

        return sorted([*self._winners("true"), *self._winners("true", table="waiting")], key=order)

    def neighbours(self, key: Key, most: int, within: float = 2.0**40) -> list[Winner]:
        """Winners of other shapes, nearest first, none with a dimension more than `within` times off."""
        # No size of a shape is further off than its whole distance. So once enough shapes are within some distance,
        # none outside that reach can be nearer, and a large store need not be read whole.
        for reach in (*(each for each in _REACHES if each < within), within):
            sizes = self._shapes_near(key, reach)
            shapes = by_distance(key.problem, sizes, sizes.__getitem__, within)[:most]
            if len(shapes) == most and all(distance(key.problem.sizes, sizes[each]) <= reach for each in shapes):
                break
        found = (winner for shape in shapes for winner in self._winners(_SAME_KEY, _lookup(key) | {"shape": shape}))
        return [winner for winner in found if winner.state != "failed"]

    def _shapes_near(self, key: Key, reach: float) -> dict[str, list[int]]:
        """The shapes with a winner whose indexed dimensions are at most `reach` times off, and their sizes."""
        near = " AND ".join(f"{log} BETWEEN :{log} - :reach AND :{log} + :reach" for log in rows.LOGS)
        query = f"""SELECT shape FROM problems INDEXED BY problems_by_size JOIN winners ON problem_id = id
            WHERE {_SIMILAR} AND {near} AND state != 'failed' ORDER BY id"""
        values = _lookup(key) | {"reach": math.log2(reach) + 1e-9}
        return dict(self._select(lambda row: (row[0], rows.sizes(row[0])), query, values))

    def targets(self, problem: Problem | None = None, origin: Origin | None = None) -> list[Target]:
        """The GPUs that anything is stored for, or anything of this problem's family and variant."""
        query = f"""SELECT DISTINCT gpu, arch, sms FROM problems
            WHERE (:family IS NULL OR {_SAME_VARIANT}) AND origin = coalesce(:origin, origin)
            ORDER BY gpu, arch, sms"""
        variants = json.dumps(stored_variants(problem) if problem else [])
        values = {"family": problem and problem.family, "variants": variants, "origin": origin}
        return self._select(rows.target, query, values)

    def searches(self) -> list[Search]:
        return self._select(rows.search, f"{_SEARCHES} ORDER BY at, searches.id")

    def trials(self, search: Search) -> list[Trial]:
        found = self._select(rows.trial, f"{_TRIALS} WHERE uid = :uid ORDER BY number", {"uid": search.uid})
        return [self._with_source(trial) for trial in found]

    def history(self, key: Key) -> History:
        query = f"{_TRIALS} WHERE {_SAME_KEY} ORDER BY searches.at, searches.id, number"
        found = self._select(lambda row: (rows.trial(row), row["compiler"]), query, _lookup(key))
        similar = shipped.similar(key)
        others = shipped.nearest_first(key.problem, (*self.neighbours(key, _STARTING_POINTS), *similar))
        starts = [each for each in similar if each.key == key] + others[:_STARTING_POINTS]
        return History(
            tuple(self._with_source(trial) for trial, _ in found),
            tuple(compiler for _, compiler in found),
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
