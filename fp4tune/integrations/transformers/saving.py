"""`save_pretrained` for a model with packed layers. transformers writes the files, from tensors that we lay out."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, distributed, nn
from transformers import PretrainedConfig

from fp4tune.integrations.torch.replaceable import is_float_linear
from fp4tune.integrations.transformers.folder import CALIBRATION_FILE, replacing_model
from fp4tune.integrations.transformers.names import conversions_of
from fp4tune.integrations.transformers.stored_layout import stored_layout
from fp4tune.integrations.transformers.unloaded import unloaded_of


def save(
    theirs: Callable[..., None],
    model: Any,
    /,
    save_directory: str | os.PathLike[str],
    state_dict: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> None:
    """`theirs` is transformers' own `save_pretrained`, and the arguments after `model` are its own."""
    if options.get("distributed_checkpoint") or getattr(model.config, "distributed_config", None):
        raise ValueError(
            "a model with 4-bit weights cannot be saved with distributed_checkpoint or a distributed_config"
        )
    twin = copy.copy(model)  # it has the same layers, and takes the changes that saving makes
    twin.hf_quantizer, twin.config = None, copy.deepcopy(model.config)  # a quantizer would replace the state_dict
    if getattr(model, "_hf_peft_config_loaded", False):  # then transformers saves only the adapter
        return theirs(twin, save_directory, state_dict=state_dict, **options)
    _require_usual_names(model)
    if not options.get("is_main_process", True) or (distributed.is_initialized() and distributed.get_rank()):
        return None
    conversions, unloaded = conversions_of(model), unloaded_of(model)
    is_renamed = options.pop("save_original_format", True)
    tensors, settings = stored_layout(twin, state_dict, conversions if is_renamed else [], unloaded.tensors)
    _describe(twin.config, unloaded.settings | settings)
    twin.config.get_text_config().dtype = model.dtype  # transformers updates only that of the whole config
    if options.get("push_to_hub"):
        options.setdefault("repo_id", Path(save_directory).name)
    with replacing_model(Path(save_directory), options.get("variant")) as draft:
        if calibration := getattr(model, "_fp4tune_calibration", None):
            (draft / CALIBRATION_FILE).write_bytes(calibration)
        theirs(twin, os.fspath(draft), state_dict=tensors, save_original_format=False, **options)
    return _record(model, twin.config.quantization_config)


def _require_usual_names(model: nn.Module) -> None:
    """Refuse a layer whose weights would be saved where no loader looks. transformers would load it as random."""
    for name, module in model.named_modules():
        is_wrapped = name.endswith((".base_layer", "._orig_mod"))  # by peft, or by torch.compile
        if is_wrapped or (is_float_linear(module) and "weight" not in module._parameters):
            raise ValueError(
                f"cannot save {name}: remove its adapter, pruning, parametrization or compiled wrapper first"
            )


def _describe(config: Any, settings: dict[str, Any] | None) -> None:
    """Make `settings` the only `quantization_config` in a config and its parts."""
    for part in vars(config).values():
        if isinstance(part, PretrainedConfig):
            _describe(part, None)
    vars(config).pop("quantization_config", None)
    vars(config).update({"quantization_config": settings} if settings else {})


def _record(model: Any, settings: dict[str, Any]) -> None:
    """Put the settings in the model's config, so that a `config.save_pretrained` after the save does not undo it.

    Other models may have been built from the same config, so this one gets a copy.
    """
    if getattr(model.config, "quantization_config", None) == settings:
        return
    copies: dict[int, Any] = {}
    _describe(copy.deepcopy(model.config, copies), settings)
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PretrainedConfig):
            module.config = copies.get(id(config), config)
