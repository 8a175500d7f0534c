"""Checks on the tensors that callers pass. Each error names the argument. This does not import torch."""

from __future__ import annotations

from collections.abc import Sequence

from fp4tune.lazy_torch import Tensor, torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_count(family: str, kind: str, given: Sequence[object], names: Sequence[str]) -> None:
    if len(given) != len(names):
        raise TypeError(f"the {kind} of {family} are ({', '.join(names)}), but the call has {len(given)}")


def require_dtype(name: str, tensor: Tensor | None, *allowed: str) -> None:
    if tensor is None:
        raise TypeError(f"{name} must be a tensor, not None")
    if dtype_name(tensor.dtype) not in allowed:
        raise TypeError(f"{name} must be {' or '.join(allowed)}, not {dtype_name(tensor.dtype)}")


def require_shape(name: str, tensor: Tensor, shape: Sequence[int], reason: str) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)} {reason}, not {list(tensor.shape)}")


def require_contiguous(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}: pass {name}.contiguous()")


def output_strides(out: Tensor | None, shape: Sequence[int], dense: Sequence[int], dtype: str) -> tuple[int, ...]:
    """The strides that the result will have: those of `out`, checked, or else `dense`."""
    if out is None:
        return tuple(dense)
    require_dtype("out", out, dtype)
    require_shape("out", out, shape, "to hold the result")
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)) and out.numel():
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory")
    return out.stride()
