"""torch, for the modules that describe families and formats. Commands that only list those must start without it.

It is imported when an attribute is first read, so an annotation such as `torch.dtype` must not be evaluated.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["Tensor", "torch"]


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        import torch  # torch.compile follows this statement, but not `import_module`

        return getattr(torch, name)


if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:
    torch, Tensor = _LazyTorch(), Any  # `Tensor` serves only in annotations
