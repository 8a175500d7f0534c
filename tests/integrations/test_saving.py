"""quantize_model, and what save_pretrained writes afterwards."""

import copy
import json
import logging
import pickle

import pytest
import torch
from golden import DATA, read
from torch import nn

import fp4tune

transformers = pytest.importorskip("transformers")
from tiny_models import IDS, TEXT, tiny, write_checkpoint  # noqa: E402

GPT2 = {"n_embd": 64, "n_layer": 1, "n_head": 2}


def packed(model):
    return {name for name, each in model.named_modules() if isinstance(each, fp4tune.nn.Linear | fp4tune.nn.Experts)}


def with_values_of(original, model):
    """The float model, changed to hold the values of the 4-bit one."""
    for name in packed(model):
        old, new = original.get_submodule(name), model.get_submodule(name)
        if isinstance(new, fp4tune.nn.Linear):
            old.weight.copy_(new.weight.dequantize() if isinstance(old, nn.Linear) else new.weight.dequantize().T)
            continue
        gate_up = torch.stack([new.gate.dequantize(), new.up.dequantize()], 1 if old.is_concatenated else 2)
        for stack, values in ((old.gate_up_proj, gate_up.flatten(1, 2)), (old.down_proj, new.down.dequantize())):
            stack.copy_(values.mT if old.is_transposed else values)
    return original


def assert_same_logits(model, other, atol=2e-4):
    torch.testing.assert_close(model(IDS).logits, other(IDS).logits, rtol=0, atol=atol)


def saved_format(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"].get("format")


@pytest.mark.parametrize(
    ("kind", "changes", "format", "layout"),
    [
        ("qwen3_moe", {}, "nvfp4", "nvfp4-pack-quantized"),
        ("mixtral", {}, "int4", "pack-quantized"),
        ("deepseek_v3", {}, "mxfp4", "mxfp4-pack-quantized"),
        ("qwen3_5_moe", {}, "int4", "pack-quantized"),
        ("gemma3", {}, "nvfp4", "nvfp4-pack-quantized"),
        ("gpt_oss", {}, "mxfp4", "fp4tune"),
        ("gpt2", GPT2, "int4", "pack-quantized"),
    ],
)
def test_quantize_save_and_load_twice(tmp_path, kind, changes, format, layout):
    original = tiny(kind, **changes)
    model = fp4tune.quantize_model(copy.deepcopy(original), format, **{"group_size": 32} if format == "int4" else {})
    floats = [name for name, each in model.named_parameters() if each.dim() > 1 and "vis" not in name]
    assert not any(word in name for name in floats for word in ("proj.", "experts.", "c_attn") if "bias" not in name)
    assert not any("vis" in name for name in packed(model))
    assert_same_logits(model, with_values_of(original, model))
    for folder in (tmp_path / "first", tmp_path / "second"):
        state = model.state_dict()
        model.save_pretrained(folder)
        assert saved_format(folder) == layout and model.state_dict().keys() == state.keys()
        model = fp4tune.load_model(folder)
        assert model.state_dict().keys() == state.keys()
        assert all(torch.equal(each.float(), state[key].float()) for key, each in model.state_dict().items())
    assert read(folder / "model.safetensors")[0].keys() == read(tmp_path / "first/model.safetensors")[0].keys()


@pytest.mark.parametrize(
    ("kind", "writer"), [("mixtral", "int4"), ("gemma3", "int4"), ("qwen3_5_moe", "mxfp4"), ("gpt_oss", "openai")]
)
def test_a_loaded_model_is_saved_under_the_names_that_it_came_with(tmp_path, kind, writer):
    folder, _ = write_checkpoint(tmp_path, tiny(kind), writer)
    fp4tune.load_model(folder).save_pretrained(tmp_path / "again")
    before, after = (read(each / "model.safetensors")[0] for each in (folder, tmp_path / "again"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key], after[key]) for key in before)


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", "nvfp4", {}),
        ("llama", "mxfp4", {"ignore": ["k_proj"]}),
        ("gemma3", "int4", {"group_size": 32, "zero_points": True}),
        ("mixtral", "int4", {"group_size": 32}),
        ("mixtral", "int4", {}),
        ("qwen3_5_moe", "int4", {"group_size": 32}),
        ("deepseek_v3", "mxfp4", {}),
        ("gpt_oss", "mxfp4", {"ignore": ["self_attn"]}),
    ],
)
def test_transformers_reads_what_is_saved(tmp_path, kind, format, options):
    # Before 0.21, compressed-tensors makes room for unpacked zero points, and so refuses its own packed ones too.
    pytest.importorskip("compressed_tensors", minversion="0.21" if options.get("zero_points") else None)
    model = fp4tune.quantize_model(tiny(kind).bfloat16(), format, **options)
    model.save_pretrained(tmp_path)
    assert saved_format(tmp_path) != "fp4tune"
    theirs = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    logits, wanted = theirs(IDS).logits[0].float(), model(IDS).logits[0].float()
    assert ((logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.03


@pytest.mark.parametrize(
    ("width", "steps"),
    [
        (192, [{}]),  # only down has a short last group
        (64, [{}]),
        (128, [{"ignore": ["layers.0.mlp.experts"]}]),
        (128, [{"ignore": ["layers.0.mlp"]}, {"zero_points": True}]),
    ],
)
def test_unlike_experts_come_back_as_they_were_and_transformers_is_right_or_raises(tmp_path, width, steps):
    model = tiny("mixtral", hidden_size=128, intermediate_size=width, num_hidden_layers=2)
    for options in steps:
        fp4tune.quantize_model(model, "int4", **options)
    model.save_pretrained(tmp_path)
    loaded = fp4tune.load_model(tmp_path)
    assert packed(loaded) == packed(model)
    assert_same_logits(loaded, model)
    try:
        (theirs := type(model).from_pretrained(tmp_path))(IDS)
    except (RuntimeError, ValueError, ImportError):
        return
    for parameter in theirs.parameters():  # it computes experts in the 16 bits of their scales
        parameter.data = parameter.data.float() if parameter.is_floating_point() else parameter.data
    torch.testing.assert_close(theirs(IDS).logits, model(IDS).logits, rtol=0, atol=0.01)


def test_compressed_tensors_reads_nvfp4_experts_and_transformers_raises(tmp_path, caplog):
    library = pytest.importorskip("compressed_tensors")
    model = fp4tune.quantize_model(tiny("mixtral"), "nvfp4")
    model.save_pretrained(tmp_path)
    assert "global scales of NVFP4 experts" in caplog.text
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    scheme = library.quantization.QuantizationScheme.model_validate(settings["config_groups"]["group_0"])
    compressor = library.compressors.BaseCompressor.get_value_from_registry(settings["format"])
    tensors, experts = read(tmp_path / "model.safetensors")[0], model.model.layers[0].mlp.experts
    for name, stack in (("w1", experts.gate), ("w3", experts.up), ("w2", experts.down)):
        start = f"model.layers.0.block_sparse_moe.experts.3.{name}."
        parts = {key.removeprefix(start): each for key, each in tensors.items() if key.startswith(start)}
        values = compressor.decompress(parts, scheme)["weight"].float()
        torch.testing.assert_close(values, stack.dequantize()[3], rtol=0.02, atol=0)
    library.quantization.QuantizationConfig.model_validate(settings)
    with pytest.raises(RuntimeError, match="conversion"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("case", ["gpt2", "granitemoe", "gpt_oss"])
def test_transformers_refuses_what_it_would_misread(tmp_path, case):
    model = fp4tune.quantize_model(tiny(case, **{"gpt2": GPT2, "granitemoe": {"head_dim": 16}}.get(case, {})), "nvfp4")
    model.save_pretrained(tmp_path)
    assert (saved_format(tmp_path) == "fp4tune") == (case == "gpt_oss")  # vLLM serves the others
    with pytest.raises((ValueError, ImportError), match=r"fp4tune\.load_model|install compressed.tensors"):
        type(model).from_pretrained(tmp_path)
    assert_same_logits(fp4tune.load_model(tmp_path), model)


def test_a_variant_of_a_classifier_comes_back(tmp_path):
    kind = transformers.Qwen3ForSequenceClassification
    model = fp4tune.quantize_model(tiny("qwen3", kind, **TEXT), "nvfp4")
    model.save_pretrained(tmp_path, variant="small")
    loaded = fp4tune.load_model(tmp_path, variant="small")
    assert type(loaded) is kind and torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_a_folder_saved_by_the_first_release_loads():
    known, _ = read(DATA / "tiny_saved_v1_logits.safetensors")
    model = fp4tune.load_model(DATA / "tiny_saved_v1")
    torch.testing.assert_close(model(known["input_ids"]).logits, known["expected.logits"], rtol=0, atol=1e-5)
    assert model.state_dict().keys() - {"lm_head.weight"} == read(DATA / "tiny_saved_v1/model.safetensors")[0].keys()


def test_a_loaded_model_can_be_copied_pickled_and_cast():
    model = fp4tune.load_model(DATA / "tiny_saved_v1")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)).half().float()):
        assert_same_logits(other, model, atol=0.02)
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_layers_that_run_as_one_matrix_share_a_global_scale():
    layer = fp4tune.quantize_model(tiny("deepseek_v3"), "nvfp4").model.layers[0]
    attention, experts, shared = layer.self_attn, layer.mlp.experts, layer.mlp.shared_experts
    for a, b in [
        (attention.q_a_proj.weight, attention.kv_a_proj_with_mqa.weight),
        (shared.gate_proj.weight, shared.up_proj.weight),
        (experts.gate, experts.up),
    ]:
        assert torch.equal(a.state_dict()["global_scale"], b.state_dict()["global_scale"])


def test_towers_and_adapters_stay_and_the_log_says_what_was_done(caplog):
    model = tiny("gemma3")
    model.model.language_model.layers[0].lora_A = nn.ModuleDict({"default": nn.Linear(64, 16)})
    with caplog.at_level(logging.INFO, "fp4tune"):
        fp4tune.quantize_model(model, "int4", group_size=32)
    weights = [model.get_submodule(name).weight for name in packed(model)]
    before, after = sum(4 * each.shape.numel() for each in weights), sum(each.nbytes for each in weights)
    assert len(weights) == 7 and "7 linear layers" in caplog.text and "adapters and towers" in caplog.text
    assert f"from {before:,} bytes to {after:,}, which saves {before - after:,}" in caplog.text
    with pytest.raises(ValueError, match="Linear left"):
        fp4tune.quantize_model(model, "int4")
    assert packed(fp4tune.quantize_model(model.model.vision_tower, "int4"))


def test_experts_that_cannot_be_quantized_are_named(caplog):
    fp4tune.quantize_model(tiny("jetmoe", num_local_experts=2, kv_channels=16), "int4")
    assert "mlp.input_linear are not quantized" in caplog.text


def test_a_bad_stack_of_experts_leaves_the_model_whole():
    model = tiny("mixtral")
    model.model.layers[0].mlp.experts.down_proj[3, 0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"mlp\.experts: it holds NaN"):
        fp4tune.quantize_model(model, "nvfp4")
    assert not packed(model) and not hasattr(model.config, "quantization_config")


def as_first_release_quantized(model, format):
    """It took every plain `Linear` but the head and the routers, in towers too, and nothing else."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and name.rpartition(".")[2] not in ("lm_head", "gate", "router"):
            model.set_submodule(name, fp4tune.nn.Linear(fp4tune.quantize(module.weight, format), module.bias))
    return model


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("qwen3_moe", {}), ("qwen3_moe", {"hidden_act": "tanh"}), ("gpt_oss", {}), ("gpt2", GPT2), ("gemma3", {})],
)
def test_a_state_dict_of_the_first_release_loads(kind, changes):
    original = tiny(kind, **changes)
    old = as_first_release_quantized(copy.deepcopy(original), "int4")
    blank = copy.deepcopy(original)
    for parameter in blank.parameters():
        parameter.fill_(1)
    model = pickle.loads(pickle.dumps(fp4tune.quantize_model(blank, "int4")))
    state = old.state_dict()
    model.load_state_dict(state)
    assert list(state) == list(old.state_dict())
    assert_same_logits(model, fp4tune.quantize_model(original, "int4"))
    towers = [name for name in packed(old) if "vision" in name]
    assert bool(towers) == (kind == "gemma3")
    for name in towers:
        assert torch.equal(model.get_submodule(name).weight, old.get_submodule(name).weight.dequantize())
