"""What lies between the q/k/v product and attention: the norms of q and k, RoPE, and the write to the KV cache.

One operator runs them and then vLLM's attention. The cache's slots come from the forward context, so a compiled graph
must be split there. And a piece that follows a split reads fixed addresses, so q cannot be a result of its own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import attention as vllms
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name, direct_register_custom_op

from fp4tune.codegen.problem import Problem
from fp4tune.integrations.vllm.step.problems import class_of, problems_of
from fp4tune.runtime.dispatch import dispatch

# These backends lay out their caches as `caches_of` says.
BACKENDS = {
    "vllm.v1.attention.backends.flash_attn.FlashAttentionImpl",
    "vllm.v1.attention.backends.triton_attn.TritonAttentionImpl",
}
# These differ only in the table of cosines and sines that they fill.
_ROTATIONS = {
    "vllm.model_executor.layers.rotary_embedding.base.RotaryEmbedding",
    "vllm.model_executor.layers.rotary_embedding.llama3_rope.Llama3RotaryEmbedding",
    "vllm.model_executor.layers.rotary_embedding.yarn_scaling_rope.YaRNScalingRotaryEmbedding",
}
# vLLM's passes that look for the operators which ours would hide.
_PASSES = ("enable_qk_norm_rope_fusion", "fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache", "fuse_attn_quant")


def _forward(block: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    qkv, _ = block.qkv_proj(hidden_states)
    output: Tensor = block.o_proj(_attended(block, qkv, block.rotary_emb.cos_sin_cache, None, positions))[0]
    return output


def _forward_of_gpt_oss(block: Any, hidden_states: Tensor, positions: Tensor) -> Tensor:
    return _forward(block, positions, hidden_states)


def _forward_of_transformers(block: Any, hidden_states: Tensor, position_embeddings: Any, **_: Any) -> Any:
    """vLLM runs these models on a batch of one sequence, which holds all tokens."""
    cos, sin = position_embeddings
    return block.o_proj(_attended(block, block.qkv_proj(hidden_states)[0], cos, sin, None)[None]), None


_BLOCKS: dict[str, Any] = {
    "transformers.models.llama.modeling_llama.LlamaAttention": _forward_of_transformers,
    "transformers.models.qwen2.modeling_qwen2.Qwen2Attention": _forward_of_transformers,
    "vllm.model_executor.models.gpt_oss.OAIAttention": _forward_of_gpt_oss,
    "vllm.model_executor.models.mixtral.MixtralAttention": _forward,
    "vllm.model_executor.models.qwen3.Qwen3Attention": _forward,
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeAttention": _forward,
}


def take_attention(block: Any, config: Any) -> list[Problem]:
    compilation, dtype = config.compilation_config, config.model_config.dtype
    if (forward := _BLOCKS.get(class_of(block))) is None or not hasattr(block, "qkv_proj"):
        return []
    if any(getattr(compilation.pass_config, name) for name in _PASSES) or not _is_plain(layer := block.attn, dtype):
        return []
    if any(type(norm) is not RMSNorm or norm.weight.dtype != dtype for norm in _norms(block)):
        return []
    angles = dtype
    if forward is not _forward_of_transformers:
        rotation = block.rotary_emb
        if class_of(rotation) not in _ROTATIONS or not rotation.is_neox_style or rotation.rotary_dim != layer.head_size:
            return []
        angles = rotation.cos_sin_cache.dtype
    sizes = {"k": layer.head_size, "heads": layer.num_heads, "kv_heads": layer.num_kv_heads}
    if problems := problems_of("rope", sizes, config, angles="float32" if angles == torch.float32 else "16-bit"):
        block.forward = partial(forward, block)
        if "vllm::unified_attention_with_output" in (splits := compilation.splitting_ops) and _NAME not in splits:
            splits.append(_NAME)
    return problems


def _is_plain(layer: Any, dtype: torch.dtype) -> bool:
    """Whether it is a decoder's attention, with a 16-bit cache of its own."""
    if type(layer) is not vllms.Attention or class_of(layer.impl) not in BACKENDS or layer.attn_type != "decoder":
        return False
    is_own = layer.kv_sharing_target_layer_name is None and layer.head_size_v == layer.head_size
    return bool(is_own and layer.kv_cache_torch_dtype == dtype)


def _norms(block: Any) -> list[Any]:
    """Those of q and k, or none."""
    return [block.q_norm, block.k_norm] if hasattr(block, "q_norm") else []


def _attended(block: Any, qkv: Tensor, cos: Tensor, sin: Tensor | None, positions: Tensor | None) -> Tensor:
    layer, norms = block.attn, _norms(block)
    output = qkv.new_empty(qkv.shape[0], layer.num_heads * layer.head_size)
    q_weight, k_weight = [norm.weight for norm in norms] or (None, None)
    eps, name = norms[0].variance_epsilon if norms else 0.0, _encode_layer_name(layer.layer_name)
    torch.ops.fp4tune_vllm.attention(qkv, cos, sin, positions, q_weight, k_weight, eps, output, name)
    return output


def caches_of(layer: Any) -> tuple[Tensor, ...]:
    """The keys and the values, as [blocks, block_size, kv_heads, k]. vLLM keeps each value right behind its key."""
    return tuple(layer.kv_cache.transpose(1, 2).split(layer.head_size, -1))


def _attention(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    positions: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    output: Tensor,
    layer_name: LayerNameType,
) -> None:
    """Without `sin`, a row of `cos` has the cosines and then the sines. With it, each has a row for every token."""
    _, layer, _, slots = vllms.get_attention_context(_resolve_layer_name(layer_name))
    k, kv_heads = layer.head_size, layer.num_kv_heads
    angles = cos.chunk(2, -1) if sin is None else [each.contiguous()[0, :, : k // 2] for each in (cos, sin)]
    qkv = qkv.contiguous().unflatten(1, (-1, k))
    rotated = torch.empty_like(qkv)
    # A run that only measures memory has no slots. The tokens that pad a batch may have none, and are not attended to.
    paging = (None,) * 3 if slots is None else (slots, *caches_of(layer))
    real = slice(None if slots is None else len(slots))
    inputs = (qkv[real], *angles, None if positions is None else positions[real].contiguous(), q_weight, k_weight)
    dispatch("rope", (*inputs, *paging), rotated[real], (eps,), str(kv_heads), True)
    parts = rotated.split([layer.num_heads, kv_heads, kv_heads], 1)
    vllms.unified_attention_with_output(*parts, output.view(-1, layer.num_heads, k), layer_name)


_NAME, _library = "fp4tune_vllm::attention", torch.library.Library("fp4tune_vllm", "FRAGMENT")
direct_register_custom_op("attention", _attention, ["output"], target_lib=_library)
