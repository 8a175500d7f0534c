"""The public functions that read a checkpoint's weights."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.layer import Device
from fp4tune.checkpoints.locating import Location
from fp4tune.checkpoints.plan import plan_checkpoint
from fp4tune.checkpoints.stacks import ExpertWeights, load_experts
from fp4tune.formats.weight import QuantizedWeight


def read_weights(
    path: Location, config: Mapping[str, Any] | None = None, *, ignore_settings: Iterable[str] | None = None
) -> dict[str, QuantizedWeight]:
    """The 4-bit weights of a checkpoint, on the CPU, by module name.

    `path` is a folder, a safetensors file or a Hugging Face id. `config` is a `quantization_config`, to use in the
    place of the checkpoint's own. Anything that cannot be read exactly raises ValueError, which names the layer. So
    does an unknown setting that is not false or empty, unless `ignore_settings` names it.
    """
    checkpoint = Checkpoint(path, config, ignore_settings=ignore_settings)
    plan = plan_checkpoint(checkpoint)
    if first := next(iter(plan.expanded.values()), None):
        logging.getLogger("fp4tune").warning(
            f"fp4tune: {checkpoint.name} has quantized layers that are left out, {len(plan.expanded)} in all. The "
            f"first is {first.name}: {first.reason}. load_model expands such layers to 16 bits."
        )
    return {name: layer.load() for name, layer in plan.layers.items()}


def read_experts(
    path: Location,
    config: Mapping[str, Any] | None = None,
    *,
    device: Device = "cpu",
    ignore_settings: Iterable[str] | None = None,
) -> dict[str, ExpertWeights]:
    """The stacks that `moe` takes, for each layer of experts in a checkpoint, by the name of its module.

    Each value has `gate`, `up`, `down`, `gate_bias`, `up_bias` and `down_bias`. The file may hold its experts one by
    one or stacked, with gate and up apart or fused. The other arguments are as in `read_weights`.
    """
    return load_experts(Checkpoint(path, config, ignore_settings=ignore_settings), device)
