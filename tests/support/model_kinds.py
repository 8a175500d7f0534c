"""Tiny checkpoints that are built, named and quantized as well-known published ones are.

Each has the heads of its model, since attention kernels take only some sizes, and few and narrow layers.
"""

import json
import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from served_checkpoints import KINDS, edit_config
from tiny_models import TEXT, tiny, write_checkpoint

_FP8, _WEIGHT_SCALE, _INPUT_SCALE = torch.float8_e4m3fn, 2**-9, 2**-4
_TEXT = TEXT | {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "vocab_size": 128, "num_hidden_layers": 2}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "routed_scaling_factor": 2.5}
_GPT_OSS = _TEXT | {"num_local_experts": 8, "num_experts_per_tok": 4, "intermediate_size": 160, "sliding_window": 16}
_QWEN = _TEXT | {"head_dim": 256, "layer_types": ["linear_attention", "full_attention"], "mamba_ssm_dtype": "float32"}
_QWEN |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 4}
_QWEN |= {"linear_num_value_heads": 8, "num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
_QWEN |= {"shared_expert_intermediate_size": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 1e7}}
_QWEN["rope_parameters"] |= {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
_DEEPSEEK = _TEXT | _ROUTED | {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK |= {"qk_nope_head_dim": 128, "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 2}
_DEEPSEEK |= {"topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_GEMMA = _TEXT | {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_GEMMA |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 4, "moe_intermediate_size": 176}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_GEMMA |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
_GEMMA_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA_TOWER |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
_NEMOTRON = _TEXT | _ROUTED | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "head_dim": 128}
_NEMOTRON |= {"mamba_num_heads": 8, "n_groups": 2, "moe_shared_expert_intermediate_size": 256}


class Model(NamedTuple):
    model_type: str
    sizes: dict
    four_bit: str  # matches the stored names of the layers
    taken: int  # how many layers vLLM makes of those
    fp8: str = ""
    side_file: bool = False  # whether only hf_quant_config.json says how it is quantized


MODELS = {
    "gpt-oss": Model("gpt_oss", _GPT_OSS, r"experts\..*_proj", 2),
    "qwen3.6": Model("qwen3_5_moe", {"text_config": _QWEN}, r"(expert.*_proj|lm_head)", 7, r"attn\..*(_proj|_qkv|_z)"),
    "deepseek-v3": Model("deepseek_v3", _DEEPSEEK, r"(mlp\..*_proj|o_proj)", 7, side_file=True),
    "gemma-4": Model("gemma4", {"text_config": _GEMMA, "vision_config": _GEMMA_TOWER}, r"experts\..*_proj", 2),
    "nemotron-h": Model("nemotron_h", _NEMOTRON, r"(experts\..*|0\.mixer\.(in|out))_proj", 5, side_file=True),
}


def write_model(folder, name):
    """The checkpoint's folder, and transformers' float32 model with the values that it stands for."""
    kind = MODELS[name]
    sizes = dict(kind.sizes)
    if kind.model_type == "qwen3_5_moe":
        sizes["vision_config"] = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 256}
    model = _seeded(tiny(kind.model_type, **sizes), kind)
    if name == "gpt-oss":
        packed, reference = write_checkpoint(folder, model, "openai")
    else:
        packed, reference = write_checkpoint(folder, model, "nvfp4", kind.four_bit, KINDS["modelopt"].pack)
        _describe(packed, kind)
    edit_config(packed, dtype="bfloat16")
    for module_name, module in reference.named_modules():
        if kind.fp8 and re.search(kind.fp8 + "$", module_name) and "visual" not in module_name:
            module.register_forward_pre_hook(lambda _, inputs: _in_fp8(inputs[0], _INPUT_SCALE))
    return packed, reference


def _in_fp8(tensor, scale):
    return ((tensor.float() / scale).clamp(-448, 448).to(_FP8).float() * scale).to(tensor.dtype)


def _seeded(model, kind):
    """The experts matter most and are all chosen, no norm is trivial, and the routers' sigmoids are not saturated."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("_bias", ".bias")) and "dt_bias" not in name:
            tensor.normal_(std=0.03 if "correction" in name else 0.12)
        elif "embed" in name and not model.config.tie_word_embeddings:
            tensor.normal_()
        elif tensor.dim() > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5 / (3 if re.search(r"\.(o|out)_proj", name) else 1))
        elif "norm" in name or name.endswith("scale"):
            tensor.add_(torch.randn_like(tensor) / 8)
        if name.endswith(("q_norm.weight", "k_norm.weight")) and kind.model_type == "gemma4":
            tensor.div_(4)  # its attention does not divide by the root of the head's size
        is_fp8 = kind.fp8 and re.search(kind.fp8 + r"\.weight$", name)
        tensor.copy_(_in_fp8(tensor, _WEIGHT_SCALE) if is_fp8 else tensor.bfloat16())
    return model


def _describe(folder, kind):
    """Store the FP8 layers, and write the settings as ModelOpt does."""
    tensors, layers, others = load_file(folder / "model.safetensors"), {}, []
    for name in [key.removesuffix(".weight") for key in tensors if key.endswith(".weight")]:
        if f"{name}.weight_scale_2" in tensors:
            layers[re.sub(r"(experts)\.\d+\..*", r"\1", name)] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        elif kind.fp8 and re.search(kind.fp8 + "$", name) and "visual" not in name:
            layers[name] = {"quant_algo": "FP8"}
            tensors[f"{name}.weight"] = (tensors[f"{name}.weight"] / _WEIGHT_SCALE).to(_FP8)
            tensors[f"{name}.weight_scale"] = torch.tensor(_WEIGHT_SCALE)
            tensors[f"{name}.input_scale"] = torch.tensor(_INPUT_SCALE)
        elif tensors[f"{name}.weight"].dim() > 1:
            others.append(name)
    if kind.model_type == "gemma4":  # it stores neither its output layer nor its last v_proj
        others += ["lm_head", "model.language_model.layers.1.self_attn*"]
    save_file({key: each.clone() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules" if kind.side_file else "ignore": others}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers} if kind.fp8 else settings
    edit_config(folder, quantization_config=None if kind.side_file else settings | {"quant_method": "modelopt"})
    if kind.side_file:
        stated = {"producer": {"name": "modelopt"}, "quantization": settings | {"kv_cache_quant_algo": None}}
        (folder / "hf_quant_config.json").write_text(json.dumps(stated))


def write_adapter(folder, model, targets, rank=8):
    """A LoRA adapter of the first layer, in PEFT's files. Where a target is a module of `model`, it is merged there."""
    generator, modules, tensors = torch.Generator().manual_seed(0), dict(model.named_modules()), {}
    for name in (f"model.layers.0.{target}" for target in targets):
        weight = modules[name].weight if name in modules else model.model.layers[0].mlp.experts.down_proj[0].T.clone()
        a, b = (torch.randn(rank, size, generator=generator) / 8 for size in weight.shape[::-1])
        tensors |= {
            f"base_model.model.{name}.lora_A.weight": a,
            f"base_model.model.{name}.lora_B.weight": b.T.contiguous(),
        }
        weight += b.T @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return str(folder)
