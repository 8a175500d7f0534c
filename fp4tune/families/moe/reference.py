"""An expert layer in plain torch, and the error that a kernel may add to it.

Errors of float32 sums are bounded by their worst case, as for every family. The roundings to 16 bits cannot be: the
worst cases of n of them add up to about sqrt(n) / 300 of a typical result, which for a real layer is more than a
missing k-tile changes. They are independent, so their sum is bounded by a multiple of the root of the sum of their
squared worst cases instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fp4tune.accuracy import ACCUMULATION, Expected
from fp4tune.codegen.operands import Arguments
from fp4tune.families import fp8
from fp4tune.families.moe import activations
from fp4tune.families.moe.examples import chosen_experts
from fp4tune.families.moe.shapes import Description
from fp4tune.formats import get_format, packing
from fp4tune.formats.layout import FEW_TOKENS, Layout
from fp4tune.lazy_torch import Tensor, torch

# The multiple of that root. It is 8.7 standard deviations if each error is uniform up to its worst case. It is 7 for
# the products of a small integer and a scale, half of which can be rounding ties.
RSS_MULTIPLE = 5
_CHUNK_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 24}  # of weights, or of partial sums, that are expanded at a time


class _Matrix(NamedTuple):
    """One expert's part of a stack, and of its bias."""

    data: Tensor
    layout: Layout
    expert: int
    bias: Tensor | None

    def chunks(self, dtype: torch.dtype, row_elements: int = 0, *, in_fp8: bool = False) -> Iterator[Tensor]:
        """Its rows, decoded a few at a time. The caller needs `row_elements` of memory for each row."""
        step = max(8, _CHUNK_ELEMENTS[self.data.device.type] // max(self.layout.k, row_elements) // 8 * 8)
        for first in range(0, self.layout.n, step):
            rows = slice(first, min(self.layout.n, first + step))
            if in_fp8:
                yield packing.fp8_values(self.data, self.layout, rows, self.expert)
            else:
                yield packing.values(self.data, self.layout, rows, dtype, self.expert)

    def times(self, x: Tensor) -> Tensor:
        product = torch.cat([x @ rows.T for rows in self.chunks(x.dtype)], 1)
        return product if self.bias is None else product + self.bias


class _Expert(NamedTuple):
    """An expert, and the choices that name it."""

    tokens: Tensor  # a token that names the expert twice is here twice
    weights: Tensor  # [choices, 1]
    gate: _Matrix | None
    up: _Matrix
    down: _Matrix


def _by_expert(arguments: Arguments, dtype: torch.dtype) -> Iterator[_Expert]:
    _, up, gate, down, ids, weights, gate_bias, up_bias, down_bias = arguments.inputs
    layer, top = Description.parse(str(arguments.layout)), ids.shape[-1]
    ids, weights = ids.flatten(), weights.flatten().to(dtype)

    def matrix(stack: Tensor, layout: Layout, bias: Tensor | None, expert: int) -> _Matrix:
        return _Matrix(stack, layout, expert, None if bias is None else bias[expert].to(dtype))

    for expert in chosen_experts(ids, layer.up.experts).tolist():
        choices = (ids == expert).nonzero()[:, 0]
        yield _Expert(
            choices // top,
            weights[choices, None],
            None if gate is None else matrix(gate, layer.up, gate_bias, expert),
            matrix(up, layer.up, up_bias, expert),
            matrix(down, layer.down, down_bias, expert),
        )


def result(arguments: Arguments, dtype: torch.dtype) -> Tensor:
    """The layer's result, computed in `dtype` throughout. Only the chosen experts are decoded."""
    x, (limit,) = arguments.inputs[0], arguments.factors
    activation, rows = Description.parse(str(arguments.layout)).activation, x.reshape(-1, x.shape[-1]).to(dtype)
    out = rows.new_zeros(rows.shape)
    with torch.autocast(x.device.type, enabled=False):
        for tokens, weights, gate, up, down in _by_expert(arguments, dtype):
            inputs = rows[tokens]
            inner = activations.activate(activation, gate.times(inputs) if gate else None, up.times(inputs), limit)
            out.index_add_(0, tokens, weights * down.times(inner))
    return out.view(x.shape)


class _Bounded(NamedTuple):
    """Exact values, with the two kinds of error that a kernel may have made in them."""

    exact: Tensor
    worst: Tensor  # the worst case of the float32 errors
    squares: Tensor  # the sum of the squared worst cases of the 16-bit roundings

    @property
    def slack(self) -> Tensor:
        return self.worst + RSS_MULTIPLE * self.squares.sqrt()

    def worst_rounding(self, dtype: torch.dtype) -> Tensor:
        """Half a step of `dtype`. Below the smallest normal number, the step no longer shrinks."""
        info = torch.finfo(dtype)
        return info.eps / 2 * (self.exact.abs() + self.slack).clamp(min=info.smallest_normal)


def _bounded_product(matrix: _Matrix, x: _Bounded, weight_error: float) -> _Bounded:
    """`weight_error` is the worst relative error of a rounded scale, and again of a rounded scaled weight."""
    group = matrix.layout.group_size or matrix.layout.k
    worst, squares = x.worst + ACCUMULATION * x.exact.abs(), x.squares + (weight_error * x.exact).square()
    if in_fp8 := matrix.layout.compute == "fp8":
        squares += (fp8.TRUNCATION / RSS_MULTIPLE * x.exact).square()

    def grouped(rows: Tensor) -> Tensor:
        """[groups, rows, group]"""
        return torch.nn.functional.pad(rows, (0, -matrix.layout.k % group)).unflatten(1, (-1, group)).transpose(0, 1)

    parts = []
    for rows in matrix.chunks(torch.float64, len(x.exact) * matrix.layout.groups if weight_error else 0, in_fp8=in_fp8):
        part = _Bounded(x.exact @ rows.T, worst @ rows.abs().T, squares @ rows.square().T)
        if weight_error:  # a scale is rounded once for its whole group, so its error is a fraction of the group's sum
            norms = torch.linalg.vector_norm(grouped(x.exact) @ grouped(rows).mT, dim=0)
            part.squares.add_((weight_error * norms).square())
        parts.append(part)
    y = _Bounded(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))
    y.worst.add_(y.exact.abs(), alpha=fp8.TRUNCATION * in_fp8)
    if matrix.bias is None:
        return y
    return _Bounded(y.exact + matrix.bias, y.worst + ACCUMULATION * matrix.bias.abs(), y.squares)


def _bounded_activation(activation: str, gate: _Bounded | None, up: _Bounded, limit: float) -> _Bounded:
    first = gate or up
    exact = activations.curve(activation, first.exact, limit)
    slope = activations.steepest(activation, first.exact, first.slack)
    if gate is None:
        return _Bounded(exact, slope * up.worst + ACCUMULATION * exact.abs(), slope**2 * up.squares)
    multiplier = activations.multiplier(activation, up.exact, limit)
    by_gate, by_up, exact = slope * (multiplier.abs() + up.slack), exact.abs(), exact * multiplier
    worst = by_gate * gate.worst + by_up * up.worst + ACCUMULATION * exact.abs()
    return _Bounded(exact, worst, by_gate**2 * gate.squares + by_up**2 * up.squares)


def _in_e4m3(hidden: _Bounded, dtype: torch.dtype) -> _Bounded:
    """The kernel's values differ a little from these, so a few of them round to the next E4M3 number."""
    rounded, sizes = fp8.round_tokens(hidden.exact.to(dtype)), hidden.exact.abs()
    steps = sizes.clamp(min=sizes.amax(1, keepdim=True) * 2.0**-14) / 8  # at most
    return _Bounded(rounded, hidden.worst, hidden.squares + (steps / 3).square())


def expected(arguments: Arguments, only: slice | None = None) -> Expected:
    """The exact result and its bound, as [tokens, k]: of all tokens, or of `only` some, which is quicker."""
    x, up, gate, down, ids, weights, *biases = arguments.inputs
    layer, (limit,), dtype = Description.parse(str(arguments.layout)), arguments.factors, x.dtype
    rounds_weights = get_format(layer.up.format).rounds_scaled_weights and x.numel() > FEW_TOKENS * layer.up.k
    in_fp8 = layer.up.compute == "fp8"
    weight_error = (rounds_weights and not in_fp8) * torch.finfo(dtype).eps / 2
    x, ids, weights = (tensor.reshape(-1, tensor.shape[-1])[only or slice(None)] for tensor in (x, ids, weights))
    some = arguments._replace(inputs=(x, up, gate, down, ids, weights, *biases))
    exact, slack = x.new_zeros(2, *x.shape, dtype=torch.float64)
    for expert in _by_expert(some, torch.float64):
        rows = fp8.round_tokens(x[expert.tokens]) if in_fp8 else x[expert.tokens].double()
        inputs = _Bounded(rows, torch.zeros_like(rows), torch.zeros_like(rows))
        gated = _bounded_product(expert.gate, inputs, weight_error) if expert.gate else None
        inner = _bounded_activation(layer.activation, gated, _bounded_product(expert.up, inputs, weight_error), limit)
        inner.squares.add_(inner.worst_rounding(dtype).square())
        y = _bounded_product(expert.down, _in_e4m3(inner, dtype) if in_fp8 else inner, weight_error)
        exact.index_add_(0, expert.tokens, expert.weights * y.exact)
        # The choices' bounds are simply added, since an expert that is named twice makes the same errors twice.
        error = y.slack + y.worst_rounding(dtype) + ACCUMULATION * y.exact.abs()
        slack.index_add_(0, expert.tokens, expert.weights.abs() * error)
    return Expected(exact, slack)
