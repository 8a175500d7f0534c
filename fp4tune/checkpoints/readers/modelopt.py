"""NVIDIA's ModelOpt: NVFP4 and MXFP4, with FP8 and INT8 beside them. The codes keep the name of a 16-bit weight."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from fp4tune.checkpoints.locating import parse_json
from fp4tune.checkpoints.parsed import AMBIGUOUS, CheckpointReader, Parsed, mxfp4, nvfp4, transposed_nvfp4
from fp4tune.checkpoints.readers.compressed import GROUPS
from fp4tune.checkpoints.scaled import BYTE_FORMATS, scaled
from fp4tune.checkpoints.settings import ROTATES, Keys, known, one_of, refused
from fp4tune.checkpoints.storage import E4M3_SCALES, FP4_CODES, Storage
from fp4tune.checkpoints.swizzled import may_be_swizzled
from fp4tune.checkpoints.tensors import E8M0, LayerTensors

# pre_quant_scale and lora_rank announce tensors, which are refused where a layer has them. A layer has no
# pre_quant_scale if it was folded into the norm before it.
_OF_A_LAYER: Keys = {
    **known("quant_algo group_size pre_quant_scale lora_rank"),
    "has_zero_point": refused("gives it zero points, which are not supported"),
}
_WEIGHTS = known("dynamic num_bits type group_size strategy block_structure symmetric")
_SETTINGS: Keys = {
    **_OF_A_LAYER,
    **known("exclude_modules kv_cache_quant_algo kv_cache_scheme kv_cache_quantized_layers kv_cache_schema_version"),
    **known("kv_cache_deployment_supported quant_type quant_library moe_quant_algo"),
    "producer": known("name version"),
    # No writer records these two. A user adds them to the config.
    "scale_layout": one_of("linear", "swizzled"),
    "nibble_order": one_of("low_first", "high_first"),
    "quantized_layers": {"*": _OF_A_LAYER},
    # These repeat quant_algo in the words of compressed-tensors.
    "config_groups": {"*": {**GROUPS["*"], **_OF_A_LAYER, "weights": {**_WEIGHTS, **_OF_A_LAYER}}},  # type: ignore[dict-item]
}
_LISTING = "_quantization_metadata"  # a key of the header, which lists the layers for ComfyUI
_OF_A_LISTED_LAYER: Keys = {**known("format full_precision_matrix_mult convrot_groupsize"), "convrot": refused(ROTATES)}
_BYTE_ALGORITHMS = ("FP8", "MXFP8", "W8A16", "W8A8", "INT8")  # by the start of their names


def _settings(stored: LayerTensors) -> dict[str, Any]:
    """A mixed checkpoint lists each layer, or the module that holds its experts."""
    if stored.config.get("quant_algo") != "MIXED_PRECISION":
        return stored.config
    listed, name = stored.config.get("quantized_layers", {}), stored.name
    while name and name not in listed:
        name = name.rpartition(".")[0]
    if name in listed:
        return dict(listed[name])
    if stored.dtype("weight") in BYTE_FORMATS:
        return {"quant_algo": "FP8"}
    return {"quant_algo": "MXFP4" if stored.dtype("weight_scale") in E8M0 else "NVFP4"}


@lru_cache(1)
def _listed_layers(text: str, checkpoint: str) -> dict[str, Any]:
    return dict(parse_json(text, f"{_LISTING} in the header of {checkpoint}").get("layers") or {})


def _arrangement(stored: LayerTensors, listed: dict[str, Any]) -> dict[str, bool]:
    """Whether the scales are swizzled and the nibbles swapped. A file for ComfyUI may be either, and does not say."""
    stated = [str(stored.config.get(key, "")).lower() for key in ("scale_layout", "nibble_order")]
    shape = stored.header("weight_scale").shape
    # Only writers that swizzle swap nibbles.
    if listed and (len(shape) != 2 or may_be_swizzled(shape)) and not all(stated):
        stored.refuse(
            f"{_LISTING} in its header marks a file for ComfyUI, and nothing tells how such a file is arranged. Pass "
            'read_weights a config with "scale_layout" ("linear" or "swizzled") and "nibble_order" ("low_first" or '
            '"high_first"). The files of ComfyUI\'s own converters are swizzled and high_first'
        )
    return {"swizzled": stated[0] == "swizzled", "high_first": stated[1] == "high_first"}


def _parse(stored: LayerTensors) -> Parsed:
    settings = _settings(stored)
    listed = _listed_layers(stored.checkpoint.metadata.get(_LISTING, "{}"), stored.checkpoint.name)
    stored.audit(listed.get(stored.name), _OF_A_LISTED_LAYER, _LISTING)
    if "quant_algo" not in settings and stored.dtype("weight_scale") in E8M0:
        stored.refuse(AMBIGUOUS)
    algorithm = str(settings.get("quant_algo", "NVFP4"))
    if "MXFP4" in algorithm:
        return mxfp4(stored, "weight", "weight_scale", **_arrangement(stored, listed))
    if "NVFP4" in algorithm:
        rows, columns = stored.require("weight", ["U8"], None, None)
        factor, arrangement = stored.global_scale("weight_scale_2"), _arrangement(stored, listed)
        # Llama 4 and gpt-oss hold their experts as [experts, k, n], and ModelOpt keeps that order.
        if stored.experts and stored.header("weight_scale").shape == (rows // 8, columns):
            if any(arrangement.values()):
                stored.refuse("it is a transposed stack, which is read only with linear scales and low_first nibbles")
            return transposed_nvfp4(stored, "weight", "weight_scale", factor)
        parsed = nvfp4(stored, "weight", "weight_scale", factor, **arrangement)
        if "scale_layout" in stored.config or not may_be_swizzled(stored.header("weight_scale").shape):
            return parsed
        return replace(parsed, doubtful_scales=lambda: stored.tensor("weight_scale"))
    if not algorithm.startswith(_BYTE_ALGORITHMS):
        stored.refuse(f"its quant_algo is {algorithm}, and ModelOpt's 4-bit formats are read only as NVFP4 or MXFP4")
    if algorithm == "MXFP8":
        if _arrangement(stored, listed)["swizzled"]:
            stored.refuse("it is MXFP8, which is read only with linear scales")
        return scaled(stored, block=(1, 32))
    scale = "weight_scale_inv" if "weight_scale_inv" in stored.parts else "weight_scale"  # both multiply
    if scale == "weight_scale_inv" or "_PB" in algorithm or "BLOCK" in algorithm:
        size = settings.get("group_size") or 128
        return scaled(stored, scale, (size, size))
    if stored.experts and len(set(stored.header("weight").shape)) == 1 and max(stored.header(scale).shape or [1]) > 1:
        stored.refuse("its experts are square, so nothing tells whether their scales belong to rows or to columns")
    return scaled(stored)


def _compute(stored: LayerTensors) -> str:
    groups = stored.config.get("config_groups", {}).values()
    lacks_inputs = groups and not any(group.get("input_activations") for group in groups)
    return "exact" if lacks_inputs or "A16" in str(_settings(stored).get("quant_algo")) else "fp8"


_STORAGE = {"nvfp4": Storage(FP4_CODES, E4M3_SCALES, global_scale="weight_scale_2", unused=("input_scale",))}
READER = CheckpointReader(
    ("modelopt", "modelopt_fp4", "modelopt_mixed"), ("weight",), _SETTINGS, _parse, ("weight",), _STORAGE, _compute
)
