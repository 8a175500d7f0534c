"""Recording sweeps, and searching on them."""

import json
from dataclasses import replace

import fakes
import pytest
import toy
from fakes import GPU, Script, ScriptedMeasurer

import fp4tune
from fp4tune.db.records import config_id
from fp4tune.families import get_family
from fp4tune.runtime import choice
from fp4tune.tuner import api
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.measure import recording
from fp4tune.tuner.measure.recording import Recording, ReplayMeasurer
from fp4tune.tuner.search.settings import Settings

GEMV = get_family("nvfp4-gemv").problem("7168x2048x4")


@pytest.fixture
def recorded(tmp_path):
    return fakes.write_recording(tmp_path / "x100.json", [GEMV])


def test_a_recording_holds_each_config_with_its_time_or_failure(tmp_path):
    path = tmp_path / "toy.json"
    with toy.registered() as family:
        first, second = family.problem("4096", library="yes"), family.problem("64")
        for problem in (first, second, first):
            with ScriptedMeasurer(
                Script(in_trial={config_id(toy.config("good", 64, s)): "half" for s in (0, 1)})
            ) as measurer:
                api.record([problem], measurer, path)
        sweeps = Recording.load(path).sweeps
        assert list(sweeps) == [first, second] and sweeps[first].floor.us == 8.5
        assert [(trial.config, trial.us) for trial in sweeps[first].trials] == [
            (config, None if config.get("threads") == 64 else fakes.scripted_us(config))
            for config in family.space(first, GPU)
        ]
        result = fp4tune.search("toy", "4096", library="yes", replay=path, db=tmp_path / "other.db")
    assert (result.config, result.origin, result.trials) == (
        {"kernel": "library"},
        "replayed",
        {"timed": 8, "wrong": 2},
    )


def test_a_recording_of_another_gpu_is_not_added_to(recorded, tmp_path):
    path = tmp_path / "x100.json"
    replace(Recording.load(path), target=replace(GPU, name="Other")).save(path)
    with ScriptedMeasurer() as measurer, pytest.raises(ValueError, match="was recorded on Other"):
        api.record([GEMV], measurer, path)


def test_replayed_results_neither_serve_nor_resume_as_measured(recorded, tmp_path):
    result = fp4tune.search(GEMV.family, GEMV.shape_text, replay=recorded, trials=20)
    assert choice.choose(GEMV, GPU).source == "default"
    explained = fp4tune.explain(GEMV.family, GEMV.shape_text, gpu="x100")
    assert (explained.source, explained.config) == ("recorded", result.config) and "not measured" in explained.reason
    script = Script(log=str(tmp_path / "log"))
    with ScriptedMeasurer(script) as measurer:
        run_campaign([GEMV], [measurer], Settings(trials=20))
    assert len(script.measured()) == 20


def test_a_replay_resumes_only_on_the_same_recording(recorded, tmp_path):
    def resumed(path):
        (run,) = run_campaign([GEMV], [ReplayMeasurer(recording.find_recording(path))], Settings(trials=20))
        return len(run.started.resumed)

    other = fakes.write_recording(tmp_path / "other.json", [GEMV], lambda config: 50 - fakes.scripted_us(config))
    assert [resumed(recorded), resumed(recorded), resumed(other)] == [0, 20, 0]


def test_a_seed_repeats_a_replay(recorded, tmp_path):
    def tried(seed, name):
        measurer = ReplayMeasurer(recording.find_recording(recorded))
        return list(run_campaign([GEMV], [measurer], Settings(trials=45, seed=seed), tmp_path / name)[0].trials)

    assert tried(1, "a") == tried(1, "b") != tried(2, "c")


def test_a_shipped_recording_is_found_by_its_gpu(recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "SHIPPED", tmp_path)
    assert recording.find_recording("X100") == recording.find_recording("NVIDIA X100")
    with pytest.raises(ValueError, match="no recording 'x10': give x100 or a file"):
        recording.find_recording("x10")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(recording.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="larger than 256 MiB"):
        recording.find_recording(path)


def test_a_path_is_never_taken_for_a_shipped_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="no recording"):
        recording.find_recording("./h100")
    fakes.write_recording(tmp_path / "h100", [GEMV])
    assert recording.find_recording("./h100").target == GPU != recording.find_recording("h100").target


def test_a_shape_that_was_not_recorded_names_those_that_were(recorded):
    with pytest.raises(ValueError, match=f"no sweep of .* It has: {GEMV}"):
        fp4tune.search(GEMV.family, "128x256", replay=recorded)
    assert not choice.store_path().exists()


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"format": 2}', "\xff", pytest.param("[" * 10**5, id="deep")])
def test_a_file_that_is_no_recording(tmp_path, content):
    (path := tmp_path / "file").write_text(content, encoding="latin-1")
    with pytest.raises(ValueError, match="is no recording"):
        recording.find_recording(path)


def test_a_recording_that_lacks_todays_default_is_compared_with_its_own(recorded, monkeypatch):
    first = recording.find_recording(recorded).sweeps[GEMV].trials[0]
    unrecorded = {**first.config, "rows": 8, "unroll": 4, "vector": 16, "prefetch": 1}
    monkeypatch.setattr(type(get_family(GEMV.family)), "default", lambda *_: unrecorded)
    assert fp4tune.search(GEMV.family, GEMV.shape_text, replay=recorded, trials=4).default_us == first.us


def test_a_recording_of_older_code_says_so(recorded, tmp_path, caplog):
    data = json.loads((path := tmp_path / "x100.json").read_text())
    data["sweeps"][0]["kernels"]["dot"]["hash"] = "old"
    path.write_text(json.dumps(data))
    fp4tune.search(GEMV.family, GEMV.shape_text, replay=path, trials=2)
    assert "has changed since these times were recorded" in caplog.text


@pytest.mark.parametrize("name", recording.shipped_names())
def test_a_shipped_recording_is_small_and_its_best_config_is_found(name):
    assert (recording.SHIPPED / f"{name}.json").stat().st_size < 500_000
    shipped = recording.find_recording(name)
    for problem, sweep in shipped.sweeps.items():
        family = get_family(problem.family)
        assert not any(family.illegal(problem, shipped.target, trial.config) for trial in sweep.trials)
        result = fp4tune.search(problem.family, dict(problem.dims), replay=name, trials=32, **dict(problem.variant))
        assert result.us <= 1.02 * min(trial.us for trial in sweep.trials if trial.us)
