"""The loading of a 4-bit output layer, whose rows are a rank's share of the vocabulary and then padding."""

from typing import Any

from torch import Tensor

from fp4tune.integers import ceil_div


def load_head(layer: Any, param: Any, loaded_weight: Tensor) -> None:
    """vLLM's own loader takes the first axis for the vocabulary, which it is not in GPTQ and AWQ."""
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
