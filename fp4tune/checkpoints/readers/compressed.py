"""compressed-tensors, which llm-compressor writes: INT4, NVFP4 and MXFP4, with FP8 and other widths beside them."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import FLOATS
from fp4tune.checkpoints.integers import Integers, checked_bits, column_groups, group_count, parse_integers, unpack
from fp4tune.checkpoints.parsed import AMBIGUOUS, CheckpointReader, Parsed, ParsedLayer, compute_for, mxfp4, nvfp4
from fp4tune.checkpoints.scaled import BYTE_FORMATS, scaled
from fp4tune.checkpoints.settings import Keys, known, one_of, refused
from fp4tune.checkpoints.storage import E4M3_SCALES, E8M0_SCALES, FP4_CODES, INPUT_SCALES, Storage, StoredTensor
from fp4tune.checkpoints.tensors import E8M0, INDICES, LayerTensors
from fp4tune.formats.nibbles import pack_nibbles
from fp4tune.integers import ceil_div

Scheme = dict[str, Any]
# This format's global scale divides, and not every float32 is the reciprocal of another. fp4tune's writer lists the
# factors that are not under this key, which other libraries ignore.
EXACT_FACTORS = "fp4tune_global_scales"
_EMBEDDING = re.compile(r"(.*\.)?(\w*embed\w*|wte|wpe|shared)")
_NOT_OF_WEIGHTS = dict.fromkeys(("format", "inputs"))
_PACKINGS = {"I32": ("int", "pack-quantized"), "U8": ("float", "nvfp4-pack-quantized")}

_ARGUMENTS = known(
    "num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype zp_dtype "
    "observer observer_kwargs"
)
_ACTIVATIONS = _ARGUMENTS | known("sub_block_structure")  # activations and the KV cache stay in 16 bits
GROUPS: Keys = {
    "*": {
        **known("targets format"),
        "weights": _ARGUMENTS | {"sub_block_structure": refused("divides its blocks, which is not supported")},
        "input_activations": _ACTIVATIONS,
        "output_activations": _ACTIVATIONS,
    }
}
_SETTINGS: Keys = {
    **known(f"format version quantization_status global_compression_ratio attention_input_activations {EXACT_FACTORS}"),
    "config_groups": GROUPS,
    "kv_cache_scheme": _ACTIVATIONS,
    # A layer that is stored sparse has other tensors, such as a bitmask, and is refused for those.
    "sparsity_config": known("format targets ignore global_sparsity sparsity_structure registry_requires_subclass"),
    "moe_sparsity_config": known("num_experts") | {"method": one_of("prune")},
}


class _Targets:
    """The config's schemes, by the exact names, the patterns and the classes that they target."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.all: list[Scheme] = []
        self.named: dict[str, list[Scheme]] = defaultdict(list)
        self.patterns: list[tuple[str, Scheme]] = []
        for group in config.get("config_groups", {}).values():
            if not group.get("weights"):
                continue
            own = {"format": group.get("format") or config.get("format"), "inputs": group.get("input_activations")}
            self.all.append(scheme := {**group["weights"], **own})
            for target in group.get("targets", ()):
                if target.startswith("re:"):
                    self.patterns.append((target[3:], scheme))
                else:
                    self.named[target].append(scheme)


def _scheme(stored: LayerTensors, codes: str) -> Scheme:
    """The scheme that targets a layer: by name, else by pattern, else by class.

    Targets name a model's modules, which transformers may have renamed on disk. So a layer that none of them matches
    gets the only scheme that could have written its tensors.
    """
    targets = stored.checkpoint.derived(_Targets)
    dtype = stored.header(codes).dtype
    kind = "int" if dtype.startswith("I") else "float"

    def could_write(scheme: Scheme) -> bool:
        return scheme.get("type", kind) == kind and (dtype != "U8" or scheme.get("num_bits", 4) == 4)

    for found in (
        targets.named.get(stored.name),
        [scheme for pattern, scheme in targets.patterns if stored.matches(pattern)],
        targets.named.get("Embedding") if _EMBEDDING.fullmatch(stored.name) else None,
        targets.named.get("Linear"),
        targets.all,
    ):
        if fitting := [scheme for scheme in found or () if could_write(scheme)]:
            if any(scheme | _NOT_OF_WEIGHTS != fitting[0] | _NOT_OF_WEIGHTS for scheme in fitting):
                several = "several of config_groups target it, with different weights"
                stored.refuse("none of config_groups targets it" if found is targets.all else several)
            return fitting[0]
    if not targets.all:
        stored.refuse("none of config_groups targets it")
    first = targets.all[0]
    stored.refuse(f"{codes} is {dtype}, but its config has {first.get('num_bits')}-bit weights of {first.get('type')}")


def _codes(stored: LayerTensors) -> str:
    return "weight_packed" if "weight_packed" in stored.parts else "weight"


def _parse(stored: LayerTensors) -> Parsed:
    codes, is_fp4 = _codes(stored), stored.dtype("weight_packed") == "U8"
    if "quant_method" not in stored.config and not is_fp4:
        stored.refuse(AMBIGUOUS)
    scheme = _scheme(stored, codes) if stored.config.get("config_groups") or not is_fp4 else {}
    if codes == "weight":
        return _bytes(stored, scheme)
    stored.require(codes, _PACKINGS, None, None)
    kind, packing = _PACKINGS[stored.header(codes).dtype]
    if is_fp4 and stored.dtype("weight_scale") in E8M0:
        packing = "mxfp4-pack-quantized"
    if scheme.get("format") not in (packing, "mixed-precision", None):
        stored.refuse(f"its format is {scheme['format']}, but its tensors are those of {packing} of {kind}")
    return packed_fp4(stored) if is_fp4 else _integers(stored, scheme)


def _compute(stored: LayerTensors) -> str:
    inputs = _scheme(stored, _codes(stored))["inputs"] if stored.config.get("config_groups") else None
    return compute_for(inputs.get("num_bits", 8)) if inputs else "exact"


def packed_fp4(stored: LayerTensors) -> ParsedLayer:
    """NVFP4 or MXFP4, which the type of the scales tells apart."""
    if stored.dtype("weight_scale") in E8M0:
        parsed = mxfp4(stored, "weight_packed", "weight_scale")
    else:
        parsed = nvfp4(stored, "weight_packed", "weight_scale", _global_scale(stored))
    n, k = parsed.layout.n, parsed.layout.k
    check_shape = _shape_check(stored, n, k)
    if has_zeros := "weight_zero_point" in stored.parts:  # early releases saved the zeros that calibration started with
        stored.require("weight_zero_point", (*BYTE_FORMATS, *FLOATS, "U8"), n, parsed.layout.groups)

    def read() -> Any:
        check_shape()
        if has_zeros and stored.tensor("weight_zero_point").float().any():
            stored.refuse("its weight_zero_point is not zero, and FP4 has no zero points")
        return parsed.read()

    return ParsedLayer(parsed.layout, read)


def _global_scale(stored: LayerTensors) -> Callable[[], Tensor]:
    reciprocal = stored.global_scale("weight_global_scale", divides=True)
    exact = float(stored.config.get(EXACT_FACTORS, {}).get(stored.name, 0))

    def read() -> Tensor:
        factor = reciprocal()
        # The listed factor only settles the last bit. The tensor wins if it has been changed since.
        return torch.full_like(factor, exact) if exact and abs(exact / float(factor) - 1) < 2**-22 else factor

    return read


def _shape_check(stored: LayerTensors, n: int, k: int) -> Callable[[], None]:
    """The shape follows from the packed tensor, so weight_shape may be absent. The result checks one that is not."""
    if "weight_shape" not in stored.parts:
        return lambda: None
    stored.require("weight_shape", INDICES, 3 if stored.experts and stored.header("weight_shape").shape == (3,) else 2)

    def check() -> None:
        stated = stored.tensor("weight_shape").tolist()[-2:]
        if stated[0] == n and k - 8 < stated[1] < k:
            stored.refuse(f"k is {stated[1]}, and packed integers need a multiple of 8")
        if stated != [n, k]:
            stored.refuse(f"the shapes disagree: weight_shape is {stated}, but weight_packed holds {[n, k]}")

    return check


def _group_size(stored: LayerTensors, scheme: Scheme) -> Any:
    if scheme.get("strategy") not in ("group", "channel", None):
        stored.refuse(f"its strategy is {scheme['strategy']}, and only group and channel are supported")
    return -1 if scheme.get("strategy") == "channel" else scheme.get("group_size") or -1


def _integers(stored: LayerTensors, scheme: Scheme) -> Parsed:
    bits, size = checked_bits(stored, scheme.get("num_bits", 4)), _group_size(stored, scheme)
    (n, width), is_packed = stored.header(_codes(stored)).shape, "weight_packed" in stored.parts
    k, symmetric = width * 32 // bits if is_packed else width, scheme.get("symmetric", True)
    groups, check_shape = group_count(stored, k, size), _shape_check(stored, n, k)
    if bits != 4 and stored.header("weight_scale").shape != (n, groups):
        stored.refuse(f"its config says {bits}-bit weights, but the shapes of weight_packed and weight_scale disagree")
    stored.require("weight_scale", FLOATS, n, groups)
    has_zeros, unpacked = "weight_zero_point" in stored.parts, stored.dtype("weight_zero_point") == "I8"
    if unpacked:  # as early releases saved them, signed
        stored.require("weight_zero_point", ["I8"], n, groups)
    elif has_zeros or not symmetric:
        stored.require("weight_zero_point", ["I32"], ceil_div(n * bits, 32), groups)

    def zero_points() -> Tensor | None:
        check_shape()
        if not has_zeros:
            return None
        zeros = stored.tensor("weight_zero_point")
        return (zeros.short() + (1 << bits - 1)).to(torch.uint8) if unpacked else unpack(zeros.T, bits).T[:n]

    def from_bytes(rows: slice, device: torch.device) -> Tensor:
        levels = stored.tensor("weight")[rows].to(device)
        if bool(((levels < -8) | (levels > 7)).any()):
            stored.refuse("its config says 4-bit weights, but its weight has values outside -8 to 7")
        return pack_nibbles((levels + 8).to(torch.uint8))

    found = Integers(
        shape=(n, k),
        bits=bits,
        group_size=size,
        codes=stored.rows_of("weight_packed") if is_packed else from_bytes,
        scale_dtype=stored.header("weight_scale").dtype,
        scales=lambda: stored.finite("weight_scale"),
        zero_points=zero_points,
        symmetric=not has_zeros,
        g_idx=column_groups(stored, "weight_g_idx", k, required=scheme.get("actorder") in ("group", "dynamic", True)),
    )
    return parse_integers(stored, found)


def _bytes(stored: LayerTensors, scheme: Scheme) -> Parsed:
    strategy, (_, k) = scheme.get("strategy"), stored.require("weight", BYTE_FORMATS, None, None)
    is_int4 = stored.dtype("weight") == "I8" and scheme.get("num_bits") == 4 and k % 8 == 0
    if is_int4 and strategy in ("group", "channel") and len(stored.header("weight_scale").shape) == 2:
        return _integers(stored, scheme)
    if not scheme.get("symmetric", True):
        stored.header("weight_zero_point")
    if strategy == "block":
        rows, columns = scheme.get("block_structure") or (0, 0)
        return scaled(stored, block=(rows, columns))
    size = -1 if strategy == "tensor" else _group_size(stored, scheme)
    return scaled(stored, block=None if size == -1 else (1, size))


def _int4_config(size: int, symmetric: bool, act_order: bool) -> dict[str, Any]:
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": size, "symmetric": symmetric}
    weights["actorder"] = "group" if act_order else None
    return {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}


_FP4_CODES = FP4_CODES._replace(name="weight_packed")
_INT4 = Storage(
    StoredTensor("weight_packed", torch.int32, columns=8),
    StoredTensor("weight_scale", torch.float32),
    StoredTensor("weight_zero_point", torch.int32, rows=8),
    g_idx="weight_g_idx",
    unused=("weight_shape", *INPUT_SCALES),
    omits_zeros=True,
    config=_int4_config,
)
_STORAGE = {
    "int4": _INT4,
    "int-quantized": _INT4._replace(codes=StoredTensor("weight", torch.int8, columns=1)),
    "nvfp4": Storage(
        _FP4_CODES, E4M3_SCALES, global_scale="weight_global_scale", unused=("input_global_scale", *INPUT_SCALES)
    ),
    "mxfp4": Storage(_FP4_CODES, E8M0_SCALES, unused=INPUT_SCALES),
}
READER = CheckpointReader(
    ("compressed-tensors",), ("weight_packed", "weight"), _SETTINGS, _parse, ("weight_packed",), _STORAGE, _compute
)
