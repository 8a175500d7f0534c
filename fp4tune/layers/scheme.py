"""The tensors that a server loads for a 4-bit layer, and the way from those to plain ones, through the readers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.layer import Expanded, Layer, open_layer
from fp4tune.checkpoints.parsed import CheckpointReader
from fp4tune.checkpoints.readers import READERS
from fp4tune.checkpoints.storage import Storage, StoredTensor
from fp4tune.checkpoints.tensors import LayerTensors
from fp4tune.formats import get_format
from fp4tune.formats.format import State
from fp4tune.formats.layout import K_TILE
from fp4tune.integers import ceil_div
from fp4tune.layers.act_order import take_columns
from fp4tune.layers.shard import Columns, unit_of


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint stores one 4-bit layer."""

    method: str  # its quant_method
    format: str
    group_size: int = -1  # of INT4; -1 for a whole row
    symmetric: bool = True
    act_order: bool = False
    settings: tuple[tuple[str, Any], ...] = ()  # further keys of its config that the reader needs
    compute: str = "exact"  # or "fp8", if the checkpoint is calibrated for activations of 8 bits or fewer
    stored_as: str = ""  # the reader's name for the storage, if it has a second one for the format

    @property
    def reader(self) -> CheckpointReader:
        return next(each for each in READERS if self.method in each.methods)

    @property
    def storage(self) -> Storage:
        return self.reader.storage[self.stored_as or self.format]

    @property
    def parts(self) -> list[StoredTensor]:
        codes, scales, zeros, *_ = self.storage
        return [codes, scales] + ([] if zeros is None or (self.symmetric and self.storage.omits_zeros) else [zeros])

    @property
    def unused(self) -> list[str]:
        """The other tensors that a checkpoint may have for the layer."""
        return [name for name in self.storage.unused if all(name != part.name for part in self.parts)]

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

    def always_fits_fp8(self, columns: Columns) -> bool:
        """Only INT4 in groups of whole k-tiles does, because it is scaled after the tensor cores."""
        is_cut = self.act_order and columns.size < columns.whole  # into groups whose size depends on the order
        return self.format == "int4" and not is_cut and unit_of(self.group_size, columns) in (-1, K_TILE)

    def require_readable(self, name: str) -> None:
        """Raise now the ValueError that `read` would raise for these settings, whatever the tensors."""
        columns = Columns.all(abs(self.group_size) * 32)
        shapes = {part: self.shape(part, 8, columns) for part in self.parts}
        tensors = {part.name: torch.empty(shape, dtype=part.dtype, device="meta") for part, shape in shapes.items()}
        replace(self, act_order=False)._open(name, tensors)

    def _open(self, name: str, tensors: Mapping[str, Tensor], is_tall: bool = False) -> Layer | Expanded:
        config = self.storage.config(self.group_size, self.symmetric, self.act_order) | dict(self.settings)
        keys = {part: f"{name}.{part}" for part in tensors}
        named = {keys[part]: tensor for part, tensor in tensors.items()}
        checkpoint = Checkpoint.of(named, config | {"quant_method": self.method}, name="the model")
        return open_layer(LayerTensors(checkpoint, name, keys, is_tall=is_tall), self.reader.parse)

    def read(self, name: str, tensors: Mapping[str, Tensor], is_tall: bool = False) -> State:
        """The plain tensors of a matrix that is stored in this way, on the device of its codes."""
        layer = self._open(name, tensors, is_tall)
        assert isinstance(layer, Layer), "`refusal` leaves other groups to the server"
        return layer.state(tensors[self.storage.codes.name].device)

    def read_columns(
        self, name: str, tensors: Mapping[str, Tensor], columns: Columns, unit: int, is_tall: bool = False
    ) -> tuple[State, Tensor | None]:
        """The same for a rank's columns, with INT4 in groups of `unit`, and with their order as in `take_columns`."""
        own, codes = dict(tensors), self.storage.codes
        if self.act_order:  # its groups mix the columns of all ranks, so the whole is read, with others' codes as 0
            before, after = columns.first // 8, (columns.whole - columns.first - columns.size) // 8
            own[codes.name] = pad(own[codes.name], (0, 0, before, after) if codes.row_axis else (before, after))
            return take_columns(self.read(name, own), columns)
        for part in self.parts:
            if not part.columns and unit != -1:
                starts = torch.arange(columns.first, columns.first + columns.size, unit, device=own[part.name].device)
                own[part.name] = own[part.name].index_select(part.column_axis, starts // self.group_size)
        state = replace(self, group_size=unit).read(name, own, is_tall)
        if self.format == "int4":  # the reader calls a row of 128 a group of 128, but the stacks of a layer must agree
            state["group_size"] = torch.tensor(unit, device="cpu")
        return state, None
