"""NVIDIA's ModelOpt: NVFP4 and MXFP4, with FP8 and INT8 beside them. The codes keep the name of a 16-bit weight."""

from typing import Any

from fp4tune.checkpoints.parsed import Parsed, mxfp4, nvfp4, transposed_nvfp4
from fp4tune.checkpoints.readers.compressed import GROUPS
from fp4tune.checkpoints.readers.reader import AMBIGUOUS, Reader
from fp4tune.checkpoints.scaled import BYTE_FORMATS, scaled
from fp4tune.checkpoints.settings import Keys, known, refused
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
    **known("kv_cache_deployment_supported quant_type"),
    "producer": known("name version"),
    "quantized_layers": {"*": _OF_A_LAYER},
    # These repeat quant_algo in the words of compressed-tensors.
    "config_groups": {"*": {**GROUPS["*"], "weights": {**_WEIGHTS, **_OF_A_LAYER}}},  # type: ignore[dict-item]
}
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


def _parse(stored: LayerTensors) -> Parsed:
    settings = _settings(stored)
    if "quant_algo" not in settings and stored.dtype("weight_scale") in E8M0:
        stored.refuse(AMBIGUOUS)
    algorithm = str(settings.get("quant_algo", "NVFP4"))
    if "MXFP4" in algorithm:
        return mxfp4(stored, "weight", "weight_scale")
    if "NVFP4" in algorithm:
        rows, columns = stored.require("weight", ["U8"], None, None)
        factor = stored.global_scale("weight_scale_2")
        # Llama 4 and gpt-oss hold their experts as [experts, k, n], and ModelOpt keeps that order.
        if stored.experts and stored.header("weight_scale").shape == (rows // 8, columns):
            return transposed_nvfp4(stored, "weight", "weight_scale", factor)
        return nvfp4(stored, "weight", "weight_scale", factor)
    if not algorithm.startswith(_BYTE_ALGORITHMS):
        stored.refuse(f"its quant_algo is {algorithm}, and ModelOpt's 4-bit formats are read only as NVFP4 or MXFP4")
    if algorithm == "MXFP8":
        return scaled(stored, block=(1, 32))
    scale = "weight_scale_inv" if "weight_scale_inv" in stored.parts else "weight_scale"  # both multiply
    if scale == "weight_scale_inv" or "_PB" in algorithm or "BLOCK" in algorithm:
        size = settings.get("group_size") or 128
        return scaled(stored, scale, (size, size))
    if stored.experts and len(set(stored.header("weight").shape)) == 1 and max(stored.header(scale).shape or [1]) > 1:
        stored.refuse("its experts are square, so nothing tells whether their scales belong to rows or to columns")
    return scaled(stored)


READER = Reader(
    ("modelopt", "modelopt_fp4", "modelopt_mixed"), ("weight",), _SETTINGS, _parse, without_config=("weight",)
)
