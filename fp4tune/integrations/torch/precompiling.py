"""Compiling every kernel that a model can launch, so that no call has to."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from fp4tune.checks import dtype_name
from fp4tune.families.packed import DTYPE
from fp4tune.formats.layout import require_compute
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.launches import called, launches
from fp4tune.layers.workload import LayerLaunch, buckets
from fp4tune.runtime.precompile import load_plans

Weights = QuantizedWeight | nn.Module | Iterable["Weights"] | Mapping[str, "Weights"]
_MOST_TOKENS = 1 << 24


def precompile(
    model_or_weights: Weights,
    *,
    max_tokens: int,
    dtype: torch.dtype | str | None = None,
    top: int | None = None,
    compute: str = "exact",
) -> None:
    """Compile and load the kernels for calls of up to `max_tokens` tokens (batch times length), on all cores.

    It takes a module, a `QuantizedWeight`, or a list or dict of them. `dtype` is that of the activations: by default a
    module's own, or else bfloat16. `top` is the number of experts that a token chooses, for a module that does not say.
    `compute` is that of the weights that are given alone; a module has its own.
    Weights on the CPU are compiled for the current GPU. Without a GPU there is nothing to compile.
    """
    if isinstance(max_tokens, bool) or not hasattr(max_tokens, "__index__") or not 1 <= max_tokens <= _MOST_TOKENS:
        raise ValueError(f"max_tokens must be a whole number from 1 to {_MOST_TOKENS}, not {max_tokens!r}")
    require_compute(compute)
    given = None if dtype is None else str(dtype).removeprefix("torch.")
    if given not in (None, *DTYPE.values):
        raise ValueError(f"dtype must be {' or '.join(DTYPE.values)}, not {dtype}")
    distinct = {
        (launch.problem(1, given or own), launch.device, launch.compute): launch
        for launch, own in _launches(list(_flattened(model_or_weights)), top, compute)
    }
    if not distinct:
        raise ValueError("there is no 4-bit weight to compile for. quantize_model or load_model makes them")
    problems = [
        (launch.problem(tokens, smallest.option("dtype")), device)
        for tokens in buckets(operator.index(max_tokens))
        for (smallest, device, _), launch in distinct.items()
    ]
    if (current := _current_gpu()) is not None:
        load_plans((problem, current if device.index is None else device.index) for problem, device in problems)


def _current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_available() else None


def _flattened(given: Weights) -> Iterator[QuantizedWeight | nn.Module]:
    if isinstance(given, QuantizedWeight | nn.Module):
        yield given
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes | torch.Tensor):
        for each in given.values() if isinstance(given, Mapping) else given:
            yield from _flattened(each)
    else:
        raise TypeError(f"precompile takes modules and QuantizedWeights, not {type(given).__name__}")


def _launches(
    items: list[QuantizedWeight | nn.Module], top: int | None, compute: str
) -> Iterator[tuple[LayerLaunch, str]]:
    """Each launch, with the dtype of its activations."""
    alike = Counter((called(each, compute), each.device) for each in items if isinstance(each, QuantizedWeight))
    for (layout, device), count in alike.items():
        if layout.experts:
            raise ValueError("a stack alone does not say how it is called: pass an fp4tune.nn.Experts, and top")
        yield LayerLaunch("linear", {"": layout}, device), DTYPE.values[0]
        if count > 1:  # they may be a gate and an up
            yield LayerLaunch("swiglu", {"": layout}, device), DTYPE.values[0]
    for model in (each for each in items if isinstance(each, nn.Module)):
        dtypes = (dtype_name(parameter.dtype) for parameter in model.parameters())
        dtype = next((each for each in dtypes if each in DTYPE.values), DTYPE.values[0])
        for launch in launches(model, top):
            yield launch, dtype
