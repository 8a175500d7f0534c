"""`--config`, `--promote`, `--kernel` outside a search, and the listings of `show`."""

import json

import fakes
import pytest
import toy
from commands import fp4 as fp4
from commands import script as script
from fakes import GPU, ScriptedMeasurer
from own_kernels import ADD, EXAMPLE, config_of, kernel_of

import fp4tune
from fp4tune.codegen.kernel import config_text
from fp4tune.codegen.pins import checked_pins, parse_pins, pinned_space
from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Trial, config_id
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime.choice import choose, store_path
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.search.settings import Settings

TOY = "--family toy --shape 1000"
GEMV = "--shape 7168x16384x1 --gpu h100"
MINE = f"#define conduct good  // fp4tune values: good\n{ADD}"


@pytest.fixture(autouse=True)
def without_trial_builds(monkeypatch):
    """An export of a user's kernel is first built with nvcc, which takes seconds. test_compilers.py covers that."""
    monkeypatch.setattr("fp4tune.export.user_kernel.find_nvcc", lambda: None)


@pytest.fixture
def problem(script):
    return get_family("toy").problem("1000")


def store_winner(problem, config):
    with Store(store_path()) as store:
        store.put_winner(fakes.winner(problem, config))


def shown(fp4, line):
    (found,) = json.loads(fp4(f"show {line} --json").out)
    return found


@pytest.mark.parametrize(
    "typed",
    [
        ["rows=4,cache=wide"],
        ["rows=4", "cache=wide", "rows=4"],
        [" rows = 4;  cache = wide,\r\n"],
        ['{"rows": 4, "cache": "wide"}'],
        ["{'rows': 4, 'cache': 'wide'}"],
        ["rows=\uff14\xa0cache=\u201cwide\u201d"],
        [{"rows": 4, "cache": "wide"}],
    ],
)
def test_pins_as_people_type_or_paste_them(typed):
    assert parse_pins(*typed) == {"rows": "4", "cache": "wide"}


@pytest.mark.parametrize("command", [f"show {GEMV}", f"export {GEMV}", "search --shape 7168x16384x1 --replay h100"])
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("row=4", "nvfp4-gemv has no knob 'row': it has rows, row_warps,"),
        ("rows=3", "rows of nvfp4-gemv must be 1 or 2 or 4 or 8, not '3'"),
        ("kernel=mma", "kernel of nvfp4-gemv must be dot, not 'mma'"),
        ("rows=2,ROWS=4", "gives rows twice, as 2 and as 4"),
        ("rows", "bad config 'rows'"),
        ("rows=2,4", "bad config"),
        ("decode=hardware,rows=4,unroll=1,split=1", "sm_90a has no E2M1 conversion"),
    ],
)
def test_a_bad_pin_is_named(fp4, command, config, cause):
    assert cause in fp4(f"{command} --config {config}", status=2).err
    assert not store_path().exists()


def test_a_knob_of_another_kernel_is_named(fp4):
    line = "show --family int4-gemv --shape 4096x4096 --gpu h100"
    knobs = [{knob.name for knob in kernel.knobs} for kernel in get_family("int4-gemv").kernels]
    other = min(knobs[0] - knobs[1])
    assert f"with kernel=even has no knob '{other}'" in fp4(f"{line} --config {other}=1,kernel=even", status=2).err
    assert [shown(fp4, f"{line[5:]} --config kernel={name}")["config"]["kernel"] for name in ("mma", "EVEN")] == [
        "mma",
        "even",
    ]


def test_a_kernel_that_is_worth_no_trial_is_pinned_without_rating_all_its_configs(monkeypatch):
    monkeypatch.setattr("fp4tune.codegen.pins._MOST_COMBINATIONS", 500)
    moe = get_family("moe")
    configs = pinned_space(moe.problem("2048x768x2048x128x8"), GPU, moe.kernels, {"kernel": "bulk"})
    assert 0 < len(configs) <= 500
    assert all(len({each[knob.name] for each in configs}) > 1 for knob in moe.kernel(configs[0]).knobs)


def test_a_knob_that_is_declared_with_truth_values_is_pinned_with_them(tmp_path):
    kernel = kernel_of(tmp_path, f"constexpr bool FAST = false;  // fp4tune values: false, true\n{ADD}")
    assert [checked_pins(parse_pins(each), [kernel], "") for each in ("FAST=true", {"FAST": False})] == [
        {"FAST": "1"},
        {"FAST": "0"},
    ]


@pytest.mark.parametrize("write", [config_text, json.dumps, repr])
@pytest.mark.parametrize("knobs", [{}, {"ROWS": "4"}])
def test_a_printed_config_is_taken_whatever_the_users_file_is_called(write, knobs):
    config = {"kernel": "gemv (1), v=2.cu@8889c327e10cb649", **knobs}
    assert parse_pins(write(config)) == config


def test_an_export_does_not_overwrite_what_its_kernel_includes(fp4, tmp_path):
    (tmp_path / "parts").mkdir()
    (header := tmp_path / "parts" / "sums.cuh").write_text("// mine\n")
    (tmp_path / "mine.cu").write_text(f"#include <sums.cuh>\n{EXAMPLE.read_text()}")
    assert "would be overwritten" in fp4(f"export {GEMV} --kernel mine.cu -I parts -o parts/sums.cuh", status=2).err
    assert header.read_text() == "// mine\n"


def test_pins_change_the_served_config_as_little_as_they_can(fp4):
    served = shown(fp4, GEMV)
    rows = 1 if served["config"]["rows"] == 8 else 8
    pinned = shown(fp4, f"{GEMV} --config ROWS={rows}")
    assert (pinned["config"], pinned["source"], pinned["us"]) == (served["config"] | {"rows": rows}, "pinned", None)
    assert shown(fp4, f"{GEMV} --config '{json.dumps(served['config'])}'") == served
    text = fp4(f"export {GEMV} --config rows={rows}").out
    assert f"ROWS = {rows};" in text and f"Pinned to rows={rows}. Not checked or timed." in text


def test_a_search_tries_only_the_rest_and_leaves_a_faster_winner(fp4, script, problem):
    store_winner(problem, fastest := toy.config("good", 128))
    (result,) = json.loads(fp4(f"search {TOY} --config threads=64 --json").out)
    assert script.measured() == [toy.config("good", 64)]  # its other config is the same machine code
    assert (result["config"], result["trials"]) == (fastest, {"timed": 2})
    assert result["pinned"] == {"config": toy.config("good", 64), "us": 12.0}
    assert "pinned  12.00 us, 1.20 x the winner above" in fp4(f"search {TOY} --config threads=64").out
    found = shown(fp4, f"{TOY} --config threads=64")
    assert (found["config"], found["us"]) == (toy.config("good", 64), 12.0)


def test_a_narrow_search_does_not_shadow_the_shipped_winner(fp4):
    problem = get_family("nvfp4-gemv").problem("7168x16384x1")
    (result,) = json.loads(fp4("search --shape 7168x16384x1 --replay h100 --config rows=1,k_warps=1 --json").out)
    (ours,) = (each for target in shipped.targets() if "H100" in target.name for each in [Key(problem, target)])
    assert result["us"] < result["pinned"]["us"] and result["us"] < 1.05 * shipped.winner(ours).us


def test_an_interrupted_narrow_search_stores_no_winner(problem):
    def interrupt(run, event):
        if isinstance(event, Trial):
            raise KeyboardInterrupt

    with ScriptedMeasurer() as measurer, pytest.raises(KeyboardInterrupt):
        run_campaign([problem], [measurer], Settings(pins={"threads": "32"}), observer=interrupt)
    with Reader(store_path()) as store:
        assert store.counts() == {"winners": 0, "searches": 1, "trials": 1}


def test_a_config_is_promoted_only_once_it_has_passed(fp4, script, problem):
    store_winner(problem, toy.config("good", 128))
    assert "half the elements" in fp4(f"search {TOY} --config conduct=half,threads=64,spare=0 --promote", status=1).err
    assert "It failed its trial: wrong." in shown(fp4, f"{TOY} --config conduct=half,threads=64,spare=0")["reason"]
    script.in_final[config_id(toy.config("good", 32))] = "half"
    fp4(f"search {TOY} --config conduct=good,threads=32,spare=0 --promote", status=1)
    assert choose(problem, GPU).config == toy.config("good", 128)
    script.loads.append(50)
    result = fp4tune.search("toy", "1000", config=toy.config("slow", 64, 1), promote=True)  # a search would not try it
    assert result.pinned == (result.config, 40.0) == (toy.config("slow", 64, 1), result.us)
    assert choose(problem, GPU).config == result.config and choose(problem, GPU).winner.status == "ok"
    assert "nothing to promote" in fp4(f"search {TOY} --promote", status=2).err


def test_a_users_kernel_that_lost_is_pinned_exported_and_promoted(fp4, script, problem, tmp_path):
    store_winner(problem, toy.config("good", 128))
    kernel, line = kernel_of(tmp_path, MINE), f"{TOY} --kernel mine.cu"
    assert shown(fp4, line)["config"] == config_of(kernel)
    assert "mine.cu has no knob 'spare'" in fp4(f"search {line} --config spare=0", status=2).err
    assert "threads=32, the first of 1 legal" in fp4(f"search {line} --config threads=32 --arch sm_80").out
    fp4(f"search {line} --config threads=32")
    assert script.measured() == [config_of(kernel, threads=32)]
    text = fp4(f"export {line}").out
    assert "threads = 32;" in text and "14.00 us" in text
    assert "threads = 128;" in fp4(f"export {line} --config threads=128").out
    assert "would be overwritten" in fp4(f"export {line} -o mine.cu", status=2).err
    assert "kernel of toy must be add or library" in fp4(f"show {TOY} --config kernel={kernel.name}", status=2).err
    fp4(f"search {line} --config threads=32 --promote")
    assert choose(problem, GPU).config == config_of(kernel, threads=32)
    (tmp_path / "mine.cu").unlink()
    assert shown(fp4, f"{TOY} --config threads=64")["config"] == config_of(kernel, threads=64)


def test_pins_do_not_hide_a_race_in_another_config(fp4, script, tmp_path):
    kernel, line = kernel_of(tmp_path, MINE), f"{TOY} --kernel mine.cu"
    script.in_trial[config_id(config_of(kernel, threads=64))] = "race"
    fp4(f"search {line}", status=1)
    assert "it has a race" in fp4(f"search {line} --config threads=32 --promote", status=1).err
    assert "gave wrong results in some trials" in shown(fp4, f"{line} --config threads=32")["reason"]


@pytest.mark.parametrize("more", ["--config rows=2", f"--kernel {EXAMPLE} --config ROWS=2"], ids=["ours", "theirs"])
def test_ptx_and_sass_have_standard_output_to_themselves(fp4, more):
    printed = fp4(f"show {GEMV} {more} --ptx")
    assert printed.out.startswith("//") and printed.out.rstrip().endswith("}") and ".target sm_90a" in printed.out
    assert "rows=2" in printed.err.lower()
    found = shown(fp4, f"{GEMV} {more} --ptx --sass")
    assert found["ptx"] == printed.out and "LDG.E" in found["sass"] and "EXIT" in found["sass"]


def test_a_library_takes_pins_and_a_kernel_that_it_can_call(fp4, tmp_path):
    line = f"export {GEMV} --format library -o kernels"
    fp4(f"{line} --config rows=2")
    assert "ROWS = 2;" in (tmp_path / "kernels/src/fp4_nvfp4_gemv_7168x16384x1/kernel.cu").read_text()
    fp4(f"{line} --kernel {EXAMPLE} --config ROWS=8")
    assert "ROWS = 8;" in (tmp_path / "kernels/src/fp4_nvfp4_gemv_7168x16384x1.cu").read_text()
    kernel_of(tmp_path, f"// fp4tune scales: unsigned\n{EXAMPLE.read_text()}")
    assert "cannot hold mine.cu, since it takes only unsigned" in fp4(f"{line} --kernel mine.cu", status=2).err
