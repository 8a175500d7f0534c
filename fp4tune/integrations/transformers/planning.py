"""The problems that a checkpoint's model launches. The model is built and fused as for loading, but without values."""

import logging
from collections.abc import Iterable, Sequence
from importlib.util import find_spec

import torch
from torch import nn

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.locating import Location
from fp4tune.checkpoints.plan import CheckpointPlan, plan_checkpoint
from fp4tune.integrations.torch.launches import launches
from fp4tune.integrations.transformers import loading
from fp4tune.layers.planning import activation_dtype, module_launches
from fp4tune.layers.shard import shard
from fp4tune.layers.workload import LayerLaunch, Use, uses_of


def workload(
    source: Location,
    tokens: Sequence[int],
    tp: int = 1,
    dtype: str | None = None,
    ignore_settings: Iterable[str] | None = None,
    compute: str | None = None,
) -> list[Use]:
    """The distinct problems of one of `tp` ranks, by token count."""
    found, dtype = planned_launches(source, tp, dtype, ignore_settings)
    return uses_of(found, tokens, dtype, compute)


def planned_launches(
    source: Location, tp: int = 1, dtype: str | None = None, ignore_settings: Iterable[str] | None = None
) -> tuple[list[LayerLaunch], str]:
    """The launches of a forward pass on one of `tp` ranks, and the dtype of their activations."""
    checkpoint = Checkpoint(source, ignore_settings=ignore_settings)
    dtype = dtype or activation_dtype(checkpoint, None, on_gpu=True)
    plan = plan_checkpoint(checkpoint)
    model = _planned_model(checkpoint, plan)
    found = module_launches(checkpoint, plan) if model is None else launches(model)
    return [shard(each, checkpoint, tp) for each in found], dtype


def _planned_model(checkpoint: Checkpoint, plan: CheckpointPlan) -> nn.Module | None:
    """The model that `load_model` would return, on the meta device. None if it would refuse the checkpoint."""
    if not checkpoint.config or not find_spec("transformers"):
        return None
    from transformers.conversion_mapping import get_model_conversion_mapping

    from fp4tune.integrations.transformers.filling import fill
    from fp4tune.integrations.transformers.placement import Placement

    try:
        config, _ = loading.read_config(checkpoint, str(checkpoint.folder), {"trust_remote_code": False})
        model: nn.Module = loading.empty_model(checkpoint, config)
        placement = Placement(model, get_model_conversion_mapping(model), checkpoint, plan)
    except Exception as error:  # a config may fail in any way, and another loader may still serve the checkpoint
        logging.getLogger("fp4tune").warning(f"fp4tune: the shapes are judged from the layers' names alone: {error}")
        return None
    fill(model, placement, lambda _: torch.device("meta"))
    return model
