"""Rounding a model's layers to 4 bits, and putting packed modules in their place."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fp4tune.formats import get_format
from fp4tune.formats.layout import require_compute
from fp4tune.formats.quantize import quantize
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch import llama4, older_states, stacked_experts
from fp4tune.integrations.torch.fusing import fuse
from fp4tune.integrations.torch.modules import device_hook
from fp4tune.integrations.torch.packed import PackedModule
from fp4tune.integrations.torch.replaceable import (
    is_altered,
    is_float_linear,
    is_linear,
    is_weight_read,
    matrix_of,
    packed_linear,
)
from fp4tune.layers.fuse import SIDE_BY_SIDE
from fp4tune.layers.rounding import ADAPTER, KEPT, TOWER, within

Model = TypeVar("Model", bound=nn.Module)
Rounding = Callable[[Tensor], QuantizedWeight]
_ASIDE = "adapters and towers"
_OWN_CODE = "layers with code of their own"
_CUSTOMIZED = "layers with hooks, a replaced forward or a parametrization"
_log = logging.getLogger("fp4tune")


def by_parent(names: Iterable[str]) -> dict[str, list[str]]:
    """The last parts of some module names, by the rest."""
    children = defaultdict(list)
    for name in names:
        parent, _, child = name.rpartition(".")
        children[parent].append(child)
    return children


def joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def install(model: nn.Module, parent: str, children: Mapping[str, nn.Module]) -> None:
    """Replace children of one module, and fuse those that can be."""
    module = model.get_submodule(parent)
    for name, child in children.items():
        if llama4.is_experts(getattr(module, name)):
            llama4.adapt(child, module)
        if name in module._modules and (hook := device_hook(module._modules[name])):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(child, hook)
        setattr(module, name, child.train(module.training))
    if (fused := fuse(module)) is not module and parent:
        model.set_submodule(parent, fused)


def quantize_model(
    model: Model,
    format: str,
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    ignore: Iterable[str] = (),
    compute: str = "exact",
) -> Model:
    """Round a model's linear layers and experts to "nvfp4", "int4" or "mxfp4", in place, and return the model.

    The options are those of `quantize`. The output head, tied weights, routers, adapters, vision and audio towers,
    and layers with hooks stay as they are. So does whatever `ignore` matches: a run of whole parts of a module's name,
    with `*` as a wildcard. To quantize a tower, pass it as the model. `compute` is that of the new modules.
    A summary is logged at level INFO.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    require_compute(compute)
    options: dict[str, Any] = {"format": format, "group_size": group_size, "zero_points": zero_points}
    rounded: Rounding = partial(quantize, **options)
    unit = get_format(format).k_multiple
    rounded(torch.ones(1, unit, device="cpu"))  # a bad option, or a bad layer below, must not leave the model half done
    reasons = _reasons_to_keep(model, [ignore] if isinstance(ignore, str) else list(ignore))
    names, left = [name for name, reason in reasons.items() if not reason], Counter(filter(None, reasons.values()))
    before = sum(_checked_bytes(name, model.get_submodule(name), unit) for name in names)
    sources = [source for name in names for source in older_states.sources_of(name, model.get_submodule(name))]
    older_states.accept(model, sources, [name for name, reason in reasons.items() if reason == _ASIDE], options)
    stacks, after = {name for name in names if stacked_experts.is_stacked(model.get_submodule(name))}, 0
    for parent, children in by_parent(names).items():
        new: dict[str, nn.Module] = {}
        for child in (child for child in children if joined(parent, child) in stacks):
            new[child] = _rounded_experts(model, joined(parent, child), rounded)
        new |= _rounded_layers(model, parent, [child for child in children if child not in new], rounded)
        after += sum(map(packed_bytes, new.values()))
        set_compute(new.values(), compute)
        install(model, parent, new)
    _log.info(
        f"fp4tune: quantized {len(names) - len(stacks)} linear layers and {len(stacks)} layers of experts to {format}, "
        f"from {before:,} bytes to {after:,}, which saves {before - after:,} bytes."
        + "".join(f" Left {count} as they are: {reason}." for reason, count in left.items())
    )
    return model


def set_compute(modules: Iterable[nn.Module], compute: str) -> None:
    for each in (each for module in modules for each in module.modules() if isinstance(each, PackedModule)):
        each.compute = compute


def packed_bytes(module: nn.Module) -> int:
    """The size of the 4-bit weights of a module that has not been fused."""
    holders = [each for each in module.modules() if isinstance(each, PackedModule)]
    return sum(each._weight(name).nbytes for each in holders for name in each._present())


def _rounded_layers(model: nn.Module, parent: str, children: list[str], rounded: Rounding) -> dict[str, nn.Module]:
    old = {child: matrix_of(model.get_submodule(joined(parent, child))).detach() for child in children}
    weights: dict[str, QuantizedWeight] = {}
    for group in SIDE_BY_SIDE:  # rounded as one, so that they share a global scale
        if set(group) <= set(old) and len({(old[name].shape[1], old[name].dtype) for name in group}) == 1:
            whole = rounded(torch.cat([old[name] for name in group]))
            bounds = pairwise((0, *accumulate(len(old[name]) for name in group)))
            weights |= {name: whole._rows(slice(*rows)) for name, rows in zip(group, bounds, strict=True)}
    weights |= {name: rounded(matrix) for name, matrix in old.items() if name not in weights}
    return {name: packed_linear(model, joined(parent, name), weights[name]) for name in children}


def _rounded_experts(model: nn.Module, name: str, rounded: Rounding) -> nn.Module:
    module = model.get_submodule(name)
    wholes = {each: rounded(stacked_experts.stack_of(module, each)) for each in stacked_experts.parameters_of(module)}
    stacks = {
        role: wholes[parameter] if rows == slice(None) else wholes[parameter]._rows(rows)
        for role, (parameter, rows) in stacked_experts.parts_of(module).items()
    }
    if not (reason := stacked_experts.obstacle(module, {role: stack._layout for role, stack in stacks.items()})):
        return stacked_experts.fused_experts(module, stacks)
    _log.warning(f"fp4tune: the experts of {name} run one by one, which is slow. moe cannot take them: {reason}.")
    matrices = {role: [stack._expert(each) for each in range(stack.shape[0])] for role, stack in stacks.items()}
    return stacked_experts.LoopedExperts(module, matrices)


def _reasons_to_keep(model: nn.Module, ignore: list[str]) -> dict[str, str | None]:
    """For each linear layer and stack of experts, why it stays as it is; None for those to quantize."""

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    modules = dict(model.named_modules())
    for pattern in ignore:
        if not any(matches(name, pattern) for name in modules):
            raise ValueError(f"ignore has {pattern!r}, which matches no module of the model")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    layers = {name: each for name, each in modules.items() if name and _is_layer(name, each)}
    packed = [name for name, each in modules.items() if isinstance(each, PackedModule)]
    has_language_model = any(not within(name, TOWER) and "." in name for name in (*layers, *packed))

    def reason_to_keep(name: str, module: nn.Module) -> str | None:
        if any(matches(name, pattern) for pattern in ignore):
            return "ignored"
        if module is head or within(name, KEPT):
            return "the head and routers"
        if within(name, ADAPTER) or (has_language_model and within(name, TOWER)):
            return _ASIDE
        if any(uses[id(each)] > 1 for key, each in module.named_parameters(recurse=False) if key != "bias"):
            return "tied weights"
        # peft's wrapper for `target_parameters` parametrizes the module inside it during each call.
        if any(map(is_altered, module.modules())) or hasattr(modules[name.rpartition(".")[0]], "parameter_name"):
            return _CUSTOMIZED
        if isinstance(module, nn.Linear) and type(module) is not nn.Linear and is_weight_read(model, name):
            return _OWN_CODE  # such as torch's MultiheadAttention, which never calls out_proj
        is_experts = stacked_experts.is_stacked(module) and not stacked_experts.overrides_forward(module)
        return None if is_linear(module) or is_experts else _OWN_CODE

    reasons = {name: reason_to_keep(name, module) for name, module in layers.items()}
    if all(reasons.values()):
        left = "".join(f". Left as they are: {reason}" for reason in dict.fromkeys(reasons.values()))
        raise ValueError(f"the model has no torch.nn.Linear left to quantize{left}")
    if customized := [name for name, reason in reasons.items() if reason == _CUSTOMIZED]:
        _log.warning(f"fp4tune: {len(customized)} {_CUSTOMIZED} stay in floats, such as {customized[0]}.")
    for name, reason in reasons.items():
        if reason == _OWN_CODE and not isinstance(layers[name], nn.Linear):
            _log.warning(f"fp4tune: the experts of {name} are not quantized, because they have code of their own.")
    return reasons


def _is_layer(name: str, module: nn.Module) -> bool:
    """Whether it is a linear layer or a stack of experts, of any kind."""
    has_stack = any(each.dim() == 3 for each in module.parameters(recurse=False))
    is_experts = has_stack and "expert" in f"{name} {type(module).__name__}".lower()
    return is_float_linear(module) or is_linear(module) or is_experts or stacked_experts.is_stacked(module)


def _checked_bytes(name: str, module: nn.Module, unit: int) -> int:
    """The size of a module's weights, all of which can be quantized."""
    if is_linear(module):
        weights = [matrix_of(module)]
    else:
        weights = [stacked_experts.stack_of(module, each) for each in stacked_experts.parameters_of(module)]
    for weight in weights:
        if weight.is_meta or not weight.is_floating_point() or weight.element_size() < 2:
            reason = f"its weight is {weight.dtype} on {weight.device}"
        elif weight.shape[-1] % unit or not weight.numel():
            reason = f"its shape is {list(weight.shape)}, and k must be a multiple of {unit}"
        elif not torch.stack(weight.detach().aminmax()).isfinite().all():
            reason = "it holds NaN or infinity"
        else:
            continue
        raise ValueError(f"cannot quantize {name}: {reason}. To leave it as it is, add it to ignore")
    return sum(weight.nbytes for weight in weights)
