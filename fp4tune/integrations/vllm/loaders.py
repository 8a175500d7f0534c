"""Weight loaders for the tensors that vLLM's own would divide wrongly among the ranks."""

from typing import Any

from torch import Tensor

from fp4tune.integers import ceil_div


def load_head(layer: Any, param: Any, loaded_weight: Tensor) -> None:
    """A rank's share of the vocabulary, and then padding. vLLM's loader would look for it along the first axis."""
    if (axis := getattr(param, "output_dim", None)) is None:
        param.data.copy_(loaded_weight.reshape(param.shape))
        return
    rows, loaded, size = param.data.movedim(axis, 0), loaded_weight.movedim(axis, 0), param.packed_factor
    if loaded.shape != (ceil_div(layer.org_vocab_size, size), *rows.shape[1:]):
        raise ValueError(
            f"{layer.prefix} has a tensor of {list(loaded_weight.shape)}, which does not fit "
            f"{layer.org_vocab_size} tokens and {layer.embedding_dim} columns"
        )
    own = loaded[layer.shard_indices.padded_org_vocab_start_index // size :][: len(rows)]
    rows[: len(own)].copy_(own)
    # vLLM drops the padding's logits. Scales of 0 there would lie outside the range of the fastest kernels.
    rows[len(own) :].copy_(loaded[:1].expand(len(rows) - len(own), -1))


def load_expert_scales(
    layer: Any, param: Any, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int, **more: Any
) -> Any:
    """ModelOpt's Llama 4 has one tensor for the scales of all experts, in which up's lie behind gate's."""
    if loaded_weight.dim() != 3 or len(loaded_weight) != layer.moe_config.num_experts:
        return layer.weight_loader(param, loaded_weight, weight_name, shard_id, expert_id, **more)
    has_both = shard_id == "w1" and loaded_weight.shape[1] == 2 * layer.moe_config.intermediate_size
    shards = ("w1", "w3") if has_both else (shard_id,)
    for expert, scales in enumerate(loaded_weight):
        for shard, rows in zip(shards, scales.chunk(len(shards)), strict=True):
            layer.weight_loader(param, rows, weight_name, shard, expert)
    return True


load_expert_scales.supports_moe_loading = True  # type: ignore[attr-defined]
