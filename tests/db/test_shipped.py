"""The winners that come with the package: those that do, and the way in which they are written and served."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import fakes
import golden
import pytest
import toy
from fakes import GPU

import fp4tune
from fp4tune import cli
from fp4tune.cli.shape_file import read_shapes
from fp4tune.codegen.kernel import TemplateKernel
from fp4tune.codegen.render import render
from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key
from fp4tune.db.store import Store
from fp4tune.errors import CompileError
from fp4tune.families import all_families, get_family
from fp4tune.runtime import devices
from fp4tune.runtime.choice import choose, store_path
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.tuner import api, shipping

FAST, FASTER = toy.config("good", 64), toy.config("good", 256)
GEMV = get_family("nvfp4-gemv")


def audit():
    """The faults of the shipped winners. A fresh one's code is what ran on the card, so only a sample is compiled."""

    def fault(winner):
        problem, target = winner.key.problem, winner.key.target
        if winner.status not in ("ok", "stale"):
            return f"{problem} on {target.name}: {winner.status}"
        due = winner.status == "stale" or winner in sample.values()
        if due and isinstance(get_family(problem.family).kernel(winner.config), TemplateKernel):
            try:
                cubin_for(render(problem, target, winner.config).text, target.arch)
            except CompileError as error:
                return f"{problem} on {target.name}: {error}"
        return None

    winners = [winner for target in shipped.targets() for winner in shipped.winners(target)]
    # It has each kernel with each value of its first knob.
    sample = {(each.key.problem.family, *list(each.config.values())[:2]): each for each in winners}
    with ThreadPoolExecutor(2) as pool:
        return [each for each in pool.map(fault, winners) if each]


def test_every_shipped_config_is_legal_and_compiles():
    assert audit() == []


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_the_whole_list_is_served(gpu, monkeypatch, capsys):
    monkeypatch.setattr(devices, "device_count", lambda: 0)
    target = fp4tune.explain("nvfp4-gemv", "7168x16384x1", gpu=gpu).target
    listed = read_shapes(shipping.SHAPES.read_bytes(), "shapes.txt", "nvfp4-gemv", {}).problems
    assert {choose(problem, target).source for problem in listed} == {"shipped"}
    assert cli.run(["export", "--shape", "7168x16384x1", "--gpu", gpu]) == 0
    assert "Shipped with fp4tune" in capsys.readouterr().out


def test_the_shipped_files_are_as_ship_writes_them():
    files = {path: path.read_text() for path in shipped.FOLDER.glob("*.jsonl")}
    assert files == {shipped.path_of(gpu): shipped.file_text(gpu, shipped.winners(gpu)) for gpu in shipped.targets()}


def test_the_list_to_tune_names_every_family_and_no_problem_twice():
    found = read_shapes(shipping.SHAPES.read_bytes(), "shapes.txt", "nvfp4-gemv", {})
    assert {problem.family for problem in found.problems} == {family.name for family in all_families()}
    assert len(set(found.problems)) == len(found.problems) and not found.notes


@pytest.mark.parametrize("name", ["awq_gemm", "gptq_v1_sym"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_list_to_tune_has_the_variants_of_awq_and_gptq_files(name, dtype):
    variant = fp4tune.read_weights(golden.golden(name))[golden.LAYER]._layout.variant | {"group_size": "128"}
    listed = read_shapes(shipping.SHAPES.read_bytes(), "shapes.txt", "nvfp4-gemv", {}).problems
    assert get_family("linear").problem("1x4096x4096", dtype=dtype, **variant) in listed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A package without winners, on a machine without a GPU."""
    (path := tmp_path / "winners").mkdir()
    monkeypatch.setattr(shipped, "FOLDER", path)
    monkeypatch.setattr(devices, "device_count", lambda: 0)
    with toy.registered():
        yield path


def toy_winner(n, config, **fields):
    return fakes.winner(get_family("toy").problem([n]), config, **fields)


def ship(*winners):
    target = winners[0].key.target
    shipped.path_of(target).write_text(shipped.file_text(target, winners))
    shipped.forget()


def store(*winners):
    with Store(store_path()) as opened:
        for winner in winners:
            opened.put_winner(winner)


def chosen(n, target=GPU):
    found = choose(get_family("toy").problem([n]), target)
    return found.source, found.config


def test_the_audit_finds_what_is_illegal_or_broken(folder):
    stale, broken = toy_winner(64, FAST, source_hash="old"), toy_winner(128, toy.config("broken", 32))
    ship(stale, broken, toy_winner(256, FAST | {"gone": 1}), toy_winner(512, FAST))
    uncompiled, illegal = audit()
    assert "n=128" in uncompiled and "could not compile" in uncompiled and illegal.endswith("illegal")


def test_the_users_winner_then_the_shipped_one_then_the_users_nearest(folder):
    own, slow = toy.config("good", 128), toy.config("slow", 32)
    ship(toy_winner(1000, FAST), toy_winner(4000, FASTER))
    assert [chosen(n) for n in (1000, 3000)] == [("shipped", FAST), ("default", slow)]
    store(toy_winner(1000, own), toy_winner(3900, own))
    assert [chosen(n) for n in (1000, 4000)] == [("tuned", own), ("shipped", FASTER)]
    assert chosen(1001) == chosen(4100) == ("nearest", own)


def test_shipped_winners_that_do_not_serve(folder):
    ship(toy_winner(1000, FAST), toy_winner(100_000, FAST | {"gone": 1}))
    assert chosen(1000, replace(GPU, sms=114))[0] == chosen(100_000)[0] == "default"
    assert choose(get_family("toy").problem([1000], library="yes"), GPU).source == "default"
    store(toy_winner(1000, FAST, state="failed"))
    assert chosen(1000)[0] == "default"


def test_damage_to_the_store_or_to_the_shipped_file_leaves_the_other_serving(folder, caplog):
    ship(toy_winner(1000, FAST))
    store_path().write_text("notes")
    assert chosen(1000) == ("shipped", FAST)
    store_path().unlink()
    store(toy_winner(2000, FASTER))
    shipped.path_of(GPU).write_text(shipped.path_of(GPU).read_text()[:-20])
    shipped.forget()
    assert chosen(1000) == ("nearest", FASTER) and "install fp4tune again" in caplog.text


def test_a_measured_search_starts_from_the_shipped_winner(folder):
    ship(toy_winner(1024, FASTER), winner := toy_winner(1000, FAST))
    with Reader(store_path()) as reader:
        assert reader.history(winner.key).neighbours == (FAST, FASTER)
        assert reader.history(Key(winner.key.problem, GPU, "replayed")).neighbours == ()


def test_explain_list_and_export_with_no_gpu_and_no_store(folder, capsys):
    h100, problem = replace(GPU, name="NVIDIA H100 80GB HBM3"), GEMV.problem("512x1024")
    assert fp4tune.explain("nvfp4-gemv", "512x1024", gpu="h100").source == "default"
    config = GEMV.default(problem, h100) | {"rows": 2}
    ship(fakes.winner(problem, config, target=h100))
    for how in ({"gpu": "h100"}, {"arch": "sm_90a"}):
        found = fp4tune.explain("nvfp4-gemv", "512x1024", **how)
        assert (found.source, found.config, found.target, found.us) == ("shipped", config, h100, 10.0)
    assert fp4tune.explain("nvfp4-gemv", "600x1024", gpu="h100").source == "default"
    assert fp4tune.explain("nvfp4-gemv", "512x1024", gpu="h200").source == "default"
    assert cli.run(["export", "--shape", "512x1024", "--gpu", "h100"]) == 0
    assert "Shipped with fp4tune" in (text := capsys.readouterr().out) and "ROWS = 2;" in text
    assert cli.run(["list", "--shipped", "--json"]) == 0
    assert [each["config"] for each in json.loads(capsys.readouterr().out)] == [config]
    assert not store_path().exists()


def test_ship_writes_only_sound_measured_winners_and_changes_only_their_lines(folder, capsys):
    def winner(m, **fields):
        return fakes.winner(GEMV.problem((m, 1024)), **fields)

    def lines_after_ship():
        assert cli.run(["ship", "--no-search"]) == 0
        return shipped.path_of(GPU).read_text().splitlines()

    assert cli.run(["ship", "--no-search"]) == 1 and not list(folder.iterdir())
    unfit = [winner(8, origin="replayed"), winner(16, state="interrupted"), winner(32, source_hash="old")]
    sound = [winner(128), winner(256), winner(1024)]
    store(*sound[::-1], *unfit, toy_winner(64, FAST), winner(64, target=replace(GPU, name="Other")))
    before = lines_after_ship()
    assert shipped.winners(GPU) == sound and len(shipped.targets()) == 2
    assert capsys.readouterr().err.count("is left out") == 3

    store_path().unlink()
    store(winner(128, us=9.0), winner(1024, state="failed"))
    head, changed, kept = lines_after_ship()
    assert (head, kept) == (before[0], before[2]) and json.loads(changed)["us"] == 9.0


def test_ship_tunes_the_list_first(folder, tmp_path, monkeypatch):
    (listed := tmp_path / "list.txt").write_text("nvfp4-gemv 128x256\nint4-gemv 128x256\n")
    monkeypatch.setattr(shipping, "SHAPES", listed)
    monkeypatch.setattr(api, "GpuMeasurer", lambda *_: fakes.ScriptedMeasurer())
    assert cli.run(["ship", "--family", "int4-gemv", "--trials", "2"]) == 0
    assert [str(each.key.problem) for each in shipped.winners(GPU)] == ["int4-gemv m=128 k=256 dtype=float32"]


@pytest.mark.parametrize(("arch", "computes"), [("sm_90a", ["exact", "fp8"]), ("sm_89", ["exact"])])
def test_ship_tunes_the_fp8_lines_only_on_a_card_that_has_fp8(folder, tmp_path, monkeypatch, arch, computes):
    (listed := tmp_path / "list.txt").write_text("int4-gemv 128x256\nlinear 64x64x128 compute=fp8\n")
    monkeypatch.setattr(shipping, "SHAPES", listed)
    monkeypatch.setattr(fakes, "GPU", replace(GPU, arch=arch))
    monkeypatch.setattr(api, "GpuMeasurer", lambda *_: fakes.ScriptedMeasurer())
    assert cli.run(["ship", "--trials", "1"]) == 0
    assert [each.key.problem.compute for each in shipped.winners(fakes.GPU)] == computes


def test_ship_can_skip_the_lines_that_have_a_fresh_winner(folder, tmp_path, monkeypatch):
    (listed := tmp_path / "list.txt").write_text("".join(f"nvfp4-gemv {m}x256\n" for m in (16, 32, 64, 128)))
    monkeypatch.setattr(shipping, "SHAPES", listed)
    monkeypatch.setattr(api, "GpuMeasurer", lambda *_: fakes.ScriptedMeasurer())
    ship(
        fakes.winner(GEMV.problem("16x256"), us=77.0), fakes.winner(GEMV.problem("32x256"), us=77.0, source_hash="old")
    )
    store(fakes.winner(GEMV.problem("64x256"), us=77.0))
    assert cli.run(["ship", "--missing", "--trials", "2"]) == 0
    untouched = {each.key.problem["m"]: each.us == 77.0 for each in shipped.winners(GPU)}
    assert untouched == {16: True, 32: False, 64: True, 128: False}
