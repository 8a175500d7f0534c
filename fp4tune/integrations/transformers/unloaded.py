"""What a checkpoint holds that its model does not load, such as a multi-token prediction layer. A save keeps it."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from fp4tune.checkpoints.checkpoint import FLOATS, Checkpoint
from fp4tune.checkpoints.layer import Expanded, Layer
from fp4tune.errors import Fp4tuneError
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.packed import FloatState
from fp4tune.integrations.transformers.folder import CALIBRATION_FILE
from fp4tune.integrations.transformers.names import Names, conversions_of


class Unloaded(NamedTuple):
    tensors: dict[str, Tensor | QuantizedWeight]  # on the CPU, by stored name. A 4-bit matrix has its layer's name.
    settings: dict[str, Any]  # those that `ignore_settings` accepted, by their dotted paths


def keep_unloaded(model: Any, checkpoint: Checkpoint, parts: Iterable[str | Layer | Expanded]) -> None:
    """Read tensors and layers now, because their files may be replaced before the model is saved."""
    tensors: dict[str, Tensor | QuantizedWeight] = {}
    for part in parts:
        if isinstance(part, str):
            tensors[part] = checkpoint.tensor(part).clone()
        elif isinstance(part, Expanded):
            tensors[part.name if part.experts else f"{part.name}.weight"] = part.expand(model.config.dtype)
            tensors |= {part.bias_key: checkpoint.tensor(part.bias_key).clone()} if part.bias_key else {}
        else:
            (parent, _, leaf), biases = part.name.rpartition("."), part.bias()
            for expert, matrix in enumerate(part.matrices()):
                name = f"{parent}.{expert}.{leaf}" if part.experts else part.name
                tensors[name] = matrix.load(torch.device("cpu"))
                if biases is not None:
                    tensors[f"{name}.bias"] = (biases[expert] if part.experts else biases).clone()
    model._fp4tune_unloaded = (tensors, dict(checkpoint.ignored))  # a plain tuple, so that pickles name no class


def calibration_of(checkpoint: Checkpoint, unused: Iterable[str]) -> bytes | None:
    """A file of the scales for activations and the KV cache, with the config that gives them their meaning."""
    if scales := {key: checkpoint.tensor(key).clone() for key in unused if 0 not in checkpoint.headers[key].shape}:
        return save(scales, {"quantization_config": json.dumps(checkpoint.quantization)})
    earlier = checkpoint.folder / CALIBRATION_FILE
    return earlier.read_bytes() if earlier.is_file() else None


def unloaded_of(model: Any) -> Unloaded:
    """What `load_model` kept or, for a float model that was quantized later, what is still in its checkpoint."""
    if hasattr(model, "_fp4tune_unloaded"):
        return Unloaded(*model._fp4tune_unloaded)
    if not model._keys_to_ignore_on_load_unexpected:
        return Unloaded({}, {})
    try:
        revision = getattr(model.config, "_commit_hash", None)
        checkpoint = Checkpoint(model.name_or_path, revision=revision, local_files_only=True)
    except (OSError, ValueError, Fp4tuneError):  # the model did not come from safetensors files that are still here
        return Unloaded({}, {})
    names = Names(model, conversions_of(model), model.state_dict(destination=FloatState()))
    keys = [key for key in checkpoint.headers if names.is_unwanted(key) and names.target(key).key not in names.wanted]
    # Another class may leave out what its config does not describe, such as a vision tower.
    is_same_model = type(model).__name__ in (checkpoint.config.get("architectures") or ())
    if not is_same_model or any(checkpoint.headers[key].dtype not in FLOATS for key in keys):
        return Unloaded({}, {})
    return Unloaded({key: checkpoint.tensor(key) for key in keys}, {})
