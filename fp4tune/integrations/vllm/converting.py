"""Checkpoints that only our readers know. vLLM gets them in the layout of compressed-tensors, a layer at a time."""

import math
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.layer import Expanded, Layer
from fp4tune.checkpoints.plan import plan_checkpoint
from fp4tune.checkpoints.stacks import expert_role
from fp4tune.checkpoints.writer import compressed_tensors_config, to_compressed_tensors
from fp4tune.integrations.vllm.audit import naming_the_flag
from fp4tune.integrations.vllm.layouts import CompressedTensors
from fp4tune.integrations.vllm.options import read_options

_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "dummy")


class Converted(CompressedTensors):
    """Only the files tell which layers there are. They are opened for the first layer, when the options are known."""

    mappers: list[Any]  # from the checkpoint's names to the model's
    source: tuple[str, str | None]  # the model's name and revision

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        self = super().from_config({"format": "mixed-precision", "config_groups": {}})
        self.mappers = []
        return self

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        self.source = model_name, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.mappers.append(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not self.target_scheme_map:
            config = get_current_vllm_config()
            if (given := config.load_config.load_format) not in _LOAD_FORMATS:
                raise ValueError(f"fp4tune must convert this checkpoint, and cannot with --load-format {given}")
            self.accepted = read_options(config.additional_config).ignore_settings
            with naming_the_flag():
                described = CompressedTensors.from_config(_settings_of(self.open(*self.source)))
            for mapper in self.mappers:
                described.apply_vllm_mapper(mapper)
            self.target_scheme_map, self.ignore = described.target_scheme_map, described.ignore
        return super().get_quant_method(layer, prefix)

    def open(self, name: str, revision: str | None) -> Checkpoint:
        return Checkpoint(name, ignore_settings=self.accepted, revision=revision)


def _settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """One layer of each kind is converted, which also shows that the others can be."""
    plan, kinds, schemes = plan_checkpoint(checkpoint), dict[object, Any](), {}
    for name, layer in plan.layers.items():
        if (kind := (layer.layout, layer.order is None, expert_role(layer) is None)) not in kinds:
            kinds[kind] = {key: each for key, each in _converted(layer)[1].items() if key != "global_scale"}
        schemes[name] = kinds[kind]
    floats = [(key.rpartition(".")[0], len(checkpoint.headers[key].shape)) for key in plan.others]
    ignore = [*plan.expanded, *(name for name, dimensions in floats if dimensions == 2)]
    # vLLM asks about each matrix of a stack of experts.
    ignore += [rf"re:{re.escape(name)}\." for name, dimensions in floats if dimensions == 3]
    return compressed_tensors_config(schemes, ignore)


def _converted(layer: Layer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        if layer.experts:
            raise ValueError("it is a stack of experts")
        weight = layer.load(current_platform.device_type)
        return to_compressed_tensors(weight, widths=math.gcd(*layer.shape) if expert_role(layer) else 0)
    except ValueError as error:
        raise ValueError(f"vLLM cannot load {layer.name}: {error}. fp4tune.load_model reads this model") from None


def _all_weights(loader: Any, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    weights = _stored_weights(loader, model_config, model)
    configs = (getattr(module, "quant_config", None) for module in model.modules())
    if (config := next((each for each in configs if isinstance(each, Converted)), None)) is None:
        yield from weights
        return
    plan, done = plan_checkpoint(config.open(model_config.model, model_config.revision)), set()
    layers: dict[str, Layer | Expanded] = {**plan.layers, **plan.expanded}
    owners = {key: layer for layer in layers.values() for key in layer.keys}
    for key, tensor in weights:
        if (layer := owners.get(key)) is None:
            yield from () if key in plan.unused else [(key, tensor)]
        elif layer.name not in done:
            done.add(layer.name)
            parts = _converted(layer)[0] if isinstance(layer, Layer) else {"weight": layer.expand(model_config.dtype)}
            yield from ((f"{layer.name}.{part}", each) for part, each in parts.items())


# vLLM lets a config rename tensors only for some models, and only after the model itself has renamed them.
_stored_weights, DefaultModelLoader.get_all_weights = DefaultModelLoader.get_all_weights, _all_weights
