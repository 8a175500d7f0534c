"""What `save_pretrained` writes for a model with packed layers.

It is compressed-tensors' layout under the architecture's usual names, which vLLM and transformers read. If some weight
would not come back right from that, the whole model is in fp4tune's own layout, which other loaders refuse.
"""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from fp4tune.checkpoints.writer import compressed_tensors_config, to_compressed_tensors
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.converting import joined
from fp4tune.integrations.torch.experts import Experts
from fp4tune.integrations.torch.modules import Linear
from fp4tune.integrations.torch.stacked_experts import LoopedExperts, is_stacked, matrices_of

# transformers only warns of a quant_method that it does not know, and goes on with random weights. It raises if
# compressed-tensors is missing or does not know a format, and that library's error shows the group's name.
OWN_LAYOUT = {
    "quant_method": "compressed-tensors",
    "format": "fp4tune",
    "quantization_status": "compressed",
    "config_groups": {
        "open this with fp4tune.load_model": {"targets": ["Linear"], "format": "fp4tune", "weights": {"num_bits": 4}}
    },
}
# transformers leaves out the global scales of NVFP4 experts. It decodes all experts by the first group whose pattern
# mentions them, so this group, which matches no layer, makes it raise. Loaders that match layers never use it.
_STOP_TRANSFORMERS = {
    "targets": ["re:^NVFP4 experts need fp4tune or vLLM$"],
    "format": "pack-quantized",
    "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128},
}
_log = logging.getLogger("fp4tune")


class _Matrix(NamedTuple):
    name: str  # in the model
    stored_name: str
    weight: QuantizedWeight
    bias: Tensor | None  # of an expert. That of a dense layer is a parameter like any other.
    obstacle: str | None  # why transformers could not read it from compressed-tensors' layout
    is_expert: bool = False


def conversions_of(model: Any) -> list[Any]:
    """The steps between the stored names and the model's: those that loaded it, or else the architecture's own."""
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    return [
        each for each in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(each, PrefixChange)
    ]


def checkpoint_of(model: Any, conversions: list[Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors under their stored names, with the packed ones on the CPU, and the `quantization_config`."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    # A converter cannot be undone for float tensors whose siblings are packed.
    packed = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Linear)]
    undone = [each for each in conversions if each in renamings or not _takes_any(each.reverse_transform(), packed)]
    # Float experts stay stacked. One by one, transformers 5.17 would take them for packed, and leave them random.
    undone = [each for each in undone if not any("experts.*" in pattern for pattern in each.source_patterns)]
    floats = _reverted(model, undone, _floats(model))
    try:
        tensors, settings = _compressed(model, renamings, _unquantized(model, renamings))
    except ValueError as error:
        _log.warning(f"fp4tune: only fp4tune will read the saved model, because {error}.")
        tensors, settings = {}, dict(OWN_LAYOUT)
        for matrix in _matrices(model, renamings):
            tensors |= _named(matrix, {f"weight.{part}": each for part, each in matrix.weight.state_dict().items()})
    return tensors | floats, settings


def _compressed(model: Any, renamings: list[Any], ignore: list[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors: dict[str, Tensor] = {}
    schemes: dict[str, Any] = {}
    kinds_of_experts = set()
    for matrix in _matrices(model, renamings):
        try:
            if matrix.obstacle:
                raise ValueError(matrix.obstacle)
            parts, scheme = to_compressed_tensors(matrix.weight)
        except ValueError as error:
            raise ValueError(f"compressed-tensors' layout cannot hold {matrix.name}: {error}") from None
        tensors |= _named(matrix, parts)
        schemes |= {matrix.stored_name: scheme, matrix.name: scheme}  # vLLM looks for one, transformers for the other
        kinds_of_experts |= {_kind(scheme)} if matrix.is_expert else set()
    settings = compressed_tensors_config(schemes, ignore=ignore)
    if kinds_of_experts - {_kind(next(iter(settings["config_groups"].values())))}:
        raise ValueError("its experts are in several formats, and transformers would read all as if they were in one")
    if any(format.startswith("nvfp4") for format, _ in kinds_of_experts):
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
    return sorted({*modules, *_stored_names(model, renamings, modules)})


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


def _floats(model: Any) -> dict[str, Tensor]:
    """The `state_dict` without the packed weights, which it would unpack all at once, and without tied copies."""
    state: dict[str, Tensor] = {}
    for name, module in _outside_experts(model):
        if not isinstance(module, Experts):
            nn.Module._save_to_state_dict(module, state, joined(name, ""), False)
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    result: dict[str, Tensor] = remove_tied_weights_from_state_dict(state, model)
    return result


def _matrices(model: Any, renamings: list[Any]) -> Iterator[_Matrix]:
    modules = dict(_outside_experts(model))
    dense = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    for (name, layer), stored_name in zip(dense.items(), _stored_names(model, renamings, list(dense)), strict=True):
        obstacle = "it takes no Conv1D layers" if getattr(layer, "_was_conv1d", False) else None
        yield _Matrix(name, stored_name, layer._weight("weight"), None, obstacle)
    converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    for name, module in modules.items():
        if isinstance(module, Experts | LoopedExperts):
            yield from _expert_matrices(model, renamings, converters, name, module)


def _expert_matrices(
    model: Any, renamings: list[Any], converters: list[Any], name: str, module: Experts | LoopedExperts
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
    obstacle = None if is_known else "transformers reads this architecture's experts only as float stacks"
    matrices = zip(own, stored_names, matrices_of(module), strict=True)
    return (
        _Matrix(each, stored_name, weight, bias, obstacle, True) for each, stored_name, (_, _, weight, bias) in matrices
    )


def _stored_names(model: Any, renamings: list[Any], modules: list[str]) -> list[str]:
    numbers = {f"{name}.weight": torch.tensor(index, device="cpu") for index, name in enumerate(modules)}
    stored = _reverted(model, renamings, numbers)
    return [key.removesuffix(".weight") for key in sorted(stored, key=lambda key: int(stored[key]))]


def _takes_any(transform: Any, keys: list[str]) -> bool:
    return any(transform.rename_source_key(key)[1] for key in keys)


def _reverted(model: Any, conversions: list[Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    model._weight_conversions, before = conversions, getattr(model, "_weight_conversions", None)
    try:
        result: dict[str, Tensor] = revert_weight_conversion(model, tensors)
    finally:
        model._weight_conversions = before
    return result
