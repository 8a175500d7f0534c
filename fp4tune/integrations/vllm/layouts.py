"""vLLM's configs that give each layer settings of its own, and the reading of those settings as a `Scheme`."""

from dataclasses import replace
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import get_linear_transform_schemes
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.quark.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper

from fp4tune.checkpoints.parsed import compute_for
from fp4tune.checkpoints.readers import quark
from fp4tune.checkpoints.settings import ROTATES
from fp4tune.integrations.vllm.methods import Declined
from fp4tune.integrations.vllm.taking import TakesLayers
from fp4tune.layers.scheme import Scheme

_ACT_ORDERS = ("group", "dynamic", True)  # of compressed-tensors. Its other values leave the columns in order.
_GPTQ_PACKING = ("checkpoint_format", "format", "is_marlin_format")


def _first_expert(layer: Any, prefix: str) -> list[str]:
    """The checkpoint's names of that expert's matrices."""
    names = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
    return [f"{prefix}.0.{name}" for name in names if name]


def _differing(parts: list[str]) -> ValueError:
    return ValueError(f"vLLM makes one layer of {', '.join(parts)}, but they are quantized in different ways")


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
        if any(other != first for other in others):
            raise _differing(_first_expert(layer, prefix))
        return first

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
        is_int4 = kind[:2] in (("int", "group"), ("int", "channel"))
        size = weights.group_size if weights.strategy == "group" else -1
        if kind == ("float", "tensor_group", "nvfp4-pack-quantized") and weights.group_size == 16:
            scheme = Scheme("compressed-tensors", "nvfp4")
        elif kind == ("float", "group", "mxfp4-pack-quantized") and weights.group_size == 32:
            scheme = Scheme("compressed-tensors", "mxfp4")
        elif is_int4 and found["format"] == "int-quantized" and weights.symmetric and not found["act_order"]:
            scheme = Scheme("compressed-tensors", "int4", size, stored_as="int-quantized")
        elif is_int4 and found["format"] == "pack-quantized":
            scheme = Scheme("compressed-tensors", "int4", size, weights.symmetric, found["act_order"] and size != -1)
        else:
            raise Declined(f"stored as {found['format']} by {weights.strategy}")
        if found.get("output_activations") and scheme.format != "nvfp4":
            raise Declined("meant for quantized results")
        inputs = found.get("input_activations")
        return replace(scheme, compute=compute_for(inputs.num_bits)) if inputs else scheme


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
                raise _differing(parts)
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


class AutoRound(TakesLayers, INCConfig):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        stated = self.extra_config or {}
        name = next((each for each in (prefix, f"model.{prefix}") if each in stated), None)
        parts = _first_expert(layer, prefix) if isinstance(layer, RoutedExperts) and not name else [name or prefix]
        found, *others = (self.config_parser.resolve(layer, part) for part in parts)
        if any(other != found for other in others):
            raise _differing(parts)
        if found.bits != 4 or self._is_checkpoint_unquantized(prefix):
            return None
        if found.is_mxfp4:
            scheme = Scheme("compressed-tensors", "mxfp4")
        elif "awq" in found.packing_format:
            scheme = Scheme("awq", "int4", found.group_size, symmetric=False)
        elif found.is_wna16_int:
            scheme = Scheme("gptq", "int4", found.group_size, found.sym)
        else:
            raise Declined(f"stored as {found.data_type}")
        return replace(scheme, compute=compute_for((self.settings | stated.get(parts[0], {})).get("act_bits")))


class Quark(TakesLayers, QuarkConfig):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        excluded, is_experts = self.quant_config.get("exclude") or [], isinstance(layer, RoutedExperts)
        if should_ignore_layer(prefix, excluded, self.packed_modules_mapping, check_children=is_experts):
            return None
        found = self._find_matched_config(prefix, type(layer))
        weight = quark.stages(found.get("weight"))
        if isinstance(layer, ParallelLMHead) or not weight or not weight[0]["dtype"].endswith("4"):
            return None  # vLLM takes the output layer for unquantized, whatever the config says
        if len(weight) > 1 or found.get("output_tensors") or self._input_rotation_size(prefix):
            raise Declined("quantized in several stages, or transformed at run time")
        dtype, size, is_symmetric = (weight[0].get(key) for key in ("dtype", "group_size", "symmetric"))
        if weight[0].get("qscheme") != "per_group" or weight[0].get("ch_axis") not in (-1, 1, None):
            raise Declined(f"stored as {dtype} without groups along its rows")
        if (dtype, size, weight[0].get("scale_format")) == ("fp4", 32, "e8m0"):
            scheme = Scheme("quark", "mxfp4")
        elif dtype == "uint4" or (dtype == "int4" and is_symmetric):
            scheme = Scheme("quark", "int4", size, dtype == "int4", settings=(("pack_method", self.pack_method),))
        else:
            raise ValueError(f"{prefix} is a form of {dtype} that vLLM misreads: save it with fp4tune.load_model")
        return replace(scheme, compute=quark.compute_of(found))
