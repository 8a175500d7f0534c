"""Which rows are one launch, and making one weight of them."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from fp4tune.checkpoints.layer import Layer, Summary
from fp4tune.formats.format import BY_ROW, State
from fp4tune.formats.weight import QuantizedWeight

QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")
# Layers that some host runs as one matrix, in the order of their rows.
SIDE_BY_SIDE = (
    QKV,
    GATE_UP,
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def runs_of(parts: Sequence[Summary | Layer], cuts: Collection[int] = ()) -> list[slice]:
    """The neighbours that are one launch: they agree in variant, global scale and order of columns.

    A run also begins at each of `cuts`.
    """
    kinds = [(replace(each.layout, n=0, scale_range="wide"), each.order, each.global_scale) for each in parts]
    starts = [i for i in range(len(parts)) if not i or i in cuts or kinds[i] != kinds[i - 1]]
    return [slice(*run) for run in pairwise([*starts, len(parts)])]


def can_activate(gate: Summary | Layer, up: Summary | Layer) -> bool:
    """Whether `swiglu` takes these two, which may differ in their global scales."""
    return gate.layout == up.layout and gate.order == up.order


def side_by_side(states: Sequence[State]) -> State:
    """The plain tensors of one run."""
    whole = dict(states[0])
    for name in set(BY_ROW) & set(whole) if len(states) > 1 else ():
        dtype = whole[name].dtype
        bits = getattr(torch, f"int{8 * dtype.itemsize}")  # torch.cat refuses some floats, the more so under autocast
        whole[name] = torch.cat([state[name].view(bits) for state in states]).view(dtype)
    return whole


class UnreadWeight(QuantizedWeight):
    """Stands for a checkpoint's layer until it is known whether that is packed alone or with its neighbours."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        order = "" if layer.order is None else hashlib.sha256(layer.order).hexdigest()
        super().__init__(torch.empty(0, dtype=torch.uint8, device=device), layer.layout, None, order)
        self.layer = layer

    def state_dict(self) -> State:
        return self.layer.state(self.device)


def concatenated(weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
    """One weight with the rows of all, if that changes no value. On the meta device, no codes are read."""
    first = weights[0]
    if len({each.device for each in weights}) > 1:
        return None
    if first.device.type == "meta":
        layers = [each.layer for each in weights if isinstance(each, UnreadWeight)]
        if len(layers) < len(weights) or len(runs_of(layers)) > 1:
            return None
        layout = replace(first._layout, n=sum(each.shape[0] for each in weights))
        return QuantizedWeight(first._data, layout, None, first._order)
    states = [weight.state_dict() for weight in weights]
    scales = (float(state.get("global_scale", 1)) for state in states)
    if len(runs_of([Summary(w._layout, w._order, scale) for w, scale in zip(weights, scales, strict=True)])) > 1:
        return None
    try:
        return QuantizedWeight.from_state_dict(side_by_side(states))
    except ValueError:  # together, MXFP4 scales may span more than one weight can hold
        return None
