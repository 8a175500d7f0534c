"""What a reader declares."""

from collections.abc import Callable
from dataclasses import dataclass

from fp4tune.checkpoints.parsed import Parsed
from fp4tune.checkpoints.settings import Keys
from fp4tune.checkpoints.tensors import LayerTensors


@dataclass(frozen=True)
class CheckpointReader:
    """One library's way of storing a layer."""

    methods: tuple[str, ...]  # the values of quant_method that it serves; none for any
    codes: tuple[str, ...]  # the last parts of the names of the tensors that hold its codes
    settings: Keys  # every key of its config, beside the common ones
    parse: Callable[[LayerTensors], Parsed]  # looks at headers and settings, and reads no tensor
    without_config: tuple[str, ...] = ()  # those of `codes` that it also reads where there is no quant_method


AMBIGUOUS = "its tensors alone are ambiguous. Put its config.json beside it, or pass read_weights its config"
