"""Telling swizzled NVFP4 block scales from plain ones by their values, for files that do not say which they hold.

A trained matrix has large rows and large columns, so the means of its rows and columns explain much of the variance of
log2(scale). Another order of the same scales explains less. Random weights have no such structure, and always pass.
"""

import random
from collections.abc import Iterable, Sequence
from statistics import median
from typing import TypeVar

import torch
from torch import Tensor

from fp4tune.formats.swizzle import unswizzle_scales

T = TypeVar("T")
_BAND = 128  # rows. Swizzling moves a scale only within its band.
_MOST_BANDS = 16  # that are read of a layer
_MOST_LAYERS = 15
_LEAST_SCALE = 2**-9
# SmolLM2-135M's 210 layers have ratios of at least 1 when plain, and a median of 0.28 when swizzled.
_SWIZZLED_RATIO = 0.6
_BEYOND_CHANCE = 2  # times what the means of random values explain, which is eight deviations or more


def may_be_swizzled(shape: Sequence[int]) -> bool:
    """Swizzling pads a matrix of scales to whole tiles of 128 by 4."""
    return len(shape) == 2 and shape[0] % _BAND == 0 and shape[1] % 4 == 0


def some_of(layers: Sequence[T]) -> list[T]:
    """Enough layers to judge a model by, and the same ones each time."""
    return random.Random(0).sample(layers, min(len(layers), _MOST_LAYERS))


def require_plain_scales(scales: Iterable[Tensor], name: str) -> None:
    """Refuse a model if the median of some of its layers looks swizzled.

    Each tensor holds a layer's E4M3 scales as they are stored, with all their columns, and any whole bands of rows.
    """
    # With four columns, swizzling only reorders the rows, which leaves no trace.
    telling = [each for each in scales if may_be_swizzled(each.shape) and each.shape[1] > 4 and not each.is_meta]
    if telling and median(map(_ratio, some_of(telling))) < _SWIZZLED_RATIO:
        raise ValueError(
            f"cannot read {name}: its block scales look swizzled, as ModelOpt's enable_swizzle_layout leaves them, but "
            'nothing in it says so. Export it without that option, or add "scale_layout": "swizzled" to its '
            'quantization config ("linear" if you know that they are not)'
        )


def _ratio(scales: Tensor) -> float:
    """The structure of the scales as they are stored, over that after unswizzling. 1 stands for no evidence."""
    stored = scales[: _BAND * _MOST_BANDS].detach().cpu()
    rows, columns = stored.shape
    as_stored, unswizzled = (
        each.float().abs().nan_to_num(0).clamp(min=_LEAST_SCALE)
        for each in (stored, unswizzle_scales(stored, rows, columns))
    )
    # Sparse and periodic matrices, such as the identity, are not trained ones, and have structure in any order.
    if 2 * (as_stored == _LEAST_SCALE).sum() > as_stored.numel() or 2 * len(torch.unique(as_stored, dim=0)) < rows:
        return 1.0
    by_chance, explained = 1 / _BAND + 1 / columns, _explained(unswizzled)
    return _explained(as_stored) / explained if explained > _BEYOND_CHANCE * by_chance else 1.0


def _explained(scales: Tensor) -> float:
    """The share of the variance of log2(scale) within each band that the means of its rows and columns explain."""
    bands = scales.log2().unflatten(0, (-1, _BAND))
    bands = bands - bands.mean((1, 2), keepdim=True)
    return float((bands.mean(1).square().mean() + bands.mean(2).square().mean()) / bands.square().mean())
