"""The plain matrix product of `int4-gemv`, for `fp4tune bench`."""

import torch

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.rivals import Matmul
from fp4tune.formats.int4 import Int4
from fp4tune.formats.nibbles import unpack_nibbles


def matmul(arguments: Arguments, group_size: int) -> Matmul:
    weights, scales, x = arguments.inputs
    m, k = len(weights), len(x)
    codes = weights.view(torch.uint8) ^ 0x88  # from two's complement to an offset of 8
    values = (unpack_nibbles(codes).float() - 8) * scales.repeat_interleave(group_size)[: m * k].view(m, k)
    if k % group_size:  # the groups run across rows
        return Matmul(x[None], values, Int4.name, group_size, None)
    state = {"codes": codes, "scales": scales.view(m, -1), "group_size": torch.tensor(group_size)}
    return Matmul(x[None], values, Int4.name, group_size, state)
