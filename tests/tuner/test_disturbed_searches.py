"""Searches during which something else uses the GPU."""

import shutil

import fakes
import pytest
import toy
from fakes import GPU, Script, ScriptedMeasurer

from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, config_id
from fp4tune.db.store import Store, merge_files
from fp4tune.runtime.choice import choose, store_path
from fp4tune.tuner import api
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.measure import gpu_load
from fp4tune.tuner.search.events import Disturbed
from fp4tune.tuner.search.settings import Settings

BEST, SECOND = toy.config("good", 128), toy.config("good", 256)
BUSY = {"loads": [93]}


@pytest.fixture
def problem():
    with toy.registered() as family:
        yield family.problem([4096])


def tune(*problems, observer=None, **script):
    with ScriptedMeasurer(Script(**script)) as measurer:
        return run_campaign(problems, [measurer], Settings(sampler="exhaustive"), observer=observer)


def history(problem, path=None):
    with Reader(path or store_path()) as store:
        return store.history(Key(problem, GPU))


@pytest.mark.parametrize("sign", [BUSY, {"spread_us": 5.0}, {"final_floor_us": 16.0}], ids=str)
def test_disturbed_trials_are_marked_and_measured_again(problem, sign):
    (run,) = tune(problem, in_trial={config_id(toy.config("good", 32, s)): "half" for s in (0, 1)}, **sign)
    assert "something else" in run.notices[0] and run.winner.status == "disturbed"
    assert {(each.outcome, each.marked) for each in history(problem).trials} == {("timed", True), ("wrong", False)}
    assert choose(problem, GPU).source == "tuned"

    (run,) = tune(problem)
    assert [trial.outcome for trial in run.started.resumed] == ["wrong", "wrong"]
    assert (run.winner.status, run.winner.config["threads"], run.notices) == ("ok", 128, [])
    assert len(tune(problem)[0].started.resumed) == len(run.trials)


def test_a_disturbed_search_or_check_leaves_a_sound_winner_as_it_is(problem):
    with Store(store_path()) as store:
        store.put_winner(before := fakes.winner(problem, SECOND, us=3.0))
    tune(problem, **BUSY)
    with ScriptedMeasurer(Script(**BUSY)) as measurer:
        api.verify(measurer)
    assert history(problem).winner == before
    assert tune(problem)[0].winner.config["threads"] == 128


def test_the_shipped_winner_goes_before_a_disturbed_one(problem, tmp_path, monkeypatch):
    tune(problem, **BUSY)
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    shipped.path_of(GPU).write_text(shipped.file_text(GPU, [fakes.winner(problem, SECOND)]))
    assert choose(problem, GPU).source == "shipped"


def test_a_busy_gpu_is_looked_at_again_for_the_next_shape_and_an_idle_one_is_not(problem):
    problems = [toy.Toy().problem([n]) for n in (32, 64, 128)]
    assert [run.winner.status for run in tune(*problems, loads=[93, 0, 93])] == ["disturbed", "ok", "ok"]


def test_marks_that_come_after_a_merge_reach_the_merged_store(problem, tmp_path):
    merged, early = tmp_path / "merged.db", tmp_path / "early.db"

    def copy_until_disturbed(run, event):
        if not run.disturbed and not isinstance(event, Disturbed):
            shutil.copy(store_path(), early)

    tune(problem, observer=copy_until_disturbed, final_floor_us=16.0)
    for source, marked in ((early, False), (store_path(), True)):
        merge_files(merged, [source])
        assert {trial.marked for trial in history(problem, merged).trials} == {marked}


def test_a_disturbed_sweep_is_not_recorded(problem, tmp_path):
    with ScriptedMeasurer(Script(**BUSY)) as measurer:
        (run,) = api.record([problem], measurer, tmp_path / "toy.json")
    assert "not recorded" in str(run.error) and not (tmp_path / "toy.json").exists()


@pytest.mark.parametrize(("answer", "percent"), [("echo 93", 93), ("echo '[N/A]'", 0), ("exit 9", 0)])
def test_the_load_of_others_is_read_from_nvidia_smi(tmp_path, monkeypatch, answer, percent):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu_load.utilization("0000:3B:00.0") == percent
