"""The torch module of a whole expert layer."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from fp4tune.families.moe.family import BIASES, check_biases
from fp4tune.families.moe.shapes import IN_FLOAT32, Description
from fp4tune.formats.format import SHARED_BY_EXPERTS
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.modules import _autocast
from fp4tune.integrations.torch.packed import PackedModule
from fp4tune.runtime import ops
from fp4tune.runtime.dispatch import dispatch, traced
from fp4tune.runtime.moe import arguments_of, checked_limit, moe, weigh_input


class Experts(PackedModule):
    """The experts of one layer, without its router. The arguments are those of `fp4tune.moe`.

    Its `state_dict` holds the biases, and the plain tensors of the stacks as `gate.codes`, `up.scales` and so on.
    """

    _packed = ("gate", "up", "down")
    _floats = tuple(f"{name}_proj{end}" for name in ("gate_up", "up", "down") for end in ("", "_bias"))
    gate_bias: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None
    weighted_input = False  # for older pickles

    def __init__(
        self,
        gate: QuantizedWeight | None,
        up: QuantizedWeight,
        down: QuantizedWeight,
        *,
        activation: str = "silu",
        limit: float | None = None,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        weighted_input: bool = False,
        compute: str = "exact",
    ) -> None:
        super().__init__()
        stacks = {"up": up, "down": down} | ({} if gate is None else {"gate": gate})
        biases = dict(zip(BIASES, (gate_bias, up_bias, down_bias), strict=True))
        ops._require_weights(**stacks)
        ops._require_tensors(None, **{name: bias for name, bias in biases.items() if bias is not None})
        layer = Description(None if gate is None else gate._layout, up._layout, down._layout, activation)
        layer.checked_variant()
        check_biases(layer, list(biases.values()))
        for name, stack in stacks.items():
            if stack.device != up.device:
                raise ValueError(f"{name} is on {stack.device}, but up is on {up.device}: move them to one device")
        self.gate, self.up, self.down, self.weighted_input = gate, up, down, weighted_input
        self.compute = compute
        self.activation, self.limit = activation, None if limit is None else checked_limit(activation, limit)
        for name, bias in biases.items():
            self.register_parameter(
                name, None if bias is None else nn.Parameter(bias.to(up.device).contiguous(), False)
            )

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if is_dynamo_compiling():
            gate, up, down = self._traced("gate"), self._traced("up"), self._traced("down")
        else:
            gate, up, down = self.gate, self.up, self.down
        if self.weighted_input:
            x, topk_weights = weigh_input(x, topk_weights)
        operands = (_autocast(x), gate, up, down, topk_ids, topk_weights)
        if operands[0].dtype != torch.float32:
            return moe(*operands, activation=self.activation, limit=self.limit, compute=self.compute, **self._biases())
        inputs, factors, description = arguments_of(*operands, self.activation, self.limit, [*self._biases().values()])
        return (traced if is_compiling() else dispatch)("moe", inputs, None, factors, IN_FLOAT32 + description)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """It also takes a layer for each expert, as in the `state_dict` of a list of MLPs."""
        state, first = dict(state_dict), re.compile(rf"{re.escape(prefix)}0\.(gate|up|down)_proj\.weight\.(\w+)")
        for role, part in (match.groups() for match in map(first.fullmatch, state_dict) if match):
            keys = (f"{prefix}{expert}.{role}_proj.weight.{part}" for expert in range(self.up.shape[0]))
            stack = torch.stack([state.pop(key) for key in keys if key in state])
            state[f"{prefix}{role}.{part}"] = stack[0] if part in SHARED_BY_EXPERTS else stack
        super()._load_from_state_dict(state, prefix, *others)

    def _biases(self) -> dict[str, Any]:
        return {"gate_bias": self.gate_bias, "up_bias": self.up_bias, "down_bias": self.down_bias}

    def extra_repr(self) -> str:
        limit = "" if self.limit is None else f", limit={self.limit}"
        return f"up={self.up!r}, gated={self.gate is not None}, activation={self.activation}{limit}"


Experts.__module__ = "fp4tune.nn"  # pickles name a class by its module, and only the public one is sure to stay
