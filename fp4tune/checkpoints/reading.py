"""Finding a checkpoint's 4-bit layers, and refusing whatever else would change their results."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import Checkpoint, Source
from fp4tune.checkpoints.layer import FLOATS, LayerTensors, ParsedLayer
from fp4tune.checkpoints.readers import NO_MXFP4, READERS
from fp4tune.formats.weight import QuantizedWeight

# These serve only to quantize activations and the KV cache, which stay in 16 bits here.
CALIBRATION = re.compile(
    r"(input|output|[qkv]|kv)_(scale|global_scale|zero_point)|[kv]_bias|_weight_act_per_tensor_scale"
)
_SIGNS_OF_QUANTIZATION = re.compile(r"_?weight_(scale|zero_point|global_scale).*|qzeros|g_idx|.*pre_quant_scale")
_CHUNK_ELEMENTS = 1 << 24  # converted at a time, which bounds the memory that it takes


class Layer:
    """A 4-bit layer that has been checked but not loaded."""

    def __init__(self, stored: LayerTensors, codes: str) -> None:
        self._stored, self._reader = stored, READERS[codes]
        found = self._read()
        self.layout, order = found.layout, found.permutation
        self.order: Hashable = None if order is None else order.numpy().tobytes()
        self.global_scale = 1.0 if found.global_scale is None else float(found.global_scale)
        self.keys = {stored.key(part) for part in stored.used}
        if "bias" in stored.parts:
            stored.require("bias", FLOATS, self.layout.n)
        if extra := sorted(part for part in stored.parts - stored.used if not CALIBRATION.fullmatch(part)):
            stored.refuse(f"it also has {', '.join(extra)}, which would change its result and is not supported")

    def _read(self) -> ParsedLayer:
        try:
            return self._reader(self._stored)
        except (AttributeError, TypeError) as error:  # JSON may hold anything anywhere
            self._stored.refuse(f"its quantization_config is malformed ({error})")

    def bias(self) -> Tensor | None:
        return self._stored.tensor("bias") if "bias" in self._stored.parts else None

    def load(self, device: torch.device) -> QuantizedWeight:
        found, n, k = self._read(), self.layout.n, self.layout.k
        codes = torch.empty(n, k // 2, dtype=torch.uint8, device=device)
        step = 8 * max(1, _CHUNK_ELEMENTS // (8 * k))
        for first in range(0, n, step):
            codes[first : first + step] = found.codes(slice(first, first + step), device)
        state = {name: getattr(found, name) for name in ("global_scale", "zero_points", "permutation")}
        if self.layout.format == "int4":
            state["group_size"] = self.layout.group_size or -1
        try:
            return QuantizedWeight.from_state_dict(state | {"codes": codes, "scales": found.scales()})
        except ValueError as error:
            self._stored.refuse(str(error))


def find_layers(checkpoint: Checkpoint) -> dict[str, Layer]:
    """By module name, in the order of their numbers. There is at least one."""
    markers: dict[str, str] = {}
    for key, header in checkpoint.headers.items():
        for codes in READERS:
            if f".{key}".endswith(f".{codes}") and (codes != "weight" or header.dtype == "U8"):
                markers.setdefault(key.removesuffix(codes).removesuffix("."), codes)
    parts, others = defaultdict(list), []
    for key in checkpoint.headers:
        owners = [*(key[:at] for at in range(len(key), 0, -1) if key[at : at + 1] == "."), ""]
        if (owner := next((each for each in owners if each in markers), None)) is None:
            others.append(key)
        else:
            parts[owner].append(key.removeprefix(owner).removeprefix("."))
    layers = {}
    for name in sorted(markers, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name)):
        stored = LayerTensors(checkpoint, name, parts[name])
        for key in ("transform_config", "adapter"):
            if checkpoint.quantization.get(key):
                stored.refuse(f"its config has a {key}, which would change its result and is not supported")
        layers[name] = Layer(stored, markers[name])
    for key in others:
        _refuse_if_quantized(checkpoint, key)
    if not layers:
        raise ValueError(f"{checkpoint.name} has no 4-bit layers. fp4tune.quantize_model makes them from 16-bit ones")
    return layers


def _refuse_if_quantized(checkpoint: Checkpoint, key: str) -> None:
    (name, _, part), (dtype, shape) = key.rpartition("."), checkpoint.headers[key]
    narrow = dtype not in (*FLOATS, "F64", "I64", "BOOL") and len(shape) > 1 and part != "bias"  # which may be a mask
    if not narrow and not _SIGNS_OF_QUANTIZATION.fullmatch(part):
        return
    stored = LayerTensors(checkpoint, name, ())
    if checkpoint.quantization.get("quant_method") == "mxfp4" or part.endswith("blocks"):
        stored.refuse(NO_MXFP4)
    if part == "B":
        stored.refuse("it is packed for marlin, which cannot be read")
    if narrow and len(shape) > 2:
        stored.refuse(f"{part} has shape {list(shape)}, and quantized stacks of experts are not supported")
    if weight := checkpoint.headers.get(stored.key("weight")):
        stored.refuse(f"it is quantized with a weight of {weight.dtype}, and only packed 4-bit weights are supported")
    stored.refuse(f"it has {part} ({dtype}), but no packed 4-bit weight in a supported format")


def read_weights(path: Source, config: Mapping[str, Any] | None = None) -> dict[str, QuantizedWeight]:
    """The 4-bit weights of a checkpoint, on the CPU, by module name.

    `path` is a folder, a safetensors file or a Hugging Face id. `config` is a `quantization_config`, to use in the
    place of the checkpoint's own. Anything that cannot be read exactly raises ValueError, which names the layer.
    """
    return {name: layer.load(torch.device("cpu")) for name, layer in find_layers(Checkpoint(path, config)).items()}
