"""The 128x4 layout that Blackwell's tensor cores, and some checkpoints, keep block scales in."""

import torch
from torch import Tensor

from fp4tune.integers import ceil_div


def _as_bytes(scales: Tensor, least_dims: int) -> Tensor:
    if not isinstance(scales, Tensor) or scales.element_size() != 1:
        raise TypeError(f"scales must be a tensor of one-byte elements, not {getattr(scales, 'dtype', type(scales))}")
    if scales.dim() < least_dims:
        raise ValueError(f"scales must have at least {least_dims} dimensions, not shape {list(scales.shape)}")
    return scales.view(torch.uint8)


def swizzle_scales(scales: Tensor) -> Tensor:
    """`[..., rows, columns]` as `[..., bytes]`: tiles of 128 x 4, padded with zeros, as `torch._scaled_mm` takes."""
    data = _as_bytes(scales, 2)
    rows, columns = data.shape[-2:]
    padded = torch.nn.functional.pad(data, (0, -columns % 4, 0, -rows % 128))
    tiles = padded.reshape(*data.shape[:-2], ceil_div(rows, 128), 4, 32, ceil_div(columns, 4), 4)
    return tiles.transpose(-4, -2).flatten(-5).view(scales.dtype)


def unswizzle_scales(scales: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `swizzle_scales`, without the padding. One matrix's bytes may come in any shape."""
    data, down, across = _as_bytes(scales, 1), ceil_div(rows, 128), ceil_div(columns, 4)
    size = 512 * down * across
    if min(rows, columns) < 0 or size not in (data.shape[-1], data.numel()):
        raise ValueError(f"{rows} x {columns} scales take {size} bytes when swizzled, not shape {list(data.shape)}")
    batch = data.shape[:-1] if data.shape[-1] == size else ()
    plain = data.reshape(*batch, down, across, 32, 4, 4).transpose(-4, -2).reshape(*batch, 128 * down, 4 * across)
    return plain[..., :rows, :columns].contiguous().view(scales.dtype)
