"""The search, against a scripted GPU in a real worker process."""

import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import fakes
import pytest
import toy
from fakes import GPU, Script, ScriptedMeasurer

from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, config_id
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime import choice
from fp4tune.runtime.choice import store_path
from fp4tune.tuner import api
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.search.settings import Settings, parse_budget

BEST, SECOND, DEFAULT = toy.config("good", 128), toy.config("good", 256), toy.config("slow", 32)
GEMV = get_family("nvfp4-gemv").problem("7168x2048x4")
EXHAUSTIVE = Settings(sampler="exhaustive")


@pytest.fixture
def family():
    with toy.registered() as family:
        yield family


@pytest.fixture
def script(tmp_path):
    return Script(log=str(tmp_path / "log"))


def tune(problem, script, settings=EXHAUSTIVE, observer=None, **meter_options):
    with ScriptedMeasurer(script, **meter_options) as measurer:
        (run,) = run_campaign([problem], [measurer], settings, observer=observer)
    return run


def stored(problem):
    with Reader(store_path()) as store:
        return store.history(Key(problem, GPU))


def put(winner):
    with Store(store_path()) as store:
        store.put_winner(winner)


def test_each_fault_costs_one_trial_and_leaves_no_process(family, script):
    problem = family.problem("4096", faults="yes")
    run = tune(problem, script, really_compile=True)
    history = stored(problem)
    outcomes = {(trial.config["conduct"], trial.outcome) for trial in history.trials}
    assert outcomes == {("good", "timed"), ("slow", "timed"), *toy.FAULTS.items()}
    assert history.winner == run.winner and run.winner.config["threads"] == 128
    assert (run.winner.us, run.winner.default_us, run.winner.floor_us) == (10, 40, 8.5)
    workers = {line["pid"] for line in script.lines()}
    assert len(workers) == 3 and not any(map(fakes.is_running, workers))


def test_an_exception_in_the_worker_is_a_crash_with_its_cause(family, script):
    script.in_trial = {config_id(SECOND): "raise"}
    trial = tune(family.problem("4096"), script).trials[config_id(SECOND)]
    assert (trial.outcome, trial.detail) == ("crashed", "RuntimeError: CUDA error: an illegal memory access")


def test_no_config_or_binary_is_measured_twice_and_nothing_illegal_is_compiled(family, script):
    problem = family.problem("128")
    with ScriptedMeasurer(script, really_compile=True) as measurer:
        for _ in range(2):
            (run,) = run_campaign([problem], [measurer], Settings())
    assert len(run.trials) == len(stored(problem).trials) == 7
    assert sorted(config["threads"] for config in script.measured()) == [32, 32, 64, 128]
    assert not any("THREADS = 256" in source for source in measurer.sources)


def test_trials_are_measured_again_after_a_new_compiler_a_template_edit_or_on_request(
    family, script, monkeypatch, tmp_path
):
    problem = family.problem("4096")
    tune(problem, script)
    once = len(script.measured())
    tune(problem, script, compiler="nvrtc 14.0")
    tune(problem, script, replace(EXHAUSTIVE, fresh=True))
    (edited := tmp_path / "edited.cu.j2").write_text(Path(toy.Adder.template).read_text().replace("40000 ", "50000 "))
    monkeypatch.setattr(toy.Adder, "template", str(edited))
    tune(problem, script)
    assert len(script.measured()) == 4 * once


def test_the_final_and_not_a_lucky_trial_picks_the_winner(family, script):
    script.in_trial = {config_id(SECOND): 1.0}
    script.in_final = {config_id(BEST): 9.75}
    run = tune(family.problem("4096"), script)
    assert (run.winner.config, run.winner.us) == (BEST, 9.75)
    assert DEFAULT in script.measured("final")


@pytest.mark.parametrize(("us", "spread", "stays"), [(10.05, 0.0, True), (10.3, 0.0, False), (10.3, 0.5, True)])
def test_a_stored_winner_stays_within_noise_with_a_fresh_time(family, script, us, spread, stays):
    problem = family.problem("4096")
    put(fakes.winner(problem, SECOND, us=1.0))
    script.in_final, script.spread_us = {config_id(SECOND): us}, spread
    winner = tune(problem, script).winner
    assert (winner.config, winner.us) == ((SECOND, us) if stays else (BEST, 10.0))


@pytest.mark.parametrize("conduct", ["trap", "half"])
def test_neither_a_finalist_that_fails_nor_its_twin_wins(family, script, conduct):
    problem = family.problem("4096")
    put(fakes.winner(problem, BEST))
    script.in_final = {config_id(BEST): conduct}
    assert tune(problem, script).winner.config == SECOND
    assert tune(problem, script).winner.config == SECOND
    assert script.measured("final").count(BEST) == 1


def test_when_nothing_passes_there_is_no_winner(family, script):
    problem = family.problem("32")
    script.in_trial = {config_id(config): "half" for config in family.space(problem, GPU)}
    assert "none of the 3 configs" in str(tune(problem, script).error)
    assert stored(problem).winner is None


def test_a_search_opens_with_the_default_and_a_neighbours_winner(script):
    family = get_family(GEMV.family)
    theirs = family.space(GEMV, GPU)[-1]
    put(fakes.winner(family.problem("7168x2048x2"), theirs))
    tune(GEMV, script, Settings(trials=2))
    assert sorted(map(config_id, script.measured())) == sorted(map(config_id, [family.default(GEMV, GPU), theirs]))


@pytest.mark.parametrize("sampler", ["optuna", "random", "exhaustive"])
def test_trials_counts_those_already_stored(script, sampler):
    for trials in (10, 25, 25):
        tune(GEMV, script, Settings(trials=trials, sampler=sampler))
        assert len({*map(config_id, script.measured())}) == len(script.measured()) == trials


def test_the_budget_ends_a_search_but_never_without_a_winner(script):
    run = tune(GEMV, script, Settings(budget=0.001))
    assert len(run.trials) == 1 and run.winner.state == "final"


def test_a_default_search_takes_a_quarter_of_the_space_and_30_seconds():
    assert Settings().limits(858) == (214, 30)
    assert Settings(budget=5).limits(858) == (858, 5)
    assert Settings(trials=50).limits(858) == (50, float("inf"))


@pytest.mark.parametrize(
    ("text", "seconds"), [("30s", 30), ("30", 30), (" 2 Min", 120), ("1h30m", 5400), (".5m", 30), (7, 7)]
)
def test_budgets(text, seconds):
    assert parse_budget(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5s", "soon", "5 parsecs", "1,5m", "1.2.3s", "1 2", "nan", float("inf")])
def test_bad_budgets(text):
    with pytest.raises(ValueError, match="bad budget"):
        parse_budget(text)


def test_shapes_share_a_worker_and_one_that_fails_stops_no_other(family, script):
    script.no_room_for = "n=64"
    with ScriptedMeasurer(script) as measurer:
        runs = run_campaign([family.problem([n]) for n in (32, 64, 128)], [measurer], EXHAUSTIVE)
    assert [bool(run.winner) for run in runs] == [True, False, True] and "no room" in str(runs[1].error)
    assert len({line["pid"] for line in script.lines()}) == 1


def test_shapes_spread_over_several_devices(family, script):
    problems = [family.problem([n]) for n in (128, 256, 512, 1024, 2048)]
    with ScriptedMeasurer(script) as first, ScriptedMeasurer(script) as second:
        run_campaign(problems, [first, second], EXHAUSTIVE)
    assert len({line["pid"] for line in script.lines()}) == 2
    assert [stored(problem).winner.config["threads"] for problem in problems] == [128] * 5


def test_verify_refreshes_good_winners_and_withdraws_wrong_ones(family, script):
    good, bad, elsewhere = (family.problem([n]) for n in (1024, 1 << 20, 1 << 28))
    put(fakes.winner(good, SECOND, us=3.0, source_hash="old"))
    put(fakes.winner(bad, toy.config("half", 32)))
    put(fakes.winner(elsewhere, toy.config("trap", 32), target=replace(GPU, sms=7)))
    with ScriptedMeasurer(script, compiler="nvrtc 14.0") as measurer:
        assert len(api.verify(measurer)) == 2
    again = stored(good).winner
    assert (again.config, again.us, again.status, again.compiler) == (SECOND, 11.0, "ok", "nvrtc 14.0")
    assert stored(bad).winner.status == "failed" and choice.choose(bad, GPU).source == "default"


def test_an_interruption_keeps_a_stored_winner_that_nothing_has_beaten(family, script):
    problem = family.problem("4096")
    put(before := fakes.winner(problem, BEST))

    def interrupt(run, _):
        if len(run.trials) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(problem, script, observer=interrupt)
    assert stored(problem).winner == before


def start(script, *arguments):
    command = fakes.command(script, "search", "--shape", GEMV.shape_text, *arguments)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background jobs ignore SIGINT, and so would their children.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, env=fakes.environment(), text=True, preexec_fn=heed_ctrl_c, **pipes)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_stores_the_best_so_far(script, number):
    script.seconds = 0.05
    with start(script, "--sampler", "exhaustive") as process:
        fakes.wait_for(lambda: len(script.lines()) > 5)
        process.send_signal(number)
        _, errors = process.communicate(timeout=30)
    history = stored(GEMV)
    assert process.returncode == 130 and "Traceback" not in errors
    assert history.winner.status == "interrupted" and history.winner.us == min(trial.us for trial in history.trials)


def test_after_sigkill_no_finished_trial_is_measured_again(script):
    moments = random.Random(0)
    for _ in range(3):
        finished, seen = {config_id(trial.config) for trial in stored(GEMV).trials}, len(script.measured())
        script.seconds = 0.005
        with start(script, "--sampler", "random", "--trials", "300") as process:
            fakes.wait_for(lambda seen=seen: len(script.measured()) > seen + 2)
            time.sleep(moments.uniform(0, 0.1))
            process.kill()
        assert not finished & {*map(config_id, script.measured()[seen:])}
    count = len(stored(GEMV).trials)
    assert count >= len(script.measured()) - 3
    assert len(tune(GEMV, script, Settings(trials=count + 1)).trials) == len(stored(GEMV).trials) == count + 1


def test_a_hanging_worker_does_not_outlive_a_killed_search(script):
    script.in_trial = {config_id(get_family(GEMV.family).default(GEMV, GPU)): "hang"}
    with start(script, "--trials", "1") as process:
        fakes.wait_for(script.lines)
        process.kill()
    fakes.wait_for(lambda: not fakes.is_running(script.lines()[0]["pid"]), 10)


def test_a_script_without_a_main_guard_can_search_its_own_family(tmp_path):
    (tmp_path / "user.py").write_text(
        "import sys, fakes, toy, fp4tune\n"
        "from fp4tune.families import register_family\n"
        "from fp4tune.tuner import api\n"
        "print('top')\n"
        "class Mine(toy.Toy):\n"
        "    name = 'mine'\n"
        "register_family(Mine())\n"
        "api.GpuMeasurer = lambda *_: fakes.ScriptedMeasurer()\n"
        "print(fp4tune.search('mine', '4096').config['threads'], 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "user.py"], env=fakes.environment(), capture_output=True)
    assert (done.stdout, done.stderr) == (b"top\n128 False\n", b"")
