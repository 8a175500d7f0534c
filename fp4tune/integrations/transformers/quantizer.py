"""fp4tune as a quantizer of transformers, under the name "fp4tune".

transformers builds the model, places it on devices and loads its float tensors. The quantizer hides the packed layers
from it meanwhile, and reads them afterwards, one at a time, straight from the files.
"""

import logging
import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import accelerate_dispatch, get_device
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.plan import plan_checkpoint, require_finite_vectors
from fp4tune.integrations.transformers.filling import fill
from fp4tune.integrations.transformers.names import skipping
from fp4tune.integrations.transformers.placement import Placement
from fp4tune.integrations.transformers.stored_layout import OWN_LAYOUT
from fp4tune.integrations.transformers.unloaded import calibration_of, keep_unloaded

NAME = "fp4tune"


@register_quantization_config(NAME)
class Fp4tuneConfig(QuantizationConfigMixin):
    """For `from_pretrained`, with a `config` that has no `quantization_config`. That is read from the files.

    `checkpoint` is the one to load, if it has been opened already. `device` serves where there is no `device_map`.
    """

    def __init__(self, checkpoint: Checkpoint | None = None, device: torch.device | None = None, **_: Any) -> None:
        self.quant_method, self.checkpoint, self.device = NAME, checkpoint, device

    def __deepcopy__(self, memo: object) -> "Fp4tuneConfig":
        return Fp4tuneConfig(self.checkpoint, self.device)  # open files cannot be copied

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}


@register_quantizer(NAME)
class Fp4tuneQuantizer(HfQuantizer):
    is_trainable, is_compileable = False, True

    def __init__(self, quantization_config: Fp4tuneConfig, **_: Any) -> None:
        # Told that a checkpoint is quantized, transformers 5.17 would not cast the float tensors that it renames.
        super().__init__(quantization_config, pre_quantized=False)
        self._loading: _Loading | None = None
        self._device_map: Any = None

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        # transformers needs accelerate for any device_map that it is given, but not for one that a quantizer sets.
        device = self.quantization_config.device
        self._device_map = {"": device} if device_map is None and device is not None else device_map
        return self._device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        checkpoint = self.quantization_config.checkpoint or Checkpoint(checkpoint_files)
        self._loading = _Loading(model, checkpoint)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        if self._loading is None:  # an adapter is being loaded
            return weight_conversions
        conversions = self._loading.place(weight_conversions)
        if not isinstance(self._device_map, str):
            self._loading.hide(self._device_map)
        return conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        size = self._loading and self._loading.packed.get(param_name)
        return size / param.numel() if size else param.element_size()

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """transformers calls this again once it has turned a `device_map` such as "auto" into devices."""
        if self._loading is not None:
            self._device_map = device_map
            self._loading.hide(device_map)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        assert self._loading
        is_spread = len(set((self._device_map or {}).values())) > 1
        if is_spread:  # the hooks that move activations between GPUs must be on the new modules
            from accelerate.hooks import remove_hook_from_module

            remove_hook_from_module(model, recurse=True)
        self._loading.finish()
        if is_spread:
            accelerate_dispatch(model, self, self._device_map, None, None, False)
        self._loading, self.quantization_config = None, Fp4tuneConfig()
        model.is_quantized = False  # it would forbid `half` and `float`, which leave packed weights alone
        model.config.quantization_config = dict(OWN_LAYOUT)  # which describes its `state_dict`
        return model.requires_grad_(False)


class _Loading:
    """One call of `from_pretrained`, in the order of the methods."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint, self.plan = model, checkpoint, plan_checkpoint(checkpoint)

    def place(self, conversions: list[Any]) -> list[Any]:
        """Match the checkpoint with the model. Return the conversions with which transformers is to load the rest."""
        self.placement = Placement(self.model, conversions, self.checkpoint, self.plan)
        loaded = (key for key in self.plan.others if key not in self.placement.skipped)
        require_finite_vectors(self.checkpoint, loaded, self.model.config.dtype)
        self.packed, tied = self.placement.packed_keys, self.model.all_tied_weights_keys
        self.was_tied = bool(tied)
        for key in [key for key, source in tied.items() if key in self.packed or source in self.packed]:
            del tied[key]
        return [skipping(self.model, self.placement.skipped), *conversions]

    def hide(self, device_map: dict[str, Any] | None) -> None:
        """Take what fp4tune loads out of the model's `state_dict`, so that transformers does not miss it."""
        model, self.device_map = self.model, device_map
        places = {str(each).partition(":")[0] for each in (device_map or {}).values()}
        if "disk" in places or ("cpu" in places and len(places) > 1):
            name = next(name for name, each in (device_map or {}).items() if str(each).startswith(("disk", "cpu")))
            raise ValueError(f"device_map offloads {name or 'the model'}, but a 4-bit model must fit on its GPUs")
        for key in self.packed:
            parent, _, attribute = key.rpartition(".")
            module = model.get_submodule(parent)
            vars(module)[attribute] = module._parameters.pop(attribute)  # the code that initializes weights reads it
        made = self._make_floats()

        def without_made(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
            for key in made:
                state.pop(key, None)

        self.hook = model.register_state_dict_post_hook(without_made)

    def _device(self, key: str) -> torch.device:
        return torch.device(get_device(self.device_map, key) if self.device_map else "cpu")

    def _make_floats(self) -> list[str]:
        model, precise = self.model, self.model._get_dtype_plan(self.model.config.dtype)
        made, formats, expanded = [], Counter[str](), dict[str, int]()
        for floats in self.placement.floats:
            first = floats.keys[0]
            dtype = next((each for name, each in precise.items() if re.search(name, first)), None)
            dtype = dtype or model.get_parameter_or_buffer(first).dtype
            for key, tensor in floats.make(dtype, self._device(first)).items():
                parent, _, attribute = key.rpartition(".")
                parameter = nn.Parameter(tensor.to(self._device(key)).contiguous(), False)
                parameter._is_hf_initialized = True  # type: ignore[attr-defined]
                setattr(model.get_submodule(parent), attribute, parameter)
                made.append(key)
                expanded |= {key: tensor.nbytes} if floats.sources else {}
            formats.update(source.format for source in floats.sources)
        if expanded:
            kinds = " and ".join(f"{count} in {format}" for format, count in formats.items())
            names = ", ".join([*expanded][:3]) + ", ..." * (len(expanded) > 3)
            logging.getLogger("fp4tune").warning(
                f"fp4tune: {self.checkpoint.name} has layers that no kernel takes ({kinds}). They are expanded to "
                f"floats, which take {sum(expanded.values()):,} bytes: {names}"
            )
        return made

    def finish(self) -> None:
        self.hook.remove()
        fill(self.model, self.placement, self._device)
        keep_unloaded(self.model, self.checkpoint, self.placement.unloaded)
        self.model._fp4tune_calibration = calibration_of(self.checkpoint, self.plan.unused)
        if self.was_tied and not self.model.all_tied_weights_keys:
            for config in (self.model.config, self.model.config.get_text_config()):
                config.tie_word_embeddings = False
