"""Writing weights in the layouts of compressed-tensors and gpt-oss, which vLLM and transformers read."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4tune.checkpoints.readers.compressed import EXACT_FACTORS
from fp4tune.formats.nibbles import pack_nibbles, unpack_nibbles
from fp4tune.formats.variants import in_variant
from fp4tune.formats.weight import QuantizedWeight

Tensors = dict[str, Tensor]
# A config group without its targets. That of NVFP4 may also have the `global_scale` that the config is to list.
Scheme = dict[str, Any]


def to_compressed_tensors(weight: QuantizedWeight, *, widths: int = 0) -> tuple[Tensors, Scheme]:
    """A matrix as tensors by the last part of their names, on the weight's device.

    It raises ValueError, with the reason, if the layout cannot hold the weight exactly. INT4's groups are made to
    divide `widths` if they can, because vLLM wants one group size for an expert's gate, up and down.
    """
    if len(weight.shape) == 3:
        raise ValueError("a stack is written one expert at a time")
    if (write := _WRITERS.get(weight.format)) is None:
        raise ValueError(f"compressed-tensors has no {weight.format} format")
    state, size = weight.state_dict(), weight._layout.group_size
    if weight.format == "int4" and size and 32 <= (unit := math.gcd(size, widths)) < size:
        state = in_variant(state, replace(weight._layout, group_size=unit))
    tensors, scheme = write(state)
    return {part: tensor.contiguous() for part, tensor in tensors.items()}, scheme


def to_gpt_oss(stacks: Sequence[QuantizedWeight], biases: Sequence[Tensor]) -> Tensors:
    """MXFP4 stacks and their biases as one layer of gpt-oss, in which their rows alternate. It is on the CPU."""
    states = [stack.to("cpu").state_dict() for stack in stacks]
    parts = {
        "blocks": [each["codes"].unflatten(-1, (-1, 16)) for each in states],
        "scales": [each["scales"].view(torch.uint8) for each in states],
        "bias": [each.detach().cpu() for each in biases],
    }
    return {part: torch.stack(tensors, 2).flatten(1, 2) for part, tensors in parts.items()}


def compressed_tensors_config(schemes: Mapping[str, Scheme], ignore: Iterable[str] = ()) -> dict[str, Any]:
    """The `quantization_config` for layers by name. `ignore` must name every linear layer that is not among them."""
    targets: dict[str, list[str]] = defaultdict(list)
    for name, scheme in schemes.items():
        targets[json.dumps({key: value for key, value in scheme.items() if key != "global_scale"})].append(name)
    if not targets:
        raise ValueError("there is no 4-bit layer to describe")
    # The commonest scheme targets the class. That keeps the config short, and a name outranks a class.
    ranked = sorted(targets.items(), key=lambda item: -len(item[1]))
    groups = [{"targets": names if i else ["Linear"], **json.loads(text)} for i, (text, names) in enumerate(ranked)]
    formats = {group["format"] for group in groups}
    factors = {name: scheme["global_scale"] for name, scheme in schemes.items() if "global_scale" in scheme}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": list(ignore),
        **({EXACT_FACTORS: factors} if factors else {}),
    }


def _scheme(format: str, **weights: Any) -> Scheme:
    defaults = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "group", "dynamic": False}
    return {"format": format, "weights": defaults | weights, "input_activations": None, "output_activations": None}


def _nvfp4(state: Tensors) -> tuple[Tensors, Scheme]:
    factor = state["global_scale"].cpu()
    divisor = 1 / factor
    if not 2**-126 <= float(divisor) <= 2**126:
        raise ValueError(f"its global scale is {float(factor)}, and needs a positive float32 reciprocal")
    scheme = _scheme("nvfp4-pack-quantized", strategy="tensor_group", group_size=16)
    if 1 / divisor != factor:
        scheme["global_scale"] = float(factor)
    codes, scales = state["codes"], state["scales"]
    divisor = divisor.reshape(1).to(codes.device)
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": divisor}, scheme


def _mxfp4(state: Tensors) -> tuple[Tensors, Scheme]:
    scheme = _scheme("mxfp4-pack-quantized", group_size=32, scale_dtype="torch.uint8")
    return {"weight_packed": state["codes"], "weight_scale": state["scales"].view(torch.uint8)}, scheme


def _int4(state: Tensors) -> tuple[Tensors, Scheme]:
    codes, scales, zeros = state["codes"], state["scales"], state.get("zero_points")
    n, k, size = len(codes), 2 * codes.shape[1], int(state["group_size"])
    # compressed-tensors has no short last group. Smaller groups that share their scales hold the same values.
    whole_row = size == -1 or size > k
    unit = k if whole_row else math.gcd(size, k)
    if not whole_row and unit < 32:
        raise ValueError(f"its last group of {size} is short, and its k of {k} does not divide into groups of 32")
    groups = torch.arange(k // unit, device=codes.device) * unit // max(size, unit)
    grouping: Scheme = {"strategy": "channel"} if whole_row else {"group_size": unit}
    tensors = {"weight_scale": scales[:, groups], "weight_shape": torch.tensor([n, k], device=codes.device)}
    if zeros is not None:
        by_group = pad(zeros[:, groups].T, (0, -n % 8))  # packed along n
        tensors["weight_zero_point"] = pack_nibbles(by_group).flatten().view(torch.int32).view(len(groups), -1).T
    if "permutation" in state:
        stored_at = state["permutation"].argsort()  # the place of each of the matrix's columns
        codes = pack_nibbles(unpack_nibbles(codes)[:, stored_at])
        if k > unit:
            tensors["weight_g_idx"], grouping["actorder"] = (stored_at // unit).int(), "group"
    tensors["weight_packed"] = codes.flatten().view(torch.int32).view(n, -1)
    return tensors, _scheme("pack-quantized", type="int", symmetric=zeros is None, **grouping)


_WRITERS = {"nvfp4": _nvfp4, "mxfp4": _mxfp4, "int4": _int4}
