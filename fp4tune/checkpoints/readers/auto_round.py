"""AutoRound's own exports, which hold the tensors of GPTQ, AWQ or compressed-tensors under another quant_method."""

import re
from typing import Any

from fp4tune.checkpoints.parsed import CheckpointReader, Parsed, compute_for
from fp4tune.checkpoints.readers.awq import parse_awq
from fp4tune.checkpoints.readers.compressed import packed_fp4
from fp4tune.checkpoints.readers.gptq import SETTINGS, layer_settings, parse_gptq
from fp4tune.checkpoints.scaled import scaled
from fp4tune.checkpoints.settings import Keys, known
from fp4tune.checkpoints.tensors import E8M0, LayerTensors

_PACKINGS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_SETTINGS: Keys = {
    **SETTINGS,
    **known("packing_format fmt activation_scheme weight_block_size"),
    "extra_config": {"*": SETTINGS},
}


def _patterns(config: dict[str, Any]) -> list[str]:
    """The keys of extra_config that are regular expressions, not names, and that can apply to a packed layer."""
    packed = (key for key, overrides in config.get("extra_config", {}).items() if (overrides.get("bits") or 4) < 16)
    return [key for key in packed if not re.fullmatch(r"\w+(\.\w+)*\.\d+(\.\w+)+", key)]


def _settings(stored: LayerTensors) -> dict[str, Any]:
    extra = stored.config.get("extra_config", {})
    matching = (key for key in stored.checkpoint.derived(_patterns) if stored.matches(key, anywhere=True))
    overrides = extra.get(stored.name if stored.name in extra else next(matching, None), {})
    return layer_settings(stored) | {key: value for key, value in overrides.items() if value is not None}


def _parse(stored: LayerTensors) -> Parsed:
    config = _settings(stored)
    data_type = str(config.get("data_type", "int"))
    if "weight_packed" in stored.parts:
        if "fp" not in data_type:
            stored.refuse(f"its data_type is {data_type}, and weight_packed is read only as nv_fp or mx_fp")
        return packed_fp4(stored)
    if "qweight" not in stored.parts:
        return scaled(stored, block=(1, 32) if stored.dtype("weight_scale") in E8M0 else None)
    if not data_type.startswith("int"):
        stored.refuse(f"its data_type is {data_type}, and qweight is read only as int")
    if "packing_format" not in config and not config.get("sym"):
        stored.refuse("its config has no packing_format, which says how its zero points are stored")
    if (packing := _PACKINGS.get(config.get("packing_format", "auto"))) is None:
        stored.refuse(f"its packing_format is {config['packing_format']}, not one of {', '.join(_PACKINGS)}")
    return parse_awq(stored, config) if packing == "awq" else parse_gptq(stored, config, is_v2=packing == "gptq_v2")


READER = CheckpointReader(
    ("auto-round", "auto_round", "intel/auto-round"),
    ("qweight", "weight_packed", "weight"),
    _SETTINGS,
    _parse,
    compute=lambda stored: compute_for(_settings(stored).get("act_bits")),
)
