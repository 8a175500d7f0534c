"""The plain matrix products inside each built-in operation, in the form that other libraries take."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families import nvfp4_operands
from fp4tune.families.int4_gemv.tiling import GROUP
from fp4tune.families.packed import layout_of
from fp4tune.formats.int4 import Int4
from fp4tune.formats.layout import Layout
from fp4tune.formats.nibbles import unpack_nibbles
from fp4tune.formats.nvfp4 import BLOCK, Nvfp4
from fp4tune.formats.state import BY_ROW
from fp4tune.formats.weight import QuantizedWeight

Nvfp4Pair = tuple[Tensor, Tensor]  # codes and scales


@dataclass(frozen=True)
class Matmul:
    """x times the transpose of a 4-bit matrix."""

    x: Tensor  # [tokens, k]
    values: Tensor  # float32 [n, k]; a gate's rows lie above those of its up matrix
    format: str  # a name in the registry of weight formats
    group_size: int  # the weights that share a scale, or 0 for a whole row
    state: dict[str, Tensor] | None  # as QuantizedWeight.state_dict gives it; None if groups run across rows
    x_quantized: Nvfp4Pair | None = None  # the codes and scales of x, if it is in that format too

    @property
    def dtype(self) -> torch.dtype:
        """The 16-bit type to compute in."""
        return torch.bfloat16 if self.x.dtype == torch.bfloat16 else torch.float16


def matmuls(problem: Problem, example: Arguments) -> list[Matmul]:
    """The batch of products in an example, without bias, factors or gating. It is empty for any other family."""
    match problem.family, example.inputs:
        case "linear", (x, weight, _):
            return [_packed(x, [weight], layout_of(problem))]
        case "swiglu", (x, gate, up):
            return [_packed(x, [gate, up], layout_of(problem))]
        case "int4-gemv", (weights, scales, x):
            return [_int4_gemv(weights, scales, x)]
        case "nvfp4-gemv", (a, b, sfa, sfb, _):
            return [_nvfp4((b, sfb), [(a, sfa)], i) for i in range(problem["l"])]
        case "nvfp4-dual-gemm", (a, b1, b2, sfa, sfb1, sfb2, _, _):
            return [_nvfp4((a, sfa), [(b1, sfb1), (b2, sfb2)], i) for i in range(problem["l"])]
    return []


def _packed(x: Tensor, matrices: Sequence[Tensor], layout: Layout) -> Matmul:
    """Packed matrices as one. It has the first one's global scale, if the format has that."""
    states = [QuantizedWeight(data, layout).state_dict() for data in matrices]
    state = states[0] | {name: _joined_rows([each[name] for each in states]) for name in BY_ROW if name in states[0]}
    values = QuantizedWeight._from_state(state, layout.format).dequantize()
    return Matmul(x, values, layout.format, layout.group_size, state)


def _int4_gemv(weights: Tensor, scales: Tensor, x: Tensor) -> Matmul:
    m, k = len(weights), len(x)
    codes = weights.view(torch.uint8) ^ 0x88  # from two's complement to an offset of 8
    values = (unpack_nibbles(codes).float() - 8) * scales.repeat_interleave(GROUP)[: m * k].view(m, k)
    if k % GROUP:  # the groups run across rows
        return Matmul(x[None], values, Int4.name, GROUP, None)
    state = {"codes": codes, "scales": scales.view(m, -1), "group_size": torch.tensor(GROUP)}
    return Matmul(x[None], values, Int4.name, GROUP, state)


def _nvfp4(x: Nvfp4Pair, matrices: Sequence[Nvfp4Pair], i: int) -> Matmul:
    """Entry i of a batch, whose codes are [rows, k / 2, l] and whose scales are [rows, k / 16, l]."""
    codes, scales = (_joined_rows([part[..., i] for part in parts]) for parts in zip(*matrices, strict=True))
    values, pair = nvfp4_operands.values(codes, scales).float(), (x[0][..., i], x[1][..., i])
    state = {"codes": codes, "scales": scales, "global_scale": values.new_ones(())}
    return Matmul(nvfp4_operands.values(*pair).half(), values, Nvfp4.name, BLOCK, state, pair)  # fp16 is exact


def _joined_rows(parts: Sequence[Tensor]) -> Tensor:
    """Matrices one below the other. They are joined as bytes, because torch cannot concatenate float8 everywhere."""
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts]).view(parts[0].dtype)
