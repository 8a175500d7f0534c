"""The plain matrix products of the families whose operands are both NVFP4, for `fp4tune bench`."""

from collections.abc import Sequence

from torch import Tensor

from fp4tune.codegen.rivals import Matmul, joined_rows
from fp4tune.families import nvfp4_operands
from fp4tune.formats.nvfp4 import BLOCK, Nvfp4

Pair = tuple[Tensor, Tensor]  # codes [rows, k / 2, l] and scales [rows, k / 16, l]


def matmuls(x: Pair, matrices: Sequence[Pair]) -> list[Matmul]:
    """One product for each of the batch's l entries."""

    def matmul(i: int) -> Matmul:
        codes, scales = (joined_rows([part[..., i] for part in parts]) for parts in zip(*matrices, strict=True))
        values, pair = nvfp4_operands.values(codes, scales).float(), (x[0][..., i], x[1][..., i])
        state = {"codes": codes, "scales": scales, "global_scale": values.new_ones(())}
        return Matmul(nvfp4_operands.values(*pair).half(), values, Nvfp4.name, BLOCK, state, pair)  # fp16 is exact

    return [matmul(i) for i in range(x[0].shape[-1])]
