"""The public operations between a decoder's 4-bit products. Their weights are ordinary tensors, read where they lie."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp4tune.checks import dtype_name
from fp4tune.families.step.routing import Routing, unpacked
from fp4tune.runtime.dispatch import dispatch, traced
from fp4tune.runtime.ops import _require_tensors


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, gemma: bool = False, out: Tensor | None = None) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` over the last axis of bf16 or fp16 `x`. Gemma's has `1 + weight`.

    `weight` is `[k]`, in x's dtype or, without `gemma`, in float32.
    """
    inputs = {"x": _dense(x), "weight": weight, "residual": None}
    return _call("rms-norm", inputs, 2, out, (float(eps),), "gemma" if gemma else "plain")


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, gemma: bool = False, out: Tensor | None = None
) -> Tensor:
    """The `rms_norm` of `x + residual`, and that sum, stacked as `[2, ..., k]`: `x, residual = add_rms_norm(...)`."""
    inputs = {"x": _dense(x), "weight": weight, "residual": _dense(residual)}
    return _call("rms-norm", inputs, 3, out, (float(eps),), "gemma" if gemma else "plain")


def route(
    x: Tensor,
    router: Tensor,
    top: int,
    *,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    correction: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    float32_logits: bool = False,
    padding: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    gemma: bool = False,
) -> Routing:
    """Each token's `top` experts, best first, as int32 `ids` and float32 `weights` for `moe`.

    The logits `x @ router.T + bias` are rounded to x's dtype, unless `float32_logits`. Their "softmax" or "sigmoid"
    gives the scores. Experts are chosen by score plus `correction`, from the best `top_groups` of `groups`. The weights
    are their scores, divided by their sum if `renormalize`, times `scale`. A token for which the bool `padding` is true
    gets the ids -1 and the weights 0. With `residual` and `norm_weight`, `add_rms_norm` comes first, and the result
    has the new `x` and `residual`.
    """
    if type(top) is not int or type(groups) is not int or type(top_groups) is not int:
        raise TypeError(f"top, groups and top_groups must be integers, not {top!r}, {groups!r} and {top_groups!r}")
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring must be softmax or sigmoid, not {scoring!r}")
    x, correction = _dense(x), correction.float() if isinstance(correction, Tensor) else correction
    inputs = {"x": x, "router": router, "bias": bias, "correction": correction, "padding": _dense(padding)}
    inputs |= {"residual": _dense(residual), "norm_weight": norm_weight}
    rule = f"{top} {groups} {top_groups} {scoring} {bool(renormalize)} {bool(float32_logits)} {bool(gemma)}"  # a Rule
    return unpacked(_call("route", inputs, 2, None, (float(scale), float(eps)), rule), x, top, residual is not None)


def linear16(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, constant: bool = False, out: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias` for a contiguous `[n, k]` weight, all in bf16 or all in fp16. It is made for few tokens.

    A `constant` weight is read while the kernels ahead still run, so synchronize once after writing it.
    """
    inputs = {"x": _dense(x), "weight": weight, "bias": _dense(bias)}
    return _call("linear16", inputs, 2, out, (), "constant" if constant else None)


def linear8(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """`(x_scale * x) @ (weight_scale * weight).T + bias` in `dtype`, for few tokens and a contiguous `[n, k]` weight.

    `x` and `weight` are float8_e4m3fn. Each scale is float32, and holds one number or one for each row of its tensor.
    """
    inputs = {"x": _dense(x), "weight": weight, "x_scale": _dense(x_scale), "weight_scale": _dense(weight_scale)}
    return _call("linear8", inputs | {"bias": _dense(bias)}, 4, out, (), dtype_name(dtype))


def add_shared_expert(
    routed: Tensor,
    shared: Tensor,
    x: Tensor | None = None,
    gate: Tensor | None = None,
    *,
    scale: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """`scale * routed + sigmoid(x @ gate) * shared`, for a `gate` of `[k]` or `[1, k]`. Without one, a plain sum."""
    inputs = {"routed": _dense(routed), "shared": _dense(shared), "x": _dense(x), "gate": gate}
    return _call("shared-expert", inputs, 2, out, (float(scale),))


def rope(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
    *,
    positions: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    slots: Tensor | None = None,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
) -> Tensor:
    """A copy of `qkv`, which is `[tokens, heads + 2 * kv_heads, k]`, with each head of q and k rotated as in Llama.

    `cos` and `sin` are `[rows, k / 2]`. A token takes the row that the int64 `positions` gives, or else its own. With
    `q_weight` or `k_weight`, those heads first get an `rms_norm`. With the int64 `slots`, k and v are also written to
    caches of `[blocks, block_size, kv_heads, k]`, at `block * block_size + place`. A slot of -1 is skipped.
    """
    if type(kv_heads) is not int:
        raise TypeError(f"kv_heads must be an integer, not {kv_heads!r}")
    inputs = {"qkv": _dense(qkv), "cos": cos, "sin": sin}
    optional = {"positions": _dense(positions), "q_weight": q_weight, "k_weight": k_weight, "slots": _dense(slots)}
    caches = {"key_cache": key_cache, "value_cache": value_cache}
    _require_tensors(None, **inputs, **{name: each for name, each in (optional | caches).items() if each is not None})
    if key_cache is None or value_cache is None:
        return _call("rope", inputs | optional | caches, 3, None, (float(eps),), str(kv_heads))
    result: Tensor = torch.ops.fp4tune.rope([*(inputs | optional).values()], *caches.values(), eps, str(kv_heads))
    return result


def _dense(tensor: Any) -> Any:
    return tensor.contiguous() if isinstance(tensor, Tensor) else tensor


def _call(
    family: str,
    inputs: dict[str, Any],
    required: int,
    out: Tensor | None,
    factors: tuple[float, ...] = (),
    layout: str | None = None,
) -> Tensor:
    """The first `required` inputs cannot be None."""
    values = tuple(inputs.values())
    try:
        if values[required - 1] is None:
            raise AttributeError
        return (traced if is_compiling() else dispatch)(family, values, out, factors, layout)
    except AttributeError:
        given = {name: value for i, (name, value) in enumerate(inputs.items()) if i < required or value is not None}
        _require_tensors(out, **given)
        raise
