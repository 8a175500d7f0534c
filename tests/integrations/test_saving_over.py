"""A save over a model leaves the old one or the new one, whole, whichever step fails or is the last."""

import errno
import glob
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fp4tune
from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.locating import INDEX, SINGLE
from fp4tune.integrations.transformers.folder import replacing_model

transformers = pytest.importorskip("transformers")
from tiny_models import IDS, tiny  # noqa: E402

STEPS = ("mkdir", "fsync", "chmod", "link", "symlink", "replace", "unlink", "rmdir")
KEYS = ["a", "b", "c"]


def write(folder, version, shards):
    """A model whose config and every tensor hold its version."""
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else [SINGLE]
    index = dict(zip(KEYS, itertools.cycle(names)))
    (folder / "config.json").write_text(json.dumps({"version": version}))
    for name in names:
        save_file({key: torch.tensor(version) for key in KEYS if index[key] == name}, folder / name)
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))


def save(folder, version, shards):
    with replacing_model(folder) as draft:
        write(draft, version, shards)


def files_of_vllm(folder):
    """The rule of vLLM's DefaultModelLoader: what the index lists, or else every name that matches."""
    if (folder / INDEX).is_file():
        return {folder / name for name in json.loads((folder / INDEX).read_text())["weight_map"].values()}
    return glob.glob(f"{folder}/*.safetensors")


def files_of_transformers(folder):
    return transformers.modeling_utils._get_resolved_checkpoint_files(folder, None, None, True, None, False)[0]


def version_in(folder):
    version = json.loads((folder / "config.json").read_text())["version"]
    for files in (Checkpoint(folder).files, files_of_transformers(folder), files_of_vllm(folder)):
        found = sorted((key, int(each)) for file in files for key, each in load_file(file).items())
        assert found == [(key, version) for key in KEYS]
    assert (folder / "notes/mine.txt").read_text() == "mine"
    return version


def old_folder(folder, shards):
    (folder / "notes").mkdir(parents=True)
    (folder / "notes/mine.txt").write_text("mine")
    write(folder, 1, shards)
    return folder


def before_each_step(patch, action):
    """The steps that `action` itself takes do not count."""
    is_busy = False

    def wrapped(function):
        def step(*arguments, **options):
            nonlocal is_busy
            if not is_busy:
                is_busy = True
                try:
                    action()
                finally:
                    is_busy = False
            return function(*arguments, **options)

        return step

    for name in STEPS:
        patch.setattr(os, name, wrapped(getattr(os, name)))


def states_during(action, folder):
    """Copies of the folder as a kill before each step would leave it."""
    copies = []

    def copy():
        copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}", symlinks=True))

    with pytest.MonkeyPatch.context() as patch:
        before_each_step(patch, copy)
        action()
    return [*map(Path, copies), folder]


def listing(folder):
    return {each.name: each.is_symlink() for each in folder.iterdir()}


@pytest.mark.parametrize(("old", "new"), [(1, 1), (1, 2), (2, 1), (2, 2), (3, 2)])
def test_a_kill_at_any_step(tmp_path, old, new):
    folder, clean = old_folder(tmp_path / "model", old), listing(old_folder(tmp_path / "clean", new))
    states = states_during(lambda: save(folder, 2, new), folder)
    versions = [version_in(state) for state in states]
    assert versions == sorted(versions) and min(versions.count(1), versions.count(2)) > 5 and listing(folder) == clean
    for state in states:  # the next save tidies up
        save(state, 3, new)
        assert version_in(state) == 3 and listing(state) == clean


@pytest.mark.parametrize("stays_full", [False, True])
@pytest.mark.parametrize(("old", "new"), [(1, 2), (2, 1)])
def test_a_full_disk_at_any_step(tmp_path, old, new, stays_full):
    for failing in itertools.count():
        folder, steps = old_folder(tmp_path / str(failing), old), itertools.count()
        before = listing(folder)

        def fail(steps=steps, failing=failing):
            if (step := next(steps)) == failing or (stays_full and step > failing):
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            before_each_step(patch, fail)
            try:
                save(folder, 2, new)
            except OSError:
                assert version_in(folder) == 2 or stays_full or listing(folder) == before
                continue
        assert version_in(folder) == 2
        if next(steps) <= failing:
            break
    assert failing > 15


def test_two_saves_take_turns(tmp_path):
    folder = old_folder(tmp_path, 2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda version: save(folder, version, 1 + version % 3), range(2, 14)))
    assert version_in(folder) > 1


def test_other_files_and_the_targets_of_links_stay(tmp_path):
    folder = old_folder(tmp_path / "model", 1)
    (folder / SINGLE).rename(tmp_path / "blob")
    (folder / SINGLE).symlink_to("../blob")
    (folder / "config.json").chmod(0o640)
    (folder / "hf_quant_config.json").write_text("{}")
    save_file({"mine": torch.ones(1)}, folder / "steering.safetensors")
    save(folder, 2, 1)
    assert version_in(folder) == 2 and load_file(tmp_path / "blob")["a"] == 1
    assert "mine" in load_file(folder / "steering.safetensors") and not (folder / "hf_quant_config.json").exists()
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("missing", ["link", "symlink"])
def test_without_links_only_a_save_over_a_model_is_refused(tmp_path, monkeypatch, missing):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, missing, unsupported)
    folder = old_folder(tmp_path, 1)
    (folder / SINGLE).unlink()
    save(folder, 2, 2)
    with pytest.raises(OSError, match="Save to another folder"):
        save(folder, 3, 1)
    assert version_in(folder) == 2


def test_a_real_model_over_its_float_source(tmp_path):
    folder, original = tmp_path / "model", tiny("llama")
    original.save_pretrained(folder, max_shard_size="150KB")
    model = fp4tune.quantize_model(type(original).from_pretrained(folder), "nvfp4")
    states = states_during(lambda: model.save_pretrained(folder), folder)
    is_new = ["quantization_config" in (state / "config.json").read_text() for state in states]
    switch = is_new.index(True)
    for state in (states[1], states[switch - 1]):
        assert torch.equal(type(original).from_pretrained(state)(IDS).logits, original(IDS).logits)
    for state in (states[switch], folder):
        assert torch.equal(fp4tune.load_model(state)(IDS).logits, model(IDS).logits)


def test_a_variant_does_not_take_the_config_of_other_weights(tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path / "floats")
    fp4tune.quantize_model(model, "nvfp4")
    with pytest.raises(ValueError, match=r"share config\.json"):
        model.save_pretrained(tmp_path / "floats", variant="small")
    assert "quantization_config" not in (tmp_path / "floats/config.json").read_text()
    for options in ({}, {"variant": "small", "max_shard_size": "20KB"}, {"variant": "small"}):
        model.save_pretrained(tmp_path / "both", **options)
    assert {each.name for each in (tmp_path / "both").glob("model*")} == {SINGLE, "model.small.safetensors"}
    assert torch.equal(fp4tune.load_model(tmp_path / "both", variant="small")(IDS).logits, model(IDS).logits)
