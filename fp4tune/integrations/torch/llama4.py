"""Llama 4 gives its experts a copy of each token for each expert, already weighted, and zero unless it was chosen.

Two hooks turn that into a call of `Experts`, in which each of a token's choices is a token with one expert.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def is_experts(module: nn.Module) -> bool:
    return any(kind.__name__ == "Llama4TextExperts" for kind in type(module).__mro__)


def adapt(experts: nn.Module, block: Any) -> None:
    """Let packed experts take the place of those of a block. Pickles name the two hooks."""
    experts.register_forward_pre_hook(partial(gather, block.num_experts, block.top_k))
    experts.register_forward_hook(partial(scatter, block.num_experts, block.top_k))
    vars(experts)["_top"] = 1


def gather(count: int, top: int, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """An expert gives zeros for zeros, so it does not matter which one stands in for a choice that has no weight."""
    copies = inputs[0].view(count, -1, inputs[0].shape[-1])
    ids = copies.any(-1).byte().topk(top, 0).indices
    x = copies.gather(0, ids[..., None].expand(-1, -1, copies.shape[-1])).flatten(0, 1)
    return x, ids.reshape(-1, 1), torch.ones_like(x[:, :1])


def scatter(count: int, top: int, _: nn.Module, inputs: tuple[Tensor, Tensor, Tensor], y: Tensor) -> Tensor:
    y = y.view(top, -1, y.shape[-1])
    return y.new_zeros(count, *y.shape[1:]).scatter_(0, inputs[1].view(top, -1, 1).expand_as(y), y).flatten(0, 1)
