"""What is stored or shipped keeps serving when knobs, options and comments change, and goes stale when code does."""

import re
import shutil
from dataclasses import replace

import fakes
import pytest
import toy
from fakes import GPU

from fp4tune.codegen import headers, jinja
from fp4tune.codegen.family import Option
from fp4tune.codegen.kernel import Knob, TemplateKernel
from fp4tune.db import shipped
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Trial
from fp4tune.db.store import Store, merge_files
from fp4tune.export.single_file import launcher_name
from fp4tune.families import all_families, get_family
from fp4tune.runtime.choice import choose, store_path
from fp4tune.tuner.measure.recording import find_recording
from fp4tune.tuner.search.ranking import valid_trials

OLD_STORE = fakes.TESTS / "data" / "store_v1.db"


def forget_templates():
    for function in (*vars(jinja).values(), *vars(headers).values()):
        getattr(function, "cache_clear", lambda: None)()


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes the templates that match a pattern, in a copy of them."""
    folder = shutil.copytree(jinja.TEMPLATES, tmp_path / "templates")
    monkeypatch.setattr(jinja, "TEMPLATES", folder)
    monkeypatch.setattr(headers, "FOLDER", folder / "include")

    def edit(pattern, change):
        texts = {path: path.read_text() for path in folder.glob(pattern) if path.is_file()}
        assert sum(change(text) != text and path.write_text(change(text)) for path, text in texts.items())
        forget_templates()

    forget_templates()
    yield edit
    forget_templates()


def nothing(edit, monkeypatch):
    pass


def new_knob(edit, monkeypatch):
    """With code of its own, which configs at its older value do not get."""
    kernels = [each for family in all_families() for each in family.kernels if isinstance(each, TemplateKernel)]
    for kernel in kernels:
        monkeypatch.setattr(kernel, "knobs", (Knob("novel", ("on", "off"), "is new", older="off"), *kernel.knobs))
    for template in {kernel.template for kernel in kernels}:
        edit(template, lambda text: text + '%% if config.novel == "on"\nconstexpr auto USED = NOVEL;\n%% endif\n')


def new_knob_value(edit, monkeypatch):
    for kernel in (kernel for family in all_families() for kernel in family.kernels):
        knobs = [knob if knob.ordered else replace(knob, values=(*knob.values, "novel")) for knob in kernel.knobs]
        monkeypatch.setattr(kernel, "knobs", tuple(knobs))


def new_option(edit, monkeypatch):
    for family in all_families():
        options = (Option("novel", ("yes", "no"), "is new", older="no"), *family.options)
        monkeypatch.setattr(type(family), "options", options)


def comments_and_layout(edit, monkeypatch):
    def change(text):
        return re.sub(r"(?m)(^|  )// (?!namespace)", r"\1// That is: ", text).replace(";\n  ", "; /* so */\n      ")

    edit("**/*", change)


def shipped_winners():
    return [winner for target in shipped.targets() for winner in shipped.winners(target)]


def stored_winners():
    """The store's winners, and how many of their trials a search would reuse."""
    with Reader(store_path()) as store:
        winners = store.winners()
        return winners, [len(valid_trials(store.history(each.key), each.key, each.compiler)) for each in winners]


def fresh_sweeps():
    recording = find_recording("h100")
    return [problem.family for problem, sweep in recording.sweeps.items() if sweep.is_fresh(problem, recording.target)]


@pytest.mark.parametrize("change", [nothing, new_knob, new_knob_value, new_option, comments_and_layout])
def test_every_winner_serves_and_none_is_stale_after(change, edit, monkeypatch):
    """If this fails after `nothing`, a template has changed: docs/store.md says how to certify it or tune again."""
    names = [launcher_name(each.key.problem, each.key.target) for each in shipped_winners()]
    change(edit, monkeypatch)

    winners = shipped_winners()
    assert len(winners) >= 114 and {choose(each.key.problem, each.key.target).source for each in winners} == {"shipped"}
    assert [launcher_name(each.key.problem, each.key.target) for each in winners] == names
    assert all(
        shipped.path_of(gpu).read_text() == shipped.file_text(gpu, shipped.winners(gpu)) for gpu in shipped.targets()
    )
    judged = winners if change is nothing else winners[::3]
    assert [str(each.key.problem) for each in judged if each.status != "ok"] == []
    assert fresh_sweeps() == [problem.family for problem in find_recording("h100").sweeps]


def test_a_change_of_code_makes_that_kernels_winners_trials_and_recordings_stale(edit):
    def stale(winners):
        return {each.key.problem.family for each in winners if each.status == "stale"}

    before = stale(shipped_winners()[::3])
    with Store(store_path()) as store:
        for family, shape in (("int4-gemv", "64x1024"), ("nvfp4-gemv", "64x1024x1")):
            winner = fakes.winner(get_family(family).problem(shape))
            trial = Trial(winner.config, "timed", 10.0, 0.0, source_hash=winner.source_hash)
            store.add_trials(fakes.search_of(winner.key.problem, family), [trial])
            store.put_winner(winner)
    edit("include/gemv/nvfp4.cuh", lambda text: text.replace("threadIdx.x", "threadIdx.y", 1))
    stored, trials = stored_winners()
    assert stale(shipped_winners()[::3]) == before | {"nvfp4-gemv"} and "nvfp4-gemv" not in before
    assert stale(stored) == {"nvfp4-gemv"} and trials == [1, 0] and "nvfp4-gemv" not in fresh_sweeps()
    assert {choose(each.key.problem, each.key.target).source for each in stored} == {"tuned"}


def test_a_change_of_launches_alone_makes_a_winner_stale(monkeypatch):
    with toy.registered() as family:
        winner = fakes.winner(family.problem([64]))
        schedule = family.kernels[0].schedule
        monkeypatch.setattr(family.kernels[0], "schedule", lambda *case: replace(schedule(*case), workspace_bytes=16))
        assert winner.status == "stale"


def test_a_recording_notices_a_change_to_a_kernel_that_is_not_the_defaults(edit, tmp_path):
    family = get_family("nvfp4-dual-gemm")
    problem = family.problem("256x4096x1024")
    other = next(each for each in family.kernels if each.name != family.default(problem, GPU)["kernel"])
    sweep = find_recording(fakes.write_recording(tmp_path / "recording.json", [problem])).sweeps[problem]
    assert sweep.is_fresh(problem, GPU) and other.name in {trial.config["kernel"] for trial in sweep.trials}
    edit(other.template, lambda text: text + "__device__ int more;\n")
    assert not sweep.is_fresh(problem, GPU)


def test_the_first_releases_winners_serve_as_stale_and_its_trials_are_kept_but_not_reused():
    shutil.copy(OLD_STORE, store_path())
    stored, reused = stored_winners()
    assert [each.status for each in stored] == ["stale", "stale"] and reused == [0, 0]
    found = [choose(each.key.problem, each.key.target) for each in stored]
    assert [(each.source, each.config) for each in found] == [("tuned", each.config) for each in stored]
    with Reader(store_path()) as store:
        assert [len(store.history(each.key).trials) for each in stored] == [64, 64]


class LaterAdder(toy.Adder):
    knobs = (
        toy.Adder.knobs[0],
        Knob("threads", (32, 128, 256), "in a block", retired={64: 128}),
        toy.Adder.knobs[2],
        Knob("novel", (0, 1), "is new", older=1),
    )


class LaterToy(toy.Toy):
    """The toy a release later, with a new knob and a new option, and a retired value of each kind."""

    options = (
        Option("faults", ("no", "all"), "try the faulty configs", retired={"yes": "all"}),
        toy.Toy.options[1],
        Option("novel", ("no", "yes"), "is new", older="no"),
        Option("newer", ("no", "yes"), "is new too", older="no"),
    )
    kernels = (LaterAdder(), toy.Library())

    def default(self, problem, target):
        return later_config("slow", 32)


def later_config(conduct, threads):
    return toy.config(conduct, threads) | {"novel": 1}


@pytest.fixture
def earlier_store():
    with toy.registered() as family, Store(store_path()) as store:
        problem = family.problem([1000], faults="yes")
        winners = [fakes.winner(problem, toy.config("good", threads), at=1.0) for threads in (256, 64)]
        trials = [Trial(each.config, "timed", 10.0, 0.0, source_hash=each.source_hash) for each in winners]
        store.add_trials(fakes.search_of(problem, "earlier"), trials)
        store.put_winner(winners[1])
    return store_path()


def test_a_retired_value_is_read_as_its_successor(earlier_store):
    with toy.registered(LaterToy()) as family, Reader(earlier_store) as store:
        problem = family.problem([1000], faults="all")
        assert family.problem([1000], faults="yes") == problem and store.targets(problem) == [GPU]
        found = [choose(family.problem([n], faults="all"), GPU) for n in (1000, 1100)]
        assert [(each.source, each.config) for each in found] == [
            ("tuned", later_config("good", 128)),
            ("nearest", later_config("good", 128)),
        ]
        assert found[0].winner.status == "stale"  # its time is that of 64 threads
        reused = valid_trials(store.history(Key(problem, GPU)), Key(problem, GPU), "nvrtc 13.0")
        assert [trial.config for trial in reused.values()] == [later_config("good", 256)]
        assert choose(family.problem([1000], faults="all", novel="yes"), GPU).source == "default"


def test_a_new_winner_replaces_one_under_a_retired_key_also_in_a_merge(earlier_store, tmp_path):
    copy = shutil.copy(earlier_store, tmp_path / "copy.db")
    with toy.registered(LaterToy()) as family:
        newer = fakes.winner(family.problem([1000], faults="all"), later_config("good", 256))
        with Store(earlier_store) as store:
            store.put_winner(newer)
        assert merge_files(earlier_store, [copy]).total() == 0
        assert merge_files(copy, [earlier_store]) == {"searches": 0, "trials": 0, "winners": 1}
        for path in (earlier_store, copy):
            with Reader(path) as store:
                assert store.winners() == [store.winner(newer.key)] == [newer]


def test_a_recording_keeps_the_successors_own_time_and_not_the_retired_values(tmp_path):
    with toy.registered() as family:
        path = fakes.write_recording(tmp_path / "toy.json", [family.problem([1000], faults="yes")])
    with toy.registered(LaterToy()) as family:
        trials = find_recording(path).sweeps[family.problem([1000], faults="all")].trials
    good = [(trial.config["threads"], trial.us) for trial in trials if trial.config["conduct"] == "good"]
    assert sorted(good) == [(32, 14.0)] * 2 + [(128, 10.0)] * 2 + [(256, 11.0)] * 2


def test_launchers_name_an_added_option_only_when_it_has_a_new_value():
    with toy.registered(LaterToy()) as family:
        names = [launcher_name(family.problem([8], **each), GPU) for each in ({}, {"novel": "yes"}, {"newer": "yes"})]
    assert names == ["toy_8_no_no_sm90a", "toy_8_no_no_novel_yes_sm90a", "toy_8_no_no_newer_yes_sm90a"]


@pytest.mark.parametrize("kind", [Knob, Option])
@pytest.mark.parametrize(
    ("declared", "message"),
    [({"older": "c"}, "older value"), ({"retired": {"a": "b"}}, "still one"), ({"retired": {"c": "d"}}, "not one of")],
)
def test_a_declaration_that_would_void_what_is_stored_is_refused(kind, declared, message):
    with pytest.raises(ValueError, match=message):
        kind("name", ("a", "b"), "", **declared)
