"""A reader for each library's way of storing a 4-bit layer. docs/checkpoints.md lists them."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import parse_json
from fp4tune.checkpoints.layer import FLOATS, LayerTensors, ParsedLayer, group_count, int4, nvfp4
from fp4tune.formats.nibbles import pack_nibbles, unpack_nibbles
from fp4tune.integers import ceil_div

NO_MXFP4 = "it is MXFP4, which is not supported"
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # that hold a word's eight columns
_INDICES = ("I32", "I64")


def _require_method(stored: LayerTensors, *methods: str, or_none: bool = False) -> str:
    method = stored.config.get("quant_method")
    if method is None and not or_none:
        stored.refuse("its tensors alone are ambiguous. Put its config.json beside it, or pass read_weights its config")
    if method is not None and method not in methods:
        stored.refuse(f"its quant_method is {method}, and these tensors are read only from {' and '.join(methods)}")
    return str(method)


def _require_four_bits(stored: LayerTensors, bits: object) -> None:
    if bits != 4:
        stored.refuse(f"it has {bits!r}-bit weights, and only 4 bits are supported")


def _matches(stored: LayerTensors, pattern: str) -> bool:
    try:
        return bool(re.match(pattern, stored.name))
    except re.error as error:
        stored.refuse(f"its config has the bad pattern {pattern!r}: {error}")


def modelopt(stored: LayerTensors) -> ParsedLayer:
    _require_method(stored, "modelopt", "modelopt_fp4", "modelopt_mixed", or_none=True)
    algorithm = str(stored.config.get("quant_algo", "NVFP4"))
    if algorithm == "MIXED_PRECISION":
        algorithm = stored.config.get("quantized_layers", {}).get(stored.name, {}).get("quant_algo", "NVFP4")
    if "MXFP4" in algorithm or stored.dtype("weight_scale") == "U8":
        stored.refuse(NO_MXFP4)
    if "NVFP4" not in algorithm:
        stored.refuse(f"its quant_algo is {algorithm}, and of ModelOpt's formats only NVFP4 is supported")
    return nvfp4(stored, "weight", "weight_scale", lambda: stored.factor("weight_scale_2"))


def _scheme(stored: LayerTensors) -> dict[str, Any]:
    """The config group that targets a layer: by name, else by pattern, else by class."""
    groups = [group for group in stored.config.get("config_groups", {}).values() if group.get("weights")]
    tests: list[Callable[[str], bool]] = [
        lambda target: target == stored.name,
        lambda target: target.startswith("re:") and _matches(stored, target[3:]),
        lambda target: target == "Linear",
    ]
    for test in tests:
        if found := [group for group in groups if any(map(test, group.get("targets", ())))]:
            if any(group["weights"] != found[0]["weights"] for group in found):
                stored.refuse("several of config_groups target it, with different weights")
            return {**found[0]["weights"], "format": found[0].get("format") or stored.config.get("format")}
    stored.refuse("none of config_groups targets it")


def compressed_tensors(stored: LayerTensors) -> ParsedLayer:
    is_float = stored.dtype("weight_packed") == "U8"
    _require_method(stored, "compressed-tensors", or_none=is_float)
    if is_float and stored.dtype("weight_scale") == "U8":
        stored.refuse(NO_MXFP4)
    scheme = _scheme(stored) if stored.config.get("config_groups") or not is_float else {}
    _require_four_bits(stored, scheme.get("num_bits", 4))
    kind, packing = ("float", "nvfp4-pack-quantized") if is_float else ("int", "pack-quantized")
    if scheme.get("format") not in (packing, "mixed-precision", None) or scheme.get("type", kind) != kind:
        stored.refuse(f"its format is {scheme['format']} of {scheme.get('type')}, not {packing} of {kind}")
    if is_float:
        return nvfp4(stored, "weight_packed", "weight_scale", lambda: 1 / stored.factor("weight_global_scale"))
    return _compressed_int4(stored, scheme)


def _compressed_int4(stored: LayerTensors, scheme: dict[str, Any]) -> ParsedLayer:
    stored.require("weight_packed", ["I32"], None, None)
    stored.require("weight_shape", _INDICES, 2)
    n, k = stored.tensor("weight_shape").tolist()
    stored.require("weight_packed", ["I32"], n, ceil_div(k, 8))
    if scheme.get("strategy") not in ("group", "channel", None):
        stored.refuse(f"its strategy is {scheme['strategy']}, and only group and channel are supported")
    size = -1 if scheme.get("strategy") == "channel" else scheme.get("group_size") or -1
    groups, zeros, order = group_count(stored, k, size), None, None
    stored.require("weight_scale", FLOATS, n, groups)
    if "weight_zero_point" in stored.parts or not scheme.get("symmetric", True):
        stored.require("weight_zero_point", ["I32"], ceil_div(n, 8), groups)
        zeros = unpack_nibbles(stored.tensor("weight_zero_point").T).T[:n]
    if "weight_g_idx" in stored.parts or scheme.get("actorder") in ("group", "dynamic", True):
        stored.require("weight_g_idx", _INDICES, k)
        order = stored.tensor("weight_g_idx")
    codes, dtype = stored.rows_of("weight_packed"), stored.dtype("weight_scale")
    return int4(stored, (n, k), size, codes, lambda: stored.tensor("weight_scale"), dtype, zeros, order)


def gptq_or_awq(stored: LayerTensors) -> ParsedLayer:
    method, config = _require_method(stored, "gptq", "awq"), stored.config
    for pattern, overrides in config.get("dynamic", {}).items():
        if not pattern.startswith("-:") and _matches(stored, pattern.removeprefix("+:")):
            config = config | overrides
            break
    _require_four_bits(stored, config.get("bits", config.get("w_bit", 4)))
    packings = {str(config[key]).lower() for key in ("checkpoint_format", "format") if key in config}
    packings |= {"marlin"} if config.get("is_marlin_format") else set()
    if method == "awq":
        packings |= {str(config.get("version", "gemm")).lower()} | ({str(config.get("backend"))} & {"llm-awq"})
    known = {"gemm"} if method == "awq" else {"gptq", "gptq_v2"}
    if odd := packings - known:
        stored.refuse(f"it is packed for {min(odd)}, and only {' and '.join(sorted(known))} can be read")
    if len(packings) > 1:
        stored.refuse("its config calls it both gptq and gptq_v2, whose zero points differ")
    if "group_size" not in config and "q_group_size" not in config:
        stored.refuse("its config has no group_size")
    size = config.get("group_size", config.get("q_group_size"))
    return _awq(stored, size) if method == "awq" else _gptq(stored, config, size, "gptq_v2" in packings)


def _packed_zeros(stored: LayerTensors, n: int, k: int, size: object) -> Tensor:
    groups = group_count(stored, k, size)
    stored.require("scales", FLOATS, groups, n)
    stored.require("qzeros", ["I32"], groups, ceil_div(n, 8))
    return stored.tensor("qzeros")


def _gptq(stored: LayerTensors, config: dict[str, Any], size: object, is_v2: bool) -> ParsedLayer:
    words, n = stored.require("qweight", ["I32"], None, None)
    k, order = 8 * words, None
    packed = _packed_zeros(stored, n, k, size)
    # The first version stores each word less 0x11111111, so a zero point of 0 borrows from its neighbour.
    zeros = unpack_nibbles(packed if is_v2 else (packed.long() + 0x11111111).int())[:, :n].T
    if config.get("sym") and bool((zeros != 8).any()):
        stored.refuse("its config says sym, but its zero points are not 8: check checkpoint_format (gptq or gptq_v2)")
    if not is_v2 and bool((unpack_nibbles(packed)[:, :n] == 15).any()):
        _warn_of_wrapped_zeros(stored.checkpoint.name)
    if "g_idx" in stored.parts or (config.get("desc_act") and not config.get("static_groups")):
        stored.require("g_idx", _INDICES, k)
        order = stored.tensor("g_idx")

    def codes(rows: slice, device: torch.device) -> Tensor:
        return stored.tensor("qweight")[:, rows].to(device).T.flatten().contiguous().view(torch.uint8).view(-1, k // 2)

    return int4(stored, (n, k), size, codes, lambda: stored.tensor("scales").T, stored.dtype("scales"), zeros, order)


@cache
def _warn_of_wrapped_zeros(checkpoint: str) -> None:
    logging.getLogger("fp4tune").warning(
        "fp4tune: %s is GPTQ v1 with zero points of 0, on which libraries disagree. They are read as GPTQModel writes "
        "them; AutoGPTQ damaged their neighbours when it wrote such files.",
        checkpoint,
    )


def _awq(stored: LayerTensors, size: object) -> ParsedLayer:
    k, words = stored.require("qweight", ["I32"], None, None)

    def transposed(packed: Tensor) -> Tensor:
        return unpack_nibbles(packed).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T

    def codes(rows: slice, device: torch.device) -> Tensor:
        return pack_nibbles(transposed(stored.tensor("qweight")[:, rows.start // 8 : rows.stop // 8].to(device)))

    shape = (8 * words, k)
    zeros = transposed(_packed_zeros(stored, *shape, size))
    return int4(stored, shape, size, codes, lambda: stored.tensor("scales").T, stored.dtype("scales"), zeros, None)


def torchao(stored: LayerTensors) -> ParsedLayer:
    _require_method(stored, "torchao", or_none=True)
    if (text := stored.checkpoint.metadata.get(stored.key("weight"))) is None:
        stored.refuse("the file's header has lost torchao's metadata, which says whether the scales are swizzled")
    described = parse_json(text, f"the metadata of {stored.key('weight')}")
    kind, details = described.get("_type"), described.get("_data", {})
    if kind != "NVFP4Tensor":
        stored.refuse(NO_MXFP4 if kind == "MXTensor" else f"it is torchao's {kind}, and only NVFP4Tensor is supported")
    if not isinstance(swizzled := details.get("is_swizzled_scales"), bool):
        stored.refuse("torchao's metadata does not say whether the scales are swizzled")
    part = "_weight_per_tensor_scale"
    scaled = part in stored.parts or "per_tensor_scale" in described.get("_tensor_data_names", ())
    return nvfp4(
        stored, "_weight_qdata", "_weight_scale", lambda: stored.factor(part) if scaled else None, swizzled=swizzled
    )


def plain(stored: LayerTensors) -> ParsedLayer:
    """What the `state_dict` of fp4tune's own modules holds."""
    codes, scales = "weight.codes", "weight.scales"
    if stored.dtype(scales) == "F8_E4M3":
        return nvfp4(stored, codes, scales, lambda: stored.factor("weight.global_scale"))
    n, width = stored.require(codes, ["U8"], None, None)
    stored.require("weight.group_size", _INDICES)
    k, size = 2 * width, int(stored.tensor("weight.group_size"))
    groups, zeros = group_count(stored, k, size), None
    stored.require(scales, FLOATS, n, groups)
    if "weight.zero_points" in stored.parts:
        stored.require("weight.zero_points", ["U8"], n, groups)
        zeros = stored.tensor("weight.zero_points")
    found = int4(
        stored, (n, k), size, stored.rows_of(codes), lambda: stored.tensor(scales), stored.dtype(scales), zeros, None
    )
    if "weight.permutation" not in stored.parts:
        return found
    stored.require("weight.permutation", _INDICES, k)
    return replace(found, permutation=stored.tensor("weight.permutation").long())


# By the name of the tensor that holds the codes. ModelOpt's keeps the name of a 16-bit weight, but is U8.
READERS: dict[str, Callable[[LayerTensors], ParsedLayer]] = {
    "weight_packed": compressed_tensors,
    "qweight": gptq_or_awq,
    "_weight_qdata": torchao,
    "weight.codes": plain,
    "weight": modelopt,
}
