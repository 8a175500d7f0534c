"""Checkpoints of compressed-tensors for vllm_throughput.py, with random weights that are the same in every process.

The tensors are made on the GPU and pass through vLLM's own weight loaders, so nothing but the config is on disk.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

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
FORMATS = {
    "int4": ("pack-quantized", {"type": "int", "strategy": "group", "group_size": 128}),
    "nvfp4": ("nvfp4-pack-quantized", {"type": "float", "strategy": "tensor_group", "group_size": 16}),
}
Named = Iterator[tuple[str, torch.Tensor]]


def prepare(folder: Path, model: str, format: str) -> str:
    """Write the config into a folder, and return the `load_format` that supplies the weights."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    packing, settings = FORMATS[format]
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": True, "dynamic": False, **settings}}
    quantization = {"quant_method": "compressed-tensors", "format": packing, "quantization_status": "compressed"}
    quantization |= {"ignore": ["lm_head", "re:.*mlp.gate$"], "config_groups": {"group_0": group}}
    (folder / "config.json").write_text(json.dumps(MODELS[model] | {"quantization_config": quantization}))

    @register_model_loader("seeded")
    class Seeded(DefaultModelLoader):
        def download_model(self, *_: Any) -> None:
            pass

        def get_all_weights(self, _: Any, module: torch.nn.Module) -> Named:
            return tensors(MODELS[model], format, torch.Generator(next(module.parameters()).device).manual_seed(0))

    return "seeded"


def tensors(config: dict[str, Any], format: str, generator: torch.Generator) -> Named:
    """Every layer keeps the size of its input and adds no constant, so that tokens choose different experts."""
    hidden, head, on = config["hidden_size"], config["head_dim"], {"device": generator.device}
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]

    def normal(n: int, k: int, std: float) -> torch.Tensor:
        return torch.randn(n, k, generator=generator, dtype=torch.bfloat16, **on) * std

    def layer(name: str, n: int, k: int, gain: float = 1) -> Named:
        codes = torch.randint(256, (n, k // 2), generator=generator, dtype=torch.uint8, **on)
        groups = k // FORMATS[format][1]["group_size"]
        scales = 0.5 + torch.rand(n, groups, generator=generator, dtype=torch.float32, **on)
        if format == "int4":  # a code of 0 becomes 8, so that the values are symmetric about zero
            codes |= (codes < 16).byte() * 128 | (codes & 15 == 0).byte() * 8
            yield f"{name}.weight_packed", codes.view(torch.int32)
            yield f"{name}.weight_scale", (scales * gain / (4.3 * k**0.5)).bfloat16()
            yield f"{name}.weight_shape", torch.tensor([n, k])
        else:
            yield f"{name}.weight_packed", codes
            yield f"{name}.weight_scale", (128 * scales).to(torch.float8_e4m3fn)
            yield f"{name}.weight_global_scale", torch.tensor([128 * 3 * k**0.5 / gain], dtype=torch.float32)

    def mlp(name: str, width: int) -> Named:
        yield from layer(f"{name}.gate_proj", width, hidden)
        yield from layer(f"{name}.up_proj", width, hidden)
        yield from layer(f"{name}.down_proj", hidden, width, 0.3)

    def norm(name: str, size: int = hidden) -> tuple[str, torch.Tensor]:
        return f"{name}.weight", torch.ones(size, dtype=torch.bfloat16, **on)

    yield "model.embed_tokens.weight", normal(config["vocab_size"], hidden, 1)
    for index in range(config["num_hidden_layers"]):
        block = f"model.layers.{index}"
        yield from (norm(f"{block}.input_layernorm"), norm(f"{block}.post_attention_layernorm"))
        for name, n in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            yield from layer(f"{block}.self_attn.{name}", n, hidden)
        yield from layer(f"{block}.self_attn.o_proj", hidden, queries, 0.1)
        if "num_experts" not in config:
            yield from mlp(f"{block}.mlp", config["intermediate_size"])
            continue
        yield from (norm(f"{block}.self_attn.q_norm", head), norm(f"{block}.self_attn.k_norm", head))
        yield f"{block}.mlp.gate.weight", normal(config["num_experts"], hidden, hidden**-0.5)
        for expert in range(config["num_experts"]):
            yield from mlp(f"{block}.mlp.experts.{expert}", config["moe_intermediate_size"])
    yield from (norm("model.norm"), ("lm_head.weight", normal(config["vocab_size"], hidden, hidden**-0.5)))
