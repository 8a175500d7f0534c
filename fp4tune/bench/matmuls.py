"""The matrix products inside the package's own operations, in the plain forms that other libraries take."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families import nvfp4_operands
from fp4tune.families.int4_gemv.family import GROUP
from fp4tune.families.linear.kernels import layout_of
from fp4tune.formats.nibbles import unpack_nibbles
from fp4tune.formats.weight import QuantizedWeight


@dataclass(frozen=True)
class Matmul:
    """x times the transpose of a 4-bit matrix. A gate's rows lie above those of its up matrix."""

    x: Tensor  # [tokens, k]
    values: Tensor  # float32 [n, k]
    state: dict[str, Tensor] | None  # as QuantizedWeight.state_dict gives it; None if groups run across rows
    x_nvfp4: tuple[Tensor, Tensor] | None = None  # the codes and scales of x, if it is 4-bit too

    @property
    def dtype(self) -> torch.dtype:
        """The 16-bit type to compute in."""
        return torch.bfloat16 if self.x.dtype == torch.bfloat16 else torch.float16

    @property
    def format(self) -> str:
        return "nvfp4" if self.state and "group_size" not in self.state else "int4"

    @property
    def group_size(self) -> int:
        assert self.state
        return int(self.state.get("group_size", 16))


def matmuls(problem: Problem, arguments: Arguments) -> list[Matmul]:
    """One for each of a batch, without the operation's bias, factors and gating. Empty for a family from outside."""
    return _FAMILIES[problem.family](problem, arguments.inputs) if problem.family in _FAMILIES else []


def _stacked(parts: list[Tensor]) -> Tensor:
    if parts[0].dtype == torch.float8_e4m3fn:
        return torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)
    return torch.cat(parts)


def _both_nvfp4(problem: Problem, x: tuple[Tensor, Tensor], codes: list[Tensor], scales: list[Tensor]) -> list[Matmul]:
    def matmul(i: int) -> Matmul:
        pair = x[0][..., i], x[1][..., i]
        state = {"codes": _stacked([t[..., i] for t in codes]), "scales": _stacked([t[..., i] for t in scales])}
        values = nvfp4_operands.values(state["codes"], state["scales"]).float()
        state["global_scale"] = values.new_ones(())
        return Matmul(nvfp4_operands.values(*pair).half(), values, state, pair)  # fp16 holds x exactly

    return [matmul(i) for i in range(problem["l"])]


def _nvfp4_gemv(problem: Problem, inputs: tuple[Tensor, ...]) -> list[Matmul]:
    a, b, sfa, sfb = inputs[:4]
    return _both_nvfp4(problem, (b, sfb), [a], [sfa])


def _nvfp4_dual_gemm(problem: Problem, inputs: tuple[Tensor, ...]) -> list[Matmul]:
    a, b1, b2, sfa, sfb1, sfb2 = inputs[:6]
    return _both_nvfp4(problem, (a, sfa), [b1, b2], [sfb1, sfb2])


def _int4_gemv(problem: Problem, inputs: tuple[Tensor, ...]) -> list[Matmul]:
    (weights, scales, x), m, k = inputs, problem["m"], problem["k"]
    codes = weights.view(torch.uint8) ^ 0x88  # from two's complement to an offset of 8
    values = (unpack_nibbles(codes).float() - 8) * scales.repeat_interleave(GROUP)[: m * k].view(m, k)
    if k % GROUP:
        return [Matmul(x[None], values, None)]
    return [Matmul(x[None], values, {"codes": codes, "scales": scales.view(m, -1), "group_size": torch.tensor(GROUP)})]


def _packed(problem: Problem, x: Tensor, *matrices: Tensor) -> list[Matmul]:
    """Stacked NVFP4 matrices share the first one's global scale."""
    states = [QuantizedWeight(data, layout_of(problem)).state_dict() for data in matrices]
    state = {name: _stacked([each[name] for each in states]) if t.dim() == 2 else t for name, t in states[0].items()}
    return [Matmul(x, QuantizedWeight.from_state_dict(state).dequantize(), state)]


_FAMILIES: dict[str, Callable[[Problem, tuple[Tensor, ...]], list[Matmul]]] = {
    "nvfp4-gemv": _nvfp4_gemv,
    "nvfp4-dual-gemm": _nvfp4_dual_gemm,
    "int4-gemv": _int4_gemv,
    "linear": lambda problem, inputs: _packed(problem, *inputs[:2]),
    "swiglu": lambda problem, inputs: _packed(problem, *inputs),
}
