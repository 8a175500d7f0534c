import contextlib
import resource
import signal
import sqlite3
import subprocess
import sys
from dataclasses import replace

import fakes
import pytest
from fakes import GPU

from fp4tune.db import schema
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Trial
from fp4tune.db.schema import StoreError
from fp4tune.db.store import Store, merge_files
from fp4tune.families import get_family

FAMILY = get_family("int4-gemv")
PROBLEM = FAMILY.problem("4096x4096")
SPACE = FAMILY.space(PROBLEM, GPU)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a folder?#%" / "störe.db"


def fill(path, uid="one", trials=3, winner=None):
    with Store(path) as store:
        store.add_trials(fakes.search_of(PROBLEM, uid), [Trial(c, "timed", 10.0, 0.1) for c in SPACE[:trials]])
        store.put_winner(winner or fakes.winner(PROBLEM))
    return path


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_what_is_stored_comes_back(path):
    target = replace(GPU, name="X'); DROP TABLE winners; --")
    search, winner = fakes.search_of(PROBLEM, "uid", target), fakes.winner(PROBLEM, target=target, default_us=None)
    trials = [Trial(SPACE[1], "timed", 1.5, 0.25, "", "s", "b"), Trial(SPACE[2], "crashed", detail="it's \0 gone")]
    with Store(path) as store:
        for trial in trials:
            store.add_trials(search, [trial])
        store.put_winner(winner)
    with Reader(path) as store:
        assert (store.searches(), store.trials(search), store.winners()) == ([search], trials, [winner])
        assert list(store.winner(winner.key).config) == list(winner.config)


@pytest.mark.parametrize(
    "other",
    [
        Key(replace(PROBLEM, family="other"), GPU),
        Key(FAMILY.problem("4096x8192"), GPU),
        Key(FAMILY.problem("8192x4096"), GPU),
        Key(FAMILY.problem("4096x4096", dtype="bf16"), GPU),
        Key(PROBLEM, replace(GPU, name="Other")),
        Key(PROBLEM, replace(GPU, arch="sm_80")),
        Key(PROBLEM, replace(GPU, sms=114)),
        Key(PROBLEM, GPU, "replayed"),
    ],
)
def test_each_field_alone_changes_the_key(path, other):
    with Reader(fill(path)) as store:
        assert store.winner(Key(PROBLEM, GPU)) and store.winner(other) is None and not store.history(other).trials


def test_reading_a_missing_store_creates_nothing(path):
    with Reader(path) as store:
        assert store.winners() == []
    assert not path.parent.exists()


@pytest.mark.parametrize("opener", [Reader, Store])
@pytest.mark.parametrize("kind", ["byte", "text", "foreign", "newer", "truncated"])
def test_a_file_that_is_no_usable_store_is_refused_and_untouched(tmp_path, opener, kind):
    path = tmp_path / "file"
    if kind == "foreign":
        sql(path, "CREATE TABLE winners (name)")
    elif kind == "newer":
        sql(fill(path), "PRAGMA user_version = 99")
    else:
        content = {"byte": b"\n", "text": b"notes\n" * 100}.get(kind) or fill(path).read_bytes()[:5000]
        path.write_bytes(content)
    before = path.read_bytes()
    with pytest.raises(StoreError, match={"newer": "newer fp4tune", "truncated": "damaged"}.get(kind, "no fp4tune st")):
        opener(path)
    assert path.read_bytes() == before


def test_a_writer_migrates_an_older_store_and_a_reader_leaves_it(path, monkeypatch):
    before, version = fill(path).read_bytes(), len(schema.MIGRATIONS)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("UPDATE winners SET us = 2 * us",)])
    for opener, untouched in ((Reader, True), (Store, False), (Store, False)):
        with opener(path) as store:
            assert store.winners()[0].us == 20
        assert (path.read_bytes() == before) == untouched
    assert sql(path, "PRAGMA user_version") == [(version + 1,)]


def test_a_migration_that_fails_changes_nothing(path, monkeypatch):
    before = fill(path).read_bytes()
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("DELETE FROM winners", "nonsense")])
    with pytest.raises(StoreError):
        Store(path)
    assert path.read_bytes() == before


def test_a_locked_store(path):
    with Store(fill(path), patience=0.05) as store, Store(path) as other:
        with other.writing(), pytest.raises(StoreError, match="locked by another process"):
            store.put_winner(fakes.winner(PROBLEM, us=1.0))
        assert store.winners()[0].us == 10


@contextlib.contextmanager
def files_limited_to(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("limit", ["pages", "bytes"])
def test_a_full_disk_leaves_the_store_sound(path, limit):
    with Store(fill(path)) as store:
        if limit == "pages":
            store._connection.execute("PRAGMA max_page_count = 1")
        full = files_limited_to(path.stat().st_size) if limit == "bytes" else contextlib.nullcontext()
        with pytest.raises(StoreError, match="full"), full:
            store.add_trials(fakes.search_of(PROBLEM, "two"), [Trial(SPACE[0], "wrong", detail="x" * 50_000)])
    with Reader(path) as store:
        assert store.damage() is None and store.counts() == {"winners": 1, "searches": 1, "trials": 3}


def writer(*arguments):
    command = [sys.executable, "-m", "store_writers", *map(str, arguments)]
    return subprocess.Popen(command, env=fakes.environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_a_reader_rolls_back_what_a_killed_writer_left(path):
    size = fill(path).stat().st_size
    writer("die_in_a_transaction", path).communicate()
    assert path.stat().st_size > size
    with Reader(path) as store:
        assert store.counts()["trials"] == 3 and store.damage() is None


def test_eight_processes_write_one_new_store(path):
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(writer("write_when_told", path, rank)) for rank in range(8)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
    assert [process.returncode for process in processes] == [0] * 8
    with Reader(path) as store:
        assert store.counts() == {"winners": 8, "searches": 8, "trials": 80}


def test_merging_is_idempotent_and_picks_up_a_search_that_went_on(tmp_path):
    ours, theirs = fill(tmp_path / "ours"), fill(tmp_path / "theirs", "two", 5, fakes.winner(PROBLEM, SPACE[1], 9.0))
    before = theirs.read_bytes()
    assert merge_files(ours, [theirs, theirs, ours]) == {"searches": 1, "trials": 5, "winners": 1}
    merged = ours.read_bytes()
    assert merge_files(ours, [theirs]).total() == 0
    assert (ours.read_bytes(), theirs.read_bytes()) == (merged, before)
    with Store(theirs) as store:
        store.add_trials(fakes.search_of(PROBLEM, "two"), [Trial(SPACE[9], "wrong")])
    assert merge_files(ours, [theirs]) == {"searches": 0, "trials": 1, "winners": 0}


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({"config": SPACE[1], "us": 9.0, "at": 1.0}, {"us": 10.0, "at": 2.0}),
        ({"config": SPACE[1], "us": 11.0}, {"us": 10.0, "source_hash": "old"}),
        ({"config": SPACE[1], "us": 11.0}, {"us": 10.0, "state": "failed"}),
        ({"config": SPACE[1], "us": 11.0}, {"us": 10.0, "state": "interrupted"}),
        ({"config": SPACE[1], "us": 11.0}, {"us": 10.0, "state": "disturbed"}),
        ({"at": 1.0}, {"state": "disturbed", "at": 2.0}),
        ({"state": "failed", "at": 2.0}, {"at": 1.0}),
    ],
)
def test_which_winner_a_merge_keeps_in_either_direction(tmp_path, better, worse):
    better, worse = fakes.winner(PROBLEM, **better), fakes.winner(PROBLEM, **worse)
    for name, (ours, theirs) in {"a": (better, worse), "b": (worse, better)}.items():
        merge_files(fill(tmp_path / name, winner=ours), [fill(tmp_path / f"{name}2", winner=theirs)])
        with Reader(tmp_path / name) as store:
            assert store.winners() == [better]


def test_a_merge_with_one_bad_source_adds_nothing(tmp_path):
    ours, good, bad = fill(tmp_path / "ours"), fill(tmp_path / "good", "two"), fill(tmp_path / "bad", "three")
    sql(bad, "UPDATE trials SET config = '['")
    before = ours.read_bytes()
    with pytest.raises(StoreError, match="bad is damaged"):
        merge_files(ours, [good, bad])
    assert ours.read_bytes() == before


@pytest.mark.parametrize("opener", [Reader, Store])
def test_a_store_written_at_version_1_opens_whole(opener, tmp_path):
    """The file comes from searches on an H100. It must never be regenerated."""
    path = tmp_path / "old.db"
    path.write_bytes((fakes.TESTS / "data" / "store_v1.db").read_bytes())
    with opener(path) as store:
        times = {winner.key.problem.family: round(winner.us, 2) for winner in store.winners()}
        assert times == {"int4-gemv": 4.92, "nvfp4-gemv": 22.7}
        assert sum(len(store.trials(search)) for search in store.searches()) == 128
