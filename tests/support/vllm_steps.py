"""Tiny mixtures for the tests of the whole step, and calls of their parts as vLLM makes them."""

import torch
from served_checkpoints import KINDS, write
from vllm_ranks import DEVICE

OFF = {"additional_config": {"fp4tune_whole_step": False}}
PRODUCTS = {"moe", "linear", "swiglu"}


def write_mixture(folder, model_type="qwen3_next", **changes):
    """As in most published mixtures, attention stays in 16 bits. Qwen3-Next has Qwen3.6's norms and shared expert."""
    kind = KINDS["modelopt"]._replace(config=KINDS["modelopt"].config | {"ignore": ["*attn*", "*gate", "lm_head"]})
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    if model_type == "qwen3_next":
        sizes |= {"layer_types": ["full_attention"], "shared_expert_intermediate_size": 128}
    return write(folder, model_type, kind, dtype="float16", which=r"expert.*_proj", **sizes | changes)


def tokens(count, dtype, width=256):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count)).to(DEVICE, dtype)


def run(rank, module, *inputs, **context):
    from vllm.forward_context import set_forward_context

    with rank.active(), set_forward_context(None, rank.config, **context), torch.inference_mode():
        return module(*inputs)


def blocks_of(rank):
    return [each for each in rank.model.modules() if hasattr(getattr(each, "experts", None), "router")]
