"""Plans over tensors in memory: more writers' layouts, layers that are expanded, and stacks of experts."""

import json

import pytest
import torch
from golden import LAYER, expected, golden, read
from safetensors.torch import save_file

import fp4tune
from fp4tune.checkpoints import layer
from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.plan import plan_checkpoint

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(layer, "_CHUNK_ELEMENTS", 1 << 11)
    torch.manual_seed(0)


def known(name):
    """A golden layer's tensors by the last part of their names, and its config."""
    tensors, metadata = read(golden(name))
    parts = {key.rpartition(".")[2]: tensor for key, tensor in tensors.items() if key != "expected.weight"}
    return parts, json.loads(metadata["quantization_config"])


def named(name, parts):
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}


def planned(tensors, config, metadata=None):
    return plan_checkpoint(Checkpoint.of(tensors, config, metadata))


def assert_same(found, wanted):
    torch.testing.assert_close(found.cpu(), wanted, rtol=2**-22, atol=0)


def words(fields, bits, order=None):
    """Pack the last axis into int32, lowest first."""
    grouped = fields.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return ((grouped & (1 << bits) - 1) << torch.arange(0, 32, bits)).sum(-1).int()


@pytest.mark.parametrize("name", ["ct_int4_gidx", "ct_nvfp4", "gptq_v1_sym", "awq_gemm", "modelopt_nvfp4"])
def test_a_plan_needs_only_headers_and_loads_from_any_device(name, device):
    parts, config = known(name)
    tensors = named("fc", parts | {"bias": torch.randn(64)}) | {"norm.weight": torch.ones(4)}
    plan = planned({key: tensor.to("meta") for key, tensor in tensors.items()}, config)
    (found,) = plan.layers.values()
    assert (found.shape, plan.others, found.bias_key) == ((64, 256), ["norm.weight"], "fc.bias")
    assert found.keys | plan.unused | {"fc.bias", "norm.weight"} == set(tensors)
    (whole,) = planned({key: tensor.to(device) for key, tensor in tensors.items()}, config).layers.values()
    assert whole.layout == found.planned_layout
    assert_same(whole.load(device).dequantize(), expected(name))
    for rows in (slice(1, None, 2), slice(20, 43), slice(5, 60, 19)):
        assert_same(whole.rows(rows).load(device).dequantize(), expected(name)[rows])
        assert_same(whole.rows(rows).expand(torch.float32, device), expected(name)[rows])
        assert_same(whole.rows(rows).bias(), tensors["fc.bias"][rows])


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(("method", "order"), [("reorder", [0, 2, 4, 6, 1, 3, 5, 7]), ("order", None)])
def test_quarks_int4(native, signed, method, order, caplog):
    codes, scales = torch.randint(16, (64, 16)) - 8 * signed, torch.rand(2, 16).half()
    zeros = torch.randint(1 if signed else 16, (2, 16))
    names = ("weight", "weight_scale", "weight_zero_point") if native else ("qweight", "scales", "qzeros")
    parts = dict(zip(names, (words(codes, 4, order), scales, words(zeros, 4, order)), strict=True))
    config = {"quant_method": "awq", "group_size": 32, "zero_point": not signed, "pack_method": method}
    if native:
        weight = {"dtype": "int4" if signed else "uint4", "qscheme": "per_group", "group_size": 32, "ch_axis": -1}
        config = {"quant_method": "quark", "global_quant_config": {"weight": weight}, "export": {"pack_method": method}}
    wanted = (codes - zeros.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)
    assert_same(planned(named("fc", parts), config).layers["fc"].load().dequantize(), wanted.T)
    assert not caplog.text


QUARK_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0"}


@pytest.mark.parametrize(
    ("codes", "config"),
    [
        ("weight", {"quant_method": "modelopt", "quant_algo": "W4A8_MXFP4_FP8", "group_size": 32}),
        ("weight", {"quant_method": "quark", "layer_quant_config": {"f*": {"weight": QUARK_MX}}}),
        ("weight_packed", {"quant_method": "auto-round", "data_type": "mx_fp"}),
    ],
)
def test_mxfp4_of_other_writers(codes, config):
    parts, _ = known("ct_mxfp4")
    parts[codes] = parts.pop("weight_packed")
    assert_same(planned(named("fc", parts), config).layers["fc"].load().dequantize(), expected("ct_mxfp4"))
    with pytest.raises(ValueError, match="rotat"):
        planned(named("fc", parts), config | {"algo_config": [{"name": "rotation", "r4": True}], "rotation": "random"})


@pytest.mark.parametrize("swizzled", [False, True])
def test_torchaos_mxfp4(swizzled):
    parts, _ = known("ct_mxfp4")
    scales = fp4tune.swizzle_scales(parts["weight_scale"]).view(32, 32) if swizzled else parts["weight_scale"]
    tensors = {"fc._weight_qdata": parts["weight_packed"], "fc._weight_scale": scales.view(torch.float8_e8m0fnu)}
    details = {"elem_dtype": {"_data": "float4_e2m1fn_x2"}, "block_size": 32, "is_swizzled_scales": swizzled}
    header = {"fc.weight": json.dumps({"_type": "MXTensor", "_data": details})}
    assert_same(planned(tensors, None, header).layers["fc"].load().dequantize(), expected("ct_mxfp4"))


def beside(name, parts, **settings):
    """The layer `odd` of a checkpoint that also has a golden 4-bit one."""
    packed, config = known(name)
    if weights := settings.pop("weights", None):
        config["config_groups"]["odd"] = {"targets": ["re:od+"], "weights": weights}
    plan = planned(named(LAYER, packed) | named("odd", parts), config | settings)
    assert list(plan.layers) == [LAYER] and not plan.others
    return plan.expanded["odd"]


def mixed(**settings):
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"odd": settings}}


def of_8_bits(kind, strategy, **more):
    return {"weights": {"num_bits": 8, "type": kind, "strategy": strategy, **more}}


@pytest.mark.parametrize(
    ("name", "dtype", "block", "shape", "settings"),
    [
        ("modelopt_nvfp4", FP8, (40, 96), (), mixed(quant_algo="FP8")),
        ("modelopt_nvfp4", FP8, (1, 96), (40,), mixed(quant_algo="FP8_PER_CHANNEL_PER_TOKEN")),
        ("modelopt_nvfp4", FP8, (32, 32), (2, 1, 3, 1), mixed(quant_algo="FP8_PB_WO", group_size=32)),
        ("modelopt_nvfp4", torch.int8, (1, 96), (40,), mixed(quant_algo="W8A16")),
        ("ct_nvfp4", FP8, (40, 96), (1,), of_8_bits("float", "tensor")),
        ("ct_nvfp4", FP8, (1, 96), (40, 1), of_8_bits("float", "channel")),
        ("ct_nvfp4", FP8, (16, 64), (3, 2), of_8_bits("float", "block", block_structure=[16, 64])),
        ("ct_int4_sym", torch.int8, (1, 32), (40, 3), of_8_bits("int", "group", group_size=32)),
    ],
)
def test_a_layer_of_bytes_is_expanded(name, dtype, block, shape, settings, device):
    weight, scales = (torch.randn(40, 96) * 20).to(dtype), torch.rand(shape)
    grid = scales.view(-(-40 // block[0]), -1)
    wanted = weight.float() * torch.kron(grid, torch.ones(block))[:40, :96]
    odd = beside(name, {"weight": weight, "weight_scale": scales, "input_scale": torch.ones(())}, **settings)
    assert_same(odd.expand(torch.bfloat16, device), wanted.bfloat16())


def test_mxfp8_is_expanded_and_an_overflow_is_refused():
    weight, exponents = torch.randn(8, 64).to(FP8), torch.randint(140, 150, (8, 2), dtype=torch.uint8)
    odd = beside("modelopt_nvfp4", {"weight": weight, "weight_scale": exponents}, **mixed(quant_algo="MXFP8"))
    assert_same(odd.expand(torch.float32), weight.float() * 2.0 ** (exponents - 127).repeat_interleave(32, 1))
    with pytest.raises(ValueError, match=r"odd\.weight holds NaN, or values too large for torch\.float16"):
        odd.expand(torch.float16)


@pytest.mark.parametrize("writer", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize(("bits", "size"), [(2, 32), (8, 32), (4, 16)])
def test_other_widths_and_small_groups_are_expanded(writer, bits, size, device):
    codes, zeros = torch.randint(1 << bits, (48, 96)), torch.randint(1, 1 << bits, (48, 96 // size))
    scales, groups = torch.rand(zeros.shape).half(), torch.randperm(96) // size
    if writer == "gptq":
        parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - 1, bits), "scales": scales.T}
        dynamic = {"odd": {"bits": bits, "group_size": size, "sym": False}}
        odd = beside("gptq_v1_sym", parts | {"g_idx": groups}, dynamic=dynamic)
    else:
        parts = {"weight_packed": words(codes, bits), "weight_zero_point": words(zeros.T, bits).T}
        weights = {"num_bits": bits, "type": "int", "group_size": size, "symmetric": False}
        odd = beside("ct_int4_sym", parts | {"weight_scale": scales, "weight_g_idx": groups}, weights=weights)
    assert_same(odd.expand(torch.float32, device), (codes - zeros[:, groups]) * scales.float()[:, groups])


def saved(folder, tensors, config, **model):
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config, **model}))
    return folder


def test_read_weights_says_what_it_leaves_out(tmp_path, caplog):
    parts, config = known("modelopt_nvfp4")
    odd = {"odd.weight": torch.ones(8, 8).to(FP8), "odd.weight_scale": torch.ones(())}
    weights = fp4tune.read_weights(saved(tmp_path, named("fc", parts) | odd, config | mixed(quant_algo="FP8")))
    assert list(weights) == ["fc"] and "The first is odd: its weight is F8_E4M3" in caplog.text


def test_only_calibration_is_set_aside():
    parts, config = known("ct_int4_sym")
    more = dict.fromkeys(("attn.k_scale", "attn.v_proj.v_bias", "attn.v_bias"), torch.ones(1))
    plan = planned(named("fc", parts) | more, config)
    assert (plan.others, plan.unused) == (["attn.v_bias"], {"attn.k_scale", "attn.v_proj.v_bias"})


@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4"])
def test_the_state_dict_of_experts_is_a_checkpoint(tmp_path, format):
    stacks, bias = [fp4tune.quantize(torch.randn(2, 32, 32), format) for _ in range(3)], torch.randn(2, 32)
    state = fp4tune.nn.Experts(*stacks, up_bias=bias).state_dict(prefix="experts.")
    found = fp4tune.read_experts(saved(tmp_path, state, None))["experts"]
    for got, stack in zip(found[:3], stacks, strict=True):
        assert torch.equal(got.dequantize(), stack.dequantize())
    assert torch.equal(found.up_bias, bias)


def test_an_embedding_follows_its_own_group():
    parts, config = known("ct_int4_sym")
    config["config_groups"]["table"] = {"targets": ["Embedding"], "weights": {"num_bits": 4, "strategy": "channel"}}
    codes, scales = torch.randint(16, (50, 64)), torch.rand(50, 1)
    table = {"weight_packed": words(codes, 4), "weight_scale": scales}
    plan = planned(named("fc", parts) | named("model.embed_tokens", table), config)
    assert_same(plan.layers["model.embed_tokens"].expand(torch.float32), (codes - 8) * scales)


@pytest.mark.parametrize(
    "names",
    [
        "e.gate_up_proj_blocks e.gate_up_proj_scales e.gate_up_proj_bias e.down_proj_blocks e.down_proj_scales",
        "e.mlp1_weight.blocks e.mlp1_weight.scales e.mlp1_bias e.mlp2_weight.blocks e.mlp2_weight.scales",
    ],
)
def test_gpt_oss(tmp_path, names, device):
    parts, config = known("gptoss_mxfp4")
    stack, bias = (parts["gate_up_proj_blocks"], parts["gate_up_proj_scales"]), torch.randn(2, 32)
    path = saved(tmp_path, dict(zip(names.split(), (*stack, bias, *stack), strict=True)), config)
    wanted, found = expected("gptoss_mxfp4"), fp4tune.read_experts(path, device=device)["e"]
    assert_same(found.gate.dequantize(), wanted[:, ::2])
    assert_same(found.up.dequantize(), wanted[:, 1::2])
    assert_same(found.down.dequantize(), wanted)
    assert_same(torch.stack((found.gate_bias, found.up_bias), -1).flatten(1), bias)
    assert found.down_bias is None
    assert [weight.shape for weight in fp4tune.read_weights(path).values()] == [wanted.shape] * 2


def nvfp4_experts(shape):
    stack = fp4tune.quantize(torch.randn(shape) * torch.rand(shape[0], 1, 1), "nvfp4")
    state = stack.state_dict()
    return stack, {"weight": state["codes"], "weight_scale": state["scales"], "weight_scale_2": state["global_scale"]}


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.mark.parametrize("roles", [("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj")])
def test_experts_stored_one_by_one_become_stacks_for_moe(tmp_path, roles):
    tensors, stacks = {}, [None] * (3 - len(roles))
    for role in roles:
        stack, parts = nvfp4_experts((11, 32, 32))
        stacks.append(stack)
        for i in range(11):
            tensors |= named(f"mlp.experts.{i}.{role}", {part: tensor[i] for part, tensor in parts.items()})
    (found,) = fp4tune.read_experts(saved(tmp_path, tensors, MODELOPT)).values()
    for got, wanted in zip(found[:3], stacks, strict=True):
        assert got is wanted is None or torch.equal(got.dequantize(), wanted.dequantize())
    last = f"mlp.experts.10.{roles[-1]}"
    with pytest.raises(ValueError, match=r"mlp\.experts of .* expert 10 has no 4-bit down"):
        fp4tune.read_experts(saved(tmp_path, {k: v for k, v in tensors.items() if last not in k}, MODELOPT))
    with pytest.raises(ValueError, match=r"experts\.11\.w1\.weight is not 4-bit"):
        fp4tune.read_experts(saved(tmp_path, tensors | {"mlp.experts.11.w1.weight": torch.ones(32, 32)}, MODELOPT))


@pytest.mark.parametrize("transposed", [False, True])
def test_modelopts_stacks_with_gate_and_up_fused(tmp_path, transposed):
    stack, parts = nvfp4_experts((3, 64, 32))
    parts = {part: each.mT if transposed and each.dim() == 3 else each for part, each in parts.items()}
    tensors = {
        f"experts.{role}_{part}".removesuffix("_weight"): tensor
        for role in ("gate_up_proj", "down_proj")
        for part, tensor in parts.items()
    }
    found = fp4tune.read_experts(saved(tmp_path, tensors, MODELOPT, model_type="llama4"))["experts"]
    assert torch.equal(torch.cat((found.gate.dequantize(), found.up.dequantize()), 1), stack.dequantize())
    with pytest.raises(ValueError, match="order of its gate and up rows"):
        fp4tune.read_experts(saved(tmp_path, tensors, MODELOPT))


def test_compressed_tensors_stacked_in_one_tensor():
    parts, config = known("ct_int4_asym")
    stacked = {part: torch.stack([tensor] * 3) for part, tensor in parts.items()}
    stacked["weight_scale"][1] *= 2
    wanted = expected("ct_int4_asym") * torch.tensor([1.0, 2, 1]).view(3, 1, 1)
    for shape in (stacked["weight_shape"], torch.tensor([3, 64, 256])):
        found = planned(named("up", stacked | {"weight_shape": shape}), config).layers["up"]
        assert_same(found.load().dequantize(), wanted)
        assert_same(found.expand(torch.float32), wanted)


def test_experts_with_and_without_zero_points_run_together(tmp_path):
    parts, config = known("gptq_v2_asym")
    eights = parts | {"qzeros": torch.full_like(parts["qzeros"], 0x88888888 - 2**32)}
    down = {"qweight": words(torch.randint(16, (256, 64)), 4).T, "scales": torch.rand(1, 256).half() / 8}
    down["qzeros"] = words(torch.full((1, 256), 8), 4)
    tensors = named("experts.0.w3", eights) | named("experts.1.w3", parts)
    for name, each in {"0.w1": eights, "1.w1": eights, "0.w2": down, "1.w2": down}.items():
        tensors |= named(f"experts.{name}", each)
    plan, found = planned(tensors, config), fp4tune.read_experts(saved(tmp_path, tensors, config))["experts"]
    for role, stack in zip(("w1", "w3", "w2"), found, strict=False):
        wanted = [plan.layers[f"experts.{i}.{role}"].load().dequantize() for i in range(2)]
        assert torch.equal(stack.dequantize(), torch.stack(wanted)) and "zero_points" in stack.state_dict()


def test_experts_that_cannot_be_stacked_are_named():
    parts, config = known("gptq_v1_asym_actorder")
    plain = parts | {"g_idx": torch.arange(256) // 128}
    experts = {"a": plain, "b": parts, "c": plain | {"scales": parts["scales"].float()}}
    layers = planned({k: v for name, each in experts.items() for k, v in named(name, each).items()}, config).layers
    for name, reason in (("b", "act-order"), ("c", "float32.* but a is")):
        with pytest.raises(ValueError, match=f"cannot read {name} of .*{reason}"):
            layer.load_stack([layers["a"], layers[name]])


@pytest.mark.parametrize("name", ["gptq_v1_asym_actorder", "awq_gemm", "ct_nvfp4", "gptoss_mxfp4"])
def test_reading_ignores_torchs_defaults(name):
    wanted = expected(name)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.inference_mode():
            (found,) = plan_checkpoint(Checkpoint(golden(name))).layers.values()
            results = found.load().dequantize(), found.expand(torch.float32)
    finally:
        torch.set_default_dtype(torch.float32)
    for each in results:
        assert_same(each, wanted)
