"""Tiny checkpoints of the kinds of DeepSeek V4, Kimi K3 and MiniMax M3, under their publishers' names of tensors.

They hold only one layer's routed experts, which are all that is 4-bit in those models.
"""

import json
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from served_checkpoints import KINDS, flat_mxfp4
from tiny_models import modelopt_nvfp4
from torch.nn.functional import silu

HIDDEN, WIDTH, EXPERTS = 256, 256, 4
_COMMON = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "vocab_size": 128, "dtype": "bfloat16"}
_COMMON |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 256}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
_V4 = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "expert_dtype": "fp4"}
_V4 |= {"moe_intermediate_size": WIDTH, "n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
_V4 |= {"num_attention_heads": 8, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "compress_ratios": [0]}
_V4_NVFP4 = _FP8 | {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION", "producer": {"name": "modelopt"}}
_V4_NVFP4["quantized_layers"] = {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}
_K3 = {"architectures": ["KimiLinearForCausalLM"], "model_type": "kimi_linear", "hidden_act": "situ"}
_K3 |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0, "first_k_dense_replace": 0}
_K3 |= {"moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "num_experts_per_token": 2, "num_shared_experts": 1}
_K3 |= {"num_attention_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
_K3 |= {"qk_rope_head_dim": 64, "mla_use_nope": True, "linear_attn_config": {"kda_layers": [], "full_attn_layers": [1]}}
_M3 = {"architectures": ["MiniMaxM3SparseForCausalLM"], "model_type": "minimax_m3_vl_text", "num_attention_heads": 4}
_M3 |= {"intermediate_size": WIDTH, "shared_intermediate_size": WIDTH, "num_local_experts": EXPERTS}
_M3 |= {"num_experts_per_tok": 2, "swiglu_alpha": 1.702, "swiglu_limit": 1.0}
_M3_NVFP4 = {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"}
_M3_NVFP4 |= {"group_size": 16, "ignored_layers": ["lm_head", "self_attn", "shared_experts", "gate"]}


class Large(NamedTuple):
    config: dict
    quantization: dict
    experts: str  # the stored name of the module that holds them
    pack: object
    activation: object  # of gate and up


def _clamped(gate, up):
    return silu(gate.clamp(max=1)) * up.clamp(-1, 1)


def _situ(gate, up):
    return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()


def _like_gpt_oss(gate, up):
    return silu(1.702 * gate.clamp(max=1)) / 1.702 * (up.clamp(-1, 1) + 1)


_deepseeks = partial(flat_mxfp4, codes=torch.int8, scale="scale", scales=torch.float8_e8m0fnu)
_MIXTURE = "model.layers.0.block_sparse_moe.experts"
LARGE = {
    "deepseek-v4": Large(_V4, _FP8, "layers.0.ffn.experts", _deepseeks, _clamped),
    "deepseek-v4-nvfp4": Large(_V4, _V4_NVFP4, "layers.0.ffn.experts", modelopt_nvfp4, _clamped),
    # vLLM gives this name to the compressed-tensors of the whole model, which also has a vision tower.
    "kimi-k3": Large(_K3, KINDS["mxfp4"].config | {"quant_method": "mxfp4"}, _MIXTURE, KINDS["mxfp4"].pack, _situ),
    "minimax-m3": Large(_M3, _M3_NVFP4, _MIXTURE, KINDS["nvfp4"].pack, _like_gpt_oss),
}


def write_large(folder, kind, **others):
    """The values of w1, w3 and w2, which are gate, up and down, each as a stack."""
    large, generator, tensors = LARGE[kind], torch.Generator().manual_seed(0), others

    def matrix(expert, role):
        shape = (HIDDEN, WIDTH) if role == "w2" else (WIDTH, HIDDEN)
        parts, values = large.pack(torch.randn(shape, generator=generator) / 12)
        tensors.update({f"{large.experts}.{expert}.{role}.{part}": each for part, each in parts.items()})
        return values

    stacks = [torch.stack([matrix(expert, role) for expert in range(EXPERTS)]) for role in ("w1", "w3", "w2")]
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(_COMMON | large.config | {"quantization_config": large.quantization})
    )
    return stacks
