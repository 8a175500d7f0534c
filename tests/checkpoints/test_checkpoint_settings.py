"""Every key of a config or header is used, harmless or refused, and damaged tensors are named."""

import json
import re

import pytest
import torch
from golden import DATA, LAYER, edited_layer, edited_model, expected, golden, read, shard
from safetensors.torch import save_file

import fp4tune
from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.plan import audit_config


def values(path, **options):
    return fp4tune.read_weights(path, **options)[LAYER].dequantize()


def with_header(folder, name, **header):
    tensors, metadata = read(golden(name))
    save_file(tensors, path := folder / "layer.safetensors", metadata | header)
    return path


def transforms(*locations):
    places = [{"targets": ["Linear"], "location": each, "inverse": False} for each in locations]
    return {"config_groups": {"R": {"type": "hadamard", "apply": places}}}


def filled(value):
    return lambda tensor: torch.full_like(tensor, value)


def test_what_the_real_writers_wrote_gets_no_warning(caplog):
    unread = ("act_", "swizzle_", "torchao_int4")
    sources = [path for path in DATA.glob("*_a.safetensors") if not path.name.startswith(unread)]
    for path in (*sources, *(each.parent for each in DATA.glob("tiny_*/config.json"))):
        assert fp4tune.read_weights(path)
    assert len(sources) > 10 and not caplog.text


@pytest.mark.parametrize(
    ("name", "edits", "key"),
    [
        ("gptq_v1_sym", {"novelty": True}, "novelty"),
        ("gptq_v1_sym", {"dynamic": {".*": {"novelty": 1}, "a": {"novelty": 2}}}, "dynamic.*.novelty"),
        ("awq_gemm", {"novelty": {"a": 1}}, "novelty"),
        ("ct_int4_sym", {"weights": {"novelty": "on"}}, "config_groups.*.weights.novelty"),
        ("ct_nvfp4", {"sparsity_config": {"novelty": 1}}, "sparsity_config.novelty"),
        ("modelopt_nvfp4", {"quantized_layers": {"a": {"novelty": 1}}}, "quantized_layers.*.novelty"),
        ("torchao_nvfp4_plain", {"novelty": [0]}, "novelty"),
        ("ct_mxfp4", {"quant_algo": "NVFP4"}, "quant_algo"),  # another library's key
    ],
)
def test_an_unknown_key_is_refused_unless_it_is_named(tmp_path, caplog, name, edits, key):
    path = edited_layer(tmp_path, name, **edits)
    for ignored in (None, ["other"], [key[1:]]):
        with pytest.raises(ValueError, match=re.escape(f"does not know {key} in its quantization config")):
            values(path, ignore_settings=ignored)
    for ignored in ([key], [key.split(".")[-1]], key):
        torch.testing.assert_close(values(path, ignore_settings=ignored), expected(name))
    assert not caplog.text


@pytest.mark.parametrize("empty", [False, None, 0, "", [], {}])
def test_an_unknown_key_that_is_false_or_empty_passes(tmp_path, caplog, empty):
    path = edited_layer(tmp_path, "ct_int4_sym", novelty=empty, weights={"novelty": empty})
    assert torch.equal(values(path), values(with_header(tmp_path, "ct_int4_sym", novelty=json.dumps(empty).strip('"'))))
    assert not caplog.text


def test_settings_beside_a_file_count_although_its_header_has_some(tmp_path):
    path = edited_layer(tmp_path, "gptq_v1_sym")
    (tmp_path / "quantize_config.json").write_text('{"rotation": "hadamard"}')
    with pytest.raises(ValueError, match="rotates"):
        values(path)


def test_transformers_own_config_classes_pass():
    transformers = pytest.importorskip("transformers")
    configs = transformers.GPTQConfig(4, dataset="c4"), transformers.AwqConfig(), transformers.AutoRoundConfig()
    for config in (*configs, transformers.Mxfp4Config(["lm_head"])):
        audit_config(Checkpoint.of({}, config.to_dict()))
        with pytest.raises(ValueError, match="novelty"):
            audit_config(Checkpoint.of({}, config.to_dict() | {"novelty": 1}))


def test_a_setting_that_is_known_to_change_the_result_cannot_be_ignored(tmp_path):
    path = edited_layer(tmp_path, "gptq_v1_sym", rotation="hadamard")
    with pytest.raises(ValueError, match="rotates"):
        values(path, ignore_settings=["rotation"])
    with pytest.raises(TypeError, match="ignore_settings must be a list"):
        values(path, ignore_settings=True)


def test_unknown_keys_of_headers_and_side_files_are_refused(tmp_path):
    described = json.loads(read(golden("torchao_nvfp4_plain"))[1][f"{LAYER}.weight"])
    described["_data"]["inner"] = True
    path = with_header(tmp_path, "torchao_nvfp4_plain", outer="1", **{f"{LAYER}.weight": json.dumps(described)})
    for ignored, refused in (("inner", "outer in its header"), ("outer", "_data.inner in its torchao metadata")):
        with pytest.raises(ValueError, match=refused):
            values(path, ignore_settings=[ignored])
    torch.testing.assert_close(values(path, ignore_settings=["inner", "outer"]), expected("torchao_nvfp4_plain"))
    side = edited_model(tmp_path, "tiny_modelopt_nvfp4") / "hf_quant_config.json"
    side.write_text(json.dumps(json.loads(side.read_text()) | {"beside": 1}))
    for read_all in (fp4tune.read_weights, fp4tune.read_experts):
        with pytest.raises(ValueError, match=r"ignore_settings=\['beside'\]"):
            read_all(side.parent)
    assert len(fp4tune.read_weights(side.parent, ignore_settings=["beside"])) == 7
    with pytest.raises(ValueError, match="no 4-bit experts"):
        fp4tune.read_experts(side.parent, ignore_settings=["beside"])


@pytest.mark.parametrize(
    ("name", "edits", "reason"),
    [
        ("gptq_v1_sym", {"rotation": "hadamard"}, "rotation .* rotates"),
        ("gptq_v1_sym", {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "adapter .* low-rank"),
        ("gptq_v1_sym", {"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, "rotation_config"),
        ("gptq_v1_sym", {"quant_method": "auto-round", "packing_format": "auto_round:marlin"}, "packing_format"),
        ("gptq_v2_asym", {"quant_method": "auto-round"}, "no packing_format"),
        ("gptq_v1_sym", {"quant_method": "auto-round", "data_type": "nv_fp"}, "data_type"),
        ("ct_int4_sym", {"transform_config": transforms("weight_input", "input")}, "transform_config.* is input"),
        ("ct_int4_sym", {"transform_config": transforms("k_cache")}, "k_cache"),
        ("ct_int4_sym", {"transform_config": {"transform_groups": {"R": {}}}}, "does not say where"),
        ("ct_int4_sym", {"parts": {"bitmask": torch.ones(64, 32, dtype=torch.uint8)}}, "bitmask"),
        ("ct_int4_sym", {"moe_sparsity_config": {"method": "novice"}}, "novice"),
        ("modelopt_nvfp4", {"quant_method": "bitsandbytes", "parts": {"weight_scale": None}}, "is bitsandbytes"),
        ("ct_nvfp4", {"sparsity_config": "2:4"}, "sparsity_config .* malformed"),
        ("ct_nvfp4", {"weights": {"sub_block_structure": [1, 4]}}, "sub_block_structure"),
        ("ct_nvfp4", {"parts": {"weight_zero_point": torch.ones(64, 16)}}, "no zero points"),
        ("modelopt_nvfp4", {"has_zero_point": True}, "has_zero_point"),
        ("awq_gemm", {"pack_method": "other"}, "pack_method"),
        ("awq_gemm", {"pack_method": "reorder", "zero_point": False}, "qzeros are not 0"),
        ("awq_gemm", {"pack_method": "reorder", "parts": {"qzeros": lambda z: z ^ -0x77777778}}, "qzeros look signed"),
        ("awq_gemm", {"zero_point": False, "parts": {"qzeros": None}}, "qzeros is missing"),
        ("gptq_v1_asym_actorder", {"parts": {"g_idx": torch.zeros(0).int()}}, "g_idx is missing or empty"),
        ("gptq_v1_sym", {"parts": {"qweight": torch.zeros(0, 64).int()}}, "qweight is missing or empty"),
        ("ct_int4_sym", {"parts": {"weight_shape": torch.tensor([64, 250])}}, "k is 250"),
    ],
)
def test_a_setting_that_changes_the_result_is_refused(tmp_path, name, edits, reason):
    with pytest.raises(ValueError, match=f"cannot read {LAYER} of .*{reason}"):
        values(edited_layer(tmp_path, name, **edits))


def listing(**entry):
    return {"_quantization_metadata": json.dumps({"layers": {LAYER: {"format": "nvfp4", **entry}}})}


@pytest.mark.parametrize(
    ("name", "header", "reason"),
    [
        ("modelopt_nvfp4", listing(convrot=True), "convrot in its _quantization_metadata"),
        ("gptq_v1_sym", {"gptq_is_marlin_format": "True"}, "gptq_is_marlin_format in its header"),
    ],
)
def test_a_header_that_changes_the_result_is_refused(tmp_path, name, header, reason):
    with pytest.raises(ValueError, match=reason):
        values(with_header(tmp_path, name, **header))


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "gptq_v1_sym"])
def test_a_file_for_comfyui_is_read_if_it_cannot_be_swizzled(tmp_path, name):
    assert torch.equal(values(with_header(tmp_path, name, **listing())), values(golden(name)))


@pytest.mark.parametrize("nibble_order", ["low_first", "high_first"])
@pytest.mark.parametrize("scale_layout", ["linear", "swizzled"])
def test_a_file_for_comfyui_is_read_only_as_the_caller_says(tmp_path, scale_layout, nibble_order):
    weight = fp4tune.quantize(torch.randn(256, 128, generator=torch.Generator().manual_seed(0)), "nvfp4")
    state = weight.state_dict()
    codes, scales = state["codes"], state["scales"]
    if scale_layout == "swizzled":  # tiles of 128 by 4, in which rows 32 apart are neighbours
        scales = scales.view(2, 4, 32, 2, 4).permute(0, 3, 2, 1, 4).reshape(256, 8)
    if nibble_order == "high_first":
        codes = codes % 16 * 16 + codes // 16
    parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": state["global_scale"]}
    save_file({f"{LAYER}.{part}": each for part, each in parts.items()}, path := tmp_path / "a.safetensors", listing())
    for config in (None, {"scale_layout": scale_layout}, {"nibble_order": nibble_order}):
        with pytest.raises(ValueError, match="_quantization_metadata in its header"):
            fp4tune.read_weights(path, config)
    weights = fp4tune.read_weights(path, {"scale_layout": scale_layout, "nibble_order": nibble_order})
    assert torch.equal(weights[LAYER].dequantize(), weight.dequantize())


AUTO_ROUND = {"quant_method": "auto-round", "data_type": "int", "iters": 200, "autoround_version": "0.16.1"}
EMPTY = torch.zeros(0, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("gptq_v1_sym", AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
        ("gptq_v1_sym", AUTO_ROUND),
        ("gptq_v2_asym", AUTO_ROUND | {"packing_format": "auto_round"}),
        ("awq_gemm", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        ("gptq_v1_sym", AUTO_ROUND | {"bits": 8, "extra_config": {LAYER: {"bits": 4}, "mlp": {"bits": 2}}}),
        ("gptq_v1_sym", AUTO_ROUND | {"group_size": 32, "extra_config": {".*down.*": {"group_size": 128}}}),
        ("awq_gemm", {"provider": "auto-round", "zero_point": False, "sym": True}),
        ("awq_gemm", {"pack_method": "reorder"}),
        (
            "awq_gemm",
            {"pack_method": "reorder", "export": {"pack_method": "reorder", "weight_format": "real_quantized"}},
        ),
        ("modelopt_nvfp4", {"quant_library": "modelopt", "config_groups": {"group_0": {"pre_quant_scale": True}}}),
        ("gptq_v1_sym", {"dynamic": {"+:.*": {"smoother": {"type": "mad"}, "mse": 2.4}}}),
        ("gptq_v1_sym", {"parts": {"qzeros": filled(0x88888888 - 2**32)}}),
        ("gptq_v1_sym", {"checkpoint_format": "gptq_v2"}),
        ("gptq_v1_sym", {"parts": {"qzeros": None, "g_idx": EMPTY, "bias": torch.zeros(0)}}),
        ("gptq_v1_sym", {"rotation": None, "adapter": {}, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}),
        ("ct_int4_sym", {"transform_config": transforms("weight_input", "weight_output")}),
        ("ct_int4_sym", {"parts": {"weight_g_idx": torch.full((256,), -1), "weight_shape": None}}),
        ("ct_int4_sym", {"parts": {"weight_g_idx": EMPTY, "weight_zero_point": EMPTY}}),
        ("ct_int4_sym", {"parts": {"weight_zero_point": torch.zeros(64, 2, dtype=torch.int8)}}),
        ("ct_nvfp4", {"parts": {"weight_zero_point": torch.zeros(64, 16), "weight_shape": torch.tensor([64, 256])}}),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_AWQ", "pre_quant_scale": True, "has_zero_point": False}),
        ("modelopt_nvfp4", {"parts": {"input_quantizer._amax": torch.ones(())}}),
    ],
)
def test_a_harmless_variant_reads_the_same(tmp_path, caplog, name, edits):
    torch.testing.assert_close(values(edited_layer(tmp_path, name, **edits)), expected(name), rtol=2**-22, atol=0)
    assert not caplog.text


def last_becomes(value):
    def damage(tensor):
        flat = tensor.float().flatten()
        flat[-1] = value
        return flat.view(tensor.shape).to(tensor.dtype)

    return damage


@pytest.mark.parametrize(
    ("name", "part", "value"),
    [
        ("gptq_v1_sym", "scales", torch.nan),
        ("awq_gemm", "scales", torch.inf),
        ("ct_int4_asym", "weight_scale", -torch.inf),
        ("ct_nvfp4", "weight_scale", torch.nan),
        ("ct_nvfp4", "weight_global_scale", torch.inf),
        ("ct_mxfp4", "weight_scale", 255),
        ("modelopt_nvfp4", "weight_scale_2", torch.nan),
        ("torchao_nvfp4_plain", "_weight_scale", torch.nan),
    ],
)
def test_a_scale_that_is_not_finite_is_named(tmp_path, name, part, value):
    with pytest.raises(ValueError, match=rf"{LAYER}\.{part} (holds NaN|is nan|is inf)"):
        values(edited_layer(tmp_path, name, {part: last_becomes(value)}))


@pytest.mark.parametrize("key", ["model.norm.weight", "model.embed_tokens.weight"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64, torch.bool, torch.float8_e4m3fn])
def test_a_float_tensor_that_has_lost_its_type_is_named(tmp_path, key, dtype):
    with pytest.raises(ValueError, match=f"{key} is .* damaged"):
        fp4tune.read_weights(edited_model(tmp_path, "tiny_ct_w4a16", {key: lambda tensor: tensor.to(dtype)}))


@pytest.mark.parametrize("sharded", [False, True])
def test_the_index_of_the_16_bit_original_is_passed_over(tmp_path, sharded):
    path = edited_model(tmp_path, "tiny_ct_w4a16")
    for file in ["model-00003-of-00003.safetensors", *["model.safetensors"] * (not sharded)]:
        index = (shard(path) if sharded else path) / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": {f"{LAYER}.weight": file}}))
        assert torch.equal(values(path), values(DATA / "tiny_ct_w4a16"))
