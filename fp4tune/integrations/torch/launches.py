"""The kernel launches of a model's forward pass, read from its packed modules. `precompile` and `tune` use them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.families.packed import shared_variant
from fp4tune.formats.layout import Layout
from fp4tune.integrations.torch.converting import joined
from fp4tune.integrations.torch.experts import Experts
from fp4tune.integrations.torch.modules import Linear, SwiGLU
from fp4tune.integrations.torch.projections import Projection

_TOP = ("top_k", "num_experts_per_tok", "moe_topk", "top_k_experts")  # names for the experts that a token chooses


@dataclass(frozen=True)
class LayerLaunch:
    """One launch, for any number of tokens."""

    family: str
    layers: Mapping[str, Layout]  # by module name. Those of one `linear` are rows of one matrix.
    device: torch.device
    top: int = 0
    options: Mapping[str, str] = field(default_factory=dict)

    def problem(self, tokens: int, dtype: str) -> Problem:
        first, *others = self.layers.values()
        n = first.n + sum(each.n for each in others if self.family == "linear")
        shape = (tokens, n, first.k, *((first.experts, self.top) if first.experts else ()))
        return get_family(self.family).problem(shape, dtype=dtype, **shared_variant(self.layers), **self.options)


@dataclass(frozen=True)
class Use:
    """A problem, and how often one forward pass launches it."""

    problem: Problem
    layers: tuple[str, ...]  # the last parts of their names, joined by + where they are one launch
    calls: int


def uses_of(labelled: Iterable[tuple[str, LayerLaunch]], tokens: Sequence[int], dtype: str) -> list[Use]:
    """The distinct problems of one forward pass's launches, by token count."""
    calls, examples = Counter[tuple[str, Problem]](), {}
    for label, launch in labelled:
        calls[key := (label, launch.problem(1, dtype))] += 1
        examples[key] = launch
    found: dict[Problem, dict[str, int]] = defaultdict(dict)
    for m in sorted(tokens):
        for key, count in calls.items():
            found[examples[key].problem(m, dtype)][key[0]] = count  # token counts that share a problem count once
    return [Use(problem, tuple(uses), sum(uses.values())) for problem, uses in found.items()]


def launches(model: nn.Module, top: int | None = None) -> Iterator[LayerLaunch]:
    """`top` is the number of experts that a token chooses, for a model that does not say."""
    fused: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in fused:
            continue
        if isinstance(module, SwiGLU) and (weights := module._fused_weights()):
            fused |= {module.gate_proj, module.up_proj}
            names = (joined(name, "gate_proj"), joined(name, "up_proj"))
            layers = {key: weight._layout for key, weight in zip(names, weights, strict=True)}
            yield LayerLaunch("swiglu", layers, weights[0].device)
        elif isinstance(module, Projection):
            parent = name.rpartition(".")[0]
            siblings = model.get_submodule(parent).named_children()
            group: dict[str, Any] = {
                key: each for key, each in siblings if getattr(each, "_shared", None) is module._shared
            }
            layers = {joined(parent, key): each._layout() for key, each in group.items()}
            fused |= set(group.values()) if len(module._shared.weights) == 1 else set()
            yield LayerLaunch(
                "linear", layers if module in fused else {name: module._layout()}, module._shared.weights[0].device
            )
        elif isinstance(module, Linear):
            weight = module._weight("weight")
            yield LayerLaunch("linear", {name: weight._layout}, weight.device)
        elif isinstance(module, Experts):
            yield _experts_launch(name, module, top or _top(model, name))


def _experts_launch(name: str, module: Experts, top: int) -> LayerLaunch:
    stacks = [module.up, module.down, *([] if module.gate is None else [module.gate])]
    variant = shared_variant({str(index): stack._layout for index, stack in enumerate(stacks)})
    experts, n, k = module.up.shape
    options = {"activation": module.activation, "gated": "no" if module.gate is None else "yes"}
    return LayerLaunch("moe", {name: Layout.of(n, k, **variant, experts=experts)}, module.up.device, top, options)


def _top(model: nn.Module, name: str) -> int:
    """From the module that routes to some experts, from its router, or else from the nearest config."""
    parts = name.split(".")
    owners = [model.get_submodule(".".join(parts[:depth])) for depth in reversed(range(len(parts)))]
    places: list[Any] = [owners[0], *owners[0].children(), *(getattr(each, "config", None) for each in owners)]
    for place in places:
        for attribute in _TOP:
            # In a config, top_k is a setting for sampling.
            is_sampling = attribute == "top_k" and not isinstance(place, nn.Module)
            if type(top := getattr(place, attribute, None)) is int and not is_sampling:
                return top
    raise ValueError(f"cannot tell how many of {name or 'the experts'} a token chooses: pass top= to precompile")
