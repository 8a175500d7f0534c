"""`fp4tune trials` and `fp4tune remove`."""

import csv
import io
import json
from dataclasses import replace

import fakes
import pytest
import toy
from commands import fp4 as fp4
from commands import script as script
from fakes import GPU
from own_kernels import ADD, config_of, kernel_of

from fp4tune.db.reader import Reader
from fp4tune.db.records import Trial
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime.choice import choose, store_path

GEMV = get_family("nvfp4-gemv").problem("7168x2048x4")
TOY = "--family toy --shape 1000"


@pytest.fixture
def problem(script):
    return get_family("toy").problem("1000")


def counts():
    with Reader(store_path()) as store:
        return store.counts() | {"kernels": len(store.kernel_names())}


def test_trials_as_a_table_csv_and_json(fp4, problem):
    assert fp4("trials --json").out == "[]\n" and not fp4("trials --csv").out and "No trials" in fp4("trials").err
    wrong = Trial(toy.config("half", 32), "wrong", detail='[0] is 1,\nnot "2"\x1b[2J')
    timed = [Trial(toy.config("good", threads), "timed", us, 0.25) for threads, us in ((64, 12.0), (128, 10.0))]
    default = get_family("nvfp4-gemv").default(GEMV, GPU)
    with Store(store_path()) as store:
        store.add_trials(fakes.search_of(problem, "one"), [wrong, *timed])
        store.add_trials(fakes.search_of(GEMV, "two"), [Trial(default, "timed", 9.0, 0.0)])
    found = json.loads(fp4("trials --json").out)
    assert [(each["search"], each["trial"], each["config"], each["us"]) for each in found] == [
        (1, 1, wrong.config, None),
        (1, 2, timed[0].config, 12.0),
        (1, 3, timed[1].config, 10.0),
        (2, 1, default, 9.0),
    ]
    assert found[0]["detail"] == wrong.detail
    rows = list(csv.DictReader(io.StringIO(fp4("trials --csv").out)))
    assert [(row["shape.n"], row["config.threads"], row["config.rows"], row["us"]) for row in rows] == [
        ("1000", "32", "", ""),
        ("1000", "64", "", "12.0"),
        ("1000", "128", "", "10.0"),
        ("", "", str(default["rows"]), "9.0"),
    ]
    heading, _, *lines = fp4(f"trials {TOY}").out.strip().splitlines()
    assert heading.endswith(GPU.name) and lines[2].endswith('[0] is 1, not "2" [2J')
    assert [line.split()[:4] for line in lines] == [
        ["10.00", "0.25", "1.25", "timed"],
        ["12.00", "0.25", "1.50", "timed"],
        ["-", "-", "-", "wrong"],
    ]
    filters = {"--shape 7168x2048x4": 1, "--shape 7168x2048x8": 0, "--family toy": 3, "--gpu h100": 0, "--gpu x100": 4}
    assert {each: len(json.loads(fp4(f"trials {each} --json").out)) for each in filters} == filters
    assert "give --shape too" in fp4("trials --dtype bf16", status=2).err


def test_names_stay_text_in_a_spreadsheet(fp4, problem):
    config = {"kernel": "@SUM(1)@0", "us": "+1", "x;=1+1": -1}
    with Store(store_path()) as store:
        search = fakes.search_of(problem, "one", replace(GPU, name="=cmd|'calc'!A1"))
        store.add_trials(search, [Trial(config, "wrong", detail='\t-1;"=2\r\n+3')])
    text = fp4("trials --csv").out
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["gpu"], row["config.kernel"], row["config.us"]) == ("'=cmd|'calc'!A1", "'@SUM(1)@0", "'+1")
    assert (row["config.x;'=1+1"], row["detail"]) == ("-1", "'-1;'\"=2 +3")
    cells = [cell for line in csv.reader(io.StringIO(text), delimiter=";") for cell in line]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


def test_removing_a_winner_leaves_its_trials_and_other_winners(fp4, problem):
    assert "no such winner" in fp4(f"remove {TOY}", status=2).err and not store_path().exists()
    with Store(store_path()) as store:
        store.add_trials(fakes.search_of(problem, "one"), [Trial(toy.config("good", 64), "timed", 12.0, 0.0)])
        for each in (problem, GEMV):
            store.put_winner(fakes.winner(each))
        store.put_winner(fakes.winner(problem, target=replace(GPU, name="Scripted X200")))
    assert "name what to remove" in fp4("remove --family toy", status=2).err
    assert "say which GPU" in fp4(f"remove {TOY}", status=2).err
    assert fp4(f"remove {TOY} --gpu x100").out.startswith("Removed the winner of toy n=1000")
    assert [choose(each, GPU).source for each in (problem, GEMV)] == ["default", "tuned"]
    assert counts() == {"winners": 2, "searches": 1, "trials": 1, "kernels": 0}


def test_a_default_that_failed_is_not_brought_back(fp4, problem):
    with Store(store_path()) as store:
        store.put_winner(failed := fakes.winner(problem, state="failed"))
    assert "search again" in fp4(f"remove {TOY}", status=2).err
    assert choose(problem, GPU).config != failed.config


def test_removing_a_kernel_removes_its_source_and_all_its_wins(fp4, problem, tmp_path):
    old, new = kernel_of(tmp_path, ADD), kernel_of(tmp_path, f"{ADD}// newer\n")
    other, third = (get_family("toy").problem(size) for size in ("2000", "3000"))
    with Store(store_path()) as store:
        store.add_trials(fakes.search_of(problem, "one"), [Trial(config_of(old), "timed", 12.0, 0.0)])
        store.put_winner(fakes.winner(problem, config_of(old)))
        store.put_winner(fakes.winner(other, config_of(new)))
        store.put_winner(fakes.winner(third))
    with Store(tmp_path / "theirs.db") as store:
        store.put_winner(fakes.winner(third, config_of(old), us=1.0))
    fp4("merge theirs.db")  # it waits beside the third winner
    assert "2 versions of mine.cu" in fp4("remove --kernel mine.cu", status=2).err
    assert f"it has {min(old.name, new.name)}" in fp4("remove --kernel yours.cu", status=2).err
    assert fp4(f"remove --kernel {old.name}").out.count("Removed") == 3
    assert [each["config"]["kernel"] for each in json.loads(fp4("list --json").out)] == [new.name, "add"]
    assert counts() == {"winners": 2, "searches": 1, "trials": 1, "kernels": 1}
    assert old.name in fp4("trials").out and choose(problem, GPU).config["kernel"] == "add"
    fp4("report")
    fp4("merge theirs.db")
    with Reader(store_path()) as store:
        assert store.unchecked_kernels() == [old.name]
    fp4(f"remove --kernel {old.name}")
    assert fp4("remove --kernel ./mine.cu").out.endswith(f"Removed {new.name}.\n")
