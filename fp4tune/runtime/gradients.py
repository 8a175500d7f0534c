"""Backward passes. `linear` and `swiglu` have one for x and the bias, in float32. That of any other op raises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fp4tune.errors import Fp4tuneError

Compute = Callable[[tuple[Any, ...]], Tensor]  # from a call's inputs to its result


def differentiable(compute: Compute, family: str, inputs: tuple[Any, ...], layout: Any) -> Tensor:
    """`compute(inputs)`, recorded for autograd if an input needs a gradient."""
    _refuse_tangents(inputs)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
        return _FUNCTIONS.get(family, _NoGradient).apply(compute, family, layout, *inputs)
    return compute(inputs)


def float32_product(x: Tensor, data: Tensor, layout: str, *, backward: bool) -> Tensor:
    """`float32.product`, recorded for autograd if x needs a gradient."""
    _refuse_tangents([x])
    if torch.is_grad_enabled() and x.requires_grad:
        return _Float32Product.apply(x, data, layout, backward)
    return torch.ops.fp4tune.dense(x, data, layout, backward)


def _refuse_tangents(inputs: Sequence[Any]) -> None:
    """torch would take the tangent of the result to be zero."""
    if forward_ad._current_level < 0:
        return
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in inputs):
        raise Fp4tuneError("fp4tune's operations do not support forward-mode differentiation")


class _Float32Product(torch.autograd.Function):
    """Each direction of the product is the other's gradient, so gradients of any order are right."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, layout: str, backward: bool) -> Tensor:
        ctx.layout, ctx.is_backward = layout, backward
        ctx.save_for_backward(data)
        return torch.ops.fp4tune.dense(x, data, layout, backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return float32_product(grad, ctx.saved_tensors[0], ctx.layout, backward=not ctx.is_backward), None, None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, _: str, layout: str, *inputs: Any) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(inputs[1])
        return compute(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd rounds each gradient to the dtype of its input."""
        (x_needs, _, bias_needs), grad = ctx.needs_input_grad[3:], grad.float()
        grad_x = float32_product(grad, ctx.saved_tensors[0], ctx.layout, backward=True) if x_needs else None
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if bias_needs else None
        return None, None, None, grad_x, None, grad_bias


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, _: str, layout: str, *inputs: Any) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(*inputs)
        return compute(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The kernel keeps neither of its two products, so they are computed again."""
        (x, *weights), grad = ctx.saved_tensors, grad.float()
        gate, up = (float32_product(x.float(), data, ctx.layout, backward=False) for data in weights)
        sigmoid = gate.sigmoid()
        grads = (grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid)
        by_gate, by_up = (
            float32_product(*pair, ctx.layout, backward=True) for pair in zip(grads, weights, strict=True)
        )
        return None, None, None, by_gate + by_up, None, None


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute, family: str, _: Any, *inputs: Any) -> Tensor:
        ctx.family = family
        ctx.inputs = [(t.shape, t.dtype) if t is not None and t.requires_grad else None for t in inputs]
        return compute(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        refuse = torch.ops.fp4tune.no_gradient
        return None, None, None, *(each and refuse(grad, *each, ctx.family) for each in ctx.inputs)


_FUNCTIONS: dict[str, type[torch.autograd.Function]] = {"linear": _Linear, "swiglu": _Swiglu}
