"""The several results of an operator whose kernel writes one buffer."""

import math

import torch
from torch import Tensor


def apart(buffer: Tensor, *parts: tuple[tuple[int, ...], torch.dtype]) -> tuple[Tensor, ...]:
    """Its neighbouring parts, by their shapes and dtypes. Each has a storage of its own, which keeps the buffer alive.

    torch forbids results that share a storage. And a compiler that saw views would copy one before it was written to.
    """
    storage, start, results = buffer.untyped_storage(), 0, []
    for shape, dtype in parts:
        end = start + math.prod(shape) * dtype.itemsize
        results.append(buffer.new_empty(0, dtype=dtype).set_(storage[start:end]).view(shape))
        start = end
    return tuple(results)
