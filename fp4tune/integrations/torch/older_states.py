"""Loading the `state_dict` of a model that fp4tune 0.1.0 quantized, which chose other layers than we do now.

Pickles of whole models name `convert`, so its path and its arguments must stay.
"""

import logging
from functools import partial
from typing import Any

from torch import Tensor, nn

from fp4tune.formats.quantize import quantize
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch import stacked_experts
from fp4tune.integrations.torch.replaceable import is_conv1d, is_float_linear, is_linear

# A float parameter's key; whether it is transposed; and the name and the rows of each weight that is made from it.
FloatSource = tuple[str, bool, dict[str, slice]]
_log = logging.getLogger("fp4tune")


def sources_of(name: str, module: Any) -> list[FloatSource]:
    """The parameters that 0.1.0 left as floats, of a module that is about to be quantized."""
    if is_linear(module):
        return [] if type(module) is nn.Linear else [(f"{name}.weight", is_conv1d(module), {"weight": slice(None)})]
    parts, is_transposed = stacked_experts.parts_of(module).items(), stacked_experts.flag(module, "is_transposed")
    return [
        (f"{name}.{each}", is_transposed, {role: part.rows for role, part in parts if part.parameter == each})
        for each in stacked_experts.parameters_of(module)
    ]


def accept(model: nn.Module, sources: list[FloatSource], kept: list[str], options: dict[str, Any]) -> None:
    """Let `model.load_state_dict` take floats for `sources`, and 4-bit weights for the float layers in `kept`."""
    if sources or kept:
        model.register_load_state_dict_pre_hook(partial(convert, sources, kept, options))


def convert(
    sources: list[FloatSource],
    kept: list[str],
    options: dict[str, Any],
    model: nn.Module,
    state: dict[str, Tensor],
    prefix: str,
    *_: Any,
) -> None:
    """Edit `state`, which is torch's copy of the caller's, so that it fits the model."""
    for name in kept:
        key = f"{prefix}{name}.weight"
        if f"{key}.codes" in state and is_float_linear(layer := model.get_submodule(name)):
            plain = {each.rpartition(".")[2]: state.pop(each) for each in list(state) if each.startswith(f"{key}.")}
            state[key] = QuantizedWeight.from_state_dict(plain).dequantize().to(layer.weight.dtype)
    if not (found := [source for source in sources if prefix + source[0] in state]):
        return
    _log.warning(
        f"fp4tune: the state_dict has floats for {found[0][0]} and {len(found) - 1} more weights, which this model "
        "holds in 4 bits. They are rounded as they load. To keep the floats, add them to quantize_model's ignore."
    )
    for key, is_transposed, targets in found:
        name, floats = key.rpartition(".")[0], state.pop(prefix + key)
        whole = quantize(floats.mT if is_transposed else floats, **options)
        is_looped = isinstance(model.get_submodule(name), stacked_experts.LoopedExperts)
        biases = state.pop(f"{prefix}{key}_bias", None)
        for role, rows in targets.items():
            weight, start = whole if rows == slice(None) else whole._rows(rows), f"{prefix}{name}.{role}"
            state |= _entries(start, weight, None if biases is None else biases[:, rows], is_looped)


def _entries(start: str, weight: QuantizedWeight, biases: Tensor | None, is_looped: bool) -> dict[str, Tensor]:
    if not is_looped:
        entries = {f"{start}.{part}": tensor for part, tensor in weight.state_dict().items()}
        return entries if biases is None else entries | {f"{start}_bias": biases}
    entries = {}
    for expert in range(weight.shape[0]):
        entries |= _entries(f"{start}.{expert}.weight", weight._expert(expert), None, False)
        entries |= {} if biases is None else {f"{start}.{expert}.bias": biases[expert]}
    return entries
