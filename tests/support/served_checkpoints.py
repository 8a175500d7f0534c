"""Every kind of checkpoint that the vLLM plug-in takes, with rounding and packing that are independent of fp4tune's.

A kind has a config, and a function from a matrix to its tensors and to the values that they stand for.
"""

import json
from functools import partial
from typing import NamedTuple

import torch
from tiny_models import PROJECTIONS, _words, compressed_mxfp4, modelopt_nvfp4, tiny, write_checkpoint

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_IGNORED = ["lm_head", "re:.*mlp.gate$", "re:.*router$", "re:.*moe.gate$", "re:.*shared_expert_gate$"]


def _integers(weight, group, zero_points, dtype, order=None):
    """Codes [n, k], scales and zero points [n, groups], the group of each column, and the values."""
    n, k = weight.shape
    groups = (torch.arange(k) if order is None else order(weight).argsort()) // (k if group == -1 else group)
    scales = torch.stack([weight[:, groups == each].abs().amax(1) / 6 for each in groups.unique()], 1).to(dtype)
    generator = torch.Generator().manual_seed(n + k)
    zeros = torch.randint(6, 10, scales.shape, generator=generator) if zero_points else torch.full(scales.shape, 8)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def shared_order(weight):
    """Layers with one input have one order, as they have when the order comes from the activations."""
    return torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(1))


def own_order(weight):
    return weight[0].argsort()


def _compressed_int4(weight, group=128, zero_points=False, order=None):
    codes, scales, zeros, groups, values = _integers(weight, group, zero_points, torch.bfloat16, order)
    parts = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    parts |= {"weight_zero_point": _words(zeros.T).T} if zero_points else {}
    return parts | ({"weight_g_idx": groups} if order else {}), values


def _int4_in_bytes(weight):
    codes, scales, _, _, values = _integers(weight, 128, False, torch.bfloat16)
    return {"weight": (codes - 8).to(torch.int8), "weight_scale": scales}, values


def _gptq(weight, group=128, zero_points=False, order=None):
    codes, scales, zeros, groups, values = _integers(weight, group, zero_points, torch.float16, order)
    return {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T, "g_idx": groups}, values


def _along_n(nibbles, order=_AWQ_ORDER):
    return _words(nibbles.T.unflatten(1, (-1, 8))[..., list(order)].flatten(1))


def _awq(weight):
    codes, scales, zeros, _, values = _integers(weight, 128, True, torch.float16)
    return {"qweight": _along_n(codes), "qzeros": _along_n(zeros), "scales": scales.T}, values


def _modelopt(weight):
    parts, values = modelopt_nvfp4(weight)
    return parts | {"input_scale": torch.tensor(0.5)}, values


def _compressed_nvfp4(weight):
    """All layers have one global scale, as llm-compressor gives the parts of a fused layer."""
    weight = weight.clamp(-0.65625, 0.65625)
    weight[0, 0] = 0.65625  # 6 * 448 / 4096
    parts, values = modelopt_nvfp4(weight)
    scales = {"weight_global_scale": 1 / parts["weight_scale_2"][None], "input_global_scale": torch.tensor([3.0])}
    return {"weight_packed": parts["weight"], "weight_scale": parts["weight_scale"], **scales}, values


def _compressed(format, inputs=None, **weights):
    defaults = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    groups = {"group_0": {"targets": ["Linear"], "weights": defaults | weights}}
    groups["group_0"] |= {"input_activations": inputs} if inputs else {}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": _IGNORED}


def _quark_int4(weight, signed):
    codes, scales, zeros, _, values = _integers(weight, 128, not signed, torch.float16)
    order = range(8) if signed else _AWQ_ORDER
    packed, zeros = (_along_n((each.int() ^ 8 if signed else each), order) for each in (codes, zeros))
    return {"weight": packed, "weight_zero_point": zeros, "weight_scale": scales.T}, values


def flat_mxfp4(weight, codes=torch.uint8, scale="weight_scale", scales=torch.uint8):
    parts, values = compressed_mxfp4(weight)
    return {"weight": parts["weight_packed"].view(codes), scale: parts["weight_scale"].view(scales)}, values


def _quark(pack_method="reorder", **weight):
    layer = {"weight": {"qscheme": "per_group", "ch_axis": -1, "group_size": 128, "is_dynamic": False} | weight}
    export = {"kv_cache_group": [], "pack_method": pack_method, "weight_format": "real_quantized"}
    others = {"layer_quant_config": {}, "layer_type_quant_config": {}, "exclude": _IGNORED, "export": export}
    return {"quant_method": "quark", "global_quant_config": layer, **others}


def _gptq_v2(weight):
    parts, values = _gptq(weight, zero_points=True)
    return parts | {"qzeros": parts["qzeros"] + 0x11111111}, values


class Kind(NamedTuple):
    pack: object
    config: dict


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
KINDS = {
    "int4": Kind(_compressed_int4, _compressed("pack-quantized")),
    "int4-zero-points": Kind(
        partial(_compressed_int4, group=64, zero_points=True),
        _compressed("pack-quantized", group_size=64, symmetric=False),
    ),
    "int4-by-row": Kind(
        partial(_compressed_int4, group=-1), _compressed("pack-quantized", strategy="channel", group_size=None)
    ),
    "nvfp4": Kind(
        _compressed_nvfp4, _compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16)
    ),
    "mxfp4": Kind(compressed_mxfp4, _compressed("mxfp4-pack-quantized", type="float", group_size=32)),
    "modelopt": Kind(
        _modelopt,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head", "*.gate"]},
    ),
    "gptq": Kind(_gptq, _GPTQ),
    "awq": Kind(_awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}),
    "int4-act-order": Kind(
        partial(_compressed_int4, order=shared_order), _compressed("pack-quantized", actorder="group")
    ),
    "gptq-act-order": Kind(partial(_gptq, zero_points=True, order=own_order), _GPTQ | {"sym": False, "desc_act": True}),
    "gpt-oss": Kind(None, {"quant_method": "mxfp4"}),
}
DENSE_KINDS = [name for name in KINDS if name != "gpt-oss"]
EXPERT_KINDS = [name for name in DENSE_KINDS if "act-order" not in name]
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False, "data_type": "int"}
_ROUNDED_FP4 = _AUTO_ROUND | {"sym": True, "packing_format": "auto_round:llm_compressor", "act_bits": 4}
_INT8_TOKENS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
# These have the tensors of the kinds above, or nearly, under configs of their own.
OTHER_KINDS = {
    "w4a8": Kind(_int4_in_bytes, _compressed("int-quantized", inputs=_INT8_TOKENS)),
    "auto-round": Kind(partial(_gptq, zero_points=True), _AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
    "auto-round-awq": Kind(_awq, _AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
    "auto-round-mxfp4": Kind(compressed_mxfp4, _ROUNDED_FP4 | {"data_type": "mx_fp", "group_size": 32}),
    "auto-round-v2": Kind(_gptq_v2, _AUTO_ROUND | {"packing_format": "auto_round"}),
    "auto-round-nvfp4": Kind(_compressed_nvfp4, _ROUNDED_FP4 | {"data_type": "nv_fp", "group_size": 16}),
    "quark-mxfp4": Kind(
        partial(flat_mxfp4, scales=torch.float8_e8m0fnu), _quark(dtype="fp4", group_size=32, scale_format="e8m0")
    ),
    "quark-int4": Kind(partial(_quark_int4, signed=True), _quark("order", dtype="int4", symmetric=True)),
    "quark-uint4": Kind(partial(_quark_int4, signed=False), _quark(dtype="uint4", symmetric=False)),
}
# Attention kernels want heads of 64. A width of 384 is three groups, so two or four ranks cut through groups.
_SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384, "vocab_size": 128, "num_hidden_layers": 1}
_OF_MODEL = {"llama": {"attention_bias": True}, "qwen3_moe": {"moe_intermediate_size": 384, "norm_topk_prob": True}}
_OF_MODEL["gpt_oss"] = {"intermediate_size": 160}  # five blocks, which ranks share unevenly


def write(folder, model_type, kind, *, seed=0, dtype="bfloat16", which=PROJECTIONS, **changes):
    """The checkpoint's folder, and transformers' float32 model with the values that it stands for."""
    model = tiny(model_type, **_SIZES | _OF_MODEL.get(model_type, {}) | changes)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            is_router = name.endswith(("gate.weight", "router.weight"))
            parameter.normal_(std=0.5 if is_router else parameter.shape[-1] ** -0.5, generator=generator)
        parameter.copy_(parameter.to(getattr(torch, dtype)))  # so that casting the other tensors loses nothing
    pack, settings = kind if isinstance(kind, Kind) else (KINDS | OTHER_KINDS)[kind]
    packed, reference = write_checkpoint(folder, model, "int4" if pack else "openai", which, pack)
    edit_config(packed, quantization_config=settings, dtype=dtype)
    return packed, reference


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
