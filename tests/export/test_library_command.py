"""`fp4tune export --format library`, short of building it."""

import shutil
import sys
from pathlib import Path

import fakes
import pytest
import torch
import toy
import toy_epilogue
from exports import run
from libraries import export_library, snapshot
from safetensors.torch import load_file, save_file

import fp4tune
from fp4tune import cli
from fp4tune.codegen import headers
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.db.store import Store
from fp4tune.export.text import c_string
from fp4tune.families import get_family
from fp4tune.families.linear.family import Epilogue
from fp4tune.runtime import devices
from fp4tune.runtime.choice import store_path

MODEL = Path(__file__).parents[1] / "data" / "tiny_ct_w4a16"
NAMES = ['a"b\\', "x??/", "*/ ${PATH};$<1:y> #", "tab\t1\x0c", "\xe9\u4e2d1", "%s\\0"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "device_count", lambda: 0)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "kernels"


def buckets(manifest):
    return {name: [kernel.get("tokens") for kernel in each["kernels"]] for name, each in manifest["functions"].items()}


@pytest.mark.parametrize("has_model", [True, False])
def test_the_manifest_tells_which_layers_have_act_order(folder, tmp_path, monkeypatch, has_model):
    pytest.importorskip("transformers")
    from tiny_models import gptq, tiny, write_checkpoint

    def pack(weight):  # only down has this k
        k = weight.shape[1]
        return gptq(weight, torch.arange(k).roll(5) if k == 192 else None)

    model = tiny("llama", intermediate_size=192)
    source, _ = write_checkpoint(tmp_path, model, "gptq", pack=pack)
    if not has_model:
        monkeypatch.setattr("fp4tune.integrations.transformers.planning._planned_model", lambda *_: None)
    layers = export_library(folder, source, "--arch", "sm_80", "--tokens", "1")["layers"]
    assert [name for name, each in layers.items() if each["act_order"]] == ["model.layers.0.mlp.down_proj"]
    assert len({each["call"] for each in layers.values()}) == 4
    table = [line for line in (folder / "src/manifest.cpp").read_text().splitlines() if "_proj" in line]
    assert [line.endswith(", 1},") for line in table] == [each["act_order"] for each in layers.values()]


def test_the_manifest_has_each_layer_of_the_loaded_model(folder, capsys):
    pytest.importorskip("transformers")
    manifest = export_library(folder, MODEL, "--gpu", "h100", "--tokens", "1-3,100")
    layers = {name.rpartition(".")[2]: tuple(each.values())[:-1] for name, each in manifest["layers"].items()}
    assert layers == {
        "q_proj": ("fp4_linear_256x128", 0, "weight", 0, 128),
        "k_proj": ("fp4_linear_256x128", 0, "weight", 128, 64),
        "v_proj": ("fp4_linear_256x128", 0, "weight", 192, 64),
        "o_proj": ("fp4_linear_128x128", 1, "weight", 0, 128),
        "gate_proj": ("fp4_swiglu_256x128", 2, "gate", 0, 256),
        "up_proj": ("fp4_swiglu_256x128", 2, "up", 0, 256),
        "down_proj": ("fp4_linear_128x256", 3, "weight", 0, 128),
    }
    assert list(buckets(manifest).values()) == [[1, 2, 4, 128]] * 4
    assert capsys.readouterr().out.splitlines()[1].split() == ["fp4_linear_256x128", "3", "4", "0"]
    codes = {name for name in fp4tune.load_model(MODEL, device="cpu").state_dict() if name.endswith("codes")}
    assert codes == {f"{name}.weight.codes" for name in manifest["layers"]}

    manifest = export_library(folder, MODEL, "--arch", "sm_80", "--tokens", "1", "--dtype", "fp16", "--prefix", "draft")
    assert {each["variant"]["dtype"] for each in manifest["functions"].values()} == {"float16"}
    assert not list(folder.rglob("fp4_*")) and (folder / "include/draft_kernels.h").exists()


def test_layer_names_stay_text(folder, tmp_path):
    stored, prefix = load_file(MODEL / "model.safetensors"), "model.layers.0.self_attn.o_proj"
    one = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    shutil.copy(MODEL / "config.json", ".")
    save_file({name + part: tensor.clone() for name in NAMES for part, tensor in one.items()}, "odd.safetensors")
    manifest = export_library(folder, "odd.safetensors", "--gpu", "h100", "--tokens", "1")
    assert sorted(manifest["layers"]) == sorted(NAMES)
    holders = [path.name for path in folder.rglob("*") if path.is_file() and "PATH};" in path.read_text()]
    assert sorted(holders) == ["manifest.cpp", "manifest.json"]
    assert all(f"{{{c_string(name)}, " in (folder / "src/manifest.cpp").read_text() for name in NAMES)
    calls = "".join(f"puts({c_string(name)});" for name in NAMES)
    run(["g++", "-xc", "-std=c99", "-", "-o", "names"], input=f"#include <stdio.h>\nint main(void) {{{calls}}}")
    assert run(["./names"], encoding="utf-8").stdout == "".join(f"{name}\n" for name in NAMES)


def test_shapes_that_differ_only_in_tokens_are_one_function(folder):
    shapes = ["linear 1x256x128", "linear 20x256x128", "linear 1x256x128 weights=int4", "linear 1x256x128 dtype=fp16"]
    shapes += ["swiglu 1x64x64", "moe-shared 1x128x128x4x2", "128x256"]
    manifest = export_library(folder, "--gpu", "h100", "--tokens", "1,8", shapes=shapes)
    assert buckets(manifest) == {
        "fp4_linear_256x128_weights_nvfp4_dtype_bfloat16": [1, 8, 32],
        "fp4_linear_256x128_weights_int4_dtype_bfloat16": [1, 8],
        "fp4_linear_256x128_weights_nvfp4_dtype_float16": [1, 8],
        "fp4_swiglu_64x64": [1, 8],
        "fp4_moe_shared_128x128x4x2": [1],
        "fp4_nvfp4_gemv_128x256x1": [None],
    }
    written = (path for path in folder.rglob("*") if path.suffix in (".h", ".c", ".cpp", ".cu"))
    assert not [line for path in written for line in path.read_text().splitlines() if len(line) > 150]


def test_each_bucket_gets_the_config_that_the_dispatcher_would_choose(folder):
    family = get_family("linear")
    problem = family.problem("16x256x1024")
    config = family.default(problem, fakes.GPU) | {"overlap": 0, "split": 2}
    with Store(store_path()) as store:
        store.put_winner(fakes.winner(problem, config))
    manifest = export_library(folder, "--tokens", "1,16,2048", shapes=["linear 1x256x1024"])  # the store names the GPU
    (function,) = manifest["functions"].values()
    for kernel in function["kernels"]:
        explained = fp4tune.explain("linear", (kernel["tokens"], 256, 1024), gpu=fakes.GPU.name)
        assert (kernel["config"], kernel["source"]) == (explained.config, explained.source)
    assert function["kernels"][1]["config"] == config and manifest["gpu"] == fakes.GPU.name


def test_a_bucket_is_the_dispatchers_short_source_and_the_headers_are_the_packages(folder):
    manifest = export_library(folder, "--gpu", "h100", "--tokens", "1,256", shapes=["linear 1x256x512 weights=int4"])
    ((name, function),) = manifest["functions"].items()
    target, needed = Target(manifest["gpu"], manifest["arch"], manifest["sms"]), set()
    for kernel in function["kernels"]:
        problem = get_family("linear").problem((kernel["tokens"], 256, 512), weights="int4")
        source, text = (
            render(problem, target, kernel["config"]),
            (folder / f"src/{name}/m{kernel['tokens']}.cu").read_text(),
        )
        assert source.main in text and "INLINE" not in text
        needed |= set(source.headers)
    common = folder / "src/common"
    assert {path.relative_to(common).as_posix() for path in common.rglob("*.*")} == needed
    assert all((common / each).read_text() == (headers.FOLDER / each).read_text() for each in needed)


def test_two_different_headers_with_one_name_are_refused(folder, tmp_path, monkeypatch, capsys):
    family = toy_epilogue.registered(tmp_path, monkeypatch)
    (other := tmp_path / "other" / "residual.cuh").parent.mkdir()
    other.write_text(toy_epilogue.FUNCTOR.replace("product.plus(", "product.plus(2 * "))
    monkeypatch.setattr(get_family("linear"), "epilogue", Epilogue("AddResidual", str(other)))
    (tmp_path / "shapes.txt").write_text(f"{family.name} 1x24x160\nlinear 1x24x160")
    assert (
        cli.run(["export", "shapes.txt", "--format", "library", "--arch", "90", "--tokens", "1", "-o", "kernels"]) == 2
    )
    assert "two different headers are called residual.cuh" in capsys.readouterr().err and not folder.exists()


def test_a_family_whose_template_has_host_code_is_refused(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "toy.cu.j2").write_text('%% extends "export/standalone.cu.j2"\n%% block host\nint f();\n%% endblock\n')
    line = "export --family toy --shape 64 --format library --arch 90 -o kernels"
    with toy.registered():
        monkeypatch.setattr(get_family("toy"), "export_folder", str(tmp_path))
        assert cli.run(line.split()) == 2
    assert "has the block host" in capsys.readouterr().err and not folder.exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--shape 128x256", "name one with -o"),
        ("--shape 128x256 -o -", "name one with -o"),
        ("-o kernels", "nothing to export"),
        ("--shape 128x256 -o notes.txt", "notes.txt is not a folder"),
        ("--shape 128x256 -o notes.txt/kernels", "notes.txt is not a folder"),
        ("--shape 128x256 -o .", "CMakeLists.txt is not a file that fp4tune wrote"),
        ("--shape 128x256 -o kernels --prefix my-model", "bad prefix"),
        ("--shape 128x256 -o kernels --prefix 8b", "bad prefix"),
        ("--shape 128x256 -o kernels --tokens 0-4", "bad token counts"),
        ("--shape 128x256 -o kernels --tp 2", "divides a model's layers"),
        ("--shape 1x4096x4096 --family linear -o kernels --tokens 1-999999999", "too large"),
        ("--shapes many.txt -o kernels", "the limit is 5000"),
        ("--shapes absent.txt -o kernels", "absent.txt: No such file"),
        ("model --shape 128x256 -o kernels", "not both"),
        ("model -o kernels --weights int4", "the checkpoint decides --weights"),
        ("./absent -o kernels", "absent"),
        ("model -o kernels --format cu", "only with --format library"),
        ("--shape 128x256 --tokens 4 --format cu", "--tokens goes only with --format library"),
        ("--format cu", "no shape"),
        ("--shape 128x256 --format lib", "cu, gpumode, library"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, capsys, line, cause):
    for name in ("notes.txt", "CMakeLists.txt"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "many.txt").write_text("".join(f"linear 1x{n}x128\n" for n in range(1, 400)))
    before = snapshot(tmp_path)
    line += "" if "--format" in line else " --format library"
    assert cli.run(f"export --gpu h100 {line}".split()) in (1, 2)
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ") and cause in last and snapshot(tmp_path) == before


def test_exporting_shapes_is_repeatable_and_does_not_import_torch(folder, tmp_path):
    shapes = ["linear 1x256x128", "moe 1x64x128x4x2 weights=int4"]
    export_library(folder, "--gpu", "h100", "--tokens", "1,16,256", shapes=shapes)
    before = {path: state for path, state in snapshot(folder).items() if path.name != "fp4tune.sha256"}
    line = "export kernels.txt --format library --gpu h100 --tokens 1,16,256 -o kernels"
    script = f"import sys; from fp4tune import cli; sys.exit(cli.run({line.split()}) or 'torch' in sys.modules)"
    run([sys.executable, "-c", f"import sys; sys.path.insert(0, {str(Path(fp4tune.__file__).parents[1])!r}); {script}"])
    assert before.items() <= snapshot(folder).items()
