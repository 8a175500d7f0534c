"""Writes. Each is one transaction, so a kill, a full disk or a lock leaves the file as it was before."""

import contextlib
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import sqlite_utils

from fp4tune.db import rows, schema
from fp4tune.db.reader import PATIENCE, Reader
from fp4tune.db.records import SERVING, Key, Search, Trial, Winner
from fp4tune.user_kernels.kernel import user_kernel


class Store(Reader):
    """A store opened for writing, and created or migrated if need be."""

    _writes = True

    def __init__(self, path: str | os.PathLike[str], patience: float = PATIENCE) -> None:
        super().__init__(path, patience)
        self._db = sqlite_utils.Database(self._connection, execute_plugins=False)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Make all the writes inside one transaction."""
        joined = self._connection.in_transaction
        with schema.explained(self.path), contextlib.nullcontext() if joined else schema.transaction(self._connection):
            yield

    def require_writable(self) -> None:
        """Fail now, not after the first measurement."""
        with self.writing():
            self._db.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")

    def _problem_id(self, key: Key) -> int:
        columns = rows.key_columns(key)
        self._db.table("problems").insert(columns, ignore=True)
        same = " AND ".join(f"{name} = :{name}" for name in columns if name not in rows.LOGS)
        if not (row := self._db.execute(f"SELECT id FROM problems WHERE {same}", columns).fetchone()):
            raise sqlite3.DataError("a row that was just written cannot be found")
        return int(row[0])

    def _search_id(self, search: Search) -> int | None:
        row = self._db.execute("SELECT id FROM searches WHERE uid = ?", [search.uid]).fetchone()
        return row and int(row[0])

    def _trial_count(self, search_id: int | None) -> int:
        return int(self._db.execute("SELECT count(*) FROM trials WHERE search_id = ?", [search_id]).fetchone()[0])

    def _keep_sources(self, records: Iterable[Trial | Winner]) -> None:
        """Store the source of each user's kernel among some configs."""
        for kernel in dict.fromkeys(filter(None, (user_kernel(record.config) for record in records))):
            self._db.execute(schema.KERNELS_TABLE)
            self._db.execute("INSERT OR IGNORE INTO kernels VALUES (?, ?)", [str(kernel.name), kernel.text])

    def add_trials(self, search: Search, trials: Sequence[Trial]) -> None:
        """Append to a search, which is stored with its first trial."""
        with self.writing():
            self._keep_sources(trials)
            if self._search_id(search) is None:
                self._db.table("searches").insert(rows.columns(search) | {"problem_id": self._problem_id(search.key)})
            search_id = self._search_id(search)
            self._db.table("trials").insert_all(
                rows.columns(trial) | {"search_id": search_id, "number": number}
                for number, trial in enumerate(trials, self._trial_count(search_id))
            )

    def mark_disturbed(self, search: Search) -> None:
        """Mark a search's stored trials as timed while something else was using the GPU."""
        with self.writing():
            search_id = self._search_id(search)
            for number, trial in enumerate(self.trials(search)):
                query = "UPDATE trials SET detail = ? WHERE search_id = ? AND number = ?"
                self._db.execute(query, [trial.marked_disturbed().detail, search_id, number])

    def put_winner(self, winner: Winner) -> None:
        with self.writing():
            self._keep_sources([winner])
            row = rows.columns(winner) | {"problem_id": self._problem_id(winner.key)}
            self._db.table("winners").insert(row, replace=True)

    def merge(self, other: Reader) -> Counter[str]:
        """Add what another store has and this one lacks. Returns how many searches, trials and winners that was."""
        added = Counter(searches=0, trials=0, winners=0)
        searches, winners = other.searches(), other.winners()
        with self.writing():
            self._keep_sources(winners)  # an earlier release may have merged these without their sources
            for search in searches:
                search_id, theirs = self._search_id(search), other.trials(search)
                if any(trial.marked for trial in theirs):  # perhaps since an earlier merge copied them
                    self.mark_disturbed(search)
                if trials := theirs[self._trial_count(search_id) :]:
                    self.add_trials(search, trials)
                    added.update(searches=int(search_id is None), trials=len(trials))
            for winner in winners:
                if _supersedes(winner, self.winner(winner.key)):
                    self.put_winner(winner)
                    added.update(winners=1)
        return added


def merge_files(destination: Path, sources: Sequence[Path]) -> Counter[str]:
    """Merge all the sources, or none of them."""
    if missing := [source for source in sources if not source.exists()]:
        raise ValueError(f"there is no store {missing[0]}")
    added = Counter(searches=0, trials=0, winners=0)
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(Reader(source)) for source in sources]
        with Store(destination) as store, store.writing():
            for reader in readers:
                if not reader.path.samefile(store.path):
                    added.update(store.merge(reader))
    return added


def _supersedes(theirs: Winner, ours: Winner | None) -> bool:
    """Whether a merge replaces our winner with theirs.

    If both have the same config the newer row wins, so that a failed check spreads, unless it is disturbed and the
    older one is sound. Otherwise the better status wins, and then the shorter time.
    """
    if ours is None:
        return True
    if theirs.config == ours.config:
        if {theirs.state, ours.state} == {"final", "disturbed"}:
            return theirs.state == "final"
        return theirs.at > ours.at

    def rank(winner: Winner) -> tuple[bool, int, float]:
        status = winner.status
        return winner.state == "failed", SERVING.index(status) if status in SERVING else len(SERVING), winner.us

    return rank(theirs) < rank(ours)
