"""Which config the dispatcher takes."""

import math
import random
import sqlite3
import subprocess
import sys
from dataclasses import replace

import fakes
import pytest
import toy
from fakes import GPU

import fp4tune
from fp4tune.cli.shape_file import read_shapes
from fp4tune.db.records import Key
from fp4tune.db.store import Store
from fp4tune.errors import NoGpuError
from fp4tune.families import get_family
from fp4tune.runtime import choice, devices
from fp4tune.runtime.choice import choose, store_path

FAST, FASTER = toy.config("good", 64), toy.config("good", 256)


@pytest.fixture(autouse=True)
def family(monkeypatch):
    monkeypatch.setattr(devices, "device_count", lambda: 0)
    with toy.registered() as family:
        yield family


def put(n, config, **fields):
    with Store(store_path()) as store:
        store.put_winner(winner := fakes.winner(get_family("toy").problem([n]), config, **fields))
    return winner


def chosen(n):
    found = choose(get_family("toy").problem([n]), GPU)
    return found.source, found.config


def test_the_own_winner_then_the_nearest_in_log_space_then_the_default():
    assert chosen(2100) == ("default", toy.config("slow", 32))
    put(1000, FAST), put(4000, FASTER)
    assert [chosen(n) for n in (1000, 1900, 2100)] == [("tuned", FAST), ("nearest", FAST), ("nearest", FASTER)]
    assert [chosen(n)[0] for n in (32000, 32001)] == ["nearest", "default"]


def test_neighbours_are_compared_dimension_by_dimension():
    family = get_family("int4-gemv")
    with Store(store_path()) as store:
        for shape in ("2048x16384", "8192x8192"):
            store.put_winner(fakes.winner(family.problem(shape)))
        nearest = store.neighbours(fakes.winner(family.problem("8192x4096")).key, 1)
    assert [winner.key.problem.shape_text for winner in nearest] == ["m=8192,k=8192"]


def test_every_dimension_counts_though_the_store_indexes_only_four(family, monkeypatch):
    monkeypatch.setattr(family, "dimensions", {"n": None, "b": 1, "c": 1, "d": 1, "top": 1})
    with Store(store_path()) as store:
        for n, top in [*((1000, top) for top in range(200, 20, -1)), (1000, 4), (1100, 2), (1000, 2)]:
            store.put_winner(fakes.winner(family.problem({"n": n, "top": top}), FAST, source_hash=""))
        key = fakes.winner(family.problem({"n": 1000, "top": 2})).key
        found = [store.neighbours(key, 3, *reach) for reach in ((), (8,))]
    assert [[each.key.problem.sizes[::4] for each in winners] for winners in found] == [
        [(1100, 2), (1000, 4), (1000, 21)],
        [(1100, 2), (1000, 4)],
    ]


def test_the_neighbours_are_those_that_comparing_every_shape_finds():
    family, chance = get_family("nvfp4-gemv"), random.Random(0)
    shapes = {(chance.randint(500, 4000), 16 * chance.randint(40, 200), chance.randint(1, 3)) for _ in range(200)}
    winners = [replace(fakes.winner(family.problem("8x64")), key=Key(family.problem(each), GPU)) for each in shapes]
    with Store(store_path()) as store, store.writing():
        for winner in winners:
            store.put_winner(winner)
        for winner in winners[:20]:
            own = winner.key.problem.sizes
            ranked = sorted(shapes, key=lambda each: sum(abs(math.log(a / b)) for a, b in zip(own, each, strict=True)))
            assert [each.key.problem.sizes for each in store.neighbours(winner.key, 4)] == ranked[1:5]


def test_the_candidates_are_each_config_once_in_order_of_preference(family):
    put(1000, FAST), put(1100, FAST), put(2000, FASTER)
    found = [(each.source, each.config) for each in choice.candidates(family.problem([1000]), GPU)]
    assert found == [("tuned", FAST), ("nearest", FASTER), ("default", toy.config("slow", 32))]


@pytest.mark.parametrize("unfit", [FASTER, toy.config("half", 64), {"kernel": "gone"}, FAST | {"threads": [64]}])
def test_a_neighbour_whose_config_is_illegal_or_wasteful_here_is_passed_over(unfit):
    put(256, unfit), put(512, FAST)
    assert chosen(128) == ("nearest", FAST)


@pytest.mark.parametrize("fields", [{"origin": "replayed"}, {"target": replace(GPU, sms=114)}, {"state": "failed"}])
def test_winners_that_never_serve(fields):
    put(1000, FAST, **fields)
    assert chosen(1000)[0] == chosen(1001)[0] == "default"


def test_a_config_that_failed_here_does_not_return_as_a_neighbours():
    put(1000, FAST, state="failed"), put(1024, FAST)
    assert chosen(1000)[0] == "default"


def test_a_default_that_failed_here_does_not_serve(monkeypatch):
    _, default = chosen(1000)
    put(1000, default, state="failed")
    source, config = chosen(1000)
    assert source == "default" and config != default and chosen(1001)[1] == default
    monkeypatch.setattr(toy.Toy, "space", lambda *_: [default])
    with pytest.raises(fp4tune.Fp4tuneError, match="failed its check"):
        chosen(1000)


def test_a_stale_winner_serves_and_an_illegal_one_does_not():
    assert put(1000, FAST, source_hash="old").status == "stale" and chosen(1000) == ("tuned", FAST)
    assert "changed since" in fp4tune.explain("toy", [1000]).reason
    assert put(1000, FAST | {"gone": 1}).status == "illegal" and chosen(1000)[0] == "default"


@pytest.mark.parametrize("fault", ["garbage", "folder", "row", "list", "table", "lock"])
def test_no_fault_in_the_store_stops_a_choice(fault, caplog, monkeypatch):
    monkeypatch.setattr(choice, "_PATIENCE", 0.01)
    statements = {"row": "UPDATE winners SET config = '{'", "list": "UPDATE winners SET config = '[1]'"}
    statements |= {"table": "DROP TABLE winners", "lock": "BEGIN EXCLUSIVE"}
    if fault == "folder":
        store_path().mkdir()
    elif fault == "garbage":
        store_path().write_bytes(bytes(range(256)) * 20)
    else:
        put(1000, FAST)
        connection = sqlite3.connect(store_path(), isolation_level=None)
        connection.execute(statements[fault])
    assert chosen(1000)[0] == chosen(1000)[0] == "default"
    assert caplog.text.count("using shipped and default configs") == 1


def test_use_store_and_search_make_the_dispatcher_look_again(family, tmp_path, monkeypatch):
    put(1000, FAST)
    looks = []
    monkeypatch.setattr(choice, "_listeners", [lambda: looks.append(chosen(1000)[0])])
    try:
        fp4tune.use_store(tmp_path / "other.db")
        monkeypatch.setattr("fp4tune.tuner.api.GpuMeasurer", lambda *_: fakes.ScriptedMeasurer())
        result = fp4tune.search("toy", [1000])
        assert chosen(1000) == ("tuned", result.config) and result.config["threads"] == 128
    finally:
        fp4tune.use_store(None)
    assert looks == ["default", "tuned", "tuned"] and chosen(1000) == ("tuned", FAST)


def test_untuned_shapes_are_logged_once_in_a_form_that_search_reads(family, tmp_path, monkeypatch):
    monkeypatch.setenv("FP4TUNE_UNTUNED", str(log := tmp_path / "shapes.txt"))
    log.write_text("128x256")
    put(1000, FAST)
    served = [family.problem([1001]), get_family("int4-gemv").problem("64x128", dtype="bf16")]
    for problem in (family.problem([1000]), *served, *served):
        choose(problem, GPU)
    assert read_shapes(log.read_bytes(), "log", "nvfp4-gemv", {}).problems[1:] == served


def test_a_log_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FP4TUNE_UNTUNED", str(tmp_path))
    assert chosen(64)[0] == "default" and "cannot log" in caplog.text


def test_which_gpu_explain_means():
    with pytest.raises(NoGpuError, match="--arch"):
        fp4tune.explain("toy", [1000])
    assert fp4tune.explain("toy", [1000], gpu="rtx5090").target.arch == "sm_120a"
    put(1000, FAST)
    for how in ({}, {"gpu": "x100"}, {"arch": "9.0"}):
        assert (found := fp4tune.explain("toy", [1000], **how)).target == GPU and found.us == 10
    assert fp4tune.explain("toy", [1000], arch="sm_80").source == "default"
    put(1000, FASTER, target=replace(GPU, name="Scripted X100 PCIe"))
    with pytest.raises(ValueError, match="say which GPU"):
        fp4tune.explain("toy", [1000], gpu="x100")
    assert fp4tune.explain("toy", [1000], gpu="x100 pcie").config == FASTER
    with pytest.raises(ValueError, match="unknown GPU 'x10'"):
        fp4tune.explain("toy", [1000], gpu="x10")


def test_for_a_local_card_explain_says_what_the_dispatcher_does(monkeypatch):
    put(1000, FAST, origin="replayed")
    assert fp4tune.explain("toy", [1000]).source == "recorded"
    monkeypatch.setattr(devices, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "local_target", lambda index: GPU)
    assert fp4tune.explain("toy", [1000]).source == fp4tune.explain("toy", [1000], gpu="x100").source == "default"


def test_choosing_imports_nothing_heavy():
    code = "import sys, fp4tune.runtime.choice; print({'torch', 'optuna', 'typer', 'sqlite_utils'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=fakes.environment(), text=True) == "set()\n"


def test_a_neighbour_serves_only_where_the_cost_model_rates_it_no_slower():
    family, h100 = get_family("linear"), replace(GPU, name="NVIDIA H100 80GB HBM3")
    tuned, near = (family.problem((16, n, 4096)) for n in (2048, 8192))
    default = family.default(near, h100)
    worthwhile = [c for _, c in family.ranked(near, h100) if not family.kernel(c).wasteful(near, h100, c)]
    assert family.estimate(near, h100, worthwhile[-1]) > 1.1 * family.estimate(near, h100, default)
    for config, source in ((worthwhile[-1], "default"), (default, "nearest")):
        with Store(store_path()) as store:
            store.put_winner(fakes.winner(tuned, config, target=h100))
        assert choice.choose(near, h100).source == source


def test_an_expert_layer_has_no_cost_model_and_so_takes_no_neighbour(monkeypatch):
    family = get_family("moe")
    tuned, near = (family.problem((m, 768, 2048, 96, 8)) for m in (8, 16))
    h100 = replace(GPU, name="NVIDIA H100 80GB HBM3")
    config = next(each for each in family.space(near, h100)[1:] if not family.illegal(tuned, h100, each))
    with Store(store_path()) as store:
        store.put_winner(fakes.winner(tuned, config, target=h100))
    assert [choice.choose(problem, h100).source for problem in (tuned, near)] == ["tuned", "default"]
    monkeypatch.setattr(family, "serves_neighbours", True)
    assert choice.choose(near, h100).source == "nearest"
