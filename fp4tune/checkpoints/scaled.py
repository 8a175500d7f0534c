"""FP8 and INT8 weights, one to a byte, which mixed checkpoints use for their most sensitive layers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import FLOATS
from fp4tune.checkpoints.parsed import ParsedExpanded
from fp4tune.checkpoints.tensors import E8M0, LayerTensors
from fp4tune.integers import ceil_div

BYTE_FORMATS = {"F8_E4M3": "fp8", "F8_E5M2": "fp8", "I8": "int8"}


def scaled(stored: LayerTensors, scale: str = "weight_scale", block: tuple[int, int] | None = None) -> ParsedExpanded:
    """`(weight - weight_zero_point) * scale`, with a scale for each `block` of (rows, columns).

    Without a block there is one scale for the whole matrix, or one for each row.
    """
    n, k = stored.require("weight", BYTE_FORMATS, None, None)
    shape = stored.header(scale).shape
    height, width = block or ((n, k) if math.prod(shape) == 1 else (1, k))
    if not all(type(size) is int and size > 0 for size in (height, width)):
        stored.refuse(f"its config gives blocks of {height!r} by {width!r}, which are not positive numbers")
    grid = ceil_div(n, height), ceil_div(k, width)
    # Writers add and drop dimensions of size 1 freely.
    fits = [size for size in shape if size != 1] == [size for size in grid if size != 1]
    stored.require(scale, (*FLOATS, *E8M0), *(shape if fits else grid))
    if has_zeros := "weight_zero_point" in stored.parts:
        stored.require("weight_zero_point", (*BYTE_FORMATS, "I32"), *shape)

    def read() -> Callable[[slice, torch.device], Tensor]:
        scales = stored.finite(scale)
        scales = (scales.view(torch.float8_e8m0fnu) if scales.element_size() == 1 else scales).float().reshape(grid)
        zeros = stored.tensor("weight_zero_point").float().reshape(grid) if has_zeros else None

        def values(rows: slice, device: torch.device) -> Tensor:
            def of_elements(of_blocks: Tensor) -> Tensor:
                of_rows = of_blocks.to(device)[torch.arange(n, device=device)[rows] // height]
                return of_rows if grid[1] == 1 else of_rows.repeat_interleave(width, 1)[:, :k]

            levels = stored.tensor("weight")[rows].to(device).float()
            return (levels if zeros is None else levels.sub_(of_elements(zeros))).mul_(of_elements(scales))

        return values

    dtype = stored.header("weight").dtype
    return ParsedExpanded(BYTE_FORMATS[dtype], (n, k), f"its weight is {dtype}, and the kernels take only 4 bits", read)
