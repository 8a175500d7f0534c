"""Backward passes. `linear`, `swiglu` and `moe` have one, in float32, for all but their weights. Any other raises."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fp4tune.errors import Fp4tuneError
from fp4tune.families.moe.activations import activate
from fp4tune.families.moe.shapes import Description

Compute = Callable[[tuple[Any, ...]], Tensor]  # from a call's inputs to its result


def differentiable(
    compute: Compute, family: str, inputs: tuple[Any, ...], factors: Sequence[float], layout: Any
) -> Tensor:
    """`compute(inputs)`, recorded for autograd if an input needs a gradient."""
    _refuse_tangents(inputs)
    if not torch.is_grad_enabled() or not any(t is not None and t.requires_grad for t in inputs):
        return compute(inputs)
    if family == "linear":
        return _Linear.apply(compute, layout, *inputs)
    if family == "swiglu":
        return _Recomputed.apply(compute, partial(_float32_swiglu, layout), *inputs)
    if family == "moe":
        return _Recomputed.apply(compute, partial(_float32_moe, Description.parse(layout), factors[0]), *inputs)
    return _NoGradient.apply(compute, family, *inputs)


def float32_product(x: Tensor, data: Tensor, layout: str, *, backward: bool, ids: Tensor | None = None) -> Tensor:
    """`float32.product`, or with `ids` its grouped form, recorded for autograd if x needs a gradient."""
    _refuse_tangents([x])
    if torch.is_grad_enabled() and x.requires_grad:
        return _Float32Product.apply(x, data, layout, backward, ids)
    if ids is None:
        return torch.ops.fp4tune.dense(x, data, layout, backward)
    return torch.ops.fp4tune.grouped(x, data, layout, backward, ids)


def _refuse_tangents(inputs: Sequence[Any]) -> None:
    """torch would take the tangent of the result to be zero."""
    if forward_ad._current_level < 0:
        return
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in inputs):
        raise Fp4tuneError("fp4tune's operations do not support forward-mode differentiation")


class _Float32Product(torch.autograd.Function):
    """Each direction of the product is the other's gradient, so gradients of any order are right."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, layout: str, backward: bool, ids: Tensor | None) -> Tensor:
        ctx.layout, ctx.is_backward = layout, backward
        ctx.save_for_backward(data, ids)
        return float32_product(x, data, layout, backward=backward, ids=ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, ids = ctx.saved_tensors
        return float32_product(grad, data, ctx.layout, backward=not ctx.is_backward, ids=ids), None, None, None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, layout: str, *inputs: Any) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(inputs[1])
        return compute(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd rounds each gradient to the dtype of its input."""
        (x_needs, _, bias_needs), grad = ctx.needs_input_grad[2:], grad.float()
        grad_x = float32_product(grad, ctx.saved_tensors[0], ctx.layout, backward=True) if x_needs else None
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if bias_needs else None
        return None, None, grad_x, None, grad_bias


class _Recomputed(torch.autograd.Function):
    """The kernel keeps none of its products, so `formula` computes them again, by operations that autograd follows."""

    @staticmethod
    def forward(ctx: Any, compute: Compute, formula: Callable[..., Tensor], *inputs: Any) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        return compute(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_recorded, needs = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        with torch.enable_grad():
            # Views, so that a gradient is that of one input alone, even if another input was computed from it.
            inputs = [t.view_as(t) if needed else t for t, needed in zip(ctx.saved_tensors, needs, strict=True)]
            y = ctx.formula(*inputs)
        grads = iter(torch.autograd.grad(y, list(compress(inputs, needs)), grad.float(), create_graph=is_recorded))
        return None, None, *(next(grads) if needed else None for needed in needs)


def _float32_swiglu(layout: str, x: Tensor, *weights: Tensor) -> Tensor:
    x = x.float()
    gate, up = (float32_product(x, data, layout, backward=False) for data in weights)
    return torch.nn.functional.silu(gate) * up


def _float32_moe(layer: Description, limit: float, *inputs: Any) -> Tensor:
    x, up, gate, down, ids, weights, gate_bias, up_bias, down_bias = inputs
    is_chosen = (ids >= 0) & (ids < layer.up.experts)
    experts = ids.where(is_chosen, 0).flatten()

    def times(rows: Tensor, stack: Tensor, layout: object, bias: Tensor | None) -> Tensor:
        y = float32_product(rows, stack, str(layout), backward=False, ids=experts)
        return y if bias is None else y + bias.float()[experts]

    rows = x.float().unsqueeze(-2).where(is_chosen.unsqueeze(-1), 0).flatten(0, -2)  # one for each choice
    gated = None if gate is None else times(rows, gate, layer.gate, gate_bias)
    inner = activate(layer.activation, gated, times(rows, up, layer.up, up_bias), limit)
    y = times(inner, down, layer.down, down_bias).view(*ids.shape, x.shape[-1])
    return (y * weights.float().where(is_chosen, 0).unsqueeze(-1)).sum(-2)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, family: str, *inputs: Any) -> Tensor:
        ctx.family = family
        ctx.inputs = [(t.shape, t.dtype) if t is not None and t.requires_grad else None for t in inputs]
        return compute(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        refuse = torch.ops.fp4tune.no_gradient
        return None, None, *(each and refuse(grad, *each, ctx.family) for each in ctx.inputs)
