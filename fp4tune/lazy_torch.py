"""torch, for the modules that describe families and formats. Commands that only list those must start without it.

It is imported when an attribute is first read, so an annotation such as `torch.dtype` must not be evaluated.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Tensor", "torch"]


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch"), name)


if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:
    torch, Tensor = _LazyTorch(), Any  # `Tensor` serves only in annotations
