"""The store's tables and their migrations, and how a file is checked when it is opened."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from fp4tune.errors import Fp4tuneError
from fp4tune.paths import user_path

APPLICATION_ID = int.from_bytes(b"fp4t")
INDEXED_DIMENSIONS = 4  # the leading dimensions that have a column, with which SQL narrows the search for neighbours
_HEADER_BYTES = 100

# Entry n takes a store from version n to n + 1. An entry never changes once it is released.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        """CREATE TABLE problems (
            id INTEGER PRIMARY KEY,
            family TEXT NOT NULL, shape TEXT NOT NULL, variant TEXT NOT NULL,
            gpu TEXT NOT NULL, arch TEXT NOT NULL, sms INTEGER NOT NULL, origin TEXT NOT NULL,
            log0 REAL NOT NULL, log1 REAL NOT NULL, log2 REAL NOT NULL, log3 REAL NOT NULL,
            UNIQUE (family, variant, gpu, arch, sms, origin, shape))""",
        "CREATE INDEX problems_by_size ON problems (family, variant, gpu, arch, sms, origin, log0, log1, log2, log3)",
        """CREATE TABLE searches (
            id INTEGER PRIMARY KEY, uid TEXT NOT NULL UNIQUE, problem_id INTEGER NOT NULL REFERENCES problems,
            sampler TEXT NOT NULL, seed INTEGER NOT NULL, space INTEGER NOT NULL,
            floor_us REAL NOT NULL, cold_l2 INTEGER NOT NULL,
            compiler TEXT NOT NULL, driver TEXT NOT NULL, at REAL NOT NULL)""",
        "CREATE INDEX searches_by_problem ON searches (problem_id)",
        """CREATE TABLE trials (
            search_id INTEGER NOT NULL REFERENCES searches, number INTEGER NOT NULL,
            config TEXT NOT NULL, outcome TEXT NOT NULL, us REAL, spread_us REAL, detail TEXT NOT NULL,
            source_hash TEXT NOT NULL, binary_hash TEXT NOT NULL, at REAL NOT NULL,
            PRIMARY KEY (search_id, number))""",
        """CREATE TABLE winners (
            problem_id INTEGER PRIMARY KEY REFERENCES problems,
            config TEXT NOT NULL, us REAL NOT NULL, spread_us REAL NOT NULL, floor_us REAL NOT NULL, default_us REAL,
            cold_l2 INTEGER NOT NULL, source_hash TEXT NOT NULL, compiler TEXT NOT NULL, driver TEXT NOT NULL,
            state TEXT NOT NULL, at REAL NOT NULL)""",
    ),
]

# The tables for users' kernels. They are made when the first is stored, and are no migration, so a store that several
# releases share stays usable by all.
USER_TABLES = (
    "CREATE TABLE IF NOT EXISTS kernels (name TEXT PRIMARY KEY, source TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS passes (
        problem_id INTEGER NOT NULL REFERENCES problems, config TEXT NOT NULL, stamp TEXT NOT NULL,
        PRIMARY KEY (problem_id, config))""",
    """CREATE TABLE IF NOT EXISTS waiting (
        problem_id INTEGER PRIMARY KEY REFERENCES problems,
        config TEXT NOT NULL, us REAL NOT NULL, spread_us REAL NOT NULL, floor_us REAL NOT NULL, default_us REAL,
        cold_l2 INTEGER NOT NULL, source_hash TEXT NOT NULL, compiler TEXT NOT NULL, driver TEXT NOT NULL,
        state TEXT NOT NULL, at REAL NOT NULL)""",
)
CHECK_VERSION = 1  # of the check of users' kernels. A pass of another version does not count

_CURES = {
    "SQLITE_BUSY": "is locked by another process: let that finish, or choose another store with --db",
    "SQLITE_FULL": "cannot grow, as its disk is full: free some space and run the same command to resume",
    "SQLITE_IOERR": "could not be read or written: check that its disk works and is not full",
    "SQLITE_READONLY": "is read-only: change its permissions, or choose another store with --db",
    "SQLITE_CANTOPEN": "cannot be opened: check the path and its permissions",
    "SQLITE_NOTADB": "is no fp4tune store: choose another file with --db",
}


class StoreError(Fp4tuneError):
    """The store cannot be read or written. What it held before is unchanged."""


class StoreLocked(StoreError):
    """Another process held the store's lock for longer than this one would wait."""


def default_path() -> Path:
    return user_path(os.environ.get("FP4TUNE_DB") or platformdirs.user_data_path("fp4tune") / "store.db")


def stamp(path: Path) -> str:
    """What marks a pass as made by today's check and in this very file.

    A file keeps its inode when it is renamed, or mounted in a container or on another node. A copy gets another.
    """
    return f"check {CHECK_VERSION}, inode {path.stat().st_ino}"


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the errors of SQLite and the file system into ones that name the file and the cure."""
    try:
        yield
    except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message may quote damaged text from the file
        kind = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        cure = _CURES.get(kind, f"is damaged ({error}): move it aside, or choose another store with --db")
        raise (StoreLocked if kind == "SQLITE_BUSY" else StoreError)(f"{path} {cure}") from error
    except OSError as error:
        raise StoreError(f"{path} cannot be opened ({error.strerror}): choose another store with --db") from error


@contextlib.contextmanager
def transaction(connection: sqlite3.Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    """Writers take the lock at once, as SQLite does not wait for it in a transaction that has already read."""
    try:
        connection.execute(f"BEGIN {kind}")
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def connect(path: Path, *, write: bool, patience: float) -> sqlite3.Connection:
    """A connection to the current schema. Without `write` the file is neither created nor migrated."""
    if path.is_dir():
        raise StoreError(f"{path} is a folder: name a file for the store, such as {path / 'store.db'}")
    if not path.exists():
        if not write:
            return _in_memory(path)
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.is_file() or 0 < path.stat().st_size < _HEADER_BYTES:  # SQLite would overwrite a one-byte file
        raise StoreError(f"{path} {_CURES['SQLITE_NOTADB']}")
    # A reader asks for rw too, to roll back what a killed writer left. SQLite opens a read-only file all the same.
    # The journal is SQLite's default: WAL fails on network file systems and in read-only folders.
    address = f"{path.absolute().as_uri()}?mode={'rwc' if write else 'rw'}"
    connection = sqlite3.connect(address, uri=True, timeout=patience, isolation_level=None)
    try:
        with transaction(connection, "DEFERRED"):
            version = _version(connection, path)
        if version < len(MIGRATIONS):
            if not write:
                with contextlib.closing(connection):
                    return _in_memory(path, connection)
            _migrate(connection, path)
        if write:
            _require_tables(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def _version(connection: sqlite3.Connection, path: Path) -> int:
    tables, owner, version = (
        connection.execute(query).fetchone()[0]
        for query in ("SELECT count(*) FROM sqlite_master", "PRAGMA application_id", "PRAGMA user_version")
    )
    if owner != APPLICATION_ID and (tables or owner or version):
        raise StoreError(f"{path} {_CURES['SQLITE_NOTADB']}")
    if version > len(MIGRATIONS):
        raise StoreError(
            f"{path} is from a newer fp4tune (schema {version}; this one knows {len(MIGRATIONS)}): upgrade fp4tune"
        )
    return int(version)


def _require_tables(connection: sqlite3.Connection, path: Path) -> None:
    """Damage to a table's definition can leave valid SQL, under which rows would be written wrongly."""
    query = "SELECT tables.name, columns.* FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns"
    query += " WHERE tables.type = 'table'"
    with contextlib.closing(_in_memory(path)) as sound:
        if missing := set(sound.execute(query)) - set(connection.execute(query)):
            raise sqlite3.DatabaseError(f"its table {min(row[0] for row in missing)} has the wrong columns")


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    with transaction(connection):
        for statements in MIGRATIONS[_version(connection, path) :]:  # another process may have got here first
            for statement in statements:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def _in_memory(path: Path, original: sqlite3.Connection | None = None) -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    if original:
        original.backup(connection)
    _migrate(connection, path)
    return connection
