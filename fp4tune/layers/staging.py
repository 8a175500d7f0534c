"""The parameters that a server fills from a checkpoint, and the proof that it has filled all of each.

Models write to them in many ways, and a server does not say what a quantized checkpoint lacks. So each parameter
begins with a pattern of bits that no checkpoint holds, and whatever still has that pattern after loading was left out.
"""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_BLANK_WORD = 0x1E0F1E0F  # for integers: eight extreme nibbles. Scales and biases get all ones, which is a NaN.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Staged(NamedTuple):
    """What is known of a parameter besides its shape."""

    is_codes: bool = False
    axis: int = 0  # along which a message locates a gap
    place: Callable[[int], str] = "expert {} of this rank".format  # names an index of that axis
    used: tuple[Any, ...] = ()  # the index of what a checkpoint fills, if the rest is padding


class Staging:
    """It holds no reference to its layer, because a server may keep it in a table that must not keep layers alive."""

    def __init__(self, prefix: str, watch: Callable[[str, Tensor], None]) -> None:
        self.prefix, self.watch = prefix, watch  # `watch` sees the first tensor that each load brings to a parameter
        self.staged: dict[str, Staged] = {}
        self.reload_refusal = ""
        self.begins_as_zeros = False  # whether the server makes each parameter anew, as it does for a reload
        self._is_reloading = False
        self._reached: set[str] = set()

    def add(self, layer: nn.Module, name: str, parameter: Any, staged: Staged) -> None:
        self.staged[name] = staged
        blank(parameter.data, staged.is_codes)
        if getattr(parameter.weight_loader, "__self__", None) is layer:
            parameter.weight_loader = MethodType(self._tracking(name, parameter.weight_loader.__func__), layer)
        layer.register_parameter(name, parameter)

    def _tracking(self, name: str, loader: Callable[..., Any]) -> Callable[..., Any]:
        """A reload first tries each tensor on a meta parameter, and then loads them into new ones, which are zeros."""

        @wraps(loader)
        def load(layer: nn.Module, param: Tensor, loaded_weight: Tensor, *arguments: Any, **options: Any) -> Any:
            if self._is_reloading and self.reload_refusal:
                raise ValueError(f"fp4tune cannot reload {self.prefix} {self.reload_refusal}: start the server anew")
            if not param.is_meta and name not in self._reached:
                self._reached.add(name)
                self.watch(name, loaded_weight)
                if self.begins_as_zeros:
                    blank(param.data, self.staged[name].is_codes)
            if param.dtype == torch.uint8 and loaded_weight.is_floating_point():
                loaded_weight = _as_bytes(loaded_weight)
            return loader(layer, param, loaded_weight, *arguments, **options)

        return load

    def take(self, layer: nn.Module) -> dict[str, Tensor]:
        """The loaded tensors, with zeros in their padding. It raises ValueError if one has a gap."""
        tensors = {name: getattr(layer, name).data for name in self.staged}
        for name, (is_codes, axis, place, used) in self.staged.items():
            began_as_zeros = self.begins_as_zeros and name not in self._reached
            gaps = gaps_of(tensors[name][used], is_codes, began_as_zeros)
            if gaps.any():
                first = int(gaps.movedim(axis, 0).reshape(gaps.shape[axis], -1).any(1).nonzero()[0])
                raise ValueError(f"{self.prefix} is incomplete: the checkpoint lacks {name} for {place(first)}")
            if used:
                kept = tensors[name][used].clone()
                tensors[name].zero_()[used] = kept
        self._is_reloading, self.begins_as_zeros, self._reached = True, True, set()
        return tensors


def _as_bytes(loaded: Tensor) -> Tensor:
    """E8M0 scales or FP4 codes that come with a float's type. A copy to uint8 would convert their values."""
    return (loaded if loaded.element_size() == 1 else loaded.to(torch.float8_e8m0fnu)).view(torch.uint8)


def _bits(tensor: Tensor, is_codes: bool) -> tuple[Tensor, int]:
    """A view of a tensor as integers, and the value that those have where it is blank."""
    if is_codes or tensor.dtype == torch.int32:
        return tensor.view(torch.int32), _BLANK_WORD
    return tensor.view(_INTEGERS[tensor.element_size()]), -1


def blank(tensor: Tensor, is_codes: bool = False) -> None:
    bits, value = _bits(tensor, is_codes)
    bits.fill_(value)


def gaps_of(tensor: Tensor, is_codes: bool = False, began_as_zeros: bool = False) -> Tensor:
    bits, value = _bits(tensor, is_codes)
    same = bits == (0 if began_as_zeros else value)
    # Among a model's billions of words of codes, one may have the pattern by chance. Two neighbours do not.
    return same[..., 1:] & same[..., :-1] if is_codes and same.shape[-1] > 1 else same
