"""One rank's part of an act-order matrix.

Tensor parallelism gives a rank a range of x's columns, and act-order scatters each group over all of them. So a rank
has an uneven share of every group. Each share is filled up with weights of 0 to whole groups of a size that the
kernels take. That is exact, and needs no communication.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp4tune.formats.format import State
from fp4tune.formats.nibbles import pack_nibbles, unpack_nibbles
from fp4tune.integers import round_up
from fp4tune.layers.shard import Columns


class Share(NamedTuple):
    """A rank's matrix, in terms of the whole one, whose stored columns are sorted by group."""

    group_size: int
    stored: Tensor  # for each of its columns, the stored column of the whole, or -1 for padding
    groups: Tensor  # for each of its groups, the group of the whole


def share_of(permutation: Tensor, group_size: int, columns: Columns) -> Share:
    mine = ((permutation >= columns.first) & (permutation < columns.first + columns.size)).nonzero()[:, 0]
    groups, counts = (mine // group_size).unique_consecutive(return_counts=True)

    def bits_of_a_row(size: int) -> int:
        return int(((counts + size - 1) // size).sum()) * (4 * size + 16)

    size = min((each for each in (128, 64, 32) if each <= group_size), key=bits_of_a_row)
    units = (counts + size - 1) // size
    # Each width is a kernel to compile for each token count, so the widths of a model's layers are made to coincide.
    needed = size * int(units.sum())
    width = needed if needed == columns.size else round_up(needed, max(128, 1 << columns.size.bit_length() >> 4))
    stored = mine.new_full((width,), -1)
    shifts = size * (units.cumsum(0) - units) - (counts.cumsum(0) - counts)
    stored[torch.arange(len(mine), device="cpu") + shifts.repeat_interleave(counts)] = mine
    return Share(size, stored, torch.cat([groups.repeat_interleave(units), groups.new_zeros((width - needed) // size)]))


def take_columns(state: State, columns: Columns) -> tuple[State, Tensor | None]:
    """A rank's plain tensors from the whole matrix's, and the column of its x that each of their columns meets.

    The second is None if they meet in order.
    """
    state, device = dict(state), state["codes"].device
    permutation = state.pop("permutation", None)
    if columns.size == columns.whole:
        return state, permutation
    if permutation is None:
        permutation = torch.arange(columns.whole, device="cpu")
    if (group_size := int(state["group_size"])) == -1:  # one group, whose columns the reader has left in order
        return state | {"codes": state["codes"][:, columns.first // 2 : (columns.first + columns.size) // 2]}, None
    size, stored, groups = share_of(permutation, group_size, columns)
    taken = {name: state[name][:, groups.to(device)] for name in ("scales", "zero_points") if name in state}
    codes = unpack_nibbles(state["codes"])[:, stored.clamp(min=0).to(device)]
    zero = taken["zero_points"].repeat_interleave(size, 1) if "zero_points" in taken else torch.full_like(codes, 8)
    codes = torch.where(stored.to(device) < 0, zero, codes)
    order = torch.where(stored < 0, 0, permutation[stored] - columns.first)
    in_order = torch.equal(order, torch.arange(columns.size, device="cpu"))
    group = torch.tensor(size, device="cpu")
    return taken | {"codes": pack_nibbles(codes), "group_size": group}, None if in_order else order
