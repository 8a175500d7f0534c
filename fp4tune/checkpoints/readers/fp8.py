"""FP8 checkpoints whose experts are 4-bit, as DeepSeek V4's are: MXFP4, or NVFP4 that ModelOpt has made of it."""

from fp4tune.checkpoints.parsed import CheckpointReader, Parsed, mxfp4
from fp4tune.checkpoints.readers import modelopt
from fp4tune.checkpoints.scaled import scaled
from fp4tune.checkpoints.settings import Keys, known
from fp4tune.checkpoints.storage import E8M0_SCALES, FP4_CODES, Storage
from fp4tune.checkpoints.tensors import E8M0, LayerTensors

SCALES = ("weight_scale", "weight_scale_inv", "scale")  # all three multiply
_SETTINGS: Keys = {
    **modelopt.READER.settings,
    **known("activation_scheme fmt scale_fmt weight_block_size ignored_layers store_dtype expert_dtype"),
    **known("moe_quant_format mxfp4_block_size"),
}


def _parse(stored: LayerTensors) -> Parsed:
    if "weight_scale_2" in stored.parts:
        return modelopt.READER.parse(stored)
    scale = next(part for part in SCALES if part in stored.parts or part == SCALES[-1])
    if stored.dtype("weight") in ("I8", "U8") and stored.dtype(scale) in E8M0:
        return mxfp4(stored, "weight", scale, signed=stored.dtype("weight") == "I8")
    block = stored.config.get("weight_block_size")
    return scaled(stored, scale, (block[0], block[-1]) if block else None)


def _compute(stored: LayerTensors) -> str:
    if "weight_scale_2" in stored.parts:
        return modelopt.READER.compute(stored)
    return "fp8" if "activation_scheme" in stored.config else "exact"


_STORAGE = {"mxfp4": Storage(FP4_CODES, E8M0_SCALES)}
READER = CheckpointReader(("fp8",), ("weight",), _SETTINGS, _parse, storage=_STORAGE, compute=_compute)
