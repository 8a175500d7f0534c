"""The two Triton kernels that turn Humming's two grouped GEMMs into an expert layer."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 512  # columns


@triton.jit
def _activate(wide, inner, n, limit, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if GATED:
        gate = tl.load(wide + 2 * row * n + column, column < n).to(tl.float32)
        up = tl.load(wide + (2 * row + 1) * n + column, column < n).to(tl.float32)
    else:
        gate = tl.load(wide + row * n + column, column < n).to(tl.float32)
        up = tl.full((BLOCK,), 1.0, tl.float32)
    if ACTIVATION == "relu2":
        value = tl.maximum(gate, 0.0) * gate * up
    elif ACTIVATION == "gelu_tanh":
        value = gate * tl.sigmoid(1.5957691 * (gate + 0.044715 * gate * gate * gate)) * up
    elif ACTIVATION == "silu":
        value = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "situ":  # tanh(z) = 2 sigmoid(2 z) - 1
        value = limit * (2 * tl.sigmoid(2 * gate / limit) - 1) * tl.sigmoid(gate) * (50 * tl.sigmoid(up / 12.5) - 25)
    elif ACTIVATION == "swiglustep":
        value = tl.minimum(gate * tl.sigmoid(gate), limit) * tl.maximum(tl.minimum(up, limit), -limit)
    else:
        gate = tl.minimum(gate, limit)
        up = tl.maximum(tl.minimum(up, limit), -limit)
        if ACTIVATION == "gpt_oss":
            value = gate * tl.sigmoid(1.702 * gate) * (up + 1.0)
        else:
            value = gate * tl.sigmoid(gate) * up
    tl.store(inner + row * n + column, value, column < n)


@triton.jit
def _weighted_sum(results, weights, out, k, TOP: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP):
        row = token * TOP + choice
        total += tl.load(weights + row) * tl.load(results + row * k + column, column < k).to(tl.float32)
    tl.store(out + token * k + column, total, column < k)


def activate(wide: Tensor, inner: Tensor, activation: str, limit: float) -> None:
    """`inner` [rows, n] from `wide` [rows, 2 n], whose first half is the gate's. Without a gate it is [rows, n]."""
    rows, n = inner.shape
    _activate[rows, triton.cdiv(n, _BLOCK)](wide, inner, n, limit, activation, wide.shape[1] > n, _BLOCK)


def weighted_sum(results: Tensor, weights: Tensor, out: Tensor) -> None:
    """`out` [tokens, k] from `results` [tokens * top, k] and `weights` [tokens, top]."""
    tokens, k = out.shape
    _weighted_sum[tokens, triton.cdiv(k, _BLOCK)](results, weights, out, k, weights.shape[1], _BLOCK)
