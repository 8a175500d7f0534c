"""float32 products with a packed weight, in plain torch. They serve float32 models on the CPU, and gradients."""

import torch
from torch import Tensor

from fp4tune.checks import require_shape
from fp4tune.formats import packing
from fp4tune.formats.layout import Layout

# How many weights are expanded to float32 at a time. A GPU needs larger chunks to hide the cost of its launches.
_CPU_CHUNK, _GPU_CHUNK = 1 << 21, 1 << 24


def empty_result(x: Tensor, data: Tensor, layout_text: str, backward: bool) -> Tensor:
    """Check the operands, and allocate their product."""
    layout = Layout.parse(layout_text)
    if layout.experts:
        raise ValueError(f"weight is a stack of {layout.experts} experts, not an [n, k] matrix")
    packing.require_fit("weight", data, layout)
    inner, outer = (layout.n, layout.k) if backward else (layout.k, layout.n)
    require_shape("x", x, (*x.shape[:-1], inner), "to match the weight")
    return x.new_empty(*x.shape[:-1], outer)


def product(x: Tensor, data: Tensor, layout_text: str, backward: bool) -> Tensor:
    """`x @ weight.T`, or `x @ weight` for the backward pass, with the weight's columns in their stored order."""
    return _multiply(x, data, Layout.parse(layout_text), backward, empty_result(x, data, layout_text, backward))


def grouped_product(x: Tensor, data: Tensor, layout_text: str, backward: bool, ids: Tensor) -> Tensor:
    """The same for a stack, where each row of x meets the expert that its id names."""
    layout, result = Layout.parse(layout_text), empty_grouped_result(x, data, layout_text, backward, ids)
    for expert in ids.unique().tolist():
        rows = (ids == expert).nonzero()[:, 0]
        result[rows] = _multiply(x[rows], data, layout, backward, result[rows], expert)
    return result


def empty_grouped_result(x: Tensor, data: Tensor, layout_text: str, backward: bool, ids: Tensor) -> Tensor:
    layout = Layout.parse(layout_text)
    return x.new_empty(x.shape[0], layout.k if backward else layout.n)


def _multiply(x: Tensor, data: Tensor, layout: Layout, backward: bool, result: Tensor, expert: int = 0) -> Tensor:
    result.zero_()
    step = max(8, (_CPU_CHUNK if x.is_cpu else _GPU_CHUNK) // layout.k)
    with torch.autocast(x.device.type, enabled=False):
        for first in range(0, layout.n, step):
            rows = slice(first, min(layout.n, first + step))
            weights = packing.values(data, layout, rows, torch.float32, expert)
            if backward:
                result += x[..., rows] @ weights
            else:
                result[..., rows] = x @ weights.T
    return result
