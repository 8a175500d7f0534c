"""Stacks of experts, from a tensor that holds them all or from a layer for each."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import Checkpoint, cpu_by_default
from fp4tune.checkpoints.layer import Device, Layer, load_stack, stack_layouts
from fp4tune.checkpoints.plan import plan_checkpoint
from fp4tune.formats.weight import QuantizedWeight

_ROLES = {
    **dict.fromkeys(("gate_proj", "w1", "gate"), "gate"),
    **dict.fromkeys(("up_proj", "w3", "up"), "up"),
    **dict.fromkeys(("down_proj", "w2", "mlp2_weight", "down"), "down"),
    **dict.fromkeys(("gate_up_proj", "mlp1_weight"), "gate_up"),
}
_ONE_EXPERT = re.compile(r"((?:.*\.)?(?!shared_)\w*experts)\.(\d+)\.(\w+)")


class ExpertWeights(NamedTuple):
    """One layer's experts, under the names of the arguments of `fp4tune.moe`. `gate` is None if they have none."""

    gate: QuantizedWeight | None
    up: QuantizedWeight
    down: QuantizedWeight
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@cpu_by_default()
def load_experts(checkpoint: Checkpoint, device: Device) -> dict[str, ExpertWeights]:
    """Each layer's stacks, by the name of the module that holds them."""
    plan = plan_checkpoint(checkpoint)
    found: dict[str, dict[str, dict[int, Layer]]] = defaultdict(lambda: defaultdict(dict))
    for name, layer in plan.layers.items():
        if layer.experts or _ONE_EXPERT.fullmatch(name):
            parent, first, role = _place(name)
            if role not in _ROLES:
                layer.refuse(f"an expert's {role} is none of {', '.join(_ROLES)}")
            found[parent][_ROLES[role]].update(enumerate(layer.matrices(), first))
    if not found:
        raise ValueError(f"{checkpoint.name} has no 4-bit experts. read_weights reads its other layers")
    for key in (*plan.expanded, *plan.others):  # without this, an unquantized gate would pass for no gate
        parent, _, role = _place(key.removesuffix(".weight"))
        if parent in found and role in _ROLES and role != "gate":  # a router may have that name
            raise ValueError(f"cannot read {parent} of {checkpoint.name}: {key} is not 4-bit, as the rest of it is")
    return {parent: _load(checkpoint, parent, roles, device) for parent, roles in found.items()}


def expert_role(layer: Layer) -> tuple[str, str] | None:
    """The module that holds an expert's matrix or a stack, and which of gate, up, gate_up and down it is."""
    parent, _, role = _place(layer.name)
    is_expert = layer.experts or _ONE_EXPERT.fullmatch(layer.name)
    return (parent, _ROLES[role]) if is_expert and role in _ROLES else None


def _place(name: str) -> tuple[str, int, str]:
    """The module that holds a layer's experts, the number of its first expert, and the last part of its name."""
    if match := _ONE_EXPERT.fullmatch(name):
        return match[1], int(match[2]), match[3]
    parent, _, role = name.rpartition(".")
    return parent, 0, role


def _load(
    checkpoint: Checkpoint, parent: str, numbered: Mapping[str, Mapping[int, Layer]], device: Device
) -> ExpertWeights:
    refusal, count = f"cannot read {parent} of {checkpoint.name}", 1 + max(max(each) for each in numbered.values())
    for role in dict.fromkeys([*numbered, "gate_up" if "gate_up" in numbered else "up", "down"]):
        if (missing := next((i for i in range(count) if i not in numbered.get(role, ())), None)) is not None:
            raise ValueError(f"{refusal}: expert {missing} has no 4-bit {role} projection")
    roles = {role: [layers[i] for i in range(count)] for role, layers in numbered.items()}
    if fused := roles.pop("gate_up", None):
        for role, rows in zip(("gate", "up"), _halves(checkpoint, fused[0]), strict=True):
            roles[role] = [layer.rows(rows) for layer in fused]
    stacks = {role: load_stack(roles[role], device, layout) for role, layout in stack_layouts(roles).items()}
    biases = {f"{role}_bias": _biases(layers, device) for role, layers in roles.items()}
    return ExpertWeights(stacks.get("gate"), stacks["up"], stacks["down"], **biases)


def _halves(checkpoint: Checkpoint, fused: Layer) -> tuple[slice, slice]:
    """The rows of gate and of up. gpt-oss alternates them, and other models put the gate's first."""
    n, kind = fused.shape[0], checkpoint.setting("model_type")
    if n % 2:
        fused.refuse(f"its {n} rows do not divide into gate and up")
    if str(kind).startswith("gpt_oss") or any(key.endswith("blocks") for key in fused.keys):
        return slice(0, None, 2), slice(1, None, 2)
    if kind is None:
        fused.refuse("the order of its gate and up rows depends on the model. Put the model's config.json beside it")
    return slice(0, n // 2), slice(n // 2, n)


def _biases(layers: Sequence[Layer], device: Device) -> Tensor | None:
    """The experts' biases as one tensor. None if they are absent or all zero, as AutoGPTQ gave to every layer."""
    each = [layer.bias() for layer in layers]
    if (some := next((bias for bias in each if bias is not None and bias.any()), None)) is None:
        return None
    return torch.stack([torch.zeros_like(some) if bias is None else bias for bias in each]).to(device)
