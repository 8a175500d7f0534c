"""The tensors that vLLM loads for a 4-bit layer, and the way from those to plain ones, through the readers."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.layer import Layer, open_layer
from fp4tune.checkpoints.readers import READERS
from fp4tune.checkpoints.tensors import LayerTensors
from fp4tune.formats import get_format
from fp4tune.formats.format import State
from fp4tune.formats.layout import Layout
from fp4tune.integers import ceil_div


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
    """How one library stores one format."""

    codes: StoredTensor
    scales: StoredTensor
    zero_points: StoredTensor | None = None
    g_idx: str = ""
    global_scale: str = ""
    unused: tuple[str, ...] = ()  # the shape, and the scales of activations, which stay in 16 bits


# vLLM casts what it loads to the parameter's type. float32 holds the scales of any checkpoint exactly.
_I32, _U8, _F32 = torch.int32, torch.uint8, torch.float32
_E4M3_SCALES, _E8M0_SCALES = (
    StoredTensor("weight_scale", torch.float8_e4m3fn, columns=16),
    StoredTensor("weight_scale", _U8, 0, 1, 32),
)
_SCALES, _QZEROS = StoredTensor("scales", _F32, row_axis=1), StoredTensor("qzeros", _I32, row_axis=1, rows=8)
_STORAGE = {
    ("compressed-tensors", "int4"): Storage(
        StoredTensor("weight_packed", _I32, columns=8),
        StoredTensor("weight_scale", _F32),
        StoredTensor("weight_zero_point", _I32, rows=8),
        g_idx="weight_g_idx",
        unused=("weight_shape",),
    ),
    ("compressed-tensors", "nvfp4"): Storage(
        StoredTensor("weight_packed", _U8, columns=2),
        _E4M3_SCALES,
        global_scale="weight_global_scale",
        unused=("input_global_scale",),
    ),
    ("compressed-tensors", "mxfp4"): Storage(StoredTensor("weight_packed", _U8, columns=2), _E8M0_SCALES),
    ("modelopt", "nvfp4"): Storage(
        StoredTensor("weight", _U8, columns=2), _E4M3_SCALES, global_scale="weight_scale_2", unused=("input_scale",)
    ),
    ("gptq", "int4"): Storage(StoredTensor("qweight", _I32, row_axis=1, columns=8), _SCALES, _QZEROS, g_idx="g_idx"),
    ("awq", "int4"): Storage(StoredTensor("qweight", _I32, row_axis=1, rows=8, columns=1), _SCALES, _QZEROS),
    ("mxfp4", "mxfp4"): Storage(StoredTensor("weight", _U8, columns=2), _E8M0_SCALES),  # gpt-oss, as vLLM renames it
}


class Columns(NamedTuple):
    """The columns of a matrix that one rank has under tensor parallelism."""

    first: int
    size: int
    whole: int

    @classmethod
    def all(cls, size: int) -> "Columns":
        return cls(0, size, size)


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint stores one 4-bit layer."""

    method: str  # its quant_method
    format: str
    group_size: int = -1  # of INT4; -1 for a whole row
    symmetric: bool = True
    act_order: bool = False
    settings: tuple[tuple[str, Any], ...] = ()  # further keys of its config that the reader needs

    @property
    def storage(self) -> Storage:
        return _STORAGE[self.method, self.format]

    @property
    def parts(self) -> list[StoredTensor]:
        """GPTQ and AWQ store zero points even where those are all 8."""
        codes, scales, zeros, *_ = self.storage
        is_absent = zeros is None or (self.symmetric and self.method == "compressed-tensors")
        return [codes, scales] + ([] if zeros is None or is_absent else [zeros])

    def shape(self, part: StoredTensor, n: int, columns: Columns) -> tuple[int, int]:
        """Every rank loads all the groups of INT4, because its columns may begin or end inside one."""
        groups = 1 if self.group_size == -1 else ceil_div(columns.whole, self.group_size)
        sizes = (n // part.rows, columns.size // part.columns if part.columns else groups)
        return sizes[part.row_axis], sizes[part.column_axis]

    def refusal(self, rows: Iterable[int], columns: Columns) -> str | None:
        """Why the kernels cannot take a layer whose parts have these numbers of rows."""
        if self.format == "int4" and self.group_size != -1 and self.group_size % 32:
            return f"groups of {self.group_size}"
        multiple = get_format(self.format).k_multiple
        if not columns.size or columns.size % multiple:
            return f"columns that are no multiple of {multiple}"
        if not self.act_order and 0 < unit_of(self.group_size, columns) < 32:
            return "groups that tensor parallelism cuts into pieces of under 32"
        if any(n % part.rows for n in rows for part in self.parts):
            return "rows that are no multiple of 8"
        return None

    def _config(self) -> dict[str, Any]:
        if self.method == "compressed-tensors" and self.format == "int4":
            weights = {"type": "int", "group_size": self.group_size, "symmetric": self.symmetric}
            weights["actorder"] = "group" if self.act_order else None
            return {"quant_method": self.method, "config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}
        integers = {"group_size": self.group_size, "sym": self.symmetric, "desc_act": self.act_order}
        return {"quant_method": self.method, **integers, **dict(self.settings)}


@cache
def _described(scheme: Scheme) -> Checkpoint:
    """One for all the layers of a scheme, so that a reader gives each warning once."""
    return Checkpoint.of({}, scheme._config(), name="the model")


def unit_of(group_size: int, columns: Columns) -> int:
    """The size of the groups into which a rank's columns divide, so that each lies within a group of the whole."""
    if group_size == -1:
        return -1
    return math.gcd(group_size, 128, *([columns.size] if columns.size < columns.whole else []))


def read(scheme: Scheme, name: str, tensors: Mapping[str, Tensor], columns: Columns, unit: int) -> State:
    """The plain tensors of a rank's columns, with INT4 in groups of `unit`, and without a global scale."""
    own = {part.name: tensors[part.name] for part in scheme.parts}
    for part in scheme.parts:
        if not part.columns and unit != -1:
            starts = torch.arange(columns.first, columns.first + columns.size, unit, device=own[part.name].device)
            own[part.name] = own[part.name].index_select(part.column_axis, starts // scheme.group_size)
    state = through_reader(replace(scheme, group_size=unit, act_order=False), name, own)
    if scheme.format == "int4":  # the reader calls a row of 128 a group of 128, but the stacks of a layer must agree
        state["group_size"] = torch.tensor(unit, device="cpu")
    return state


def read_act_order(scheme: Scheme, name: str, tensors: Mapping[str, Tensor], columns: Columns, g_idx: Tensor) -> State:
    """The plain tensors of the whole matrix, whose groups mix the columns of all ranks. Other ranks' codes are 0."""
    codes, own = scheme.storage.codes, {part.name: tensors[part.name] for part in scheme.parts}
    before, after = columns.first // 8, (columns.whole - columns.first - columns.size) // 8
    own[codes.name] = pad(own[codes.name], (0, 0, before, after) if codes.row_axis else (before, after))
    return through_reader(scheme, name, own | {scheme.storage.g_idx: g_idx})


def through_reader(scheme: Scheme, name: str, tensors: dict[str, Tensor]) -> State:
    device = tensors[scheme.storage.codes.name].device
    if scheme.method == "mxfp4":
        tensors = {"blocks": tensors["weight"].unflatten(1, (-1, 16)), "scales": tensors["weight_scale"]}
    if scheme.storage.global_scale:  # the rows have several, which `global_scales` reads
        tensors[scheme.storage.global_scale] = torch.ones((), dtype=_F32, device="cpu")
    keys = {part: f"{name}.{part}" for part in tensors}
    source = Checkpoint.of({keys[part]: tensor for part, tensor in tensors.items()})
    reader = next(each for each in READERS if scheme.method in each.methods)
    layer = open_layer(LayerTensors(_described(scheme), name, keys, source=source), reader.parse)
    assert isinstance(layer, Layer), "Scheme.refusal leaves other groups to vLLM"
    return {name: value for name, value in layer.state(device).items() if name != "global_scale"}


def global_scales(scheme: Scheme, name: str, stored: Tensor) -> Tensor:
    """The factors that NVFP4's stored global scales stand for, on the CPU."""
    values = stored.detach().cpu()
    factors = 1 / values if scheme.method == "compressed-tensors" else values
    if not bool(((factors > 0) & factors.isfinite()).all()):
        raise ValueError(f"a {scheme.storage.global_scale} of {name} is not a positive, finite number")
    return factors


def in_one_format(states: list[State], before: Layout | None) -> list[State]:
    """INT4 states with the narrowest scales that are exact, and either all with zero points or none.

    `before` is the layout of the weights that these are to replace, which is kept where it is exact too.
    """
    if states[0]["scales"].dtype != _F32:
        return states
    candidates = [*([getattr(torch, before.scale_dtype)] if before else []), torch.bfloat16, torch.float16, _F32]
    scales = [state["scales"] for state in states]
    dtype = next(each for each in candidates if all(torch.equal(t.to(each).float(), t) for t in scales))
    states = [state | {"scales": state["scales"].to(dtype)} for state in states]
    if (before and before.zero_points) or any("zero_points" in state for state in states):
        return [{"zero_points": torch.full_like(state["scales"], 8, dtype=_U8)} | state for state in states]
    return states


def require_same_kernels(name: str, before: list[Layout], now: list[Layout], dtype: torch.dtype) -> None:
    """Compiled and captured graphs hold a layer's kernels and addresses, so reloaded weights must fit those."""

    def fits(old: Layout, new: Layout) -> bool:
        # Only float16 has kernels of its own for wide scales, and they serve narrow ones too.
        serves_both = old.scale_range == "wide" or dtype != torch.float16
        return old == (replace(new, scale_range=old.scale_range) if serves_both else new)

    if len(before) != len(now) or not all(map(fits, before, now)):
        raise ValueError(
            f"the new weights of {name} ({', '.join(map(str, now))}) need other kernels than the running ones "
            f"({', '.join(map(str, before))}): start vLLM anew with them"
        )
