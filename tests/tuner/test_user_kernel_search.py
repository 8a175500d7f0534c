"""`search --kernel` on the scripted GPU, and what the store, the dispatcher and the commands make of its winner."""

import contextlib
import json
import shutil
import sqlite3

import fakes
import pytest
import toy
from commands import script as script
from fakes import GPU, Script, ScriptedMeasurer
from own_kernels import ADD, EXAMPLE, config_of, kernel_of

import fp4tune
from fp4tune import cli
from fp4tune.db import schema, shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Trial, config_id
from fp4tune.db.store import Store
from fp4tune.errors import NoGpuError
from fp4tune.families import get_family
from fp4tune.runtime import devices
from fp4tune.runtime.choice import choose, store_path
from fp4tune.runtime.user_program import only_as_checked
from fp4tune.tuner import api, shipping
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.search.settings import Settings
from fp4tune.user_kernels.kernel import read_kernel, user_kernel

# On the scripted GPU these take 14, 12 and 10 us, and the toy's default takes 40.
MINE = f"#define conduct good  // fp4tune values: good\n{ADD}"
GEMV = get_family("nvfp4-gemv")


@pytest.fixture
def problem():
    with toy.registered() as family:
        yield family.problem("1000")


@pytest.fixture
def fp4(capsys):
    def run(*arguments, status=0):
        assert cli.run(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


def search(problem, kernel, script=None, observer=None, **settings):
    with ScriptedMeasurer(script) as measurer:
        return run_campaign([problem], [measurer], Settings(kernel=kernel, **settings), observer=observer)[0]


def store_winner(problem, config, path=None, **fields):
    with Store(path or store_path()) as store:
        store.put_winner(fakes.winner(problem, config, **fields))


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_a_winner_is_shown_resumed_and_exported_from_the_store(tmp_path, problem, script, fp4):
    kernel, shape = kernel_of(tmp_path, MINE, "values: good", "values: good, half"), ("--family=toy", "--shape=1000")
    script.in_trial[config_id(config_of(kernel, threads=32))] = "half"
    printed = fp4("search", *shape, "--kernel", tmp_path / "mine.cu", "--sampler=exhaustive").out
    for line in (
        "yours     10.00 us   1.18 x the floor  conduct=good threads=128",
        "untuned   12.00 us   1.41 x the floor  conduct=good threads=64",
        "built-in  40.00 us   4.71 x the floor  kernel=add conduct=slow",
        "floor      8.50 us",
        "no spills, no shared memory, 100% occupancy (16 x 128 threads on an SM)",
        "half the elements are wrong",
        f"winner    Yours. The store holds its source as {kernel.name}",
    ):
        assert line in printed

    measured = len(script.measured())
    (result,) = json.loads(fp4("search", *shape, "--kernel", tmp_path / "mine.cu", "--json").out)
    assert len(script.measured()) == measured and sum(result["trials"].values()) == 6
    assert [result[name]["us"] for name in ("yours", "yours_first", "built_in")] == [10, 12, 40]
    assert result["config"] == result["yours"]["config"] and result["resources"][0]["threads"] == 128

    (tmp_path / "mine.cu").write_text("edited")
    (shown,), (listed,) = json.loads(fp4("show", *shape, "--json").out), json.loads(fp4("list", "--json").out)
    assert shown["resources"] == listed["resources"] == result["resources"] and listed["status"] == "ok"
    assert "constexpr int threads = 128;" in fp4("export", *shape).out
    assert "store's copy of mine.cu" in fp4("show", *shape).out
    fp4("report", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f"your kernel, 10.00 µs: <code>kernel={kernel.name} " in page
    assert f'<code>add</code><td class="number">{result["resources"][0]["registers"]}' in page


def test_the_built_in_winner_stays_unless_it_is_beaten_and_is_remembered_after(tmp_path, problem, script):
    built_in = fp4tune.search("toy", "1000").config
    slow = kernel_of(tmp_path, MINE, "32, 64, 128", "32, 64")
    result = fp4tune.search("toy", "1000", kernel=tmp_path / "mine.cu")
    assert result.config == built_in and (result.yours.best.us, result.yours.built_in.us) == (12, 10)

    fast = kernel_of(tmp_path, MINE)
    script.in_final[config_id(config_of(fast, threads=128))] = 9.0
    assert search(problem, fast, script).winner.config == config_of(fast, threads=128)
    again = search(problem, slow, script)
    assert again.winner.config["kernel"] == fast.name and (built_in, 10) in again.final.times

    plain = search(problem, None, script)
    assert plain.winner.config["kernel"] == fast.name
    assert [trial.config for trial in plain.trials.values() if user_kernel(trial.config)] == [plain.winner.config]


def test_a_config_that_fails_only_in_the_final_does_not_win(tmp_path, problem):
    kernel = kernel_of(tmp_path, MINE)
    run = search(problem, kernel, Script(in_final={config_id(config_of(kernel, threads=128)): "half"}))
    assert run.winner.config == config_of(kernel, threads=64) and run.outcomes == {"timed": 2, "wrong": 1}


def test_one_race_bars_every_config_and_withdraws_an_earlier_winner(tmp_path, problem):
    kernel = kernel_of(tmp_path, MINE)
    script = Script(log=str(tmp_path / "log"), in_trial={config_id(config_of(kernel, threads=128)): "race"})
    assert search(problem, kernel, script, trials=1).winner.config == config_of(kernel)
    for _ in range(2):  # the second time from the stored trials
        run = search(problem, kernel, script)
        assert "with conduct=good threads=128: it has a race" in str(run.error) and run.winner is None
        assert choose(problem, GPU).source == "default"
    assert script.measured().count(config_of(kernel, threads=128)) == 1


def test_a_file_without_knobs_is_one_config(tmp_path, problem):
    kernel = kernel_of(tmp_path, ADD, "// fp4tune values: 32, 64, 128", "")
    run = search(problem, kernel)
    assert run.outcomes == {"timed": 1} and run.winner.config == {"kernel": kernel.name}


def test_a_kernel_that_never_passes_is_an_error_and_leaves_no_winner(tmp_path, problem):
    run = search(problem, kernel_of(tmp_path, MINE, "good", "half"))
    assert "none of the 3 configs" in str(run.error) and "half the elements are wrong" in str(run.error)
    crashing = search(problem, kernel_of(tmp_path, MINE, "good", "trap", "32, 64, 128", "32..64"))
    assert crashing.outcomes == {"crashed": 3} and "crashed or hung" in str(crashing.error)
    assert choose(problem, GPU).source == "default"


def test_an_interrupted_search_serves_nothing_of_the_users(tmp_path, problem):
    def interrupt(run, event):
        if isinstance(event, Trial):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(problem, kernel_of(tmp_path, MINE), observer=interrupt)
    with Reader(store_path()) as store:
        assert store.counts() == {"winners": 0, "searches": 1, "trials": 1}


def test_a_winner_serves_no_other_shape_and_is_never_shipped(tmp_path, monkeypatch):
    problem, config = GEMV.problem("64x1024"), config_of(read_kernel(EXAMPLE))
    store_winner(problem, config)
    assert choose(problem, GPU).config == config and choose(GEMV.problem("72x1024"), GPU).source == "default"
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    with Reader(store_path()) as store:
        (written,) = shipping.write_shipped(store.winners())
    assert not written.winners and "a user's own kernel" in written.notes[0]


@pytest.mark.parametrize(
    ("shape", "integers", "offsets", "own"),
    [
        ("64x1024x2", (32768, 512, 4096, 64, 1, 64), {}, True),
        ("64x1024x1", (0, 0, 0, 0, 1, 1), {}, True),
        ("64x1024x2", (32768, 65536, 4096, 64, 1, 64), {}, False),
        ("64x1024x1", (0, 0, 0, 0, 2, 1), {}, False),
        ("64x1024x1", (0, 0, 0, 0, 1, 1), {2: 2}, False),
        ("64x1024x1", (0, 0, 0, 0, 1, 1), {4: 4}, True),  # alpha_device is one float
        ("64x1024x1", (0, 0, 0, 0, 1, 1), {5: 16}, False),
    ],
)
def test_only_dense_aligned_calls_reach_a_users_kernel(shape, integers, offsets, own):
    problem, served = GEMV.problem(shape), []
    mine, other = (lambda *_: served.append(True)), (lambda *_: served.append(False))
    launch = only_as_checked(mine, lambda: other, problem, read_kernel(EXAMPLE).contract(problem, GPU))
    launch([512 + offsets.get(place, 0) for place in range(6)], integers, (1.0,))
    assert served == [own]


def test_a_released_store_takes_a_users_kernel_and_keeps_its_version(tmp_path):
    path, problem = shutil.copy(fakes.TESTS / "data" / "store_v1.db", tmp_path), GEMV.problem("64x1024")
    with Reader(path) as store:
        before, tables = store.winners(), sql(path, "SELECT sql FROM sqlite_master")
        assert store.unchecked_kernels() == []
    store_winner(problem, config_of(read_kernel(EXAMPLE)), path)
    assert sql(path, "PRAGMA user_version") == [(1,)] and set(tables) < set(sql(path, "SELECT sql FROM sqlite_master"))
    with Reader(path) as store:
        assert [each for each in store.winners() if not user_kernel(each.config)] == before
        assert store.winner(Key(problem, GPU)).status == "ok"


def test_a_kernel_that_passed_only_the_weaker_check_is_kept_and_held_back(script, fp4):
    """The release that first took users' kernels wrote the file. It must never be regenerated."""
    shutil.copy(fakes.TESTS / "data" / "store_with_kernel_v1.db", store_path())
    problem, name = GEMV.problem("64x1024"), "gemv.cu@8889c327e10cb649"
    with Reader(store_path()) as store:
        assert store.counts() == {"winners": 2, "searches": 1, "trials": 1} and store.unchecked_kernels() == [name]
    assert choose(problem, GPU).source == "default"
    fp4("verify")
    assert choose(problem, GPU).config["kernel"] == name


def statuses():
    with Reader(store_path()) as store:
        return [(winner.config["kernel"], winner.status) for winner in store.winners()]


def test_a_merged_kernel_is_held_back_until_it_passes_here(tmp_path, problem, script, fp4, caplog):
    kernel, theirs = kernel_of(tmp_path, MINE), tmp_path / "theirs.db"
    store_winner(problem, config_of(kernel), theirs)
    assert f"'{kernel.name}' is held back" in fp4("merge", theirs).err
    assert choose(problem, GPU).source == "default" and "run `fp4tune verify`" in caplog.text
    assert "unchecked" in fp4("list").out and "mine.cu" not in fp4("export", "--family=toy", "--shape=1000").out

    fp4("verify")
    assert config_of(kernel) in script.measured("final")
    assert user_kernel(choose(problem, GPU).config).text == kernel.text
    assert "held back" not in fp4("merge", theirs).err and statuses() == [(kernel.name, "ok")]

    sql(store_path(), "DROP TABLE kernels")  # as after a merge by a release that knows no users' kernels
    assert choose(problem, GPU).source == "default" and "illegal" in fp4("list").out
    fp4("merge", theirs)
    assert choose(problem, GPU).source == "tuned"


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(("here", "wins"), [(9.0, True), (30.0, False), ("half", False)])
def test_our_winner_serves_until_a_merged_kernel_has_passed_and_beaten_it(
    tmp_path, problem, script, fp4, here, wins, ours_first
):
    kernel, built_in = kernel_of(tmp_path, MINE), toy.config("good", 32)
    stores = [tmp_path / "ours.db", tmp_path / "theirs.db"][:: 1 if ours_first else -1]
    store_winner(problem, built_in, tmp_path / "ours.db", us=14.0)
    store_winner(problem, config_of(kernel), tmp_path / "theirs.db", us=1.0)
    fp4("merge", *stores)
    assert json.loads(fp4("merge", *stores, "--json").out)["winners"] == 0
    assert choose(problem, GPU).config == built_in and statuses() == [("add", "ok"), (kernel.name, "unchecked")]

    script.in_final[config_id(config_of(kernel))] = here
    rows = json.loads(fp4("verify", "--json", status=int(here == "half")).out)
    assert [row["result"] for row in rows] == ["ok", "wrong" if here == "half" else "ok"]
    assert choose(problem, GPU).config == (config_of(kernel) if wins else built_in) and len(statuses()) == 1


def copied(monkeypatch):
    shutil.copy(store_path(), store_path().with_suffix(".copy")).replace(store_path())


def without_passes(monkeypatch):
    """As the release that had the weaker check left it."""
    sql(store_path(), "DROP TABLE passes"), sql(store_path(), "DROP TABLE waiting")


def with_a_stricter_check(monkeypatch):
    monkeypatch.setattr(schema, "CHECK_VERSION", schema.CHECK_VERSION + 1)


@pytest.mark.parametrize("change", [copied, without_passes, with_a_stricter_check])
@pytest.mark.parametrize("passes", [True, False])
def test_a_pass_counts_only_in_its_own_store_and_for_its_own_check(tmp_path, problem, monkeypatch, change, passes):
    store_winner(problem, config := config_of(kernel_of(tmp_path, MINE)))
    assert choose(problem, GPU).config == config
    change(monkeypatch)
    assert choose(problem, GPU).source == "default" and statuses() == [(config["kernel"], "unchecked")]
    with ScriptedMeasurer(Script(in_final={} if passes else {config_id(config): "half"})) as measurer:
        api.verify(measurer)
    assert statuses() == [(config["kernel"], "ok" if passes else "failed")]
    assert (choose(problem, GPU).config == config) == passes


def test_a_renamed_store_keeps_its_passes(tmp_path, problem):
    store_winner(problem, config := config_of(kernel_of(tmp_path, MINE)), tmp_path / "first.db")
    (tmp_path / "first.db").rename(store_path())
    assert choose(problem, GPU).config == config


def test_a_search_of_a_waiting_kernels_file_lets_it_serve(tmp_path, problem, script, fp4):
    kernel = kernel_of(tmp_path, MINE)
    store_winner(problem, toy.config("good", 32), us=2.0)  # it now takes 14 us
    store_winner(problem, config := config_of(kernel, threads=128), tmp_path / "theirs.db", us=1.0)
    fp4("merge", tmp_path / "theirs.db")
    assert search(problem, kernel).winner.config == config and statuses() == [(kernel.name, "ok")]


def test_the_export_of_a_library_call_takes_no_trial_of_a_users_kernel(tmp_path, problem, script, fp4):
    problem = get_family("toy").problem("1000", library="yes")
    trials = [Trial(config_of(kernel_of(tmp_path, MINE)), "timed", 6.0), Trial(toy.config("good", 256), "timed", 11.0)]
    with Store(store_path()) as store:
        store.add_trials(fakes.search_of(problem, "merged"), trials)
    store_winner(problem, {"kernel": "library"}, us=5.0)
    assert "threads=256" in fp4("export", "--family=toy", "--shape=1000", "--library").out.replace(" = ", "=").lower()


def test_a_source_that_was_changed_in_the_store_does_not_serve():
    problem = GEMV.problem("64x1024")
    store_winner(problem, config_of(read_kernel(EXAMPLE)))
    sql(store_path(), "UPDATE kernels SET source = replace(source, 'sum * 16384', 'sum')")
    assert choose(problem, GPU).source == "default"
    with Reader(store_path()) as store, pytest.raises(schema.StoreError, match="not the one that was checked"):
        store.winners()


def test_without_a_gpu_the_first_config_is_compiled(fp4, monkeypatch):
    monkeypatch.setattr(devices, "device_count", lambda: 0)
    monkeypatch.setattr(api, "device_count", lambda: 0)
    command = ("search", "--shape", "7168x16384x1", "--kernel", EXAMPLE)
    printed = fp4(*command).out
    assert "the first of 100 legal configs" in printed and "no GPU, so" in printed and "registers" in printed
    (result,) = json.loads(fp4(*command, "--arch", "sm_80", "--json").out)
    assert (result["arch"], result["status"], result["config"]["WARPS"]) == ("sm_80", "compiled", 4)
    assert "no times of your own kernel" in fp4(*command, "--replay", "h100", status=2).err
    assert "name its file too" in fp4(*command[:3], "-I", ".", status=2).err
    assert "--arch is for compiling" in fp4(*command[:3], "--arch", "sm_80", status=2).err
    with pytest.raises(NoGpuError, match="compiles for sm_90a"):
        fp4tune.search("nvfp4-gemv", "7168x16384x1", kernel=EXAMPLE)
    assert not store_path().exists()


def test_a_bad_file_stops_a_search_before_anything_runs(tmp_path, problem, script, fp4):
    kernel_of(tmp_path, MINE, "x[i] +", "z[i] +")
    error = fp4("search", "--family=toy", "--shape=1000", "--kernel", tmp_path / "mine.cu", status=1).err
    assert f"{tmp_path}/mine.cu:6: error" in error and not script.lines() and not store_path().exists()


def test_a_kernel_that_can_serve_no_call_is_timed_and_never_wins(tmp_path, problem, script, fp4):
    packing = "// fp4tune packed: own = 4\n// fp4tune pack: pack<<<1, 1>>>(own)\n__global__ void pack(int* own) {}\n"
    kernel_of(tmp_path, MINE + packing, "out, n)", "out, n, own)", "int n)", "int n, const int*)")
    line = ("search", "--family=toy", "--shape=1000", "--kernel", tmp_path / "mine.cu")
    printed = fp4(*line).out
    assert "serves    No call, as it takes weights that it packs" in printed and "Yours takes 0.25 x" in printed
    assert "cannot be the winner" in fp4(*line, "--promote", "--config=threads=64", status=2).err
    assert not user_kernel(choose(problem, GPU).config)
