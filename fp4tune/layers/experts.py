"""A layer of experts as servers hold it: `w13`, with the rows of gate and of up, and `w2`, which is down."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fp4tune.families.moe.shapes import Description
from fp4tune.formats.format import BY_ROW, State
from fp4tune.formats.state import cut_rows
from fp4tune.layers.pack import in_one_variant, packed, require_same_kernels
from fp4tune.layers.scheme import Scheme
from fp4tune.layers.shard import Columns, unit_of
from fp4tune.runtime.dispatch import dispatch


class Arrangement(NamedTuple):
    """What a rank's experts compute, and which part of each expert it has."""

    hidden: int
    width: Columns  # the rows of gate and of up, which are the columns of down
    top: int
    activation: str = "silu"
    limit: float = 0.0  # of an activation that clamps
    gated: bool = True
    interleaved: bool = False  # whether the rows of w13 alternate between gate and up, as gpt-oss's do

    @property
    def roles(self) -> dict[str, slice]:
        """The rows of w13 that each stack has."""
        n = self.width.size
        if self.interleaved:
            return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        return {"gate": slice(0, n), "up": slice(n, 2 * n)} if self.gated else {"up": slice(0, n)}


def pack_experts(
    scheme: Scheme,
    name: str,
    tensors: Mapping[str, Tensor],
    arrangement: Arrangement,
    *,
    dtype: torch.dtype,
    before: Description | None = None,
    wide: bool = False,
    compute: str = "exact",
) -> tuple[Description, dict[str, Tensor]]:
    """The layer's description, and its packed tensors: `w13` and `w2`, and their biases if there are any.

    Each matrix keeps its own global scale. Weights that are reloaded get the description that they had `before`, or a
    ValueError. `wide` and `compute` are as for `pack_dense`.
    """
    # One kernel decodes all three stacks, so if down's groups must be made smaller, the others' are too.
    unit = unit_of(scheme.group_size, arrangement.width)
    w13 = _read_stack(scheme, name, "w13", tensors, Columns.all(arrangement.hidden), unit)
    states = {role: cut_rows(w13, rows) for role, rows in arrangement.roles.items()}
    states["down"] = _read_stack(scheme, name, "w2", tensors, arrangement.width, unit)
    if "global_scale" in w13:
        for role, factors in zip(arrangement.roles, w13["global_scale"].unbind(1), strict=True):
            states[role]["global_scale"] = factors
    alike = in_one_variant(list(states.values()), before.up if before else None)
    buffers, layouts = packed(alike, wide, before.up.compute if before else compute)
    *gate, up, down = layouts
    if before:
        require_same_kernels(name, [before.up, before.down], [up, down], dtype)
    layer = {"w13": torch.stack(buffers[:-1]), "w2": buffers[-1]}
    if "w13_bias" in tensors:
        layer["w13_bias"] = torch.stack([tensors["w13_bias"][:, rows] for rows in arrangement.roles.values()])
        layer["w2_bias"] = tensors["w2_bias"].clone()
    return before or Description(gate[0] if gate else None, up, down, arrangement.activation), layer


def _read_stack(
    scheme: Scheme, name: str, stack: str, tensors: Mapping[str, Tensor], columns: Columns, unit: int
) -> State:
    """The experts are read as one tall matrix, because a model may have tens of thousands."""
    stacked = {part: tensors[f"{stack}_{part.name}"] for part in scheme.parts}
    tall = {
        part.name: tensor.transpose(0, 1).flatten(1) if part.row_axis else tensor.flatten(0, 1)
        for part, tensor in stacked.items()
    }
    experts = len(stacked[scheme.storage.codes])
    if factors := scheme.storage.global_scale:
        tall[factors] = tensors[f"{stack}_{factors}"]
    state, _ = scheme.read_columns(f"{name}.{stack}", tall, columns, unit, is_tall=True)
    return {key: tensor.unflatten(0, (experts, -1)) if key in BY_ROW else tensor for key, tensor in state.items()}


def local_ids(expert_map: Tensor) -> Tensor:
    """A server's map to a rank's experts, with one more entry, so that the id -1 of a padding token stays -1."""
    return torch.cat([expert_map, expert_map.new_full((1,), -1)]).int()


def _gate_and_up(w13: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if w13 is None else (w13[0] if len(w13) == 2 else None, w13[-1])


def experts_product(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    layer: Mapping[str, Tensor | None],
    description: str,
    limit: float,
    most_tokens: int,
    shared: tuple[Tensor, ...] = (),
) -> Tensor:
    """The rank's share of the result for `x` of `[tokens, hidden]`. An expert on another rank contributes nothing.

    `shared` is the operands that `moe-shared` has besides those of `moe`, for one token.
    """
    if (table := layer.get("local_ids")) is not None:
        ids = table[ids]
    gate, up = _gate_and_up(layer["w13"])
    stacks, biases = (up, gate, layer["w2"]), (*_gate_and_up(layer.get("w13_bias")), layer.get("w2_bias"))
    x, ids, weights = x.contiguous(), ids.contiguous(), weights.contiguous()
    if len(x) <= most_tokens:
        inputs = (x, *stacks, ids, weights, *biases, *shared)
        return dispatch("moe-shared" if shared else "moe", inputs, None, (limit,), description)
    result = torch.empty_like(x)
    for some, *routing, out in zip(*(each.split(most_tokens) for each in (x, ids, weights, result)), strict=True):
        dispatch("moe", (some, *stacks, *routing, *biases), out, (limit,), description)
    return result
