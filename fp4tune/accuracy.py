"""What counts as right: each element within eps_out * |exact| + C * 2^-24 * sum(|a * b|) + the smallest step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fp4tune.lazy_torch import Tensor, torch

C = 32  # covers float32 sums in any order, and tensor cores, which truncate as they accumulate
ACCUMULATION = C * 2.0**-24
_STEEPEST_SILU = 1.1
_SHOWN = 3  # wrong elements in a message
_CHUNK_ELEMENTS = 1 << 24  # of weights expanded to float64 at a time


@dataclass(frozen=True)
class Expected:
    exact: Tensor  # float64
    slack: Tensor  # the error allowed before the result is rounded to its type

    def scaled(self, factor: float | Tensor) -> Expected:
        return Expected(self.exact * factor, (self.slack * factor).abs())

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> Expected:
        return Expected(rearrange(self.exact), rearrange(self.slack))

    def tolerance(self, dtype: torch.dtype) -> Tensor:
        info = torch.finfo(dtype)
        return info.eps * self.exact.abs() + self.slack + info.smallest_normal * info.eps

    def finite_in(self, dtype: torch.dtype) -> bool:
        return bool(self.exact.to(dtype).isfinite().all())

    def mismatch(self, result: Tensor) -> str | None:
        """How `result` breaks the bound, or None if it keeps it. NaN is right only where the exact result is NaN."""
        if result.shape != self.exact.shape:
            return f"the result has shape {list(result.shape)}, not {list(self.exact.shape)}"
        tolerance, value = self.tolerance(result.dtype), result.to(self.exact.device).double()
        wrong = ~(((value - self.exact).abs() <= tolerance) | (value.isnan() & self.exact.isnan()))
        if not wrong.any():
            return None
        firsts = (
            f"{list(at)} is {float(value[at]):.8g}, not {float(self.exact[at]):.8g} +- {float(tolerance[at]):.2g}"
            for at in map(tuple, wrong.nonzero()[:_SHOWN].tolist())
        )
        return "; ".join([f"{int(wrong.sum())} of {wrong.numel()} elements are wrong", *firsts])


def product(
    x: Tensor, rows: int, weights: Callable[[slice], Tensor], error: float = ACCUMULATION, power: int = 1
) -> Expected:
    """x [..., tokens, k] times the transpose of a [..., rows, k] matrix, whose float64 rows `weights` decodes.

    The slack is `error` times that p-norm of a dot product's terms.
    """
    step = max(1, _CHUNK_ELEMENTS * x.shape[-2] // max(1, x.numel()))
    exact, magnitude = [], []
    for first in range(0, rows, step):
        part = weights(slice(first, min(rows, first + step))).mT
        exact.append(x @ part)
        magnitude.append(x.abs().pow_(power) @ part.abs().pow_(power) if error else torch.zeros_like(exact[-1]))
    return Expected(torch.cat(exact, -1), error * torch.cat(magnitude, -1).pow_(1 / power))


def gated(gate: Expected, up: Expected) -> Expected:
    """silu(gate) * up, with the errors of both carried through."""
    activated = torch.nn.functional.silu(gate.exact)
    slack = _STEEPEST_SILU * gate.slack * (up.exact.abs() + up.slack) + activated.abs() * up.slack
    return Expected(activated * up.exact, slack)
