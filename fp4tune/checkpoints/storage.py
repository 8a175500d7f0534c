"""What a reader tells a server of the tensors to load."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class StoredTensor(NamedTuple):
    """A tensor of a checkpoint that has an axis along the rows of its matrix and one along the columns."""

    name: str
    dtype: torch.dtype
    row_axis: int = 0
    rows: int = 1  # to an element
    columns: int = 0  # to an element, or 0 if there is an element for each group of INT4

    @property
    def column_axis(self) -> int:
        return 1 - self.row_axis


class Storage(NamedTuple):
    """How one library stores one format, for a server that loads a layer's tensors and divides them among its ranks.

    A server casts what it loads to these types. float32 holds the scales of any checkpoint exactly.
    """

    codes: StoredTensor
    scales: StoredTensor
    zero_points: StoredTensor | None = None
    g_idx: str = ""
    global_scale: str = ""
    unused: tuple[str, ...] = ()  # the shape, and the scales of activations, which no kernel needs
    omits_zeros: bool = False  # whether a symmetric layer lacks `zero_points`
    # The config for a group size, for whether the layer is symmetric, and for whether it has act-order.
    config: Callable[[int, bool, bool], dict[str, Any]] = lambda *_: {}


INPUT_SCALES = ("input_scale", "input_zero_point")  # of activations whose scales are static
FP4_CODES = StoredTensor("weight", torch.uint8, columns=2)
E4M3_SCALES = StoredTensor("weight_scale", torch.float8_e4m3fn, columns=16)
E8M0_SCALES = StoredTensor("weight_scale", torch.uint8, columns=32)
