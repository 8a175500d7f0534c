"""Saving keeps what it was given and what the model did not load, and leaves other objects alone."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from golden import read
from safetensors import safe_open
from safetensors.torch import save_file

import fp4tune

transformers = pytest.importorskip("transformers")
from tiny_models import IDS, tiny, write_checkpoint  # noqa: E402

SECOND = "model.layers.61."  # DeepSeek's multi-token prediction layer


def assert_loads_as(folder, model, **options):
    torch.testing.assert_close(fp4tune.load_model(folder, **options)(IDS).logits, model(IDS).logits, rtol=0, atol=2e-4)


def tensors_in(folder):
    return read(folder / "model.safetensors")[0]


def add_second_layer(folder):
    tensors = tensors_in(folder)
    added = {key.replace("model.layers.0.", SECOND): each.clone() for key, each in tensors.items() if ".0." in key}
    added[f"{SECOND}eh_proj.weight"] = torch.randn(64, 128)
    save_file(tensors | added, folder / "model.safetensors", {"format": "pt"})
    return added


@pytest.mark.parametrize(("kind", "changes"), [("qwen2", {}), ("gpt_oss", {}), ("mixtral", {"hidden_act": "tanh"})])
def test_the_given_state_dict_is_saved(tmp_path, kind, changes):
    model, other = tiny(kind, **changes), tiny(kind, **changes)
    for parameter in other.parameters():
        parameter.mul_(-1.5)
    model, other = fp4tune.quantize_model(model, "nvfp4"), fp4tune.quantize_model(other, "nvfp4")
    before, state = model(IDS).logits, other.state_dict()
    model.save_pretrained(tmp_path, True, state)
    assert_loads_as(tmp_path, other)
    assert torch.equal(model(IDS).logits, before) and state.keys() == other.state_dict().keys()


def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    floats, model = tiny("llama"), fp4tune.quantize_model(tiny("llama"), "nvfp4")
    for saved, options, reason in [
        (model, {"state_dict": floats.state_dict()}, r"lacks .*q_proj\.weight\.codes"),
        (floats, {"state_dict": model.state_dict()}, "the model has none"),
        (model, {"distributed_checkpoint": True}, "distributed_checkpoint"),
    ]:
        with pytest.raises(ValueError, match=reason):
            saved.save_pretrained(tmp_path, **options)
    model.save_pretrained(tmp_path, is_main_process=False)
    assert not list(tmp_path.iterdir())


def test_the_models_own_names_are_saved_on_request(tmp_path):
    model = fp4tune.quantize_model(tiny("mixtral"), "int4")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.gate.weight" in tensors_in(tmp_path)
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("how", ["by hand", "a part"])
def test_a_model_that_quantize_model_was_not_given_saves_as_any_other(tmp_path, how):
    pytest.importorskip("compressed_tensors")
    model = tiny("llama")
    mlp = model.model.layers[0].mlp
    if how == "a part":
        fp4tune.quantize_model(mlp, "int4", group_size=32)
    else:
        mlp.down_proj = fp4tune.nn.Linear(fp4tune.quantize(mlp.down_proj.weight, "int4", group_size=32))
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert_loads_as(tmp_path, model)
    theirs = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(theirs(IDS).logits, model(IDS).logits, rtol=0, atol=0.01)


@pytest.mark.parametrize("writer", ["int4", "nvfp4"])
def test_a_layer_that_the_model_does_not_load_is_saved_again(tmp_path, writer):
    folder, reference = write_checkpoint(tmp_path, tiny("deepseek_v3"), writer)
    added, wanted = add_second_layer(folder), fp4tune.read_weights(folder)
    model = copy.deepcopy(fp4tune.load_model(folder))
    shutil.rmtree(folder)
    model.save_pretrained(folder)
    found, saved = fp4tune.read_weights(folder), tensors_in(folder)
    assert found.keys() == wanted.keys() and any(name.startswith(SECOND) for name in found)
    assert all(torch.equal(found[name].dequantize(), wanted[name].dequantize()) for name in wanted)
    assert all(torch.equal(saved[key], added[key]) for key in added if key.rpartition(".")[0] not in wanted)
    assert f"{SECOND}eh_proj" in model.config.quantization_config["ignore"]
    assert_loads_as(folder, reference)


def test_so_is_that_of_a_float_model_that_is_saved_over_its_source(tmp_path):
    (original := tiny("deepseek_v3")).save_pretrained(tmp_path)
    added = add_second_layer(tmp_path)
    model = fp4tune.quantize_model(type(original).from_pretrained(tmp_path), "int4", group_size=32)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        saved = tensors_in(tmp_path)
        assert all(torch.equal(saved[key], added[key]) for key in added if key.startswith(SECOND))
    assert_loads_as(tmp_path, model)


def test_an_accepted_setting_is_saved_again(tmp_path):
    folder, reference = write_checkpoint(tmp_path, tiny("llama"), "gptq")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["online_rotations"] = {"r4": True}
    (folder / "config.json").write_text(json.dumps(config))
    fp4tune.load_model(folder, ignore_settings=["online_rotations"]).save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["online_rotations"] == {"r4": True}
    with pytest.raises(ValueError, match="online_rotations"):
        fp4tune.load_model(folder)
    assert_loads_as(folder, reference, ignore_settings=["online_rotations"])


def test_what_a_model_shares_with_another_is_not_changed(tmp_path):
    other = tiny("mixtral", hidden_act="tanh")  # whose experts run one by one
    model, config, wanted = type(other)(other.config), other.config.to_dict(), other(IDS).logits
    mine, theirs = model.model.layers[0], other.model.layers[0]
    mine.mlp.experts, mine.self_attn.o_proj = theirs.mlp.experts, theirs.self_attn.o_proj
    mine.self_attn.q_proj.weight = theirs.self_attn.q_proj.weight
    fp4tune.quantize_model(model, "int4").save_pretrained(tmp_path / "packed")
    assert other.config.to_dict() == config and torch.equal(other(IDS).logits, wanted)
    other.save_pretrained(tmp_path / "floats")
    assert torch.equal(type(other).from_pretrained(tmp_path / "floats")(IDS).logits, wanted)


def test_saving_the_config_again_changes_nothing(tmp_path):
    model = fp4tune.quantize_model(tiny("gemma3"), "nvfp4")
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    model.config.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == settings
    assert model.model.language_model.config is model.config.text_config


def test_scales_of_activations_and_the_cache_outlive_saves_over_their_checkpoint(tmp_path):
    folder, _ = write_checkpoint(tmp_path, tiny("llama"), "nvfp4")
    scales = {f"model.layers.0.self_attn.k_proj.{part}": torch.rand(()) for part in ("input_scale", "k_scale")}
    save_file(tensors_in(folder) | scales, folder / "model.safetensors", {"format": "pt"})
    for _ in range(2):
        (model := fp4tune.load_model(folder)).save_pretrained(folder)
        with safe_open(folder / "calibration.tensors", "pt") as file:
            torch.testing.assert_close({key: file.get_tensor(key) for key in file.keys()}, scales)  # noqa: SIM118
            assert json.loads(file.metadata()["quantization_config"])["quant_algo"] == "NVFP4"
        assert_loads_as(folder, model)
    fp4tune.quantize_model(tiny("llama"), "int4").save_pretrained(folder)
    assert not (folder / "calibration.tensors").exists()
