"""Replacing transformers' modules of experts, which hold all their matrices in two 3-D parameters."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp4tune.families import get_family
from fp4tune.families.moe.activations import ACTIVATIONS, LIMITS, activate
from fp4tune.families.packed import shared_variant
from fp4tune.formats.layout import Layout
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch import llama4
from fp4tune.integrations.torch.experts import Experts
from fp4tune.integrations.torch.modules import Linear
from fp4tune.integrations.torch.packed import PackedModule


class Part(NamedTuple):
    """Where the gate, up or down matrices lie in a module."""

    parameter: str
    rows: slice


def flag(module: nn.Module, name: str) -> bool:
    """One of the flags of transformers' interface for experts. Llama 4's have none: they lack only a bias."""
    return bool(getattr(module, name, name != "has_bias"))


def is_stacked(module: nn.Module) -> bool:
    """Whether it is a module of transformers' experts that still has its float stacks."""
    flagged = all(hasattr(module, each) for each in ("has_gate", "has_bias", "is_transposed"))
    return (flagged or llama4.is_experts(module)) and all(
        isinstance(getattr(module, name, None), Tensor) for name in parameters_of(module)
    )


def overrides_forward(module: nn.Module) -> bool:
    """Whether it is a user's subclass of experts that transformers defines, with a `forward` of its own."""
    owners = [kind.__module__ for kind in type(module).__mro__ if "forward" in vars(kind)]
    return not owners[0].startswith("transformers.") and any(each.startswith("transformers.") for each in owners)


def parameters_of(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if flag(module, "has_gate") else "up_proj", "down_proj"


def stack_of(module: Any, parameter: str) -> Tensor:
    """A view of a parameter as `[experts, n, k]`."""
    stack: Tensor = getattr(module, parameter)
    return stack.mT if flag(module, "is_transposed") else stack


def parts_of(module: Any) -> dict[str, Part]:
    """By role: "gate" if the experts have one, "up" and "down"."""
    (first, second), whole = parameters_of(module), slice(None)
    if not flag(module, "has_gate"):
        return {"up": Part(first, whole), "down": Part(second, whole)}
    half = stack_of(module, first).shape[1] // 2
    halves, alternate = (slice(half), slice(half, None)), (slice(0, None, 2), slice(1, None, 2))
    gate, up = halves if flag(module, "is_concatenated") else alternate
    return {"gate": Part(first, gate), "up": Part(first, up), "down": Part(second, whole)}


@torch.no_grad()
def activation_of(module: Any) -> tuple[str, float | None] | None:
    """The activation and limit of `moe` that give the module's own results. Names would not tell: each has its own."""
    if getattr(module, "has_post_expert_norm", False):
        return None
    parts, width = parts_of(module), stack_of(module, parameters_of(module)[0]).shape[1]
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        # Both signs, from 0.05 to 3000, so that any clamp shows.
        shape, generator = (1 + 4096 // width, width), torch.Generator().manual_seed(0)
        signs = torch.randint(2, shape, generator=generator) * 2 - 1
        x = signs * torch.empty(shape, dtype=torch.float32).uniform_(-3, 8, generator=generator).exp()
        try:
            wanted = _activated(module, x.clone())
        except Exception:  # it has parameters of its own, which are on another device
            return None
    gate, up = x[:, parts["gate"].rows] if "gate" in parts else None, x[:, parts["up"].rows]
    settings = (value for each in module.modules() for value in vars(each).values())
    limits = [float(each) for each in settings if isinstance(each, numbers.Real) and float(each) > 0]
    for name in ACTIVATIONS:
        for limit in [None] if name not in LIMITS else limits if gate is not None else []:
            result = activate(name, gate, up, limit)
            if wanted.shape == up.shape and ((result - wanted).abs() <= 1e-5 * (wanted.abs() + up.abs() + 1)).all():
                return name, limit
    return None


def _activated(module: Any, x: Tensor) -> Tensor:
    if llama4.is_experts(module):
        gate, up = x.chunk(2, -1)
        return up * module.act_fn(gate)
    y: Tensor = module._apply_gate(x) if module.has_gate else module.act_fn(x)
    return y


def obstacle(module: nn.Module, layouts: Mapping[str, Layout]) -> str | None:
    """Why `moe` cannot run a module's experts from stacks of these layouts, or None if it can."""
    if activation_of(module) is None:
        return "their activation is not one that it has"
    try:
        up = layouts["up"]
        get_family("moe").problem((1, up.n, up.k, up.experts, 1), **shared_variant(layouts))
    except ValueError as error:
        return str(error)
    return None


def _biases(module: Any) -> dict[str, Tensor]:
    parts = parts_of(module).items() if flag(module, "has_bias") else ()
    return {role: getattr(module, f"{name}_bias").detach()[:, rows].contiguous() for role, (name, rows) in parts}


def fused_experts(module: nn.Module, stacks: Mapping[str, QuantizedWeight]) -> Experts:
    """The replacement for a module that has no `obstacle`."""
    found = activation_of(module)
    assert found
    biases: dict[str, Any] = {f"{role}_bias": bias for role, bias in _biases(module).items()}
    return Experts(stacks.get("gate"), stacks["up"], stacks["down"], activation=found[0], limit=found[1], **biases)


class LoopedExperts(PackedModule):
    """Experts that `moe` cannot run. They stay packed, and each chosen one takes a `linear` for each matrix."""

    _packed, _floats = (), Experts._floats

    def __init__(self, module: nn.Module, matrices: Mapping[str, Sequence[QuantizedWeight]]) -> None:
        super().__init__()
        biases, self.parts = _biases(module), parts_of(module)
        for role, weights in matrices.items():
            layers = (Linear(each, biases[role][i].clone() if biases else None) for i, each in enumerate(weights))
            self.add_module(role, nn.ModuleList(layers))
        module = copy.copy(module)  # others may hold the original
        module._parameters = dict(module._parameters)
        for name in parameters_of(module):
            delattr(module, name)
            module._parameters.pop(f"{name}_bias", None)
        # The old module still computes the activation. What it needs for that is shared, under the same names.
        vars(self)["_original"] = module
        self._modules |= module._modules
        self._parameters |= module._parameters

    @torch.compiler.disable
    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        original: Any = self._original
        layers = {role: list(self.get_submodule(role).children()) for role in self.parts}
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            if not 0 <= expert < len(layers["up"]):
                continue
            chosen = topk_ids == expert
            tokens = chosen.any(-1).nonzero()[:, 0]
            rows, inputs = x[tokens], [role for role in self.parts if role != "down"]
            hidden = rows.new_empty(len(tokens), len(inputs) * layers["up"][expert].out_features)
            for role in inputs:
                hidden[:, self.parts[role].rows] = layers[role][expert](rows)
            y = layers["down"][expert](_activated(original, hidden))
            if getattr(original, "has_post_expert_norm", False):
                y = original._apply_post_expert_norm(y, torch.full_like(tokens, expert))
            total[tokens] += y * (topk_weights * chosen)[tokens].sum(-1, keepdim=True)
        return total.to(x.dtype)
