"""AMD's Quark, under its own quant_method: MXFP4 and INT4, with FP8 and INT8 beside them."""

import re
from fnmatch import fnmatchcase
from typing import Any

import torch

from fp4tune.checkpoints.parsed import CheckpointReader, Parsed, compute_for, mxfp4
from fp4tune.checkpoints.readers.awq import QUARK_EXPORT, parse_awq
from fp4tune.checkpoints.scaled import scaled
from fp4tune.checkpoints.settings import ROTATES, Keys, known, refused
from fp4tune.checkpoints.storage import E8M0_SCALES, FP4_CODES, INPUT_SCALES, Storage, StoredTensor
from fp4tune.checkpoints.tensors import LayerTensors

_TENSOR = known(
    "dtype is_dynamic qscheme ch_axis group_size block_size symmetric round_method scale_type zero_point_type "
    "scale_format scale_calculation_mode mx_element_dtype observer_cls is_scale_quant enable_buffer_reuse "
    "max_input_numel"
)
_LAYER: Keys = {
    **dict.fromkeys(("weight", "input_tensors", "output_tensors"), _TENSOR),
    **known("target_device"),
    "bias": refused("quantizes the bias, which is not supported"),
}


def _algorithms(listed: Any) -> str | None:
    """Smoothing and error correction end up inside the weights. Rotations may not."""
    for algorithm in listed if isinstance(listed, list) else [listed]:
        if algorithm.get("name") in ("rotation", "quarot") and any(
            value for key, value in algorithm.items() if key in ("r3", "r4") or key.startswith("online")
        ):
            return ROTATES
    return None


_SETTINGS: Keys = {
    **known("exclude version quant_mode softmax_quant_spec kv_cache_post_rope pack_method kv_cache_group"),
    "global_quant_config": _LAYER,
    **dict.fromkeys(("layer_quant_config", "layer_type_quant_config", "kv_cache_quant_config"), {"*": _LAYER}),  # noqa: RUF024
    "algo_config": _algorithms,
    "export": QUARK_EXPORT,
}


def stages(stated: Any) -> list[Any]:
    return stated if isinstance(stated, list) else [stated] if stated else []


def compute_of(settings: dict[str, Any]) -> str:
    """The `compute` that a layer with these settings is calibrated for."""
    inputs = stages(settings.get("input_tensors"))
    found = re.match(r"(?:u?int|fp)(\d+)", inputs[0]["dtype"]) if inputs else None
    return compute_for(int(found[1])) if found else "exact"


def _settings(stored: LayerTensors) -> dict[str, Any]:
    config = stored.config
    named = (
        each for pattern, each in config.get("layer_quant_config", {}).items() if fnmatchcase(stored.name, pattern)
    )
    layer = next(named, None) or config.get("layer_type_quant_config", {}).get("Linear")
    return dict(layer or config.get("global_quant_config", {}))


def _parse(stored: LayerTensors) -> Parsed:
    if not isinstance(weight := _settings(stored).get("weight"), dict):
        stored.refuse("its config quantizes it in several stages or not at all, and only one stage is supported")
    dtype, scheme, size = weight.get("dtype"), weight.get("qscheme"), weight.get("group_size")
    along_k = scheme == "per_group" and weight.get("ch_axis") in (-1, 1, None)
    if dtype == "fp4" and along_k and size == 32 and weight.get("scale_format") == "e8m0":
        return mxfp4(stored, "weight", "weight_scale")
    if dtype in ("int4", "uint4") and along_k:
        order = stored.config.get("export", stored.config).get("pack_method", "reorder")
        settings = {"group_size": size, "pack_method": order}
        parts = ("weight", "weight_scale", "weight_zero_point")
        if not weight.get("symmetric", True):
            stored.header("weight_zero_point")
        return parse_awq(stored, settings, signed=dtype == "int4", parts=parts)
    of_rows = scheme == "per_channel" and weight.get("ch_axis") == 0
    if dtype in ("fp8_e4m3", "fp8_e5m2", "int8") and (scheme == "per_tensor" or of_rows):
        return scaled(stored)
    stored.refuse(f"it is Quark's {dtype} {scheme}, and of its 4-bit formats only MXFP4 and INT4 per_group are read")


def _config(**weight: Any) -> dict[str, Any]:
    return {"global_quant_config": {"weight": {"qscheme": "per_group", **weight}}}


_STORAGE = {
    "mxfp4": Storage(
        FP4_CODES,
        E8M0_SCALES,
        unused=INPUT_SCALES,
        config=lambda *_: _config(dtype="fp4", group_size=32, scale_format="e8m0"),
    ),
    "int4": Storage(
        StoredTensor("weight", torch.int32, row_axis=1, rows=8, columns=1),
        StoredTensor("weight_scale", torch.float32, row_axis=1),
        StoredTensor("weight_zero_point", torch.int32, row_axis=1, rows=8),
        unused=("weight_zero_point", *INPUT_SCALES),  # a symmetric layer may have zero points of 0
        omits_zeros=True,
        config=lambda size, symmetric, _: _config(dtype="int4" if symmetric else "uint4", group_size=size),
    ),
}
READER = CheckpointReader(
    ("quark",), ("weight",), _SETTINGS, _parse, storage=_STORAGE, compute=lambda stored: compute_of(_settings(stored))
)
