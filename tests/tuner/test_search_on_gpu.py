"""The real worker on a real card."""

import json
import subprocess
import sys

import fakes
import pytest
import torch
import toy

import fp4tune
from fp4tune.db.reader import Reader
from fp4tune.families import get_family
from fp4tune.runtime import devices
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.dispatch import dispatch
from fp4tune.tuner.measure.live import GpuMeasurer

N = 1 << 18


def test_the_toy_compiles_unless_it_is_meant_not_to():
    """So that a slip in its template shows without a GPU."""
    with toy.registered() as family, fakes.ScriptedMeasurer(really_compile=True) as measurer:
        measurer.begin(problem := family.problem("4096", faults="yes"))
        failed = [config["conduct"] for config in measurer.space(problem) if measurer.build(config).exception()]
    assert failed == ["broken"]


def threads_launched(device="cuda"):
    """The toy's kernel adds a trace of its block size to the result. The reference adds none."""
    x = torch.arange(N, device=device).float() % 7
    (threads,) = ((dispatch("toy", (x, x), None, (), (("faults", "yes"),)) - 2 * x) * 65536).unique().tolist()
    return threads


def test_the_toy_dispatches():
    with toy.registered():
        assert threads_launched("cpu") == 0


@pytest.mark.gpu
def test_faulty_kernels_cost_a_trial_each_and_the_winner_is_what_runs():
    with toy.registered():
        assert threads_launched() == 32
        result = fp4tune.search("toy", [N], faults="yes", sampler="exhaustive")
        assert result.config["conduct"] == "good" and result.config["threads"] > 32
        assert 0 < result.us < result.default_us and result.floor_us > 0
        assert threads_launched() == result.config["threads"]
    with Reader(store_path()) as store:
        trials = store.trials(*store.searches())
    outcomes = {(trial.config["conduct"], trial.outcome) for trial in trials}
    assert outcomes == {("good", "timed"), ("slow", "timed"), *toy.FAULTS.items()}


@pytest.mark.gpu
def test_search_verify_and_export_from_the_command_line(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "fp4tune", *arguments]
        done = subprocess.run(command, env=fakes.environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    found = json.loads(run("search", "--shape", "2048x4096", "--shape", "130x576x2", "--trials", "12", "--json"))
    assert [each["trials"] for each in found] == [{"timed": 12}] * 2
    assert found[0]["cold_l2"] and 0.5 < found[0]["us"] / found[0]["floor_us"] < 5
    explained = fp4tune.explain("nvfp4-gemv", "2048x4096")
    assert (explained.source, explained.config) == ("tuned", found[0]["config"])
    assert [each["result"] for each in json.loads(run("verify", "--json"))] == ["ok", "ok"]
    assert f"Tuned on {devices.local_target().name}" in run("export", "--shape", "2048x4096")


@pytest.mark.gpu
def test_a_shape_too_large_for_the_card_is_refused_before_anything_starts():
    with GpuMeasurer() as measurer, pytest.raises(ValueError, match="too large for"):
        measurer.require(get_family("nvfp4-gemv").problem("1048576x1048576"))
