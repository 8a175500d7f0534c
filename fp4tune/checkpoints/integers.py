"""Packed integer weights: `(code - zero_point) * scale`, with a scale and a zero point for each group of columns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import FLOATS
from fp4tune.checkpoints.parsed import Contents, Parsed, ParsedExpanded, ParsedLayer
from fp4tune.checkpoints.tensors import INDICES, Codes, LayerTensors, as_bytes
from fp4tune.formats.layout import Layout
from fp4tune.formats.nibbles import pack_nibbles, unpack_nibbles
from fp4tune.integers import ceil_div

_KERNEL_GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class Integers:
    """A reader's account of such a matrix. Scales and uint8 zero points are `[n, groups]`."""

    shape: tuple[int, int]
    bits: int
    group_size: int  # -1 for a whole row
    codes: Codes
    scale_dtype: str  # as safetensors names it
    scales: Callable[[], Tensor]
    zero_points: Callable[[], Tensor | None]  # None stands for the middle of the range
    symmetric: bool  # whether the headers and the config alone show that there are no zero points
    g_idx: Callable[[], Tensor | None]  # the group of each column, if the file lists it


def checked_bits(stored: LayerTensors, bits: object) -> int:
    """Writers disagree on the packing of the widths that do not divide a word."""
    if bits not in (2, 4, 8):
        stored.refuse(f"it has {bits!r}-bit weights, and only 4 bits are supported, or 2 or 8 in part of a model")
    return int(bits)


def group_count(stored: LayerTensors, k: int, group_size: object) -> int:
    if type(group_size) is not int or (group_size < 1 and group_size != -1):
        stored.refuse(f"group_size in its config is {group_size!r}, not a positive number or -1")
    return 1 if group_size == -1 else ceil_div(k, group_size)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """uint8 `[rows, fields]` from packed `[rows, words]`, lowest bits first."""
    data = as_bytes(packed)
    return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(1)


def column_groups(stored: LayerTensors, part: str, k: int, *, required: bool) -> Callable[[], Tensor | None]:
    """Require a g_idx if there is one or the config announces one. The result reads it."""
    if part not in stored.parts and not required:
        return lambda: None
    stored.require(part, INDICES, k)

    def read() -> Tensor | None:
        groups = stored.tensor(part).cpu().long()
        return None if not required and bool((groups == -1).all()) else groups  # -1 marks one that was never filled

    return read


def parse_integers(stored: LayerTensors, found: Integers) -> Parsed:
    n, k = found.shape
    size = k if found.group_size == -1 else found.group_size
    whole_row = size >= k and size not in _KERNEL_GROUPS
    # Larger groups than the kernels take become several equal ones.
    unit = 0 if whole_row else next((each for each in _KERNEL_GROUPS if size % each == 0), None)
    if found.bits != 4:
        reason = f"it has {found.bits}-bit weights, and the kernels take only 4 bits"
    elif unit is None:
        reason = f"its groups have {size} weights, and the kernels take only multiples of 32 and whole rows"
    else:
        layout = Layout("int4", n, k, unit, not found.symmetric, FLOATS[found.scale_dtype])
        return ParsedLayer(layout, lambda: _contents(stored, found, layout, size))
    return ParsedExpanded(f"int{found.bits}", found.shape, reason, lambda: _values(stored, found, size))


def _contents(stored: LayerTensors, found: Integers, layout: Layout, size: int) -> Contents:
    def spread(values: Tensor) -> Tensor:
        repeats = size // (layout.group_size or size)
        return values.repeat_interleave(repeats, 1)[:, : layout.groups] if repeats > 1 else values

    zeros, permutation = found.zero_points(), _permutation(stored, found.g_idx(), size)
    zeros = None if zeros is None or bool((zeros == 8).all()) else spread(zeros)

    def sorted_codes(rows: slice, device: torch.device) -> Tensor:
        packed = found.codes(rows, device)
        return packed if permutation is None else pack_nibbles(unpack_nibbles(packed)[:, permutation.to(device)])

    exact = replace(layout, zero_points=zeros is not None)
    return Contents(exact, sorted_codes, lambda: spread(found.scales()), None, zeros, permutation)


def _values(stored: LayerTensors, found: Integers, size: int) -> Callable[[slice, torch.device], Tensor]:
    scales, zeros, groups = found.scales(), found.zero_points(), found.g_idx()
    _permutation(stored, groups, size)
    columns = torch.arange(found.shape[1]) // size if groups is None else groups

    def values(rows: slice, device: torch.device) -> Tensor:
        def of_columns(of_groups: Tensor) -> Tensor:
            return of_groups[rows].to(device).float()[:, columns.to(device)]

        levels = unpack(found.codes(rows, device), found.bits)[:, : len(columns)].float()
        return levels.sub_(1 << found.bits - 1 if zeros is None else of_columns(zeros)).mul_(of_columns(scales))

    return values


def _permutation(stored: LayerTensors, groups: Tensor | None, size: int) -> Tensor | None:
    """The order of the columns that puts each group together, or None if they are in it already."""
    if groups is None:
        return None
    ordered, permutation = groups.sort(stable=True)
    if not torch.equal(ordered, torch.arange(len(groups)) // size):
        stored.refuse(f"its g_idx does not divide the columns into groups of {size}")
    return None if torch.equal(ordered, groups) else permutation
