"""Bringing weights to one variant, so that one kernel decodes them all. No value changes."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from fp4tune.formats.format import State
from fp4tune.formats.layout import Layout


def common_variant(layouts: Iterable[Layout]) -> list[Layout]:
    """Each layout with the finest groups, the zero points and the range of any. Several formats stay as they are."""
    given = list(layouts)
    if len({each.format for each in given}) > 1:
        return given
    size = min((each.group_size for each in given if each.group_size), default=0)
    zeros = any(each.zero_points for each in given)
    scale_range = "wide" if any(each.scale_range == "wide" for each in given) else "narrow"
    return [replace(each, group_size=size, zero_points=zeros, scale_range=scale_range) for each in given]


def in_variant(state: State, layout: Layout) -> State:
    """A matrix's or a stack's plain tensors, with a layout's groups, zero points and type of scales."""
    if "group_size" not in state:
        return state
    by_group = {"scales": state["scales"].to(getattr(torch, layout.scale_dtype))}
    if layout.zero_points:
        zeros = state.get("zero_points")
        by_group["zero_points"] = torch.full_like(state["scales"], 8, dtype=torch.uint8) if zeros is None else zeros
    if (stored := max(0, int(state["group_size"]))) != layout.group_size:
        groups = [group * layout.group_size // (stored or layout.k) for group in range(layout.groups)]
        by_group = {name: tensor[..., groups] for name, tensor in by_group.items()}
    return state | by_group | {"group_size": torch.tensor(layout.group_size or -1, device="cpu")}
