"""Calls with the ranges of real models, for the check of users' kernels.

A family's example has scales and activations near 1, which hides a kernel that keeps a product or a factor in 16 bits.
These operands come from fp4tune's own quantizers, and are sized so that each result is finite.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families.int4_gemv.tiling import GROUP
from fp4tune.families.packed import format_of, layout_of
from fp4tune.formats import get_format
from fp4tune.formats.format import BY_ROW
from fp4tune.formats.layout import Layout
from fp4tune.formats.quantize import quantize_nvfp4
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integers import ceil_div

_DISTINCT_ROWS = 251  # larger matrices repeat these, so that no matrix is ever whole in float32
_WEIGHT = 0.02  # the standard deviation of a trained layer's weights

NamedCalls = Iterator[tuple[str, Arguments]]


def real_calls(problem: Problem, generator: torch.Generator) -> NamedCalls:
    """Each call after a few words on its data. A family from another package has none: its example sets the range."""
    makers = {"nvfp4-gemv": _nvfp4_gemv, "nvfp4-dual-gemm": _nvfp4_dual_gemm, "int4-gemv": _int4_gemv}
    makers |= {"linear": _linear}
    return makers[problem.family](problem, generator) if problem.family in makers else iter(())


def _normal(generator: torch.Generator, rows: int, k: int) -> Tensor:
    return torch.randn(min(rows, _DISTINCT_ROWS), k, generator=generator, device=generator.device)


def _activations(generator: torch.Generator, rows: int, k: int, outliers: float) -> Tensor:
    """Rows of length 1, in which every hundredth channel is `outliers` times as large as the others."""
    x = _normal(generator, rows, k)
    x[:, 5::100] *= outliers
    return torch.nn.functional.normalize(x, dim=1)


def _repeated(tensor: Tensor, rows: int) -> Tensor:
    return tensor[torch.arange(rows, device=tensor.device) % len(tensor)]


class _Nvfp4Range(NamedTuple):
    words: str
    result: float  # the standard deviation of a product
    outliers: float = 1
    headroom: float = 1  # how much larger the global scales are than they need be, as after calibration on other data


_NVFP4_RANGES = (
    _Nvfp4Range("quantize_nvfp4's output, with scales up to 448", result=1),
    _Nvfp4Range("large activations with outliers", result=60, outliers=30),
    _Nvfp4Range("subnormal scales", result=1, headroom=2**15),
)


class _Nvfp4(NamedTuple):
    codes: Tensor
    scales: Tensor
    global_scale: float


def _nvfp4(values: Tensor, rows: int, l: int, headroom: float) -> _Nvfp4:
    codes, scales, factor = quantize_nvfp4(values, headroom * values.abs().max() / (6 * 448))
    codes, scales = (_repeated(each.view(torch.uint8), l * rows).view(l, rows, -1) for each in (codes, scales))
    return _Nvfp4(codes.permute(1, 2, 0), scales.view(torch.float8_e4m3fn).permute(1, 2, 0), float(factor))


def _nvfp4_gemv(problem: Problem, generator: torch.Generator) -> NamedCalls:
    m, k, l = (problem[name] for name in "mkl")
    for words, result, outliers, headroom in _NVFP4_RANGES:
        a = _nvfp4(_WEIGHT * _normal(generator, l * m, k), m, l, headroom)
        b = _nvfp4(result / _WEIGHT * _activations(generator, l, k, outliers), 1, l, headroom)
        yield words, Arguments((a.codes, b.codes, a.scales, b.scales, None), (a.global_scale * b.global_scale,))


def _nvfp4_dual_gemm(problem: Problem, generator: torch.Generator) -> NamedCalls:
    m, n, k, l = (problem[name] for name in "mnkl")
    for words, result, outliers, headroom in _NVFP4_RANGES:
        a = _nvfp4(result / _WEIGHT * _activations(generator, l * m, k, outliers), m, l, headroom)
        # The second matrix is the smaller, so that a gate that overflows exp() still has a result that fits float16.
        b1, b2 = (_nvfp4(size * _normal(generator, l * n, k), n, l, headroom) for size in (_WEIGHT, _WEIGHT / 16))
        inputs = (a.codes, b1.codes, b2.codes, a.scales, b1.scales, b2.scales, None, None)
        yield words, Arguments(inputs, (a.global_scale * b1.global_scale, a.global_scale * b2.global_scale))


def _int4_gemv(problem: Problem, generator: torch.Generator) -> NamedCalls:
    m, k, dtype = problem["m"], problem["k"], getattr(torch, problem.option("dtype"))
    small, large = (2.0**-10, 60_000.0) if dtype == torch.float16 else (2.0**-24, 2.0**20)
    for words, largest_x, result in (
        ("large activations", large, 1000),
        ("tiny scales", large, 0.1),
        ("tiny activations and large scales", small, 100),
    ):
        x = _activations(generator, 1, k, outliers=30)[0]
        length = largest_x / x.abs().max()
        values = result / length * _normal(generator, groups := ceil_div(m * k, GROUP), GROUP)
        state = get_format("int4").quantize(values, Layout("int4", len(values), GROUP, GROUP, False, "float32"))
        signed = _repeated(state["codes"] ^ 0x88, groups).flatten()[: m * k // 2]
        weights, scales = signed.view(torch.int32).view(m, k // 8), _repeated(state["scales"], groups).flatten()
        yield words, Arguments((weights, scales, (length * x).to(dtype)))


def _linear(problem: Problem, generator: torch.Generator) -> NamedCalls:
    layout, format, dtype = layout_of(problem), format_of(problem), getattr(torch, problem.option("dtype"))
    small, large = (2.0**-8, 20_000.0) if dtype == torch.float16 else (2.0**-24, 2.0**20)
    values = _WEIGHT * _normal(generator, layout.n, layout.k)
    state = format.quantize(values, replace(layout, n=len(values)))
    state |= {
        name: _repeated(t.view(torch.uint8), layout.n).view(t.dtype) for name, t in state.items() if name in BY_ROW
    }
    bias = torch.zeros(layout.n, dtype=dtype, device=generator.device)
    weight = QuantizedWeight._from_state(state, format.name)._data
    ranges = {"a trained layer's weights": 8.0, "large activations": large, "tiny activations": small}
    for words, largest_x in ranges.items():
        x = _repeated(_activations(generator, problem["m"], layout.k, outliers=30), problem["m"])
        yield words, Arguments(((largest_x / x.abs().max() * x).to(dtype), weight, bias), (), str(layout))
