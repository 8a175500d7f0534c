"""Putting 4-bit layers in the place of a model's `torch.nn.Linear`s."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate, pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from fp4tune.formats.quantize import quantize
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.fusing import QKV, fuse, plain_rows
from fp4tune.integrations.torch.modules import Linear

Model = TypeVar("Model", bound=nn.Module)
_KEPT = ("lm_head", "gate", "router", "shared_expert_gate")  # the head, and the routers of mixtures of experts


def by_parent(names: Iterable[str]) -> dict[str, list[str]]:
    """The last parts of some module names, by the rest."""
    children = defaultdict(list)
    for name in names:
        parent, _, child = name.rpartition(".")
        children[parent].append(child)
    return children


def install(model: nn.Module, parent: str, layers: dict[str, Linear]) -> None:
    """Replace children of one module, and fuse those that can be."""
    module = model.get_submodule(parent)
    for name, layer in layers.items():
        setattr(module, name, layer.train(module.training))
    if (fused := fuse(module)) is not module and parent:
        model.set_submodule(parent, fused)


def quantize_model(
    model: Model, format: str, *, group_size: int | None = None, zero_points: bool = False, ignore: Iterable[str] = ()
) -> Model:
    """Round a model's `torch.nn.Linear` layers to "nvfp4" or "int4", in place, and return it.

    The options are those of `quantize`. The output head, tied weights and the routers of experts stay as they are, and
    so does whatever `ignore` matches: a run of whole parts of a module's name, with `*` as a wildcard.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")

    def rounded(tensor: Tensor) -> QuantizedWeight:
        return quantize(tensor, format, group_size=group_size, zero_points=zero_points)

    rounded(torch.ones(1, 16))  # a bad option, or a bad layer below, must not leave the model half done
    names = _chosen(model, [ignore] if isinstance(ignore, str) else list(ignore))
    for name in names:
        _check(name, model.get_parameter(f"{name}.weight"), 16 if format == "nvfp4" else 8)
    for parent, children in by_parent(names).items():
        old = {name: getattr(model.get_submodule(parent), name) for name in children}
        weights = {}
        if set(QKV) <= set(old) and len({old[name].in_features for name in QKV}) == 1:
            # Rounded as one, they get one global scale, and so can be one launch.
            whole = rounded(torch.cat([old[name].weight.detach() for name in QKV]))
            bounds = pairwise((0, *accumulate(old[name].out_features for name in QKV)))
            for name, rows in zip(QKV, bounds, strict=True):
                weights[name] = QuantizedWeight.from_state_dict(plain_rows(whole, slice(*rows)))
        weights |= {name: rounded(layer.weight) for name, layer in old.items() if name not in weights}
        install(model, parent, {name: Linear(weights[name], layer.bias) for name, layer in old.items()})
    return model


def _chosen(model: nn.Module, ignore: list[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    modules = dict(model.named_modules())
    for pattern in ignore:
        if not any(matches(name, pattern) for name in modules):
            raise ValueError(f"ignore has {pattern!r}, which matches no module of the model")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    names = [
        name
        for name, module in modules.items()
        if name and type(module) is nn.Linear and module is not head and uses[id(module.weight)] == 1
        if name.rpartition(".")[2] not in _KEPT and not any(matches(name, pattern) for pattern in ignore)
    ]
    if not names:
        raise ValueError("the model has no torch.nn.Linear left to quantize")
    return names


def _check(name: str, weight: Tensor, unit: int) -> None:
    if weight.is_meta or not weight.is_floating_point() or weight.element_size() < 2:
        reason = f"its weight is {weight.dtype} on {weight.device}"
    elif weight.shape[1] % unit or not weight.numel():
        reason = f"its shape is {list(weight.shape)}, and k must be a multiple of {unit}"
    elif not torch.stack(weight.detach().aminmax()).isfinite().all():
        reason = "it holds NaN or infinity"
    else:
        return
    raise ValueError(f"cannot quantize {name}: {reason}. To leave it as it is, add it to ignore")
