"""Writes a checkpoint with a published model's shape and random weights, for `fp4tune bench --vllm`.

    python benchmarks/vllm_weights.py llama-3.1-8b nvfp4 FOLDER

Unlike vLLM's dummy weights, these make tokens choose different experts, and get the kernels of a real checkpoint.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

_COMMON = {"head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 4096, "hidden_act": "silu"}
_COMMON |= {"dtype": "bfloat16", "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096, "vocab_size": 128256}
_LLAMA |= {"intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
_QWEN = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 2048, "vocab_size": 151936}
_QWEN |= {"intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4, "norm_topk_prob": True}
_QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_TINY = {"hidden_size": 256, "vocab_size": 512, "intermediate_size": 512, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
MODELS: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _COMMON | _LLAMA,
    "qwen3-30b-a3b": _COMMON | _QWEN,
    "tiny": _COMMON | _LLAMA | _TINY,
    "tiny-moe": _COMMON | _QWEN | _TINY | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_FP8_TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True}
# In the terms of compressed-tensors: the packing, the weights and the activations.
FORMATS: dict[str, Any] = {
    "bf16": None,
    "fp8": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}, _FP8_TOKENS),
    "int4": ("pack-quantized", _INT4, None),
    "int4-a8": ("pack-quantized", _INT4, _FP8_TOKENS),
    "nvfp4": ("nvfp4-pack-quantized", _NVFP4, None),
}
Named = Iterator[tuple[str, torch.Tensor]]


def write(model: str, format: str, folder: Path) -> None:
    config = dict(MODELS[model])
    if FORMATS[format]:
        packing, weights, inputs = FORMATS[format]
        group = {"targets": ["Linear"], "weights": {"symmetric": True, "dynamic": False, **weights}}
        settings = {"quant_method": "compressed-tensors", "format": packing, "quantization_status": "compressed"}
        groups = {"group_0": group | {"input_activations": inputs}}
        config["quantization_config"] = settings | {"ignore": ["lm_head", "re:.*mlp.gate$"], "config_groups": groups}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    for index, tensors in enumerate(files(config, format, generator)):
        save_file({name: tensor.cpu() for name, tensor in tensors}, folder / f"model-{index:03}.safetensors")


def files(config: dict[str, Any], format: str, generator: torch.Generator) -> Iterator[Named]:
    """Every layer keeps the size of its input and adds no constant, so that tokens choose different experts."""
    hidden, head, on = config["hidden_size"], config["head_dim"], {"device": generator.device, "generator": generator}
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]

    def normal(n: int, k: int, std: float) -> torch.Tensor:
        return torch.randn(n, k, dtype=torch.bfloat16, **on) * std

    def layer(name: str, n: int, k: int, gain: float = 1) -> Named:
        if format == "bf16":
            yield f"{name}.weight", normal(n, k, gain / k**0.5)
            return
        scales = 0.5 + torch.rand(n, k // FORMATS[format][1].get("group_size", k), dtype=torch.float32, **on)
        if format == "fp8":
            yield f"{name}.weight", normal(n, k, 100).clamp(-448, 448).to(torch.float8_e4m3fn)
            yield f"{name}.weight_scale", scales * gain / (100 * k**0.5)
            return
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, **on)
        if format == "nvfp4":
            yield f"{name}.weight_packed", codes
            yield f"{name}.weight_scale", (128 * scales).to(torch.float8_e4m3fn)
            yield f"{name}.weight_global_scale", torch.tensor([128 * 3 * k**0.5 / gain], dtype=torch.float32)
        else:  # a code of 0 becomes 8, so that the values are symmetric about zero
            codes |= (codes < 16).byte() * 128 | (codes & 15 == 0).byte() * 8
            yield f"{name}.weight_packed", codes.view(torch.int32)
            yield f"{name}.weight_scale", (scales * gain / (4.3 * k**0.5)).bfloat16()
            yield f"{name}.weight_shape", torch.tensor([n, k])

    def mlp(name: str, width: int) -> Named:
        yield from layer(f"{name}.gate_proj", width, hidden)
        yield from layer(f"{name}.up_proj", width, hidden)
        yield from layer(f"{name}.down_proj", hidden, width, 0.3)

    def norm(name: str, size: int = hidden) -> tuple[str, torch.Tensor]:
        return f"{name}.weight", torch.ones(size, dtype=torch.bfloat16)

    def block(at: str) -> Named:
        yield from (norm(f"{at}.input_layernorm"), norm(f"{at}.post_attention_layernorm"))
        for name, n in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            yield from layer(f"{at}.self_attn.{name}", n, hidden)
        yield from layer(f"{at}.self_attn.o_proj", hidden, queries, 0.1)
        if "num_experts" not in config:
            yield from mlp(f"{at}.mlp", config["intermediate_size"])
            return
        yield from (norm(f"{at}.self_attn.q_norm", head), norm(f"{at}.self_attn.k_norm", head))
        yield f"{at}.mlp.gate.weight", normal(config["num_experts"], hidden, hidden**-0.5)
        for expert in range(config["num_experts"]):
            yield from mlp(f"{at}.mlp.experts.{expert}", config["moe_intermediate_size"])

    yield iter([("model.embed_tokens.weight", normal(config["vocab_size"], hidden, 1))])
    yield from (block(f"model.layers.{index}") for index in range(config["num_hidden_layers"]))
    yield iter([norm("model.norm"), ("lm_head.weight", normal(config["vocab_size"], hidden, hidden**-0.5))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("format", choices=FORMATS, help="int4-a8 is INT4 with FP8 activations")
    parser.add_argument("folder", type=Path, help="it must not exist yet")
    write(**vars(parser.parse_args()))
