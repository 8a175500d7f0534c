"""The problems that a checkpoint's model launches. The model is built and fused as for loading, but without values."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.locating import Location
from fp4tune.checkpoints.plan import CheckpointPlan, plan_checkpoint
from fp4tune.integrations.torch.converting import by_parent, install, joined
from fp4tune.integrations.torch.launches import LayerLaunch, Use, launches, uses_of
from fp4tune.integrations.torch.modules import Linear
from fp4tune.integrations.torch.projections import PlannedWeight
from fp4tune.integrations.transformers import loading
from fp4tune.integrations.transformers.tensor_parallel import shard

_META = torch.device("meta")


def workload(
    source: Location,
    tokens: Sequence[int],
    tp: int = 1,
    dtype: str | None = None,
    ignore_settings: Iterable[str] | None = None,
) -> list[Use]:
    """The distinct problems of one of `tp` ranks, by token count."""
    found, dtype = planned_launches(source, tp, dtype, ignore_settings)
    return uses_of(((_label(launch), launch) for launch in found), tokens, dtype)


def planned_launches(
    source: Location, tp: int = 1, dtype: str | None = None, ignore_settings: Iterable[str] | None = None
) -> tuple[list[LayerLaunch], str]:
    """The launches of a forward pass on one of `tp` ranks, and the dtype of their activations."""
    checkpoint = Checkpoint(source, ignore_settings=ignore_settings)
    dtype = dtype or loading.activation_dtype(checkpoint, None, on_gpu=True)
    plan = plan_checkpoint(checkpoint)
    model = _planned_model(checkpoint, plan)
    found = list(launches(_model_from_names(checkpoint, plan) if model is None else model))
    if model is None:  # the stand-in holds the checkpoint's layers under a root of its own
        found = [replace(each, layers={n.removeprefix("model."): v for n, v in each.layers.items()}) for each in found]
    return [shard(each, checkpoint, tp) for each in found], dtype


def _label(launch: LayerLaunch) -> str:
    return "+".join(next(p for p in reversed(f"model.{name}".split(".")) if not p.isdigit()) for name in launch.layers)


def _planned_model(checkpoint: Checkpoint, plan: CheckpointPlan) -> nn.Module | None:
    """The model that `load_model` would return, on the meta device. None if it would refuse the checkpoint."""
    if not checkpoint.config or not find_spec("transformers"):
        return None
    from transformers.conversion_mapping import get_model_conversion_mapping

    from fp4tune.integrations.transformers.filling import fill
    from fp4tune.integrations.transformers.placement import Placement
    from fp4tune.integrations.transformers.quantizer import unstack_experts

    try:
        config, _ = loading.read_config(checkpoint, str(checkpoint.folder), {"trust_remote_code": False})
        model: nn.Module = loading.empty_model(checkpoint, config)
        unstack_experts(model, plan)
        placement = Placement(model, get_model_conversion_mapping(model), checkpoint, plan)
    except Exception as error:  # a config may fail in any way, and another loader may still serve the checkpoint
        logging.getLogger("fp4tune").warning(f"fp4tune: the shapes are judged from the layers' names alone: {error}")
        return None
    fill(model, placement, lambda _: _META)
    return model


class _SiluMlp(nn.Module):
    """What a module with gate_proj, up_proj and down_proj is taken to compute if the config says SiLU."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))  # type: ignore[operator]
        return y


def _model_from_names(checkpoint: Checkpoint, plan: CheckpointPlan) -> nn.Module:
    """A stand-in for a model whose code is unknown: a tree of the checkpoint's 4-bit layers."""
    is_silu = (checkpoint.setting("hidden_activation") or checkpoint.setting("hidden_act")) in ("silu", "swish")
    model = nn.Module()
    for parent, children in by_parent(f"model.{name or 'layer'}" for name in plan.layers).items():
        module = model
        for part in parent.split("."):
            if part not in module._modules:
                module._modules[part] = _SiluMlp() if is_silu else nn.Module()
            module = module.get_submodule(part)
        layers = {}
        for child in children:
            layer = plan.layers.get(joined(parent, child).removeprefix("model.")) or plan.layers[""]
            if layer.experts:
                layer.refuse("it is a stack of experts, and only the model's code tells how they are called")
            bias = layer.bias()
            layers[child] = Linear(PlannedWeight.of(layer), bias if bias is not None and bias.any() else None)
        module._modules.setdefault("down_proj", nn.Identity())  # it may be unquantized
        install(model, parent, layers)
    return model
