"""Layers that a server loads in floats and rounds to 4 bits, each rank its own part, as the whole would be rounded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4tune.checkpoints.storage import E4M3_SCALES, Storage, StoredTensor
from fp4tune.formats import get_format
from fp4tune.formats.format import State
from fp4tune.formats.layout import Layout
from fp4tune.formats.nvfp4 import global_scale_for, round_to_nvfp4
from fp4tune.formats.rounding import largest_magnitude
from fp4tune.layers.scheme import Scheme
from fp4tune.layers.shard import Columns

# What is not rounded. These patterns match one part of a module's name.
KEPT = re.compile(r"lm_head|gate|router|shared_expert_gate")  # the head, and the routers of mixtures of experts
ADAPTER = re.compile(r"lora_\w+|(\w+_)?adapters?")
TOWER = re.compile(r"(\w+_)?(vision|visual|audio|image)(_\w+)?|(multi_modal|mm)_projector")
_ROWS = 1024  # of another rank's floats that are on the device at a time


def within(name: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, name.split(".")))


@dataclass(frozen=True)
class Rounding(Scheme):
    """The checkpoint has only `weight`, in floats. `round` puts codes in its place, and adds the scales."""

    dtype: torch.dtype = torch.bfloat16

    @classmethod
    def to(cls, format: str, dtype: torch.dtype) -> "Rounding":
        return cls("", format, get_format(format).checked_group_size(None) if format == "int4" else -1, dtype=dtype)

    @property
    def storage(self) -> Storage:
        floats = StoredTensor("weight", self.dtype, columns=1)
        return Storage(floats, E4M3_SCALES, global_scale="global_scale" if self.format == "nvfp4" else "")

    def round(self, own: Tensor, wholes: Sequence[Tensor], columns: Columns) -> State:
        """The tensors of a rank's matrix. `wholes` are the checkpoint's that it was cut from, if it was."""
        largest = largest_magnitude(own)  # which refuses NaN and infinity
        if self.format == "nvfp4":
            others = (largest_magnitude(rows.to(own)) for whole in wholes for rows in whole.split(_ROWS))
            state = round_to_nvfp4(own, global_scale_for(max([largest, *others])))
            return {"weight": state["codes"], "weight_scale": state["scales"], "global_scale": state["global_scale"]}
        before = 0
        if self.format == "int4":  # a group that two ranks share has one scale, so each rounds all of it
            end = columns.first + columns.size
            before, after = columns.first % self.group_size, min(-end % self.group_size, columns.whole - end)
            if wholes and (before or after):
                own = wholes[0][:, columns.first - before : end + after].to(own)
            elif before or after:  # dummy weights are cut from nothing
                own = pad(own, (before, after))
        format, (n, k) = get_format(self.format), own.shape
        layout = Layout(format.name, n, k, format.checked_group_size(None), False, format.scale_dtype_for(own))
        state = format.quantize(own, layout)
        return {"weight": state["codes"][:, before // 2 :][:, : columns.size // 2], "weight_scale": state["scales"]}

    def read_columns(
        self, name: str, tensors: Mapping[str, Tensor], columns: Columns, unit: int, is_tall: bool = False
    ) -> tuple[State, Tensor | None]:
        state = {"codes": tensors["weight"].contiguous(), "scales": tensors["weight_scale"]}
        if self.format == "nvfp4":
            state["global_scale"] = tensors["global_scale"]
        if self.format == "int4":
            starts = torch.arange(0, columns.size, unit, device=state["scales"].device)
            state["scales"] = state["scales"][:, (columns.first % self.group_size + starts) // self.group_size]
            state["group_size"] = torch.tensor(unit, device="cpu")
        return state, None
