"""What exports with compute=fp8 have beyond the others: the range that they pack, their notes, and mixed libraries."""

import ctypes
import itertools
import re

import fakes
import host_exports
import pytest
import torch
from backends import target_for
from exports import default_of
from libraries import export_library
from test_export_packing import GUARD, pack, states

from fp4tune.db.store import Store
from fp4tune.export.single_file import export
from fp4tune.families import get_family
from fp4tune.families.packed import layout_of
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime import devices
from fp4tune.runtime.choice import store_path

ARCH, LINEAR = "sm_90a", get_family("linear")
PROBLEMS = [
    LINEAR.problem("64x9x160", compute="fp8", weights="nvfp4"),
    LINEAR.problem("64x9x160", compute="fp8", weights="mxfp4"),
    LINEAR.problem("64x9x168", compute="fp8", weights="int4", group_size=32, zero_points="yes", scale_dtype="fp16"),
    LINEAR.problem("64x9x168", compute="fp8", weights="int4", group_size=64, scale_dtype="fp32"),
    LINEAR.problem("64x9x168", compute="fp8", weights="int4"),
]


@pytest.fixture(scope="module")
def library():
    return ctypes.CDLL(host_exports.library(*((p, ARCH, default_of(p, target_for(ARCH))) for p in PROBLEMS)))


def states_near_the_limit(layout):
    """The last group's scale takes sizes on both sides of the limit. It is all zeros, or has one other weight."""
    state = next(states(layout))
    if layout.format == "int4":
        usual, lasts = 1.5, [0, -(2.0**-11), 0.999 * 2.0**-11, 2.0**-24, 2047.0, 4096.0, torch.inf, torch.nan]
        zeros = 17 * int(state["zero_points"][-1, -1]) if layout.zero_points else 0x88
    else:
        usual, lasts, zeros = 120, [0, 1, 0x0F, 0x10, 105, 106], 0x88
        lasts += [0x80, 0x8F, 0x90] if layout.format == "nvfp4" else [134, 135]
    for last, change in itertools.product(lasts, (0, 0x10)):
        codes, scales = state["codes"].clone(), state["scales"].clone()
        numbers = scales if layout.format == "int4" else scales.view(torch.uint8)
        numbers.fill_(usual)[-1, -1] = last
        codes[-1, (layout.groups - 1) * layout.group_size // 2 :] = zeros
        codes[-1, -1] ^= change
        yield state | {"codes": codes, "scales": scales}


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_packing_takes_exactly_the_weights_that_the_dispatcher_gives_to_fp8(problem, library):
    layout, verdicts = layout_of(problem), set()
    for state in (*states(layout), *states_near_the_limit(layout)):
        try:
            weight = QuantizedWeight.from_state_dict(state)
        except ValueError:  # no kernel has the range
            weight = None
        fits, (status, packed) = bool(weight and weight._fp8_text), pack(library, problem, state, ARCH)
        assert status == (0 if fits else 1)
        assert torch.equal(packed, weight._data) if fits else (packed == GUARD).all()
        verdicts.add(fits)
    assert verdicts == ({True} if layout.group_size == 128 else {True, False})


def test_the_banner_says_what_is_rounded():
    def words(problem):
        text = export(problem, target := target_for(ARCH), default_of(problem, target), provenance="")
        return " ".join(text.partition("\n\n")[0].replace("//", "").split())

    assert ["rounds each scaled weight" in words(each) for each in PROBLEMS] == [True, False, True, True, False]
    assert all("rounds x to E4M3" in words(each) and "compute =" not in words(each.exact) for each in PROBLEMS)
    assert "hidden activations to E4M3" in words(get_family("moe").problem("64x32x32x2x1", compute="fp8"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "device_count", lambda: 0)
    return tmp_path / "kernels"


def fp8_buckets(manifest):
    return {
        name: [kernel["tokens"] for kernel in each["kernels"] if kernel["config"]["kernel"] == "fp8"]
        for name, each in manifest["functions"].items()
    }


def test_a_function_has_fp8_kernels_where_they_are_faster_and_checks_each_kind_by_its_own_reference(folder):
    with Store(store_path()) as store:
        for tokens, us in ((64, 11.0), (128, 9.0), (256, 11.0), (512, 9.0)):
            problem = LINEAR.problem((tokens, 64, 128), compute="fp8")
            store.put_winner(fakes.winner(problem, us=us))
            store.put_winner(fakes.winner(problem.exact, us=10.0))
    options = ("--gpu", "x100", "--tokens", "64-128,256,512")
    manifest = export_library(folder, *options, "--compute", "fp8", shapes=["linear 16x64x128"])
    assert fp8_buckets(manifest) == {"fp4_linear_64x128": [128, 512]}
    checks = [path.read_text() for path in folder.glob("tests/*.cpp")]
    assert {"round_token" in text: re.search(r"TOKEN_COUNTS\[] = {\s*(.*)}", text)[1] for text in checks} == {
        False: "1, 16, 17, 64, 129, 256",
        True: "65, 128, 257, 512, 577",  # the second round of the last has an FP8 kernel too
    }
    assert all("random_above" in text for text in checks)  # or packing would refuse their weights
    assert "too small for FP8" in (folder / "src/fp4_linear_64x128/launch.cpp").read_text()
    assert export_library(folder, *options, shapes=["linear 16x64x128 compute=fp8"]) == manifest

    export_library(folder, *options, shapes=["linear 16x64x128"])
    texts = [path.read_text() for path in folder.rglob("*") if path.is_file() and "common" not in path.parts]
    assert not any(re.search(r'FP8|"compute"|compute =', text) for text in texts)


def test_a_card_without_fp8_gets_exact_kernels_and_a_note(folder, capsys):
    manifest = export_library(folder, "--gpu", "a100", "--tokens", "256", shapes=["linear 1x64x128 compute=fp8"])
    assert fp8_buckets(manifest) == {"fp4_linear_64x128": []} and "sm_80 has no FP8 wgmma" in capsys.readouterr().err


@pytest.mark.parametrize("with_weights", [False, True])
def test_a_models_matrix_that_does_not_fit_fp8_stays_exact(folder, tmp_path, capsys, with_weights):
    tiny_models = pytest.importorskip("tiny_models")
    model = tiny_models.tiny("llama", num_hidden_layers=2, intermediate_size=192)
    model.model.layers[1].mlp.down_proj.weight[3] *= 2**-16
    source, _ = tiny_models.write_checkpoint(tmp_path, model, "mxfp4")
    options = ["--gpu", "h100", "--tokens", "1,256", "--compute", "fp8", "--config", "kernel=fp8"]
    manifest = export_library(folder, source, *options, *["--with-weights"] * with_weights)
    buckets = {name: fp8_buckets(manifest)[layer["function"]] for name, layer in manifest["layers"].items()}
    assert buckets.pop(unfit := "model.layers.1.mlp.down_proj") == [] and list(buckets.values()) == [[256]] * 13
    assert f"more than FP8 can hold: {unfit}\n" in capsys.readouterr().err
    assert (folder / "weights.bin").exists() == with_weights
    if with_weights:  # the library takes only a file with this index, so never another checkpoint's unfit weights
        index = re.findall(rb'"(model\S*)" \w+ \d+x\d+ .*?( fp8)?\n', (folder / "weights.bin").read_bytes())
        assert [name.decode() for name, mark in index if not mark] == [unfit] and len(index) == 10
