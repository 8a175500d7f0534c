"""Tiny random models of transformers, and 4-bit checkpoints of them as other libraries write those.

The rounding and packing here are independent of fp4tune's, and the reference is transformers' own float model.
"""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

IDS = torch.arange(3, 13)[None]
TEXT = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_LATENT |= {"num_key_value_heads": 4, "head_dim": 16, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 2}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 8, "patch_size": 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
ARCHITECTURES = {
    "qwen3_moe": TEXT | _EXPERTS,
    "mixtral": TEXT | {"num_local_experts": 4, "intermediate_size": 64},
    "deepseek_v3": TEXT | _LATENT | {"moe_intermediate_size": 64, "num_experts_per_tok": 2, "first_k_dense_replace": 0},
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "qwen3_5": {"text_config": TEXT | _HYBRID, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {
        "text_config": TEXT | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64},
        "vision_config": _QWEN_TOWER,
    },
    "gemma3": {"text_config": TEXT, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    "qwen3_vl": {"text_config": TEXT | _MROPE, "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
}
PROJECTIONS = r"^(?!.*(vision|visual)).*(_proj(_qkv|_z|_with_mqa)?|\.w[123])"


def auto_class(config):
    is_multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


@torch.no_grad()
def tiny(kind, model_class=None, **changes):
    """Its weights are large enough that every layer matters to the logits, and its routers seldom come near a tie."""
    torch.manual_seed(0)
    settings = changes if model_class else ARCHITECTURES.get(kind, TEXT) | changes
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    model = (model_class._from_config if model_class else auto_class(config).from_config)(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 or name.endswith("bias"):
            parameter.normal_(std=1.0 if re.search(r"(gate|router)\.weight", name) else 0.12)
    return model.eval().requires_grad_(False)


def _words(nibbles):
    return (nibbles.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def _int4(weight):
    """Unsigned codes, a float16 scale for each 32, and the values that they stand for."""
    blocks = weight.unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 7).half()
    codes = (blocks / scales).round().clamp(-8, 7)
    return codes.flatten(-2) + 8, scales[..., 0], (codes * scales).flatten(-2)


def _e2m1(blocks, scales):
    """Bytes of two codes each, and the values that they stand for."""
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codes = ((blocks / scales)[..., None] - table).abs().argmin(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), (table[codes] * scales).flatten(-2)


def compressed_int4(weight):
    codes, scales, values = _int4(weight)
    return {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}, values


def gptq(weight, order=None):
    order = torch.arange(weight.shape[1]) if order is None else order
    codes, scales, values = _int4(weight[:, order])
    back, zeros = order.argsort(), _words(torch.full(scales.T.shape, 7))
    parts = {"qweight": _words(codes[:, back]).T, "qzeros": zeros, "scales": scales.T, "g_idx": (back // 32).int()}
    return parts, values[:, back]


def modelopt_nvfp4(weight):
    blocks, factor = weight.unflatten(-1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(-1, keepdim=True) / 6 / factor).to(torch.float8_e4m3fn)
    codes, values = _e2m1(blocks, scales.float() * factor)
    return {"weight": codes.flatten(-2), "weight_scale": scales[..., 0], "weight_scale_2": factor}, values


def _mxfp4(weight):
    blocks = weight.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    return *_e2m1(blocks, exponents.exp2()), (exponents[..., 0] + 127).to(torch.uint8)


def compressed_mxfp4(weight):
    codes, values, scales = _mxfp4(weight)
    return {"weight_packed": codes.flatten(-2), "weight_scale": scales}, values


def _compressed(format, kind):
    weights = {"num_bits": 4, "type": kind, "symmetric": True, "strategy": "group", "group_size": 32}
    groups = {"all": {"targets": ["Linear", "Embedding"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


WRITERS = {
    "int4": (compressed_int4, _compressed("pack-quantized", "int")),
    "nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "mxfp4": (compressed_mxfp4, _compressed("mxfp4-pack-quantized", "float")),
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}),
    "openai": (None, {"quant_method": "mxfp4"}),  # gpt-oss's own: only the experts, as stacks
}


def write_checkpoint(folder, model, writer, which=PROJECTIONS, pack=None):
    """Quantize the layers whose stored names match. Return the folder, and the float model with the same values."""
    plain, packed, (usual, settings) = folder / "plain", folder / "packed", WRITERS[writer]
    model.save_pretrained(plain)
    shutil.copytree(plain, packed)
    values = {name: tensor.clone() for name, tensor in load_file(plain / "model.safetensors").items()}
    tensors, modules = dict(values), dict(model.named_modules())

    def quantized(name, weight):
        parts, rounded = (pack or usual)(weight)
        tensors.update({f"{name}.{part}": tensor for part, tensor in parts.items()})
        return rounded

    for key, tensor in values.items():
        name, _, leaf = key.rpartition(".")
        if leaf == "weight" and tensor.dim() == 2 and usual and re.search(which + "$", name):
            tensor.copy_(quantized(name, tensors.pop(key)))
        elif leaf in ("gate_up_proj", "down_proj") and re.search(which + "$", key):
            module, stack = modules[name], tensors.pop(key)
            stack = stack.mT if module.is_transposed else stack
            if not usual:
                tensors[f"{key}_blocks"], rounded, tensors[f"{key}_scales"] = _mxfp4(stack)
                stack.copy_(rounded)
                continue
            # llm-compressor gives each expert layers of its own, even where the original has stacks.
            half, biases = stack.shape[1] // 2, tensors.pop(f"{key}_bias", None)
            halves = (
                (slice(half), slice(half, None)) if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
            )
            roles = {"down": slice(None)} if leaf == "down_proj" else dict(zip(("gate", "up"), halves, strict=True))
            for expert, matrix in enumerate(stack):
                for role, rows in roles.items():
                    matrix[rows] = quantized(layer := f"{name}.{expert}.{role}_proj", matrix[rows])
                    tensors.update({} if biases is None else {f"{layer}.bias": biases[expert, rows].clone()})
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    save_file({key: each.contiguous() for key, each in tensors.items()}, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    # The reference is transformers' own code. By default it would fetch kernels from the Hub.
    return packed, type(model).from_pretrained(plain, dtype=torch.float32, use_kernels=False).requires_grad_(False)
