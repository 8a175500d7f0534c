"""torch modules around packed weights."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker

from fp4tune.formats.layout import require_compute
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.packed import PackedModule
from fp4tune.runtime import ops


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype of matrix products on x's device, if autocast is on there."""
    device = "cpu" if x.is_cpu else "cuda"  # `x.device.type` is slower
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _autocast(x: Tensor) -> Tensor:
    dtype = autocast_dtype(x)
    return x if dtype is None else x.to(dtype)


def product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, compute: str) -> Tensor:
    """`ops.linear`, with what models need beyond it: autocast, and float32 on the CPU."""
    x = _autocast(x)
    if x.dtype != torch.float32:
        return ops.linear(x, weight, bias if bias is None or bias.dtype == x.dtype else bias.float(), compute=compute)
    if not x.is_cpu or not weight._data.is_cpu:
        raise TypeError(
            f"a float32 input works only on the CPU, but it is on {x.device} and the weight on {weight.device}: "
            "convert the model with .to(device, torch.bfloat16)"
        )
    if x.shape[-1] != weight._layout.k:
        raise ValueError(f"x must have shape [..., k] with k = {weight._layout.k}, not {list(x.shape)}")
    y: Tensor = torch.ops.fp4tune.float32_linear(ops._in_stored_order(x, weight), weight._data, weight._layout_text)
    return y if bias is None else y + bias


class Linear(PackedModule, nn.Linear):
    """`torch.nn.Linear` with a 4-bit weight. Gradients reach its input and its bias, never the weight.

    Its `state_dict` holds `bias`, and the plain tensors of the weight as `weight.codes`, `weight.scales` and so on.
    It is a subclass of torch's so that libraries of adapters, such as peft, take it for a linear layer.
    """

    weight: Any  # a QuantizedWeight
    bias: Tensor | None  # type: ignore[assignment]
    _is_hf_initialized = True  # or transformers would try to fill the weight with random numbers
    # This stands for `type(layer) is Linear`, which torch.compile would check in Python on every call.
    _is_linear_itself: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_linear_itself = False

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None, *, compute: str = "exact") -> None:
        super().__init__()
        ops._require_weights(weight=weight)
        if len(weight.shape) != 2:
            raise ValueError(f"weight must be one matrix, not a stack of experts: {weight!r}")
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias must have shape [{self.out_features}] to match the weight, not {list(bias.shape)}")
        self.weight, self.compute = weight, compute
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.to(weight.device), False))

    def forward(self, x: Tensor) -> Tensor:
        is_viewed = is_dynamo_compiling() and self._is_linear_itself  # a subclass may compute its weight
        return product(x, self._traced("weight") if is_viewed else self.weight, self.bias, self.compute)

    def extra_repr(self) -> str:
        return f"{self.weight!r}, bias={self.bias is not None}"


def device_hook(module: Any) -> Any:
    """The hook with which accelerate moves a module's inputs to its GPU, if that is all that `forward` was set for."""
    hook = getattr(module, "_hf_hook", None)
    if type(hook).__name__ != "AlignDevicesHook":
        return None
    outer, inner = getattr(module.forward, "func", None), getattr(module._old_forward, "__func__", None)
    return hook if inner is type(module).forward and getattr(outer, "__module__", None) == "accelerate.hooks" else None


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call runs a user's code besides its class's `forward`: a hook, or a `forward` set on the module."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return "forward" in module.__dict__ and device_hook(module) is None


def _has_global_hooks() -> bool:
    """A `ModuleTracker`'s, as in torch's FLOP counter, only note which module runs, and must not change its result."""
    if torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks:
        return True
    after, before = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
    return bool(after or before) and any(
        type(getattr(hook, "__self__", None)) is not ModuleTracker for hook in (*after.values(), *before.values())
    )


def _is_bare(layer: Any) -> bool:
    """Whether it is only a product with its weight: no subclass, bias or hook that a fused launch would skip."""
    return isinstance(layer, Linear) and layer._is_linear_itself and layer.bias is None and not is_intercepted(layer)


class SwiGLU(nn.Module):
    """`silu(gate_proj(x)) * up_proj(x)`.

    It is one launch if both are `Linear`s without bias or hooks, whose weights agree in format and column order.
    That launch allows FP8 if `compute` does, or that of both layers.
    """

    _compute = "exact"  # as in older pickles

    def __init__(self, gate_proj: Linear, up_proj: Linear, *, compute: str = "exact") -> None:
        super().__init__()
        for name, layer in (("gate_proj", gate_proj), ("up_proj", up_proj)):
            if not isinstance(layer, Linear):
                raise TypeError(f"{name} must be an fp4tune.nn.Linear, not {type(layer).__name__}")
        gate, up = ([layer.out_features, layer.in_features] for layer in (gate_proj, up_proj))
        if gate != up:
            raise ValueError(f"gate_proj and up_proj must have the same shape, not {gate} and {up}")
        self.gate_proj, self.up_proj, self.compute = gate_proj, up_proj, compute

    @property
    def compute(self) -> str:
        gate, up = getattr(self.gate_proj, "compute", None), getattr(self.up_proj, "compute", None)  # unless wrapped
        return "fp8" if gate == up == "fp8" else self._compute

    @compute.setter
    def compute(self, compute: str) -> None:
        require_compute(compute)
        self._compute = compute
        if compute == "fp8":
            self.gate_proj._fused_compute = self.up_proj._fused_compute = compute

    def forward(self, x: Tensor) -> Tensor:
        return self._gated(x)

    def _gated(self, x: Tensor) -> Tensor:
        x = _autocast(x)
        if x.dtype != torch.float32 and (weights := self._fused_weights()):
            return ops.swiglu(x, *weights, compute=self.compute)
        return nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)

    def _fused_weights(self) -> tuple[QuantizedWeight, QuantizedWeight] | None:
        """The gate and up weights, if one launch can take both."""
        gate, up = self.gate_proj, self.up_proj
        if not _is_bare(gate) or not _is_bare(up) or _has_global_hooks():
            return None
        a, b = (gate._traced("weight"), up._traced("weight")) if is_dynamo_compiling() else (gate.weight, up.weight)
        return (a, b) if a._wide_text == b._wide_text and a._order == b._order else None


# Pickles name a class by its module, and only the public one is sure to stay.
Linear.__module__ = SwiGLU.__module__ = "fp4tune.nn"
