"""Writes. Each is one transaction, so a kill, a full disk or a lock leaves the file as it was before."""

import contextlib
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import sqlite_utils

from fp4tune.db import rows, schema
from fp4tune.db.reader import PATIENCE, Reader
from fp4tune.db.records import SERVING, Key, Search, Trial, Winner, config_id, is_users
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

    def _make_user_tables(self) -> None:
        for statement in schema.USER_TABLES:
            self._db.execute(statement)

    def _keep_sources(self, records: Iterable[Trial | Winner]) -> None:
        """Store the source of each user's kernel among some configs."""
        for kernel in dict.fromkeys(filter(None, (user_kernel(record.config) for record in records))):
            self._make_user_tables()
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
        """Store the verdict of a search or a check that ran here."""
        with self.writing():
            self._note_check(winner)
            self._seat(winner)

    def settle(self, winner: Winner) -> None:
        """Store the verdict on a kernel that was waiting. It becomes the winner if it passed and is the faster."""
        with self.writing():
            self._note_check(winner)
            self._offer(winner)

    def remove_winner(self, winner: Winner) -> None:
        """Remove a winner, or a kernel that waits for a winner's place, unless another has taken its place."""
        with self.writing():
            self._stop_waiting(winner)
            if (stored := self.winner(winner.key)) and stored.config == winner.config:
                for problem_id in self._problem_ids(winner.key):
                    self._db.execute("DELETE FROM winners WHERE problem_id = ?", [problem_id])

    def remove_kernel(self, name: str) -> None:
        """Remove the source of a user's kernel, and the record of the checks that it passed."""
        with self.writing():
            self._make_user_tables()
            self._db.execute("DELETE FROM kernels WHERE name = ?", [name])
            self._db.execute("DELETE FROM passes WHERE json_extract(config, '$.kernel') = ?", [name])

    def _note_check(self, winner: Winner) -> None:
        """Record whether a user's kernel has passed. Either way it waits no longer."""
        if not is_users(winner.config):
            return
        self._make_user_tables()
        self._keep_sources([winner])
        self._stop_waiting(winner)
        row = [self._problem_id(winner.key), config_id(winner.config)]
        self._db.execute("DELETE FROM passes WHERE problem_id = ? AND config = ?", row)
        if winner.state != "failed" and not winner.held_back:
            self._db.execute("INSERT INTO passes VALUES (?, ?, ?)", [*row, schema.stamp(self.path)])

    def _stop_waiting(self, winner: Winner) -> None:
        if (waiting := self.waiting(winner.key)) and waiting.config == winner.config:
            self._db.execute("DELETE FROM waiting WHERE problem_id = ?", [self._problem_id(winner.key)])

    def _write(self, table: str, winner: Winner) -> None:
        row = rows.columns(winner) | {"problem_id": self._problem_id(winner.key)}
        self._db.table(table).insert(row, replace=True)

    def _seat(self, winner: Winner) -> None:
        """Make it its key's winner. An unchecked kernel that was there may go on to wait."""
        before = self.winner(winner.key)
        self._write("winners", winner)
        if before and before.status == "unchecked" and before.config != winner.config:
            self._offer(before)

    def _offer(self, winner: Winner) -> bool:
        """Keep a winner if it supersedes ours, and say whether it did. An unchecked one waits beside ours."""
        ours = self.winner(winner.key)
        if winner.state == "failed":
            self._stop_waiting(winner)
        rival = ours.status if ours and ours.config != winner.config else None
        if rival in (*SERVING, "unchecked") and winner.status == "unchecked":
            if kept := _supersedes(winner, ours) and _supersedes(winner, self.waiting(winner.key)):
                self._make_user_tables()
                self._write("waiting", winner)
        elif kept := _supersedes(winner, ours) or (rival == "unchecked" and winner.status in SERVING):
            self._seat(winner)
        return kept

    def merge(self, other: Reader) -> Counter[str]:
        """Add what another store has and this one lacks. Returns how many searches, trials and winners that was."""
        added = Counter(searches=0, trials=0, winners=0)
        searches, winners = other.searches(), other.winners()
        with self.writing():
            self._keep_sources(winners)  # the store may hold these winners already, but without their sources
            for search in searches:
                search_id, theirs = self._search_id(search), other.trials(search)
                if any(trial.marked for trial in theirs):  # perhaps since an earlier merge copied them
                    self.mark_disturbed(search)
                if trials := theirs[self._trial_count(search_id) :]:
                    self.add_trials(search, trials)
                    added.update(searches=int(search_id is None), trials=len(trials))
            added.update(winners=sum(self._offer(self._as_seen_here(winner)) for winner in winners))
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
    older one is sound. Otherwise the better status wins, and then the shorter time. A kernel that is
    held back is ranked as if it had passed.
    """
    if ours is None:
        return True
    if theirs.config == ours.config:
        if {theirs.state, ours.state} == {"final", "disturbed"}:
            return theirs.state == "final"
        return theirs.at > ours.at

    def rank(winner: Winner) -> tuple[bool, int, float]:
        status = replace(winner, held_back=False).status
        return winner.state == "failed", SERVING.index(status) if status in SERVING else len(SERVING), winner.us

    return rank(theirs) < rank(ours)
