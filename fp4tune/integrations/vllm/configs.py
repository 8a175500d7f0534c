"""The config that vLLM itself would choose for a checkpoint, changed so that it gives the 4-bit layers to fp4tune.

Ours are subclasses and keep their names, because vLLM's models and loaders ask for both. Everything else stays vLLM's:
which layers are quantized, FP8 layers, embeddings and the scales of the KV cache.
"""

import copy
from collections.abc import Mapping
from functools import cache
from typing import Any, cast

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4 import (  # noqa: E501
    CompressedTensorsW4A4Nvfp4MoEMethod,
)
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.modelopt import (
    ModelOptLinearMethod,
    ModelOptMixedPrecisionConfig,
    ModelOptNvFp4FusedMoE,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.readers import auto_round
from fp4tune.integrations.vllm.layouts import AutoRound, Awq, CompressedTensors, Gptq, Quark
from fp4tune.integrations.vllm.methods import Declined
from fp4tune.integrations.vllm.taking import TakesLayers
from fp4tune.layers.scheme import Scheme

_LAYOUTS: dict[str, Any] = {
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "quark": Quark,
}
_KEYS_THAT_WE_SAVE = {"quant_method", "format", "quantization_status", "config_groups", "ignore"}  # others add more
_SIDE_FILE = "hf_quant_config.json"


def config_for(given: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(dict(given))
    config["quant_method"] = method = _method_of(config)
    # vLLM adds the numbers of heads. It also applies transforms, so the layers that have any are left to it.
    own = {key: value for key, value in config.items() if not key.startswith(("total_num_", "transform_config"))}
    own = copy.deepcopy(own) | {"quant_method": _writer_of(config)}  # from_config writes to its argument
    if _may_need_converting(config):
        from fp4tune.integrations.vllm.converting import Converted  # importing it changes vLLM's loader

        made = Converted.from_config(config)
    elif method in _LAYOUTS:
        made = _LAYOUTS[method].from_config(config)
    else:
        made = _by_method(_vllms_choice(config)).from_config(config)
    made.start(own)
    return made


def _method_of(config: Mapping[str, Any]) -> str:
    """The quant_method in one spelling. The files beside config.json have none."""
    method = str(config.get("quant_method") or "").lower().replace("compressed_tensors", "compressed-tensors")
    if method.startswith("modelopt") or (not method and "producer" in config):
        return "modelopt"
    if method in auto_round.READER.methods:
        return "auto-round"
    return method or ("awq" if "zero_point" in config else "gptq")


def _writer_of(config: Mapping[str, Any]) -> str:
    """The quant_method that the checkpoint has on disk. vLLM renames it to choose among its configs."""
    method = str(config["quant_method"]).removeprefix("gpt_oss_")
    if method == "mxfp4" and "config_groups" in config:
        return "compressed-tensors"
    return "fp8" if method.endswith("_fp8") else method


def _may_need_converting(config: dict[str, Any]) -> bool:
    """Whether fp4tune saved it, or only our readers know it. vLLM loads torchao's under no flag but its own."""
    if config["quant_method"] == "auto-round":
        try:
            INCConfig.from_config(config)
        except (ValueError, AssertionError):
            return True
    if config["quant_method"] == "modelopt":  # converting would drop the scales of a quantized KV cache
        stated = Checkpoint.of({}, config).quantization
        return "W4A8" in str(stated.get("quant_algo")) and not any(stated[key] for key in stated if "kv_cache" in key)
    keys = {key for key in config if not key.startswith(("total_num_", "fp4tune_"))}
    if keys == _KEYS_THAT_WE_SAVE:
        groups = config["config_groups"].values()
        return all(
            (each.get("weights") or {}).get("num_bits") == 4 and not each.get("input_activations") for each in groups
        )
    return config["quant_method"] == "torchao" or config.get("format") == "fp4tune"


def _vllms_choice(config: dict[str, Any], hf_config: Any = None) -> Any:
    """The class of the config that vLLM would make without the flag."""
    kinds = map(get_quantization_config, QUANTIZATION_METHODS)
    claims = (kind.override_quantization_method(config, None, hf_config=hf_config) for kind in kinds)
    if (name := next(filter(None, claims), config["quant_method"])) not in QUANTIZATION_METHODS:
        raise ValueError(f"this checkpoint's quant_method is {name}, which neither vLLM nor fp4tune reads")
    return get_quantization_config(name)


@cache
def _by_method(kind: type) -> Any:
    return type(kind.__name__, (ByMethod, kind), {})


def _blank(kind: type) -> Any:
    return object.__new__(_by_method(kind))


class ByMethod(TakesLayers):
    """Goes before any other config. Whatever its rules, the method that it gives a layer tells how that is stored."""

    stated: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle cannot find a class that is made at run time."""
        return _blank, (type(self).__bases__[1],), vars(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        if issubclass(cls, ModelOptMixedPrecisionConfig) and "quantization" not in config:
            config = {"quantized_layers": {"": {}}} | config  # until `maybe_update_config` has read the side file
        self = super().from_config(config)  # type: ignore[misc]
        self.stated = config
        return self

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """Only here does vLLM tell a config of its model."""
        if not isinstance(self, kind := _vllms_choice(self.stated, hf_config)):
            raise ValueError(f"this model's own code reads its 4-bit layers ({kind.__name__}): leave the flag out")
        if "" in getattr(self, "quantized_layers", ()):
            if not (listing := get_hf_file_to_dict(_SIDE_FILE, model_name, revision)):
                raise ValueError(f"{model_name} lacks {_SIDE_FILE}, which lists the formats of its layers")
            vars(self).update(vars(config_for(listing)))
        super().maybe_update_config(model_name, hf_config, revision)  # type: ignore[misc]

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        with skip_checkpoint_backend_selection():  # vLLM may have no kernel for it on this card
            method = super(TakesLayers, self).get_quant_method(layer, prefix)  # type: ignore[misc]
        if isinstance(method, GptOssMxfp4MoEMethod):
            return Scheme("mxfp4", "mxfp4")
        if isinstance(method, Mxfp4MoEMethod):
            return Scheme("fp8", "mxfp4", compute="fp8" if "activation_scheme" in self.settings else "exact")
        if isinstance(method, CompressedTensorsW4A4Nvfp4MoEMethod):
            return Scheme("compressed-tensors", "nvfp4", compute="exact" if method.use_a16 else "fp8")
        if isinstance(method, ModelOptNvFp4FusedMoE):
            return self._modelopt(prefix, method.quant_config.group_size, method.use_a16)
        if isinstance(method, ModelOptLinearMethod) and method.spec.weight == kNvfp4Static:
            return self._modelopt(prefix, method.ctx.group_size, method.spec.activation is None)
        return None

    def _modelopt(self, prefix: str, group_size: int | None, is_weight_only: bool) -> Scheme:
        key, config = "weight_scale_encoding", cast(Any, self)
        is_mixed = isinstance(self, ModelOptMixedPrecisionConfig)
        encoding = config._resolve_layer_field(prefix, key) if is_mixed else getattr(self, key, None)
        if encoding or group_size not in (None, 16):
            raise Declined("NVFP4 with unusual scales")
        return Scheme("modelopt", "nvfp4", compute="exact" if is_weight_only else "fp8")
