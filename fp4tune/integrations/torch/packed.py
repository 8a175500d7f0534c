"""What all modules with packed weights share: moving to a device, and saving and loading the plain tensors."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fp4tune.errors import warn_once
from fp4tune.formats.layout import require_compute
from fp4tune.formats.weight import QuantizedWeight

_REMEDY = "the layer is packed in 4 bits. Give it a QuantizedWeight, or keep it in floats with quantize_model's ignore"


def moved(weight: QuantizedWeight, convert: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    """On the device to which a module's `to`, `cuda` or `cpu` takes tensors. A change of dtype leaves it alone."""
    return weight.to(convert(torch.empty(0, dtype=torch.uint8, device=weight.device)).device)


def overwritten(old: QuantizedWeight, new: QuantizedWeight, compute: str) -> QuantizedWeight:
    """A weight with the values of `new` in the memory of `old`, which a CUDA graph may read; `new` if they do not fit.

    A weight is a constant, and other modules may hold `old` too. So `old` moves to a copy, which is freed at once if
    nothing holds it.
    """
    with torch.inference_mode(False):
        data, permutation = old._data.clone(), None if old._permutation is None else old._permutation.clone()
    successor = old._with(old._data, old._permutation)
    if not successor._assign(new, compute):  # which also waits for the copies above
        return new
    old._data, old._permutation = data, permutation
    return successor


def _keep_adapter_off(config: Any, keys: list[str]) -> None:
    """Refuse an adapter of peft's for packed parameters, unless it is new and peft itself added them to its targets."""
    hit = {target: key for target in config.target_parameters for key in keys if f".{key}".endswith(f".{target}")}
    is_implied = r".*\.gate_up_proj" in config.rank_pattern  # from "all-linear", or from the layers' names
    if hit and (config.inference_mode or not is_implied):
        raise ValueError(f"an adapter cannot change {min(hit.values())}, which is packed in 4 bits")
    if hit:
        warn_once("the experts are packed in 4 bits, so the adapter leaves them out")
        config.target_parameters = set(config.target_parameters) - set(hit)


class _WeightView:
    """A weight, for code that torch.compile traces. It reads the weight's `__dict__` without touching the weight.

    Before every call, torch.compile checks all that the traced code has read. It checks a module in one step if that
    was only dicts, tensors and constants, and otherwise item by item, which costs a large model a millisecond a token.
    """

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        return self._fields[name]


class FloatState(dict[str, Tensor]):
    """A `destination` for `state_dict` that takes no packed weights, which would all be unpacked at once."""


class PackedModule(nn.Module):
    """A module whose `state_dict` holds the plain tensors of each weight, as `NAME.codes`, `NAME.scales` and so on."""

    _packed: ClassVar[tuple[str, ...]] = ("weight",)  # the attributes that hold a QuantizedWeight, or None
    _floats: ClassVar[tuple[str, ...]] = ()  # parameters of the float module that have no namesake in this one
    compute: str = "exact"  # as in older pickles
    _fused_compute: str | None = None  # that of a launch which another module makes with this one's weight

    def __init__(self) -> None:
        nn.Module.__init__(self)  # and not that of `nn.Linear`, which makes a float weight
        self._fields: dict[str, dict[str, Any] | None] = {}  # the `__dict__` of each weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "compute":
            require_compute(value)
        is_absent_gate = name == "gate" and value is None
        if name in self._floats or (
            name in self._packed and not (isinstance(value, QuantizedWeight) or is_absent_gate)
        ):
            raise TypeError(f"cannot set {name} to a {type(value).__name__}: {_REMEDY}")
        super().__setattr__(name, value)
        if name in self._packed:
            fields = vars(value) if isinstance(value, QuantizedWeight) else None
            self._fields = vars(self).get("_fields", {}) | {name: fields}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_fields"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in set(self._packed) & set(state):
            setattr(self, name, state[name])

    def named_parameters(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Parameter]]:
        # peft looks here for the `target_parameters` of an adapter, and leaves out those that it does not find.
        # It has no hook for asking a module, so its search is told from other callers by name.
        caller = sys._getframe(1)
        if caller.f_code.co_name == "_inject_parameters" and (config := caller.f_locals.get("peft_config")):
            name = caller.f_locals.get("unwrapped_module_name")
            _keep_adapter_off(config, [f"{name}.{each}" for each in self._packed + self._floats])
        return super().named_parameters(*arguments, **options)

    def _traced(self, name: str) -> Any:
        """A weight, or None, for `forward` to use under torch.compile."""
        fields = self._fields[name]
        return None if fields is None else _WeightView(fields)

    def _weight(self, name: str) -> QuantizedWeight:
        weight: QuantizedWeight = getattr(self, name)
        return weight

    def _present(self) -> list[str]:
        return [name for name in self._packed if self._weight(name) is not None]

    def _move(self, convert: Callable[[Tensor], Tensor]) -> None:
        for name in self._present():
            setattr(self, name, moved(self._weight(name), convert))

    def _plain(self, name: str = "weight") -> dict[str, Tensor]:
        return self._weight(name).state_dict()

    def _store(self, name: str, weight: QuantizedWeight, in_place: bool) -> None:
        compute = self._fused_compute or self.compute
        setattr(self, name, overwritten(self._weight(name), weight, compute) if in_place else weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._move(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in () if isinstance(destination, FloatState) else self._present():
            destination.update({f"{prefix}{name}.{part}": tensor for part, tensor in self._plain(name).items()})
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
        rest, in_place = dict(state_dict), not local_metadata.get("assign_to_params_buffers")
        for key in (prefix + name for name in self._packed + self._floats if prefix + name in state_dict):
            error_msgs.append(f"{key} holds floats, but the layer is packed in 4 bits")  # even if not `strict`
        if not self._modules and (adapted := [key for key in state_dict if "lora_" in key.removeprefix(prefix)]):
            error_msgs.append(f"{adapted[0]} is an adapter's, but its layer is packed in 4 bits and has none")
        for name in self._present():
            start = f"{prefix}{name}."
            plain = {key.removeprefix(start): rest.pop(key) for key in state_dict if key.startswith(start)}
            if not plain:
                missing_keys += [start + part for part in self._plain(name)]
                continue
            try:
                self._store(name, _packed_like(self._weight(name), plain), in_place)
            except (ValueError, TypeError) as error:
                error_msgs.append(f"{prefix}{name}: {error}")
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)


def _packed_like(old: QuantizedWeight, plain: dict[str, Tensor]) -> QuantizedWeight:
    if "codes" in plain and old.device.type != "meta":
        plain["codes"] = plain["codes"].to(old.device)
    new = QuantizedWeight.from_state_dict(plain)
    if new.shape != old.shape:
        raise ValueError(f"its shape is {list(new.shape)}, but the module's is {list(old.shape)}")
    return new
