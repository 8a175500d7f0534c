"""The kernel launches of a model's forward pass, read from its packed modules."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from fp4tune.formats.layout import Layout
from fp4tune.formats.variants import common_variant
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.converting import joined
from fp4tune.integrations.torch.experts import Experts
from fp4tune.integrations.torch.modules import Linear, SwiGLU
from fp4tune.integrations.torch.projections import Projection, Projections
from fp4tune.layers.workload import LayerLaunch
from fp4tune.runtime.ops import in_fp8

_TOP = ("top_k", "num_experts_per_tok", "moe_topk", "top_k_experts")  # names for the experts that a token chooses


def launches(model: nn.Module, top: int | None = None) -> Iterator[LayerLaunch]:
    """`top` is the number of experts that a token chooses, for a model that does not say."""
    fused: set[nn.Module] = set()
    projections: dict[Projections, dict[str, Projection]] = defaultdict(dict)  # an adapter may wrap any of them
    for name, module in model.named_modules():
        if isinstance(module, Projection):
            projections[module._shared][name] = module
    for name, module in model.named_modules():
        if module in fused:
            continue
        if isinstance(module, SwiGLU) and (weights := module._fused_weights()):
            fused |= {module.gate_proj, module.up_proj}
            names = (joined(name, "gate_proj"), joined(name, "up_proj"))
            layers = {key: called(weight, module.compute) for key, weight in zip(names, weights, strict=True)}
            yield LayerLaunch("swiglu", layers, weights[0].device, act_order=bool(weights[0]._order))
        elif isinstance(module, Projection):
            held = module._shared.weights
            group = projections[module._shared] if len(held) == 1 else {name: module}
            fused |= set(group.values())
            weight = held[module._index % len(held)]
            layers = {key: replace(called(weight, module.compute), n=each.out_features) for key, each in group.items()}
            yield LayerLaunch("linear", layers, weight.device, act_order=bool(weight._order))
        elif isinstance(module, Linear):
            weight = module._weight("weight")
            layers = {name: called(weight, module.compute)}
            yield LayerLaunch("linear", layers, weight.device, act_order=bool(weight._order))
        elif isinstance(module, Experts):
            stacks = [module._weight(role) for role in ("up", *module._present())]
            up, *_ = common_variant(each._layout for each in stacks)
            layers = {name: replace(up, compute="fp8" if in_fp8(module.compute, *stacks) else "exact")}
            chosen = getattr(module, "_top", None) or top or _top(model, name)
            yield LayerLaunch("moe", layers, module.up.device, chosen, module.activation, module.gate is not None)


def called(weight: QuantizedWeight, compute: str) -> Layout:
    """A weight's layout in a call. It allows FP8 only if the weight fits that."""
    return replace(weight._layout, compute="fp8" if in_fp8(compute, weight) else "exact")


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
