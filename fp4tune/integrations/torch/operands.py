"""What each launch of a loaded model is given besides its activations."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp4tune.families.moe.activations import LIMITS
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.launches import launches
from fp4tune.integrations.torch.projections import Projection
from fp4tune.layers.workload import LayerLaunch

Operands = dict[str, QuantizedWeight | Tensor]  # by the names of the operation's arguments


def launches_with_operands(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[LayerLaunch, Operands]]:
    """Biases have `dtype`. An expert layer's `limit` is one float32, and its `weighted_input` one int32."""
    for launch in launches(model):
        # Some models list k before q, but the rows of their one weight are always those of q, k and v.
        names = sorted(launch.layers, key=lambda name: getattr(model.get_submodule(name), "_index", 0))
        launch = replace(launch, layers={name: launch.layers[name] for name in names})
        yield launch, _operands(model, launch, dtype)


def _operands(model: nn.Module, launch: LayerLaunch, dtype: torch.dtype) -> Operands:
    modules: list[Any] = [model.get_submodule(name) for name in launch.layers]
    first, found = modules[0], dict[str, Any]()
    if launch.family == "moe":
        found |= {role: first._weight(role) for role in first._present()}
        found |= {name: bias.detach().to(dtype) for name, bias in first._biases().items() if bias is not None}
        if limit := first.limit or LIMITS.get(first.activation):
            found["limit"] = torch.tensor([limit], dtype=torch.float32)
        if first.weighted_input:
            found["weighted_input"] = torch.ones(1, dtype=torch.int32)
        return found
    if launch.family == "swiglu":
        found |= {"gate": first.weight, "up": modules[1].weight}
    else:
        found["weight"] = first._shared.weights[0] if isinstance(first, Projection) and modules[1:] else first.weight
    if (permutation := next(iter(found.values()))._permutation) is not None:
        found["permutation"] = permutation.int()
    if any(each.bias is not None for each in modules):
        biases = [torch.zeros(each.out_features) if each.bias is None else each.bias.detach() for each in modules]
        found["bias"] = torch.cat([each.to(dtype) for each in biases])
    return found
