"""vLLM's own config for each kind of checkpoint, changed so that it gives the 4-bit layers to fp4tune.

They are subclasses and keep their names, because vLLM's models and loaders ask for both. Everything else stays vLLM's:
which layers are quantized, FP8 layers, embeddings and the scales of the KV cache.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import get_linear_transform_schemes
from vllm.model_executor.layers.quantization.modelopt import ModelOptMixedPrecisionConfig, ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper

from fp4tune.checkpoints.settings import ROTATES
from fp4tune.integrations.vllm.methods import Declined
from fp4tune.integrations.vllm.taking import TakesLayers
from fp4tune.layers.scheme import Scheme

_ACT_ORDERS = ("group", "dynamic", True)  # of compressed-tensors. Its other values leave the columns in order.
_GPTQ_PACKING = ("checkpoint_format", "format", "is_marlin_format")
_NVFP4 = ("NVFP4", "W4A16_NVFP4")


def config_for(given: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(dict(given))
    method = _method_of(config)
    algorithm = str((config.get("quantization") or config).get("quant_algo", "")).upper()
    kind: Any = {"compressed-tensors": CompressedTensors, "gptq": Gptq, "awq": Awq, "mxfp4": GptOss}.get(method)
    if method == "modelopt" and algorithm in (*_NVFP4, "MIXED_PRECISION"):
        kind = ModelOptNvFp4 if algorithm in _NVFP4 else ModelOptMixed
    if kind is None:
        raise ValueError(
            "--quantization fp4tune takes 4-bit checkpoints of compressed-tensors, ModelOpt, GPTQ, AWQ and gpt-oss, "
            f"and this one is {f'{method} {algorithm}'.strip()}: leave the flag out"
        )
    if config.get("format") == "fp4tune":
        raise ValueError("this model was saved in fp4tune's own layout, which only fp4tune.load_model reads")
    config["quant_method"] = method
    # vLLM adds the numbers of heads. It also applies transforms, so the layers that have any are left to it.
    own = {key: value for key, value in config.items() if not key.startswith(("total_num_", "transform_config"))}
    own = copy.deepcopy(own)  # from_config writes to its argument
    made = kind.from_config(config)
    made.start(own)
    return made


def _method_of(config: Mapping[str, Any]) -> str:
    """The quant_method under the name that the readers know. The files beside config.json have none."""
    method = str(config.get("quant_method") or "").lower().replace("compressed_tensors", "compressed-tensors")
    if method.startswith("modelopt") or (not method and "producer" in config):
        return "modelopt"
    return method.removeprefix("gpt_oss_") or ("awq" if "zero_point" in config else "gptq")


def _first_expert(layer: Any, prefix: str) -> list[str]:
    """The checkpoint's names of that expert's matrices."""
    names = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
    return [f"{prefix}.0.{name}" for name in names if name]


class CompressedTensors(TakesLayers, CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """vLLM refuses act-order, so it is told of none."""
        reordered = []
        for group in config.get("config_groups", {}).values():
            if (weights := group.get("weights") or {}).get("actorder") in _ACT_ORDERS:
                weights["actorder"] = None
                reordered += group["targets"]
        self = super().from_config(config)
        for target, scheme in self.target_scheme_map.items():
            scheme["act_order"] = target in reordered
        return self

    def leave_to_vllm(self, layer: Any, prefix: str, scheme: Scheme | None) -> Any:
        has_weight = isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding)
        if scheme is None and has_weight and (self._found(layer, prefix) or {}).get("act_order"):
            raise ValueError(f"{prefix} has act-order groups, which only the dense 4-bit layers of a model may have")
        return super().leave_to_vllm(layer, prefix, scheme)

    def _require_no_transforms(self, experts: Any, prefix: str) -> None:
        """vLLM applies run-time transforms only to dense layers, and ignores those of experts."""
        linear = nn.Linear(1, 1, device="meta")  # which is what the checkpoint's targets take an expert's matrix for
        for name in _first_expert(experts, prefix):
            if any(get_linear_transform_schemes(linear, name, self.transform_config, {})):
                raise ValueError(f"the transform_config of {name} {ROTATES} for experts")

    def _found(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, RoutedExperts):
            return self.get_scheme_dict(layer, prefix)
        self._add_fused_moe_to_target_scheme_map()
        first, *others = (self.get_scheme_dict(layer, name) for name in _first_expert(layer, prefix))
        return first if all(other == first for other in others) else None  # vLLM refuses a mixture

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        if isinstance(layer, RoutedExperts):
            self._require_no_transforms(layer, prefix)
        found = self._found(layer, prefix)
        if not found or not (weights := found["weights"]) or weights.num_bits != 4:
            return None
        transforms = get_linear_transform_schemes(layer, prefix, self.transform_config, self.packed_modules_mapping)
        if any(transforms):
            raise Declined("transformed at run time")
        kind = (weights.type, weights.strategy, found["format"])
        if kind == ("float", "tensor_group", "nvfp4-pack-quantized") and weights.group_size == 16:
            return Scheme("compressed-tensors", "nvfp4")
        if kind == ("float", "group", "mxfp4-pack-quantized") and weights.group_size == 32:
            scheme = Scheme("compressed-tensors", "mxfp4")
        elif kind in (("int", "group", "pack-quantized"), ("int", "channel", "pack-quantized")):
            size = weights.group_size if weights.strategy == "group" else -1
            scheme = Scheme("compressed-tensors", "int4", size, weights.symmetric, found["act_order"] and size != -1)
        else:
            raise Declined(f"stored as {found['format']} by {weights.strategy}")
        inputs = found.get("input_activations")
        if found.get("output_activations") or (inputs and inputs.num_bits != 4):
            raise Declined("meant for 8-bit activations")
        return scheme


class Gptq(TakesLayers, AutoGPTQConfig):
    stated: dict[str, Any]  # the checkpoint's config
    act_order: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """vLLM refuses act-order and zero points, so it is told of neither."""
        plain, rules = {"desc_act": False, "sym": True}, config.get("dynamic") or {}
        dynamic = {pattern: {**(rule or {}), **plain} for pattern, rule in rules.items()}
        self = super().from_config(config | plain | {"dynamic": dynamic})
        self.stated = config
        self.act_order = any(
            each.get("desc_act") and not each.get("static_groups") and each["group_size"] != -1
            for each in (config, *(config | (rule or {}) for rule in rules.values()))
        )
        return self

    def _settings(self, layer: Any, prefix: str) -> dict[str, Any] | None:
        """Those of a quantized layer. GPTQModel's rules name the parts of a layer, and vLLM's the fused layer."""
        if isinstance(layer, ParallelLMHead):
            return self.stated if self.lm_head_quantized else None
        listed, (parent, _, leaf) = self.modules_in_block_to_quantize, prefix.rpartition(".")
        if isinstance(layer, RoutedExperts):
            is_listed = gptq_utils.is_moe_layer_gptq_quantized(prefix, listed)
            parts = _first_expert(layer, prefix)
        else:
            is_listed = gptq_utils.is_layer_gptq_quantized(prefix, listed, self.packed_modules_mapping)
            parts = [f"{parent}.{name}" for name in self.packed_modules_mapping.get(leaf, ())]
        rules = self.stated.get("dynamic") or {}
        rule = gptq_utils.match_dynamic_override(rules, prefix)
        if not is_listed or rule is False:
            return None
        if rule is None and parts:
            rule, *others = (gptq_utils.match_dynamic_override(rules, part) for part in parts)
            if any(other != rule for other in others):
                raise ValueError(
                    f"vLLM makes one layer of {', '.join(parts)}, but they are quantized in different ways"
                )
        return None if rule is False else self.stated | (rule or {})

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        settings = self._settings(layer, prefix)
        if settings is None or settings["bits"] != 4:
            return None
        packing = tuple((key, settings[key]) for key in _GPTQ_PACKING if settings.get(key))
        return Scheme("gptq", "int4", settings["group_size"], bool(settings.get("sym")), self.act_order, packing)

    def leave_to_vllm(self, layer: Any, prefix: str, scheme: Scheme | None) -> Any:
        settings = self._settings(layer, prefix) if prefix in self.tally else None
        if settings and (self.act_order or not settings.get("sym")):
            reason = self.tally[prefix]
            raise ValueError(
                f"vLLM does not take GPTQ with act-order or zero points, and {prefix} is left to it: {reason}"
            )
        return super().leave_to_vllm(layer, prefix, scheme)

    def get_checkpoint_weight_mapper(self) -> Any:
        dropping = super().get_checkpoint_weight_mapper()
        return WeightsMapper() if self.act_order else dropping


class Awq(TakesLayers, AutoAWQConfig):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        if isinstance(layer, ParallelLMHead) and not self.lm_head_quantized:
            return None
        if is_layer_skipped(prefix, self.modules_to_not_convert, self.packed_modules_mapping, match_mode="substring"):
            return None
        keys = ("version", "backend", "format", "checkpoint_format", "pack_method", "zero_point")
        packing = tuple((key, self.full_config[key]) for key in keys if self.full_config.get(key) is not None)
        return Scheme("awq", "int4", self.group_size, symmetric=False, settings=packing)


class ModelOptNvFp4(TakesLayers, ModelOptNvFp4Config):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        # Older ModelOpt checkpoints do not list their vision towers among the exclusions.
        is_tower = any(name in prefix for name in ("vision_tower", "vision_model", "vit_large_projector"))
        if is_tower or self.is_layer_excluded(prefix):
            return None
        return _modelopt_scheme(self.group_size, self.weight_scale_encoding)


class ModelOptMixed(TakesLayers, ModelOptMixedPrecisionConfig):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        if self.is_layer_excluded(prefix) or self._resolve_quant_algo(prefix) not in _NVFP4:
            return None
        return _modelopt_scheme(
            *(self._resolve_layer_field(prefix, f) for f in ("group_size", "weight_scale_encoding"))
        )


def _modelopt_scheme(group_size: int | None, encoding: str | None) -> Scheme:
    if encoding or group_size not in (None, 16):
        raise Declined("NVFP4 with unusual scales")
    return Scheme("modelopt", "nvfp4")


class GptOss(TakesLayers, GptOssMxfp4Config):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        return Scheme("mxfp4", "mxfp4") if isinstance(layer, RoutedExperts) else None
