"""Putting a checkpoint's packed layers into a model: with their values, or as stand-ins that only have a layout."""

import logging
from collections.abc import Callable
from typing import cast

import torch
from torch import nn

from fp4tune.checkpoints.layer import Layer, load_stack, stack_layouts
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch import stacked_experts
from fp4tune.integrations.torch.converting import by_parent, install, joined
from fp4tune.integrations.torch.projections import Projection
from fp4tune.integrations.torch.replaceable import packed_linear
from fp4tune.integrations.transformers.placement import Placement
from fp4tune.integrations.transformers.sources import ExpertSources
from fp4tune.layers.fuse import QKV, UnreadWeight


def fill(model: nn.Module, placement: Placement, device_of: Callable[[str], torch.device]) -> None:
    """Read one module's layers at a time. On the meta device, no codes are read."""
    names = [name for name, _ in model.named_modules() if name in placement.layers or name in placement.experts]
    looped: dict[str, str] = {}
    for parent, children in by_parent(names).items():
        new: dict[str, nn.Module] = {}
        for child in children:
            name = joined(parent, child)
            if name in placement.layers:
                new[child] = packed_linear(model, name, _matrix(placement.layers[name], device_of(name), child in QKV))
            else:
                new[child], reason = _experts(placement.experts[name], device_of(name))
                looped |= {name: reason} if reason else {}
        install(model, parent, new)
        for name in (joined(parent, child) for child in QKV if child in new):
            if type(model.get_submodule(name)) is not Projection and (device := device_of(name)).type != "meta":
                model.get_submodule(name).weight = placement.layers[name].load(device)  # type: ignore[assignment]
    for name, reason in list(looped.items())[:1]:
        logging.getLogger("fp4tune").warning(
            f"fp4tune: the experts of {len(looped)} layers run one by one, which is slow. "
            f"moe cannot take those of {name}: {reason}."
        )


def _matrix(layer: Layer, device: torch.device, may_fuse: bool = False) -> QuantizedWeight:
    return UnreadWeight(layer, device) if may_fuse or device.type == "meta" else layer.load(device)


def _experts(sources: ExpertSources, device: torch.device) -> tuple[nn.Module, str | None]:
    """The module, and why it is not an `Experts` if it is not."""
    layers = {role: cast("list[Layer]", sources.in_order(role)) for role in sources.parts}
    try:
        layouts = stack_layouts(layers)
    except ValueError as error:
        reason: str | None = str(error)
    else:
        reason = stacked_experts.obstacle(sources.module, layouts)
    if reason:
        matrices = {role: [_matrix(layer, device) for layer in each] for role, each in layers.items()}
        return stacked_experts.LoopedExperts(sources.module, matrices), reason
    stacks = {
        role: QuantizedWeight._placeholder(layout)
        if device.type == "meta"
        else load_stack(layers[role], device, layout)
        for role, layout in layouts.items()
    }
    return stacked_experts.fused_experts(sources.module, stacks), None
