"""fp4tune's torch operators. Saved programs name them, so their names and schemas must stay.

This is imported as soon as torch is, which may be in the middle of importing any other module of the package. So it
imports only torch, and each kernel imports the rest when it first runs.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("fp4tune", "DEF")
_CALL = "(str family, Tensor?[] inputs, float[] factors, str? layout) -> Tensor"
_ROPE = "(Tensor?[] inputs, Tensor(a!) key_cache, Tensor(b!) value_cache, float eps, str layout) -> Tensor"


def _define(schema: str, kernel: Callable[..., Tensor], fake: Callable[..., Tensor] | None = None) -> None:
    """An operator with a `fake` is opaque to the compiler. One without is replaced by the operators that it calls."""
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, kernel, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"fp4tune::{name}", fake, lib=_library)


@cache
def _dispatcher() -> Callable[..., Tensor]:
    from fp4tune.runtime.dispatch import dispatch

    return dispatch


def _run(family: str, inputs: Sequence[Any], factors: Sequence[float], layout: str | None) -> Tensor:
    """`launch` with a gradient. As two operators, a compiled graph calls no autograd kernel written in Python."""
    from fp4tune.runtime.gradients import differentiable

    def launch(tensors: Sequence[Any]) -> Tensor:
        return torch.ops.fp4tune.launch(family, list(tensors), factors, layout)

    return differentiable(launch, family, tuple(inputs), factors, layout)


def _launch(family: str, inputs: Sequence[Any], factors: Sequence[float], layout: str | None) -> Tensor:
    return _dispatcher()(family, tuple(inputs), None, tuple(factors), layout, True)


def _fake_launch(family: str, inputs: Sequence[Any], factors: Sequence[float], layout: str | None) -> Tensor:
    from fp4tune.codegen.operands import Arguments
    from fp4tune.families import get_family
    from fp4tune.runtime.dispatch import allocator

    def result(tensors: Sequence[Any]) -> Tensor:
        binding = get_family(family).bind(Arguments(tuple(tensors), tuple(factors), layout), None)
        return allocator(binding, inputs[0].device)()

    try:
        return result(inputs)
    except (ValueError, TypeError):  # either the family cannot take symbolic sizes, or this raises again
        return result([t if t is None else _specialized(t) for t in inputs])


def _specialized(tensor: Tensor) -> Tensor:
    """A fake tensor with plain sizes. Taking them makes the compiler guard on them, and compile each shape apart."""
    return tensor.new_empty_strided([int(size) for size in tensor.shape], [int(stride) for stride in tensor.stride()])


def _rope(inputs: Sequence[Any], key_cache: Tensor, value_cache: Tensor, eps: float, layout: str) -> Tensor:
    """As `run`, for a call of `rope` that writes its caches."""
    from fp4tune.runtime.gradients import differentiable

    with torch.no_grad():
        result: Tensor = torch.ops.fp4tune.launch_rope(inputs, key_cache, value_cache, eps, layout)
    return differentiable(lambda _: result, "rope", tuple(inputs), (eps,), layout)


def _launch_rope(inputs: Sequence[Any], key_cache: Tensor, value_cache: Tensor, eps: float, layout: str) -> Tensor:
    torch.autograd.graph.increment_version((key_cache, value_cache))
    return _launch("rope", (*inputs, key_cache, value_cache), (eps,), layout)


def _float32_linear(x: Tensor, data: Tensor, layout_text: str) -> Tensor:
    from fp4tune.runtime.gradients import float32_product

    return float32_product(x, data, layout_text, backward=False)


def _float32() -> Any:
    from fp4tune.runtime import float32

    return float32


def _no_gradient(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, family: str) -> Tensor:
    from fp4tune.errors import Fp4tuneError

    raise Fp4tuneError(f"{family} has no gradient: detach its inputs, or call it under torch.no_grad()")


_define(f"run{_CALL}", _run)
_define(f"launch{_CALL}", _launch, _fake_launch)
_define(f"rope{_ROPE}", _rope)
_define(
    f"launch_rope{_ROPE}",
    _launch_rope,
    lambda inputs, keys, values, eps, layout: _fake_launch("rope", (*inputs, keys, values), (eps,), layout),
)
_define("float32_linear(Tensor x, Tensor data, str layout_text) -> Tensor", _float32_linear)
# Saved programs know `float32.product` by this name.
_define(
    "dense(Tensor x, Tensor data, str layout, bool backward) -> Tensor",
    lambda *arguments: _float32().product(*arguments),
    lambda *arguments: _float32().empty_result(*arguments),
)
_define(
    "grouped(Tensor x, Tensor data, str layout, bool backward, Tensor ids) -> Tensor",
    lambda *arguments: _float32().grouped_product(*arguments),
    lambda *arguments: _float32().empty_grouped_result(*arguments),
)
# The compiler traces the backward pass along with the forward one, so this must raise only when it really runs.
_define(
    "no_gradient(Tensor grad, SymInt[] shape, ScalarType dtype, str family) -> Tensor",
    _no_gradient,
    lambda grad, shape, dtype, _: grad.new_empty(shape, dtype=dtype),
)

# torch.compile hides `Tensor._version` from the code that it traces, but not the shape of an operator's result. Nothing
# reads the result itself, so the compiler drops the operator. It launches nothing, hence its own namespace.
_tracing = torch.library.Library("fp4_tracing", "DEF")
_tracing.define("version_as_size(Tensor x) -> Tensor")
_tracing.impl(
    "version_as_size", lambda x: x.new_empty(0, 0 if x.is_inference() else x._version), "CompositeImplicitAutograd"
)
