"""Putting a checkpoint's packed layers into a model: with their values, or as stand-ins that only have a layout."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from fp4tune.checkpoints.layer import Layer, load_stack, stack_layout
from fp4tune.formats.layout import Layout
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch import stacked_experts
from fp4tune.integrations.torch.converting import by_parent, install, joined
from fp4tune.integrations.torch.projections import PlannedWeight
from fp4tune.integrations.torch.replaceable import packed_linear
from fp4tune.integrations.transformers.placement import Placement
from fp4tune.integrations.transformers.sources import ExpertSources


def fill(model: nn.Module, placement: Placement, device_of: Callable[[str], torch.device]) -> None:
    """Read one module's layers at a time. On the meta device, no codes are read."""
    names = [name for name, _ in model.named_modules() if name in placement.layers or name in placement.experts]
    looped: dict[str, str] = {}
    for parent, children in by_parent(names).items():
        new: dict[str, nn.Module] = {}
        for child in children:
            name = joined(parent, child)
            if name in placement.layers:
                new[child] = packed_linear(model, name, _matrix(placement.layers[name], device_of(name)))
            else:
                new[child], reason = _experts(placement.experts[name], device_of(name))
                looped |= {name: reason} if reason else {}
        install(model, parent, new)
    for name, reason in list(looped.items())[:1]:
        logging.getLogger("fp4tune").warning(
            f"fp4tune: the experts of {len(looped)} layers run one by one, which is slow. "
            f"moe cannot take those of {name}: {reason}."
        )


def _matrix(layer: Layer, device: torch.device) -> QuantizedWeight:
    return PlannedWeight.of(layer) if device.type == "meta" else layer.load(device)


def _experts(sources: ExpertSources, device: torch.device) -> tuple[nn.Module, str | None]:
    """The module, and why it is not an `Experts` if it is not."""
    layers = {role: cast("list[Layer]", sources.in_order(role)) for role in sources.parts}
    try:
        layouts = {role: stack_layout(each) for role, each in layers.items()}
    except ValueError as error:
        reason: str | None = str(error)
    else:
        layouts = _in_one_variant(layouts)
        reason = stacked_experts.obstacle(sources.module, layouts)
    if reason:
        matrices = {role: [_matrix(layer, device) for layer in each] for role, each in layers.items()}
        return stacked_experts.LoopedExperts(sources.module, matrices), reason
    stacks = {role: _stack(layers[role], layout, device) for role, layout in layouts.items()}
    return stacked_experts.fused_experts(sources.module, stacks), None


def _in_one_variant(layouts: dict[str, Layout]) -> dict[str, Layout]:
    """One kernel decodes all three stacks, so those of one format take the finest groups and zero points of any."""
    if len({layout.format for layout in layouts.values()}) > 1:
        return layouts
    zero_points = any(layout.zero_points for layout in layouts.values())
    group_size = min((layout.group_size for layout in layouts.values() if layout.group_size), default=0)
    return {role: replace(each, zero_points=zero_points, group_size=group_size) for role, each in layouts.items()}


def _stack(layers: Sequence[Layer], layout: Layout, device: torch.device) -> QuantizedWeight:
    if device.type == "meta":
        return PlannedWeight(layout)
    if (stored := layers[0].layout.group_size) == layout.group_size:
        return load_stack(layers, device, zero_points=layout.zero_points)
    groups = [group * layout.group_size // (stored or layout.k) for group in range(layout.groups)]

    def regrouped(layer: Layer) -> dict[str, Tensor | int]:
        state = layer.state(device, zero_points=layout.zero_points)
        by_group = {name: state[name][:, groups] for name in ("scales", "zero_points") if state.get(name) is not None}
        return state | by_group | {"group_size": layout.group_size}

    return QuantizedWeight._from_experts(map(regrouped, layers), len(layers))
