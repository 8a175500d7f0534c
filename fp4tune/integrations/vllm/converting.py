"""Checkpoints that vLLM cannot load as they are: those that only our readers know, and some that fp4tune has saved.

vLLM gets them in the layout of compressed-tensors, a layer at a time, and gets floats for a layer that it cannot hold
in 4 bits. Importing this module puts that step behind vLLM's default loader.
"""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.layer import Expanded, Layer
from fp4tune.checkpoints.plan import CheckpointPlan, plan_checkpoint
from fp4tune.checkpoints.stacks import expert_role
from fp4tune.checkpoints.writer import compressed_tensors_config, to_compressed_tensors
from fp4tune.integrations.vllm.audit import naming_the_flag
from fp4tune.integrations.vllm.layouts import CompressedTensors
from fp4tune.integrations.vllm.options import read_options
from fp4tune.layers.fuse import QKV, SIDE_BY_SIDE
from fp4tune.layers.scheme import Scheme

_POOLING_HEAD = re.compile(r"score|classifier(\..*)?")  # vLLM computes these in float32
_ALIASES = (
    (r"\.attention\.self\.", ".attention.output."),  # BERT
    (r"^roberta\.", "bert."),
    (r"^model(\.(en|de)coder\.layers\.\d+\.)", r"\1layers."),  # Whisper
    (r"(\.layers)(\.fc[12])$", r"\1.mlp\2"),
    (r"^(re:)?(?=\w+\\?\.)", r"\1model."),  # a model without a head is built inside one that has
)
_FROM_SAFETENSORS = ("auto", "hf", "safetensors", "fastsafetensors")


class Converted(CompressedTensors):
    """Only the files tell which layers there are. They are opened for the first layer, when the options are known."""

    stated: dict[str, Any] | None  # the checkpoint's config, if its tensors are those of compressed-tensors already
    mappers: list[Any]  # from the checkpoint's names to the model's
    source: tuple[str, str | None]  # the model's name and revision
    opening: dict[str, Any]  # the arguments of `Checkpoint` that come from the user's options
    floats: set[str] | None = None  # the layers to expand, once the files have been opened
    compute = "exact"  # or "fp8", if the files are calibrated for that throughout

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        stated = config if config["quant_method"] == "compressed-tensors" and config["format"] != "fp4tune" else None
        self = super().from_config(copy.deepcopy(stated or {"format": "mixed-precision", "config_groups": {}}))
        self.stated, self.mappers = stated, []
        return self

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        self.source = model_name, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.mappers.append(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        config = get_current_vllm_config()
        if self.floats is None and self._opens_files(config.load_config.load_format):
            accepted = read_options(config.additional_config).ignore_settings
            self.opening = {"ignore_settings": accepted, "cache_dir": config.load_config.download_dir}
            with naming_the_flag():
                self._describe(Checkpoint(self.source[0], revision=self.source[1], **self.opening))
        return super().get_quant_method(layer, prefix)

    def _opens_files(self, load_format: str) -> bool:
        """A checkpoint in compressed-tensors' layout also loads unopened, if none of its layers must be expanded."""
        if load_format == "dummy":
            return not self.stated or any(Path(self.source[0]).glob("*.safetensors"))
        if load_format not in _FROM_SAFETENSORS and not self.stated:
            raise ValueError(f"fp4tune must convert this checkpoint, and cannot with --load-format {load_format}")
        return load_format in _FROM_SAFETENSORS

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        scheme = super().scheme_of(layer, prefix)
        return scheme and replace(scheme, compute=self.compute)

    def _describe(self, checkpoint: Checkpoint) -> None:
        plan = plan_checkpoint(checkpoint)
        self.compute = "fp8" if all(layer.compute == "fp8" for layer in plan.layers.values()) else "exact"
        expert = next(filter(expert_role, plan.layers.values()), None)
        if expert and checkpoint.setting("model_type") == "gpt_oss":
            raise ValueError(
                f"vLLM cannot load {expert.name}: it reads gpt-oss's experts only as they are published, which is how "
                "they are saved after quantize_model(model, 'mxfp4', ignore=['self_attn']). load_model reads this one"
            )
        self.floats = _held_in_floats(checkpoint, plan, self.packed_modules_mapping.values())
        settings = copy.deepcopy(self.stated) or _settings_of(checkpoint, plan, self.floats)
        settings["ignore"] = _with_aliases([*settings["ignore"], *self.floats])
        for group in settings["config_groups"].values():
            group["targets"] = _with_aliases(group["targets"])
        described = CompressedTensors.from_config(settings)
        for mapper in self.mappers:
            described.apply_vllm_mapper(mapper)
        self.target_scheme_map, self.ignore = described.target_scheme_map, described.ignore

    def convert(self, weights: Iterable[tuple[str, Tensor]], model: Any, source: Any) -> Iterator[tuple[str, Tensor]]:
        """`source` is the model's config, which names other files when weights are reloaded."""
        plan = plan_checkpoint(Checkpoint(source.model, revision=source.revision, **self.opening))
        unquantized = {name for name, module in model.named_modules() if _takes_floats(module)}
        experts = next((module for module in model.modules() if isinstance(module, RoutedExperts)), None)
        is_llama4 = source.hf_text_config.model_type == "llama4_text"
        layers: dict[str, Layer | Expanded] = {**plan.layers, **plan.expanded}
        owners, done = {key: layer for layer in layers.values() for key in layer.keys}, set()
        for key, tensor in weights:
            if (layer := owners.get(key)) is None:
                yield from () if key in plan.unused else _unstacked(key, tensor, experts, is_llama4)
                continue
            is_float = layer.name in (self.floats or ()) or not unquantized.isdisjoint(_with_aliases([layer.name]))
            if self.stated and not is_float:
                yield key, tensor
            elif layer.name not in done:
                done.add(layer.name)
                is_packed = isinstance(layer, Layer) and not is_float
                parts = _converted(layer)[0] if is_packed else {"weight": layer.expand(source.dtype)}  # type: ignore[arg-type]
                yield from ((f"{layer.name}.{part}", each) for part, each in parts.items())


def _takes_floats(module: nn.Module) -> bool:
    """A model gives some layers no config, as it does the head of a classifier."""
    return isinstance(module, nn.Linear) or isinstance(getattr(module, "quant_method", None), UnquantizedLinearMethod)


def _with_aliases(names: Iterable[str]) -> list[str]:
    """The names, and those that vLLM may use for the same layers when it asks how they are quantized."""
    known = list(names)
    for pattern, replacement in _ALIASES:
        known += [re.sub(pattern, replacement, name) for name in known]
    return list(dict.fromkeys(known))


def _held_in_floats(checkpoint: Checkpoint, plan: CheckpointPlan, fused: Iterable[Sequence[str]]) -> set[str]:
    """The layers that vLLM cannot hold in 4 bits, and those that it makes one with a layer of another format."""
    model_type, floats = str(checkpoint.setting("model_type")), set(plan.expanded)
    holders = {name: role[0] for name, layer in plan.layers.items() if (role := expert_role(layer))}
    for name, layer in plan.layers.items():
        layout = layer.planned_layout
        # vLLM would transpose GPT-2's floats, and does not reorder Llama 4's zero points with its q and k.
        is_ragged = layout.format == "int4" and layout.group_size and layout.k % 32 and model_type != "gpt2"
        is_reordered = model_type.startswith("llama4") and layout.zero_points and name.endswith(QKV)
        if is_ragged or is_reordered or _POOLING_HEAD.fullmatch(name):
            floats.add(name)
    groupings = {(holder, plan.layers[name].planned_layout.group_size) for name, holder in holders.items()}
    expanded = {holders[name] for name in floats if name in holders}
    expanded |= {holder for holder, count in Counter(holder for holder, _ in groupings).items() if count > 1}
    floats |= {name for name, holder in holders.items() if holder in expanded}
    dense = (each for each in plan.layers.values() if each.name not in floats and each.name not in holders)
    kinds = {each.name: replace(each.planned_layout, n=0, scale_dtype="") for each in dense}
    others = {*floats, *(key.removesuffix(".weight") for key in plan.others)}
    groups = (*SIDE_BY_SIDE, ("query", "key", "value"), *fused)
    for name, kind in kinds.items():
        parent, _, leaf = name.rpartition(".")
        neighbours = (f"{parent}.{each}" for leaves in groups if leaf in leaves for each in leaves)
        if any(each in others or kinds.get(each, kind) != kind for each in neighbours):
            floats.add(name)
    return floats


def _unstacked(key: str, tensor: Tensor, experts: Any, is_llama4: bool) -> Iterator[tuple[str, Tensor]]:
    """Float experts, one by one where they must be.

    vLLM passes over a stack in silence if the model's gates are not called `gate_proj`. In Llama 4, whose stacks are
    transposed, it takes all experts for stacked once it has seen a stack.
    """
    parent, _, leaf = key.rpartition(".")
    is_stack = experts is not None and tensor.dim() == 3 and leaf.endswith("_proj")
    if not is_stack or (experts.ckpt_gate_proj_name == "gate_proj" and not is_llama4):
        yield key, tensor
        return
    inputs = [name for name in (experts.ckpt_gate_proj_name, experts.ckpt_up_proj_name) if name]
    names = [experts.ckpt_down_proj_name] if leaf == "down_proj" else inputs
    for name, stack in zip(names, (tensor.mT if is_llama4 else tensor).chunk(len(names), 1), strict=True):
        yield from ((f"{parent}.{expert}.{name}.weight", matrix) for expert, matrix in enumerate(stack))


def _settings_of(checkpoint: Checkpoint, plan: CheckpointPlan, expanded: set[str]) -> dict[str, Any]:
    """One layer of each kind is converted, which also shows that the others can be."""
    kinds, schemes = dict[object, Any](), {}
    for name, layer in plan.layers.items():
        if name in expanded:
            continue
        if (kind := (layer.layout, layer.order is None, expert_role(layer) is None)) not in kinds:
            kinds[kind] = {key: each for key, each in _converted(layer)[1].items() if key != "global_scale"}
        schemes[name] = kinds[kind]
    floats = [(key.rpartition(".")[0], len(checkpoint.headers[key].shape)) for key in plan.others]
    stacks = (rf"re:{re.escape(name)}\." for name, axes in floats if axes == 3)  # vLLM asks about each expert
    return compressed_tensors_config(schemes, [*(name for name, axes in floats if axes == 2), *stacks])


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
    config = next((each for each in configs if isinstance(each, Converted) and each.floats is not None), None)
    is_ours = model_config.quantization == "fp4tune"  # a 16-bit drafter may hold the config of its target
    yield from config.convert(weights, model, model_config) if config and is_ours else weights


# vLLM lets a config change the tensors only of some models, and only after the model itself has renamed them.
_stored_weights, DefaultModelLoader.get_all_weights = DefaultModelLoader.get_all_weights, _all_weights
