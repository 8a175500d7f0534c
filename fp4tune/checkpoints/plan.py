"""Sorting a checkpoint's tensors into layers by their headers, and refusing what cannot be read exactly."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from fp4tune.checkpoints.checkpoint import FLOATS, Checkpoint, Header
from fp4tune.checkpoints.layer import CALIBRATION, Expanded, Layer, open_layer, refusing_malformed
from fp4tune.checkpoints.parsed import AMBIGUOUS, CheckpointReader
from fp4tune.checkpoints.readers import READERS, fp8
from fp4tune.checkpoints.settings import COMMON, HEADER, unplaced_transforms
from fp4tune.checkpoints.swizzled import require_plain_scales, some_of
from fp4tune.checkpoints.tensors import LayerTensors

_WIDE_FLOATS = (*FLOATS, "F64")
_EMPTY_TEXTS = ("false", "none", "null", "0", "[]", "{}")  # a header holds only strings
_SIGNS_OF_QUANTIZATION = re.compile(r"_?weight_(scale|zero_point|global_scale).*|qzeros|g_idx|.*pre_quant_scale")
_CODES = sorted({codes for reader in READERS for codes in reader.codes}, key=len, reverse=True)
# The codes of a module follow a dot. Those of a parameter that holds a stack of experts follow an underscore.
_CODES_KEY = re.compile(rf"(?:(.*?)\.)??({'|'.join(map(re.escape, _CODES))})|(.*)_(blocks|weight_packed)")


@dataclass(frozen=True)
class CheckpointPlan:
    """Every tensor of a checkpoint is in one of these. Layers are in the order of their numbers."""

    layers: dict[str, Layer]  # 4-bit, by the name of the module, or of the parameter that holds a stack
    expanded: dict[str, Expanded]  # quantized in a way that no kernel takes
    others: list[str]  # not quantized
    unused: set[str]  # empty, or there to quantize activations and the KV cache


@dataclass
class _Group:
    """The tensors of one layer, by the last parts of their names."""

    codes: str
    separator: str
    keys: dict[str, str]


def plan_checkpoint(checkpoint: Checkpoint) -> CheckpointPlan:
    """Raises ValueError for a layer that cannot be read, or if there is no 4-bit one.

    It reads no tensors but a few of ModelOpt's scales, to see that they are not swizzled.
    """
    groups, rest = _group(checkpoint.headers)
    plan = CheckpointPlan({}, {}, [], set())
    names = sorted(groups, key=natural_order)
    if names:
        _audit(LayerTensors(checkpoint, names[0], {}), groups[names[0]].codes)
    for name in names:
        group = groups[name]
        shape = checkpoint.headers[group.keys[group.codes]].shape
        experts = shape[0] if len(shape) == (4 if group.codes == "blocks" else 3) else None
        keys = {part: key for part, key in group.keys.items() if 0 not in checkpoint.headers[key].shape}
        stored = LayerTensors(checkpoint, name, keys, experts)
        stored.header(group.codes)
        layer = open_layer(stored, _reader(stored, group.codes).parse)
        if isinstance(layer, Layer):
            plan.layers[name] = layer
        else:
            plan.expanded[name] = layer
        plan.unused.update(set(group.keys.values()) - layer.keys - {layer.bias_key})
    for key in rest:
        part = key.rpartition(".")[2]
        is_empty_scale = 0 in checkpoint.headers[key].shape and _SIGNS_OF_QUANTIZATION.fullmatch(part)
        # ModelOpt keeps the offsets of the KV cache in k_proj and v_proj. Elsewhere a v_bias is the model's own.
        is_parameter = part.endswith("_bias") and not key.endswith(f"_proj.{part}")
        if is_empty_scale or (CALIBRATION.fullmatch(part) and not is_parameter):
            plan.unused.add(key)
        else:
            _require_plain(checkpoint, key)
            plan.others.append(key)
    if not plan.layers:
        for odd in plan.expanded.values():
            odd.refuse(f"{odd.reason}. The checkpoint has no layer that they take")
        raise ValueError(f"{checkpoint.name} has no 4-bit layers. fp4tune.quantize_model makes them from 16-bit ones")
    doubtful = [layer.doubtful_scales for layer in plan.layers.values() if layer.doubtful_scales]
    require_plain_scales((read() for read in some_of(doubtful)), checkpoint.name)
    return plan


def require_finite_vectors(checkpoint: Checkpoint, keys: Iterable[str], dtype: torch.dtype) -> None:
    """Refuse a norm or a bias that would make every result NaN. Vectors are small enough to read twice."""
    for key in keys:
        name, _, part = key.rpartition(".")
        if part not in ("weight", "bias") or len(checkpoint.headers[key].shape) != 1:
            continue
        stored = LayerTensors(checkpoint, name, {part: key})
        if not stored.finite(part).to(dtype).isfinite().all():
            stored.refuse(f"{key} holds values too large for {dtype}")


def natural_order(name: str) -> str:
    """A key that sorts layers.2 before layers.10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _start_group(key: str, headers: Mapping[str, Header]) -> tuple[str, _Group] | None:
    """The layer whose codes a tensor holds, if it holds any."""
    dtype, shape = headers[key]
    if dtype in _WIDE_FLOATS and not key.endswith(("qweight", "weight_packed", "_weight_qdata", "weight.codes")):
        return None
    if not (match := _CODES_KEY.fullmatch(key)):
        is_stack = len(shape) == 3 and any(f"{key}_{scale}" in headers for scale in ("weight_scale", "scale_inv"))
        return (key, _Group("weight", "_", {"weight": key})) if is_stack else None
    name, codes = match[1] or match[3] or "", match[2] or match[4]
    # These names are common outside quantized layers, so they count only beside their scales.
    scales = {"weight": fp8.SCALES, "codes": ("scales",), "blocks": ("scales",)}.get(codes)
    if scales and not any(key.removesuffix(codes) + scale in headers for scale in scales):
        return None
    return name, _Group(codes, "." if match[2] else "_", {codes: key})


def _group(headers: Mapping[str, Header]) -> tuple[dict[str, _Group], list[str]]:
    """The tensors of each quantized layer, and those that belong to none."""
    groups: dict[str, _Group] = {}
    for key in headers:
        if found := _start_group(key, headers):
            groups.setdefault(*found)
    rest = []
    for key in headers:
        if key in groups and key == groups[key].keys.get("weight"):
            continue
        # OpenAI's mlp1_bias belongs to mlp1_weight.blocks, and the up_bias of fp4tune's Experts to up.codes.
        stem = key.removesuffix("_bias")
        group = groups.get(f"{stem}_weight") or groups.get(stem)
        if stem != key and group and group.codes in ("blocks", "codes"):
            group.keys["bias"] = key
            continue
        cuts = [at for at in range(len(key) - 1, 0, -1) if key[at] in "._"]
        at = next((at for at in cuts if key[:at] in groups and groups[key[:at]].separator == key[at]), None)
        if at is not None:
            groups[key[:at]].keys["weight_scale_inv" if key[at:] == "_scale_inv" else key[at + 1 :]] = key
        elif "" in groups:
            groups[""].keys[key] = key
        else:
            rest.append(key)
    return groups, rest


def _reader(stored: LayerTensors, codes: str) -> CheckpointReader:
    method = stored.config.get("quant_method")
    able = [reader for reader in READERS if codes in reader.codes]
    if method is None:
        return next((each for each in able if codes in each.without_config), None) or stored.refuse(AMBIGUOUS)
    for reader in able:
        if method in reader.methods or not reader.methods:
            return reader
    methods = ", ".join(reader.methods[0] for reader in able)
    what = f"{codes} of {stored.header(codes).dtype}"
    stored.refuse(f"its quant_method is {method}, and a {what} is read only from {methods}")


def audit_config(checkpoint: Checkpoint) -> None:
    """Check a config that has a quant_method, for a loader that brings its layers to the readers one by one."""
    _audit(LayerTensors(checkpoint, "the layers", {}), "")


def _audit(first: LayerTensors, codes: str) -> None:
    """Account for every key of the config and of the header. A refusal names the first layer."""
    checkpoint, method = first.checkpoint, first.config.get("quant_method")
    readers = [each for each in READERS if (method in each.methods if method else codes in each.codes)]
    # torchao describes each tensor, in JSON under its name.
    header = {
        key: text
        for key, text in checkpoint.metadata.items()
        if not text.startswith('{"_type"') and not key.startswith("modelspec.") and text.lower() not in _EMPTY_TEXTS
    }
    first.audit(header, HEADER, "header")
    if not readers and all(each.methods for each in READERS if codes in each.codes):
        return  # the layer is about to be refused for its quant_method
    keys = {key: rule for table in (COMMON, *(each.settings for each in readers)) for key, rule in table.items()}
    with refusing_malformed(first):
        if reason := unplaced_transforms(first.config.get("transform_config")):
            first.refuse(reason)
        first.audit(first.config, keys, "quantization config")


def _require_plain(checkpoint: Checkpoint, key: str) -> None:
    """Refuse a tensor outside the layers that is quantized in an unknown way, or has lost its type."""
    (name, _, part), (dtype, shape) = key.rpartition("."), checkpoint.headers[key]
    stored = LayerTensors(checkpoint, name, {})
    method = checkpoint.quantization.get("quant_method")
    is_mask = part == "bias" and len(shape) > 1  # GPT-2 and its kin keep their causal mask under this name
    if part in ("weight", "bias") and dtype not in _WIDE_FLOATS and not is_mask:
        if method and not any(method in reader.methods for reader in READERS):
            stored.refuse(f"{key} is {dtype}, and its quant_method is {method}, which is not supported")
        stored.refuse(
            f"{key} is {dtype}, not a float of 16 bits or more. It is damaged, or its weight_scale is missing"
        )
    is_table = is_mask or part == "tid2eid"  # DeepSeek V4's experts for each token
    narrow = dtype not in (*_WIDE_FLOATS, "I64", "BOOL") and len(shape) > 1 and not is_table
    if not narrow and not _SIGNS_OF_QUANTIZATION.fullmatch(part):
        return
    if part == "B":
        stored.refuse("it is packed for marlin, which cannot be read")
    if weight := checkpoint.headers.get(f"{name}.weight".removeprefix(".")):
        stored.refuse(f"it has {part} beside a weight of {weight.dtype}, and only packed weights are supported")
    stored.refuse(f"it has {part} ({dtype}), but no packed weight and scales in a supported format")
