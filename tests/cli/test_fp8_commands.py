"""The commands with `--compute fp8`, on the scripted GPU."""

import json
from dataclasses import replace
from types import SimpleNamespace

import fakes
import own_kernels
import pytest
from commands import fp4 as fp4
from commands import script as script

from fp4tune.bench import comparison, isolated
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime.choice import store_path

pytestmark = pytest.mark.usefixtures("script")
FP8 = "--family linear --compute fp8 --shape 64x64x128"
PROBLEM = get_family("linear").problem("64x64x128", compute="fp8")


def store_times(fp8, exact):
    with Store(store_path()) as store:
        store.put_winner(fakes.winner(PROBLEM, us=fp8))
        store.put_winner(fakes.winner(PROBLEM.exact, us=exact))


def shown(fp4, line):
    (found,) = json.loads(fp4(f"show --json {line}").out)
    assert (found["variant"].get("compute") == "fp8") == (found["config"]["kernel"] == "fp8")
    return found["config"]["kernel"] == "fp8", found["reason"]


def test_show_and_export_take_what_serves_unless_the_pins_say_otherwise(fp4):
    store_times(11.0, 10.0)
    assert shown(fp4, FP8)[1].startswith("FP8 is not faster here") and not shown(fp4, FP8)[0]
    assert shown(fp4, f"{FP8} --config overlap=0")[1].startswith("FP8 is not faster here")
    assert shown(fp4, f"{FP8} --config kernel=fp8")[0]
    text = fp4(f"export {FP8}").out
    assert "FP8 is not faster here" in text and "computes in FP8" not in text
    assert "computes in FP8" in fp4(f"export {FP8} --config kernel=fp8").out

    store_times(9.0, 10.0)
    assert shown(fp4, FP8)[0] and not shown(fp4, f"{FP8} --config kernel=wgmma")[0]
    assert shown(fp4, f"{FP8} --gpu a100")[1].startswith("sm_80 has no FP8 wgmma")
    assert "sm_80 has no FP8 wgmma" in fp4(f"show {FP8} --gpu a100 --config kernel=fp8", 2).err


@pytest.mark.parametrize("command", ["show", "export", "trials", "search --trials 1"])
def test_few_tokens_are_exact_with_a_note_and_exact_goes_without_saying(fp4, command):
    printed = fp4(f"{command} --family linear --compute fp8 --shape 16x64x128")
    assert printed.err.count("FP8 needs more than 32 tokens") == 1
    assert "compute=" not in printed.out + printed.err + fp4("list").out and "compute" not in fp4("list --json").out


def test_a_replay_is_stored_and_listed_as_a_variant(fp4, tmp_path):
    fakes.write_recording(tmp_path / "x100.json", [PROBLEM])
    assert "kernel=fp8" in fp4(f"search {FP8} --replay x100.json --trials 3").out
    assert fp4(f"trials {FP8}").out.count("kernel=fp8") == 3
    assert any("compute=fp8" in line and "replayed" in line for line in fp4("list").out.splitlines())


@pytest.mark.parametrize("exact_us", [1.0, 100.0])
def test_a_search_says_if_its_winner_will_not_serve(fp4, exact_us):
    with Store(store_path()) as store:
        store.put_winner(fakes.winner(PROBLEM.exact, us=exact_us))
    assert ("the exact kernels serve" in fp4(f"search {FP8} --trials 1").out) == (exact_us == 1.0)


def test_a_card_without_fp8_searches_the_exact_problem(fp4, monkeypatch):
    monkeypatch.setattr(fakes, "GPU", replace(fakes.GPU, arch="sm_89"))
    (found,) = json.loads(fp4(f"search {FP8} --trials 1 --json").out)
    assert "compute" not in found["variant"] and found["config"]["kernel"] != "fp8"


def test_a_users_kernel_is_exact_only(fp4):
    for command in ("show", "search"):
        assert "linear with exact compute" in fp4(f"{command} {FP8} --kernel {own_kernels.EXAMPLE}", 2).err


@pytest.mark.parametrize(
    ("fp8_us", "pins", "rows"),
    [
        (9.0, "", {"fp4tune": "fp8", "fp4tune, exact": "exact"}),
        (11.0, "", {"fp4tune": "exact"}),
        (11.0, "--config kernel=fp8", {"fp4tune": "fp8", "fp4tune, as served": "exact"}),
        (9.0, "--config kernel=wgmma", {"fp4tune": "exact", "fp4tune, as served": "fp8"}),
    ],
)
def test_bench_times_each_kernel_on_the_data_of_its_own_problem(fp4, monkeypatch, fp8_us, pins, rows):
    replay = SimpleNamespace(samples=lambda count: [1.0] * count)

    def problem_data(problem):
        return SimpleNamespace(
            problem=problem, family=get_family("linear"), floor=lambda: replay, arguments=None, cold_l2=True
        )

    def checked_replay(data, config, device):
        assert not data.family.illegal(data.problem, fakes.GPU, config)
        return SimpleNamespace(samples=lambda count: [1.0 if data.problem.compute == "fp8" else 2.0] * count)

    for name, value in {"ProblemData": problem_data, "checked_replay": checked_replay}.items():
        monkeypatch.setattr(comparison, name, value)
    monkeypatch.setattr(comparison, "matmuls", lambda *_: [])
    monkeypatch.setattr(comparison, "use_device", lambda _: None)
    monkeypatch.setattr(isolated, "compare", comparison.compare)
    store_times(fp8_us, 10.0)
    printed = fp4(f"bench {FP8} {pins} --json")
    ours = [each for each in json.loads(printed.out)[0]["kernels"] if each["kind"] == "fp4tune"]
    computes = {each["name"]: {1.0: "fp8", 2.0: "exact"}[each["us"]] for each in ours if "overlap" not in each["name"]}
    assert computes == rows and ("exact kernels" in printed.err) == (rows["fp4tune"] == "exact")
