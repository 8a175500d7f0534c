"""No damage to a store stops a kernel, and the command line names the file."""

import contextlib
import functools
import random
import sqlite3

import fakes
import pytest

from fp4tune import cli
from fp4tune.codegen.target import Target
from fp4tune.db.records import Trial
from fp4tune.db.schema import StoreError
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime import choice, devices
from fp4tune.runtime.choice import candidates, store_path

SOUND = (fakes.TESTS / "data" / "store_v1.db").read_bytes()
H100, FAMILY = Target("NVIDIA H100 80GB HBM3", "sm_90a", 132), get_family("int4-gemv")
TUNED, NEAR = FAMILY.problem("4096x4096"), FAMILY.problem("4096x4608")
PAGE = 4096


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "device_count", lambda: 0)


def damaged(count):
    """Half the flips fall in the schema, and the rest on bytes that are in use. Every eighth file is cut short."""
    chance = random.Random(0)
    used = [place for place, byte in enumerate(SOUND) if byte]
    # The pages of the trials are most of the file, and the dispatcher never reads them.
    others = [place for place in used if b'"kernel"' not in SOUND[place // PAGE * PAGE :][: PAGE // 2]]
    for number in range(count):
        content = bytearray(SOUND)
        if number % 8 == 7:
            del content[chance.randrange(len(SOUND)) :]
        else:
            content[chance.choice(others if number % 4 else used)] ^= 1 << chance.randrange(8)
        yield bytes(content)


def require_kernels():
    for problem in (TUNED, NEAR):
        configs = [each.config for each in candidates(problem, H100)]
        assert FAMILY.default(problem, H100) in configs
        assert not any(FAMILY.illegal(problem, H100, config) for config in configs)


def refusals(capsys, tmp_path):
    """Runs commands that read a store. Returns how many refused it, each in one line that names the file."""
    path, count = str(store_path()), 0
    for command in (
        ["list"],
        ["list", "--json"],
        ["show", "--family", "int4-gemv", "--shape", "4096x4096", "--arch", "sm_90a"],
        ["merge", path, "--db", str(tmp_path / "merged.db")],
    ):
        status, errors = cli.run(command), capsys.readouterr().err
        assert not status or path in errors or "say which GPU" in errors, (command, errors)
        count += bool(status)
    (tmp_path / "merged.db").unlink(missing_ok=True)
    return count


def test_flipped_bits_and_truncation_stop_no_kernel(caplog, monkeypatch):
    monkeypatch.setattr(FAMILY, "default", functools.cache(FAMILY.default))  # it takes far longer than a read
    for content in damaged(500):
        store_path().write_bytes(content)
        require_kernels()
    warnings = [record.message for record in caplog.records]
    assert len(warnings) > 20 and all(str(store_path()) in warning for warning in warnings)


def test_the_command_line_names_a_damaged_store(capsys, tmp_path):
    refused = 0
    for content in damaged(40):
        store_path().write_bytes(content)
        refused += refusals(capsys, tmp_path)
    assert refused > 20


def test_writing_to_a_damaged_store_works_or_names_it():
    winner, messages = fakes.winner(NEAR, target=H100), []
    for content in damaged(150):
        store_path().write_bytes(content)
        try:
            with Store(store_path()) as store:
                store._connection.execute("PRAGMA synchronous = OFF")
                store.add_trials(fakes.search_of(TUNED, "new", H100), [Trial(winner.config, "timed", 1.0, 0.0)])
                store.put_winner(winner)
        except StoreError as error:
            messages.append(str(error))
    assert len(messages) > 20 and all(str(store_path()) in message for message in messages)


def test_a_byte_of_the_schema_that_is_no_utf8(capsys, tmp_path):
    store_path().write_bytes(SOUND.replace(b"CREATE TABLE winners", b"CREATE \xd4ABLE winners"))
    require_kernels()
    assert refusals(capsys, tmp_path) == 4


def test_a_report_on_a_trial_that_names_no_kernel(capsys, tmp_path):
    store_path().write_bytes(SOUND)
    with contextlib.closing(sqlite3.connect(store_path())) as connection, connection:
        connection.execute("UPDATE trials SET config = replace(config, 'kernel', 'kernem')")
    assert cli.run(["report", "-o", str(tmp_path / "report.html")]) == 1
    assert str(store_path()) in capsys.readouterr().err


KNOBS = '"rows": 8, "k_warps": 8, "unroll": 1, "vector": 16, "prefetch": 0, "split": 1, "kernel": "mma"'
CONFIGS = [
    *("", "null", "7", '"mma"', "[]", "{}", b"\xff\x00", "[" * 100_000, '{"kernel": ["mma"]}', '{"kernel": {}}'),
    *('{"kernel": "\\ud800"}', '{"kernel": "\\u001b[2J"}', '{"kernel": "mma", "rows": 1' + "0" * 5000 + "}"),
    *(f'{{{KNOBS}, "cache": {value}}}' for value in ('"plain; __trap()"', "NaN", "[]", "true", "null")),
    *(f'{{{KNOBS}, "cache": "plain", "split": {value}}}' for value in ("1.0", "true", '"1"', "0", "-1")),
]
COLUMNS = [
    *(("winners", "us", value) for value in (0, -1, "fast", float("inf"))),
    *(
        ("winners", "floor_us", 0),
        ("winners", "at", 1e300),
        ("winners", "state", "won"),
        ("winners", "source_hash", b""),
    ),
    *(("problems", "shape", value) for value in ("m=0,k=4096", "m=4096", "m=1,m=1", "", "m=1" + "0" * 400, b"m")),
    *(("problems", "variant", "dtype"), ("problems", "arch", "sm_"), ("problems", "sms", 0)),
]


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [*(("winners", "config", each) for each in CONFIGS), *COLUMNS],
    ids=lambda each: ascii(each)[-24:],
)
def test_a_row_that_holds_anything_never_serves(table, column, value, capsys, tmp_path):
    store_path().write_bytes(SOUND)
    assert choice.choose(TUNED, H100).source == "tuned"
    with contextlib.closing(sqlite3.connect(store_path(), isolation_level=None)) as connection:
        connection.execute(f"UPDATE {table} SET {column} = ?", [value])
    require_kernels()
    assert [choice.choose(problem, H100).source for problem in (TUNED, NEAR)] == ["shipped", "default"]
    refusals(capsys, tmp_path)


def test_a_locked_store_is_waited_for_once_and_used_again_when_it_is_free(monkeypatch, caplog):
    store_path().write_bytes(SOUND)
    waits, connect = [], sqlite3.connect
    monkeypatch.setattr(choice, "_PATIENCE", 0.01)
    monkeypatch.setattr(FAMILY, "estimate", lambda *_: 1.0)  # so that the neighbour serves, however it is rated
    with contextlib.closing(connect(store_path(), isolation_level=None)) as writer:
        monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: waits.append(k["timeout"]) or connect(*a, **k))
        for _ in range(2):
            waits.clear()
            writer.execute("BEGIN EXCLUSIVE")
            assert [choice.choose(each, H100).source for each in (TUNED, NEAR, NEAR)] == ["shipped", *["default"] * 2]
            assert sum(waits) == 0.01
            writer.execute("ROLLBACK")
            assert [choice.choose(each, H100).source for each in (TUNED, NEAR)] == ["tuned", "nearest"]
    assert caplog.text.count("locked by another process") == 1
