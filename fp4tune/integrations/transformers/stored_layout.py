"""What `save_pretrained` writes for a model with packed layers.

It is compressed-tensors' layout under the architecture's usual names, which vLLM and transformers read. If transformers
would misread it, the config makes that raise. If the layout cannot hold some weight, the model is in fp4tune's own.
"""

import copy
import logging
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from fp4tune.checkpoints.writer import compressed_tensors_config, to_compressed_tensors, to_gpt_oss
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.experts import Experts
from fp4tune.integrations.torch.modules import Linear
from fp4tune.integrations.torch.packed import FloatState, PackedModule
from fp4tune.integrations.torch.stacked_experts import LoopedExperts, is_stacked

# transformers only warns of a quant_method that it does not know, and goes on with random weights. It raises if
# compressed-tensors is missing or does not know a format, and that library's error shows the group's name.
_ADVICE = "open this with fp4tune.load_model"
OWN_LAYOUT = {
    "quant_method": "compressed-tensors",
    "format": "fp4tune",
    "quantization_status": "compressed",
    "config_groups": {_ADVICE: {"targets": ["Linear"], "format": "fp4tune", "weights": {"num_bits": 4}}},
}
# transformers leaves out the global scales of NVFP4 experts. It decodes all experts by the first group whose pattern
# mentions them, so this group, which matches no layer, makes it raise. Loaders that match layers never use it.
_STOP_TRANSFORMERS = {
    "targets": ["re:^NVFP4 experts need fp4tune or vLLM$"],
    "format": "pack-quantized",
    "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128},
}
_Stored = tuple[dict[str, Tensor], dict[str, Any]]  # tensors, and their `quantization_config`
_log = logging.getLogger("fp4tune")


class _Matrix(NamedTuple):
    name: str  # in the model
    stored_name: str
    weight: QuantizedWeight
    bias: Tensor | None  # of an expert. That of a dense layer is a parameter like any other.
    obstacle: str | None  # why transformers could not read it from compressed-tensors' layout
    is_stacked: bool = False  # by transformers, as it loads experts
    widths: int = 0  # of an expert: the greatest common divisor of the k of its matrices


class _State:
    """The values to save: those of a `state_dict`, or else the model's own. One weight is unpacked at a time."""

    def __init__(self, model: nn.Module, given: Mapping[str, Tensor] | None) -> None:
        self.floats = dict(model.state_dict(destination=FloatState()) if given is None else given)
        self._holders: dict[str, tuple[PackedModule, str]] = {}  # by the name of the weight
        self._biases: dict[str, Tensor] = {}  # of experts, which are stored with their matrices
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, PackedModule):
                self._holders |= {f"{name}.{each}": (module, each) for each in module._present()}
            if isinstance(module, Experts | LoopedExperts):
                holders = module.named_modules(prefix=name)
                layers = [(prefix, each) for prefix, each in holders if isinstance(each, Experts | Linear)]
                keys = [key for prefix, each in layers for key, _ in each.named_parameters(prefix)]
                self._biases |= {key: self._taken(key) for key in keys}
        self._given = {name: {"codes": self._taken(f"{name}.codes")} for name in self._holders if given is not None}
        for key in list(self.floats) if given is not None else ():
            name, _, part = key.rpartition(".")
            if name in self._given:
                self._given[name][part] = self.floats.pop(key)
            elif part == "codes" and f"{name}.scales" in self.floats:
                raise ValueError(f"state_dict has a 4-bit {name}, but the model has none. Quantize the model alike")

    def _taken(self, key: str) -> Tensor:
        if key not in self.floats:
            raise ValueError(f"state_dict lacks {key}. Give one that this 4-bit model's load_state_dict would take")
        return self.floats.pop(key)

    def weight(self, name: str) -> QuantizedWeight:
        module, attribute = self._holders[name]
        return QuantizedWeight.from_state_dict(self._given[name]) if self._given else module._weight(attribute)

    def stack(self, name: str) -> tuple[QuantizedWeight, Any]:
        """The weights of one role of an `Experts`, and their biases or None."""
        return self.weight(name), self._biases.get(f"{name}_bias")

    def experts(self, name: str, role: str, count: int) -> Iterator[tuple[QuantizedWeight, Tensor | None]]:
        """The weight and bias of each expert."""
        if (start := f"{name}.{role}") not in self._holders:
            return ((self.weight(f"{start}.{i}.weight"), self._biases.get(f"{start}.{i}.bias")) for i in range(count))
        stack, biases = self.stack(start)
        if stack.shape[0] != count:
            raise ValueError(f"state_dict has {stack.shape[0]} experts in {start}, but the model has {count}")
        return ((stack._expert(i), None if biases is None else biases[i]) for i in range(count))


def stored_layout(
    model: Any,
    state_dict: Mapping[str, Tensor] | None,
    conversions: list[Any],
    unloaded: Mapping[str, Tensor | QuantizedWeight],
) -> _Stored:
    """The tensors under their stored names, with the packed ones on the CPU, and the `quantization_config`."""
    state, renamings = _State(model, state_dict), [each for each in conversions if isinstance(each, WeightRenaming)]
    # A converter cannot be undone for float tensors whose siblings are packed.
    packed = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Linear)]
    undone = [each for each in conversions if each in renamings or not _takes_any(each.reverse_transform(), packed)]
    # Float experts stay stacked. One by one, transformers 5.17 would take them for packed, and leave them random.
    undone = [each for each in undone if not any("experts.*" in pattern for pattern in each.source_patterns)]
    floats = {key: each for key, each in unloaded.items() if isinstance(each, Tensor)}
    ignore = {*_unquantized(model, renamings), *(key.rpartition(".")[0] for key in floats if floats[key].dim() > 1)}
    floats |= _reverted(model, undone, _floats(model, state))
    matrices = partial(_matrices, model, state, renamings, unloaded)
    try:
        tensors, settings = _gpt_oss(model, state) or _compressed(matrices(), sorted(ignore))
    except ValueError as error:
        tensors, settings = {}, dict(OWN_LAYOUT)
        for matrix in matrices():
            tensors |= _named(matrix, {f"weight.{part}": each for part, each in matrix.weight.state_dict().items()})
        _log.warning(f"fp4tune: only fp4tune will read the saved model, because {error}.")
    return tensors | floats, settings


def _gpt_oss(model: Any, state: _State) -> _Stored | None:
    """The layout of gpt-oss's own checkpoints, which is the only one in which vLLM reads its experts."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, PackedModule) or is_stacked(each)}
    if model.config.model_type != "gpt_oss" or not any(isinstance(e, Experts | LoopedExperts) for e in layers.values()):
        return None
    tensors: dict[str, Tensor] = {}
    for name, module in layers.items():
        if not isinstance(module, Experts) or state.weight(f"{name}.up").format != "mxfp4":
            raise ValueError("others read gpt-oss only with all its experts in MXFP4, and self_attn in floats")
        for leaf, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            weights, biases = zip(*(state.stack(f"{name}.{role}") for role in roles), strict=True)
            tensors |= {f"{name}.{leaf}_{part}": each for part, each in to_gpt_oss(weights, biases).items()}
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head", "score"]
    return tensors, {"quant_method": "mxfp4", "modules_to_not_convert": kept}


def _compressed(matrices: Iterator[_Matrix], ignore: list[str]) -> _Stored:
    tensors: dict[str, Tensor] = {}
    schemes: dict[str, Any] = {}
    kinds_of_experts, obstacle = set(), None
    for matrix in matrices:
        try:
            parts, scheme = to_compressed_tensors(matrix.weight, widths=matrix.widths)
        except ValueError as error:
            raise ValueError(f"compressed-tensors' layout cannot hold {matrix.name}: {error}") from None
        tensors |= _named(matrix, parts)
        obstacle = obstacle or matrix.obstacle
        schemes |= {matrix.stored_name: scheme, matrix.name: scheme}  # vLLM looks for one, transformers for the other
        kinds_of_experts |= {_kind(scheme)} if matrix.is_stacked else set()
    settings = compressed_tensors_config(schemes, ignore=ignore)
    if kinds_of_experts - {_kind(next(iter(settings["config_groups"].values())))}:
        obstacle = "it would read all experts in the format of most layers"
    if obstacle:  # vLLM looks at a group's format only if the group matches a layer
        settings["config_groups"][_ADVICE] = _STOP_TRANSFORMERS | {"targets": ["re:^$"], "format": "fp4tune"}
        _log.warning(f"fp4tune: load this model with fp4tune.load_model or vLLM. transformers will raise: {obstacle}.")
    elif any(format.startswith("nvfp4") for format, _ in kinds_of_experts):
        settings["config_groups"]["stop_transformers"] = _STOP_TRANSFORMERS
        _log.warning(
            "fp4tune: load this model with fp4tune.load_model or vLLM. transformers' own loader (5.17 to 5.27 at "
            "least) leaves out the global scales of NVFP4 experts, so the config makes it raise an error."
        )
    return tensors, settings


def _kind(scheme: dict[str, Any]) -> tuple[str, bool]:
    return scheme["format"], scheme["weights"]["symmetric"]


def _unquantized(model: Any, renamings: list[Any]) -> list[str]:
    """Every name under which a loader may look for a float matrix. To vLLM, routers and experts are layers too."""
    modules = [name for name, module in model.named_modules() if _has_float_matrix(module) or is_stacked(module)]
    names = [*modules, *_stored_names(model, renamings, modules)]
    stacks = (name for name, module in zip(names, modules * 2, strict=True) if is_stacked(model.get_submodule(module)))
    return [*names, *(rf"re:{re.escape(name)}\." for name in stacks)]  # vLLM asks about each expert's matrices


def _has_float_matrix(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 2 and not isinstance(module, nn.Embedding)


def _named(matrix: _Matrix, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    parts = parts | ({} if matrix.bias is None else {"bias": matrix.bias.detach().clone()})
    return {f"{matrix.stored_name}.{part}": tensor.cpu() for part, tensor in parts.items()}


def _outside_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """All modules but the layers that `LoopedExperts` holds."""
    inside: set[nn.Module] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LoopedExperts):
            inside.update(each for each in module.modules() if isinstance(each, Linear))
        if module not in inside:
            yield name, module


def _floats(model: Any, state: _State) -> dict[str, Tensor]:
    """The float tensors, without tied copies."""
    floats = {key: each for key, each in state.floats.items() if key not in (model._keys_to_ignore_on_save or ())}
    for key, tensor in floats.items():
        if key.endswith(".weight") and not (tensor.is_floating_point() and tensor.element_size() > 1):
            raise ValueError(f"cannot save {key}: it is {tensor.dtype}, and the config could not describe that")
    result: dict[str, Tensor] = remove_tied_weights_from_state_dict(floats, model)
    return result


def _matrices(
    model: Any, state: _State, renamings: list[Any], unloaded: Mapping[str, Tensor | QuantizedWeight]
) -> Iterator[_Matrix]:
    modules = dict(_outside_experts(model))
    dense = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    for (name, layer), stored_name in zip(dense.items(), _stored_names(model, renamings, list(dense)), strict=True):
        obstacle = "it takes no Conv1D layers" if getattr(layer, "_was_conv1d", False) else None
        yield _Matrix(name, stored_name, state.weight(f"{name}.weight"), None, obstacle)
    converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    for name, module in modules.items():
        if isinstance(module, Experts | LoopedExperts):
            yield from _expert_matrices(model, state, renamings, converters, name, module)
    for name, weight in unloaded.items():
        if isinstance(weight, QuantizedWeight):
            yield _Matrix(name, name, weight, None, None)


def _expert_matrices(
    model: Any, state: _State, renamings: list[Any], converters: list[Any], name: str, module: Experts | LoopedExperts
) -> Iterator[_Matrix]:
    count = module.up.shape[0] if isinstance(module, Experts) else len(module.get_submodule("up")._modules)
    roles = ["gate", "up"] if getattr(module, "gate", None) is not None else ["up"]
    places = [(role, expert) for role in (*roles, "down") for expert in range(count)]
    own = [f"{name}.{expert}.{role}_proj" for role, expert in places]
    # Each matrix stands as its number, and transformers' converters deal the numbers out under their stored names.
    numbers = torch.arange(len(places), device="cpu").view(-1, count, 1).transpose(0, 1)
    stacks = {f"{name}.{'_'.join(roles)}_proj": numbers[:, :-1], f"{name}.down_proj": numbers[:, -1:]}
    try:
        stored = _reverted(model, [*renamings, *converters], stacks)
    except Exception:  # a converter that does more than stack
        stored = {}
    by_number = {int(each): key.removesuffix(".weight") for key, each in stored.items() if each.dim() < 3}
    is_known = len(by_number) == len(places)
    stored_names = (
        [by_number[each] for each in range(len(places))] if is_known else _stored_names(model, renamings, own)
    )
    is_unstacked = hasattr(module, "_top")  # as transformers leaves those of Llama 4
    obstacle = None if is_known or is_unstacked else "it reads this architecture's experts only as float stacks"
    values = (each for role in (*roles, "down") for each in state.experts(name, role, count))
    for each, stored_name, (weight, bias) in zip(own, stored_names, values, strict=True):
        yield _Matrix(each, stored_name, weight, bias, obstacle, not is_unstacked, math.gcd(*weight.shape))


def _stored_names(model: Any, renamings: list[Any], modules: list[str]) -> list[str]:
    numbers = {f"{name}.weight": torch.tensor(index, device="cpu") for index, name in enumerate(modules)}
    stored = _reverted(model, renamings, numbers)
    return [key.removesuffix(".weight") for key in sorted(stored, key=lambda key: int(stored[key]))]


def _takes_any(transform: Any, keys: list[str]) -> bool:
    return any(transform.rename_source_key(key)[1] for key in keys)


def _reverted(model: Any, conversions: list[Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    twin = copy.copy(model)
    twin._weight_conversions = conversions
    result: dict[str, Tensor] = revert_weight_conversion(twin, tensors)
    return result
