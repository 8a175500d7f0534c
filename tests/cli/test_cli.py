import html.parser
import json
import re
import subprocess
import sys
from dataclasses import replace

import fakes
import pytest
import toy
import typer
from fakes import GPU, Script, ScriptedMeasurer

from fp4tune import cli
from fp4tune.bench.report import knob_effects
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Trial, config_id
from fp4tune.db.store import Store
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.families import all_families, get_family
from fp4tune.runtime import devices
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.explain import explanation
from fp4tune.tuner import api

GEMV = get_family("nvfp4-gemv").problem("7168x2048x4")


@pytest.fixture(autouse=True)
def no_driver(monkeypatch, tmp_path):
    def driver():
        raise NoGpuError("no GPU: the NVIDIA driver is not installed")

    monkeypatch.setattr(devices, "driver", driver)
    monkeypatch.setattr(devices, "local_target", devices.local_target.__wrapped__)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        code = cli.run(line.split() if isinstance(line, str) else line)
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


@pytest.fixture
def scripted_gpu(monkeypatch):
    script, opened = Script(), []
    monkeypatch.setattr(api, "GpuMeasurer", lambda device, _: opened.append(device) or ScriptedMeasurer(script))
    with toy.registered():
        yield script, opened


def test_replay_then_list_show_and_export_without_a_gpu(run, tmp_path):
    fakes.write_recording(tmp_path / "x100.json", [GEMV])
    printed = run("search --shape 7168X2048X4 --replay x100.json --trials 10")
    assert printed.err.startswith("nvfp4-gemv m=7168 k=2048 l=4\n")
    assert all(text in printed.out for text in ("GB/s", "x the floor", "are recorded", "compiles for sm_90a"))
    (listed,), (shown,) = json.loads(run("list --json").out), json.loads(run("show --shape 7168,2048,4 --json").out)
    assert (listed["origin"], shown["source"], shown["config"]) == ("replayed", "recorded", listed["config"])
    assert "replayed" in run("list").out and run("list --gpu h100").out == run("list --family int4-gemv").out == ""
    run("export --shape 7168x2048x4 -o gemv.cu")
    text = (tmp_path / "gemv.cu").read_text()
    assert "not measured on this machine" in text and f"ROWS = {listed['config']['rows']};" in text
    assert "not tuned" in run("export --shape 7168x2048x4 --arch sm_120a").out


@pytest.mark.parametrize(
    ("family", "named", "unnamed", "variant"),
    [
        ("linear", "m=1,n=512,k=1024", "1x512x1024", {"weights": "mxfp4"}),
        (
            "moe",
            "m=1,n=768,k=2048,experts=128,top=8",
            "1x768x2048x128x8",
            {"weights": "mxfp4", "activation": "gpt_oss"},
        ),
    ],
    ids=["mxfp4", "moe"],
)
def test_a_variant_goes_from_search_to_list_show_export_and_report(
    run, tmp_path, monkeypatch, family, named, unnamed, variant
):
    problem = get_family(family).problem(named, **variant)
    # Listing and recording a whole space takes seconds, and the commands do the same with one config.
    monkeypatch.setattr(type(get_family(family)), "space", lambda self, *subject: [self.default(*subject)])
    fakes.write_recording(tmp_path / "x100.json", [problem])
    flags = f"--family {family} " + " ".join(f"--{name} {value}" for name, value in variant.items())
    assert "compiles for sm_90a" in run(f"search {flags} --shape {named} --replay x100.json --trials 4").out
    (listed,) = json.loads(run(f"list --family {family} --json").out)
    assert (listed["shape"], listed["variant"]) == (dict(problem.dims), dict(problem.shown_variant))
    (shown,) = json.loads(run(f"show {flags} --shape {unnamed} --json").out)
    assert (shown["source"], shown["config"]) == ("recorded", listed["config"])
    assert "MXFP4" in run(f"export {flags} --shape {unnamed}").out.upper()
    pytest.importorskip("matplotlib")
    run(f"report --family {family} -o page.html")
    assert str(problem) in Page((tmp_path / "page.html").read_text()).text


def test_a_replay_without_nvrtc_names_the_extra(run, tmp_path, monkeypatch):
    def missing(*_):
        raise Fp4tuneError("NVRTC was not found: install the extra cu13")

    monkeypatch.setattr(api, "build", missing)
    fakes.write_recording(tmp_path / "x100.json", [GEMV])
    printed = run("search --shape 7168x2048x4 --replay x100.json --trials 2 --json")
    assert "cu13" in printed.err and json.loads(printed.out)[0]["trials"] == {"timed": 2}


def test_many_shapes_on_many_devices_then_verify_and_merge(run, scripted_gpu, tmp_path):
    script, opened = scripted_gpu
    (tmp_path / "shapes.txt").write_text("toy 128\n256\n128\n")
    found = json.loads(run("search --family toy --shapes shapes.txt --shape 512 --devices 0-1,3 --json").out)
    assert [each["shape"]["n"] for each in found] == [512, 128, 256] and opened == [0, 1, 3]
    assert run("verify").out.count(" ok\n") == 3
    assert json.loads(run(f"merge {store_path()} --db all.db --json").out)["winners"] == 3
    script.in_final = {config_id(toy.config("good", 128, spare)): "half" for spare in (0, 1)}
    assert [each["result"] for each in json.loads(run("verify --json", 1).out)] == ["wrong"] * 3
    assert run("list").out.count(" failed\n") == 3


def test_one_shape_failing_fails_the_command_but_not_the_others(run, scripted_gpu):
    scripted_gpu[0].no_room_for = "n=64"
    printed = run("search --family toy --shape 64 --shape 128", 1)
    assert "error: no room" in printed.err and "toy n=128" in printed.out


def test_record_then_replay(run, scripted_gpu):
    run("record --family toy --shape 4096 -o toy.json")
    assert "10.00 us" in run("search --family toy --shape 4096 --replay toy.json").out


def test_an_export_takes_the_best_template_when_a_library_call_won(run, scripted_gpu, tmp_path):
    (tmp_path / "shapes.txt").write_text("toy 4096 library=yes\n")
    assert "kernel=library" in run("search --shapes shapes.txt").out
    with Reader(store_path()) as store:
        found = explanation(store, get_family("toy").problem("4096", library="yes"), GPU, with_source=True)
    assert (found.config["threads"], found.us) == (128, 10.0) and "library, which has no source" in found.reason


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("search", "no shape"),
        ("search --family moe", "--shape m=..,n=..,k=..,experts=..,top=.."),
        ("search --family moe --shape 1x768x2048", "experts and top are missing"),
        ("search --family moe --shape 1x768x2048x128x8 --activation gpt_oss --no-gated", "needs a gate"),
        ("search --family linear --shape 1x64x128 --weights mxfp4 --group-size 16", "must be 32"),
        ("search --shape 128x256", "add --replay"),
        ("search --shape 128x", "bad shape"),
        ("search --shape 0x256", "must be positive"),
        ("search --shape=-1x256", "must be positive"),
        ("search --shape 128x250", "16"),
        ("search --shape 128x256 --family nope", "unknown family"),
        ("search --shape 128x256 --dtype fp16", "no option 'dtype'"),
        ("search --shape 128x256 --no-zero-points", "no option 'zero_points'"),
        ("search --shape 128x256 --trials 0", "from 1 up"),
        ("search --shape 128x256 --trials many", "--trials"),
        ("search --shape 128x256 --seed -1", "seed must"),
        ("search --shape 128x256 --budget soon", "bad budget"),
        ("search --shape 128x256 --sampler grid", "unknown sampler"),
        ("search --shape 128x256 --devices 3-1", "bad device list"),
        ("search --shape 128x256 --devices 0 --replay x", "leave it out"),
        ("search --shape 128x256 --replay nope", "no recording"),
        ("search --shape 128x256 --ray nowhere", "bad Ray address"),
        ("search --shapes missing.csv", "missing.csv: No such file"),
        ("export --shape 128x256", "--arch"),
        ("export --shape 128x256 --arch sm_70", "unknown architecture"),
        ("export --shape 128x256 --arch 90 --gpu h100", "in one way"),
        ("export --shape 128x256 --arch 90 --format pdf", "pdf"),
        ("export --shape 128x256 --arch 90 -o no/such.cu", "does not exist"),
        ("export --shape 128x256 --arch 90 -o .", "is a folder"),
        ("export --shape 128x256 --arch 90 -o default.db", "is a database"),
        ("list --db notes.txt", "no fp4tune store"),
        ("merge notes.txt", "no fp4tune store"),
        ("merge missing.db", "there is no store"),
        ("report --gpu h100", "no search to report"),
        ("verify", "no GPU"),
        ("list --db ~no-such-user/x", "cannot find the home folder"),
        ("frobnicate", "No such command"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(run, capsys, tmp_path, line, cause):
    (tmp_path / "notes.txt").write_text("notes\n" * 50)
    with Store(store_path()) as store:
        store.put_winner(fakes.winner(GEMV))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cli.run(line.split()) in (1, 2)
    printed = capsys.readouterr()
    *echo, last = printed.err.splitlines()
    assert last.startswith("error: ") and cause in last and len(echo) <= 1 and not printed.out
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_list_marks_winners_that_are_not_what_they_were(run):
    with Store(store_path()) as store:
        store.put_winner(winner := fakes.winner(GEMV, source_hash="old"))
        store.put_winner(replace(winner, key=Key(replace(GEMV, family="theirs"), GPU)))
    assert [each["status"] for each in json.loads(run("list --json").out)] == ["stale", "unknown family"]


def test_families(run):
    listed, text = json.loads(run("families --json").out), run("families").out
    assert [each["name"] for each in listed] == [family.name for family in all_families()]
    assert all(knob in text for each in listed for knobs in each["kernels"].values() for knob in knobs)


def test_every_option_of_every_family_is_a_flag_whose_help_lists_its_values(run):
    commands = typer.main.get_command(cli.app).commands
    for name in ("search", "record", "show", "export", "bench"):
        helps = {parameter.name: parameter.help for parameter in commands[name].params}
        for family in all_families():
            assert all(value in helps[option.name] for option in family.options for value in option.values)


def test_an_added_familys_options_are_flags_too(run):
    with toy.registered():
        for flag, value in (("--library", "yes"), ("--no-library", "no")):
            (shown,) = json.loads(run(f"show --family=toy --shape 64 --arch 90 {flag} --json").out)
            assert shown["variant"]["library"] == value


def test_doctor_says_what_is_missing(run):
    store_path().write_text("notes")
    findings = {each["part"]: each for each in json.loads(run("doctor --json", 1).out)}
    assert [findings[part]["ok"] for part in ("gpu", "driver", "nvrtc", "store", "cache")] == [0, 0, 1, 0, 1]
    assert "install" in findings["driver"]["detail"] and "no fp4tune store" in findings["store"]["detail"]


@pytest.mark.parametrize("line", ["--help", "list", "families", "show --shape 128x256 --arch 90"])
def test_looking_imports_neither_torch_nor_optuna(line):
    code = "import sys; from fp4tune import cli; assert not cli.run(sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, *line.split()], env=fakes.environment(), text=True)
    assert not {"torch", "optuna"} & set(modules.splitlines()[-1].split())


def test_every_command_and_option_is_documented():
    manual = (fakes.TESTS.parent / "docs" / "cli.md").read_text()
    variants = [option.name.replace("_", "-") for family in all_families() for option in family.options]
    documented = {*re.findall(r"`(-[\w-]+)", manual), *(f"--{no}{name}" for name in variants for no in ("", "no-"))}
    for name, command in typer.main.get_command(cli.app).commands.items():
        spellings = (each for parameter in command.params for each in (*parameter.opts, *parameter.secondary_opts))
        assert f"\n| `{name}` |" in manual and {each for each in spellings if each.startswith("-")} <= documented


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_report_is_self_contained_and_keeps_text_as_text(run, tmp_path):
    pytest.importorskip("matplotlib")
    fakes.write_recording(tmp_path / "x100.json", [GEMV])
    run("search --shape 7168x2048x4 --replay x100.json --trials 20")
    with Store(store_path()) as store:
        odd = fakes.search_of(GEMV, "odd", replace(GPU, name="<script>GPU"))
        store.add_trials(odd, [Trial({"kernel": "<i>"}, "compile_failed", detail="<script>log")])
    run("report -o page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert not {"script", "i", "link"} & page.tags and "<script>GPU" in page.text and "<script>log" in page.text
    assert sorted(address[:5] for address in page.addresses) == ["#s1", "#s2", "data:", "data:"]
    assert all(text in page.text for text in ("come from a recording", "Which knobs mattered", "no winner"))


def test_the_knob_that_decides_the_time_ranks_first():
    configs = [toy.config("good", threads, spare) for threads in (32, 128) for spare in (0, 1)]
    effects = knob_effects(Trial(config, "timed", fakes.scripted_us(config)) for config in configs)
    assert [(each.name, each.ratios) for each in effects] == [("threads", {32: 1.4, 128: 1}), ("spare", {0: 1, 1: 1})]
