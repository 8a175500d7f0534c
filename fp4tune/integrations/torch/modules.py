"""torch modules around packed weights, for inference."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime import ops


def _autocast(x: Tensor) -> Tensor:
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """`ops.linear`, with what models need beyond it: autocast, and float32 on the CPU."""
    x = _autocast(x)
    if x.dtype != torch.float32:
        return ops.linear(x, weight, bias if bias is None or bias.dtype == x.dtype else bias.float())
    if not x.is_cpu or not weight._data.is_cpu:
        raise TypeError(
            f"a float32 input works only on the CPU, but it is on {x.device} and the weight on {weight.device}: "
            "convert the model with .to(device, torch.bfloat16)"
        )
    if x.shape[-1] != weight._layout.k:
        raise ValueError(f"x must have shape [..., k] with k = {weight._layout.k}, not {list(x.shape)}")
    y: Tensor = torch.ops.fp4tune.float32_linear(ops._in_stored_order(x, weight), weight._data, weight._layout_text)
    return y if bias is None else y + bias


def moved(weight: QuantizedWeight, convert: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    """On the device to which a module's `to`, `cuda` or `cpu` takes tensors. A change of dtype leaves it alone."""
    device = convert(torch.empty(0, dtype=torch.uint8, device=weight.device)).device
    return weight if device == weight.device else weight.to(device)


class Linear(nn.Module):
    """`torch.nn.Linear` with a 4-bit weight. No gradient flows through it.

    Its `state_dict` holds `bias`, and the plain tensors of the weight as `weight.codes`, `weight.scales` and so on.
    """

    bias: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        ops._require_weights(weight=weight)
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias must have shape [{self.out_features}] to match the weight, not {list(bias.shape)}")
        self.weight = weight
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.to(weight.device), False))

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight!r}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._move(fn)
        return super()._apply(fn, recurse)

    def _move(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.weight = moved(self.weight, convert)

    def _plain(self) -> dict[str, Tensor]:
        return self.weight.state_dict()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({f"{prefix}weight.{name}": tensor for name, tensor in self._plain().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        start = f"{prefix}weight."
        plain = {key.removeprefix(start): value for key, value in state_dict.items() if key.startswith(start)}
        if plain:
            try:
                self._load(plain)
            except (ValueError, TypeError) as error:
                error_msgs.append(f"{prefix}weight: {error}")
        else:
            missing_keys += [start + name for name in self._plain()]
        rest = {key: value for key, value in state_dict.items() if not key.startswith(start)}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _load(self, plain: dict[str, Tensor]) -> None:
        old = self.weight
        if "codes" in plain and old.device.type != "meta":
            plain["codes"] = plain["codes"].to(old.device)
        new = QuantizedWeight.from_state_dict(plain)
        if new.shape != old.shape:
            raise ValueError(f"its shape is {list(new.shape)}, but the module's is {list(old.shape)}")
        self.weight = new


def _is_bare(layer: nn.Module) -> bool:
    """Whether nothing is lost if its weight is used without calling it."""
    return type(layer) is Linear and layer.bias is None and not layer._forward_hooks and not layer._forward_pre_hooks


class SwiGLU(nn.Module):
    """`silu(gate_proj(x)) * up_proj(x)`.

    It is one launch if both are `Linear`s without bias or hooks, whose weights agree in format and column order.
    """

    def __init__(self, gate_proj: Linear, up_proj: Linear) -> None:
        super().__init__()
        for name, layer in (("gate_proj", gate_proj), ("up_proj", up_proj)):
            if not isinstance(layer, Linear):
                raise TypeError(f"{name} must be an fp4tune.nn.Linear, not {type(layer).__name__}")
        gate, up = ([layer.out_features, layer.in_features] for layer in (gate_proj, up_proj))
        if gate != up:
            raise ValueError(f"gate_proj and up_proj must have the same shape, not {gate} and {up}")
        self.gate_proj, self.up_proj = gate_proj, up_proj

    def forward(self, x: Tensor) -> Tensor:
        x, gate, up = _autocast(x), self.gate_proj, self.up_proj
        if x.dtype != torch.float32 and _is_bare(gate) and _is_bare(up):
            a, b = gate.weight, up.weight
            if a._wide_text == b._wide_text and a._order == b._order:
                return ops.swiglu(x, a, b)
        return nn.functional.silu(gate(x)) * up(x)


# Pickles name a class by its module, and only the public one is sure to stay.
Linear.__module__ = SwiGLU.__module__ = "fp4tune.nn"
