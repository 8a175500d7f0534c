"""A constant 4-bit weight, packed once for every kernel and token count."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from fp4tune.formats import packing
from fp4tune.formats.format import SHARED_BY_EXPERTS, State
from fp4tune.formats.layout import STRIP, Layout
from fp4tune.formats.state import (
    as_tensors,
    checked_matrices,
    checked_permutation,
    cut_experts,
    cut_rows,
    with_numbers_for_each,
)

_DEQUANTIZE_CHUNKS = 20  # at least: decoding takes up to three times the memory of a chunk's result
_CHUNK_ELEMENTS = 1 << 23  # at most
_PACKING_STEPS = 16  # of a stack, at least: packing takes five times the bytes of a step


class PackedWeightError(AttributeError, ValueError):
    """As an AttributeError, it leaves `hasattr(weight, "data")` false."""


class QuantizedWeight:
    """An `[n, k]` matrix, or an `[experts, n, k]` stack of them, in NVFP4, INT4 or MXFP4.

    Make one with `quantize`, `read_weights` or `from_state_dict`.
    The packed layout is private and may change. `state_dict` and pickles hold the plain one, which does not.
    """

    dtype = torch.float32  # of `dequantize`. peft gives an adapter the dtype of its layer's weight.

    def __init__(
        self,
        data: Tensor,
        layout: Layout,
        permutation: Tensor | None = None,
        order: str = "",
        *,
        fits_fp8: bool = False,
    ) -> None:
        self._data, self._layout, self._layout_text = data, layout, str(layout)
        # Weights with an equal `_wide_text` can meet in one call. It is the call's layout if theirs differ.
        self._wide_text = str(replace(layout, scale_range="wide"))
        self._permutation, self._order = permutation, order  # equal permutations have an equal `order`
        self._note_range(fits_fp8)

    def _note_range(self, fits_fp8: bool) -> None:
        """`_fp8_text` is the layout of a call that allows FP8. It is empty if the scales keep the weight exact."""
        self._fp8_text = str(replace(self._layout, compute="fp8")) if fits_fp8 else ""

    def _with(self, data: Tensor, permutation: Tensor | None) -> "QuantizedWeight":
        """A weight with the same values, in these tensors."""
        return QuantizedWeight(data, self._layout, permutation, self._order, fits_fp8=bool(self._fp8_text))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._layout.shape)

    @property
    def format(self) -> str:
        """One of "nvfp4", "int4" and "mxfp4"."""
        return self._layout.format

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + (0 if self._permutation is None else self._permutation.nbytes)

    def _refuse_edit(self, _: object = None) -> NoReturn:
        raise PackedWeightError(
            "a 4-bit weight is packed, and cannot be edited: read it with dequantize(), and assign a new one from "
            "fp4tune.quantize"
        )

    data = property(_refuse_edit, _refuse_edit)  # through which adapters and initializers write to a float weight

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """The weight on a device, which is this same object if it is there already."""
        if isinstance(device, torch.dtype):
            raise TypeError("a QuantizedWeight has no dtype to change: pass a device, or call dequantize()")
        with torch.inference_mode(False):
            data = self._data.to(device)
            permutation = None if self._permutation is None else self._permutation.to(device)
        return self if data is self._data else self._with(_finished(data), permutation)

    def dequantize(self) -> Tensor:
        """The values in float32, in the weight's shape."""
        layout = self._layout
        result = torch.empty(layout.shape, dtype=torch.float32, device=self.device)
        columns = None if self._permutation is None else self._permutation.long()
        step = STRIP * max(1, min(result.numel() // _DEQUANTIZE_CHUNKS, _CHUNK_ELEMENTS) // (STRIP * layout.k))
        for expert, matrix in enumerate(result.view(-1, layout.n, layout.k)):
            for first in range(0, layout.n, step):
                rows = slice(first, min(layout.n, first + step))
                if columns is None:
                    matrix[rows] = packing.values(self._data, layout, rows, torch.float32, expert)
                else:
                    matrix[rows].index_copy_(1, columns, packing.values(self._data, layout, rows, torch.float32))
        return result

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the plain tensors that `from_state_dict` takes."""
        state, experts = self._expert_state(0), self._layout.experts
        if not experts:
            return state if self._permutation is None else state | {"permutation": self._permutation.clone()}
        stacked = {name: t.new_empty(experts, *t.shape) for name, t in state.items() if name not in SHARED_BY_EXPERTS}
        for expert in range(experts):
            plain = self._expert_state(expert)
            for name, whole in stacked.items():
                whole[expert] = plain[name]
        return state | stacked

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "QuantizedWeight":
        """Pack plain tensors, on the device of `codes`, which is uint8 `[n, k/2]` with the low nibble first.

        NVFP4 has float8_e4m3fn `scales` `[n, k/16]`, and may have a `global_scale` that multiplies.
        MXFP4 has E8M0 `scales` `[n, k/32]`, as uint8 or float8_e8m0fnu.
        INT4 is `(code - zero_point) * scale`. It has a `group_size` (32, 64, 128, or -1 for a whole row) and float16,
        bfloat16 or float32 `scales` `[n, groups]`. It may have uint8 `zero_points` `[n, groups]`, which are otherwise
        8, and a `permutation` `[k]`: stored column j is column `permutation[j]` of the matrix.
        In a stack, all but `group_size` have a leading axis of experts, and there is no `permutation`.
        """
        return cls._from_state(state, None)

    @classmethod
    def _from_state(cls, given: Mapping[str, Any], format: str | None) -> "QuantizedWeight":
        state = as_tensors(given)
        if state["codes"].dim() == 3:
            return cls._from_stack(with_numbers_for_each(state), format)
        state, layout = checked_matrices(cut_experts(state, None), format, device := state["codes"].device)
        permutation, order = checked_permutation(state.get("permutation"), layout.k)
        wide, fits = packing.pack(state, data := _allocate(layout, device), layout)
        layout = replace(layout, scale_range="wide") if wide else layout
        return cls(_finished(data), layout, permutation, order, fits_fp8=fits)

    @classmethod
    def _from_stack(cls, stack: State, format: str | None) -> "QuantizedWeight":
        experts = len(stack["codes"])
        # One at a time, a model's tens of thousands of experts would take many seconds of launches.
        step = max(1, experts // _PACKING_STEPS)
        with contextlib.suppress(ValueError):
            parts = (cut_experts(stack, slice(first, first + step)) for first in range(0, experts, step))
            return cls._from_parts(parts, experts, format, None)
        # Something is wrong, and this names the expert.
        return cls._from_experts((cut_experts(stack, each) for each in range(experts)), experts, format)

    @classmethod
    def _from_experts(
        cls,
        states: Iterable["Mapping[str, Any] | QuantizedWeight"],
        experts: int,
        format: str | None = None,
        device: torch.device | None = None,
    ) -> "QuantizedWeight":
        """A stack, from a state or a dense weight for each expert in turn. A generator need hold only one at a time.

        It lies on `device`, or else where the first expert's codes are.
        """
        plain = (each.state_dict() if isinstance(each, QuantizedWeight) else as_tensors(each) for each in states)
        return cls._from_parts((cut_experts(state, None) for state in plain), experts, format, device)

    @classmethod
    def _from_parts(
        cls, parts: Iterable[State], experts: int, format: str | None, device: torch.device | None
    ) -> "QuantizedWeight":
        """A stack, from states that each have a leading axis of one or more of its experts."""
        if experts < 1:
            raise ValueError("a stack needs at least one expert")
        wide, fits, expert = False, True, 0
        for part in parts:
            try:
                state, own = checked_matrices(part, format, device := device or part["codes"].device)
                if checked_permutation(state.get("permutation"), own.k)[0] is not None:
                    raise ValueError("it has an act-order permutation, which a stack cannot have")
                if not expert:
                    first, layout = own, replace(own, experts=experts)
                    data = _allocate(layout, device)
                if own != first:
                    raise ValueError(f"it is {_described(own)}, but expert 0 is {_described(first)}")
                if expert == experts:
                    raise ValueError(f"the stack has only {experts}")
                is_wide, it_fits = packing.pack(state, data, layout, expert)
                wide, fits = wide or is_wide, fits and it_fits
            except ValueError as error:
                raise ValueError(f"expert {expert}: {error}") from None
            expert += len(state["codes"])
        if expert < experts:
            raise ValueError(f"expert {expert} of {experts} is missing")
        return cls(_finished(data), replace(layout, scale_range="wide") if wide else layout, fits_fp8=fits)

    @classmethod
    def _placeholder(cls, layout: Layout) -> "QuantizedWeight":
        """A weight on the meta device, which has a layout but no values."""
        return cls(_allocate(layout, torch.device("meta")), layout)

    def _rows(self, rows: slice) -> "QuantizedWeight":
        """A copy of some rows of the matrix, or of each matrix of a stack. The slice may have a step."""
        if experts := self._layout.experts:
            states = (cut_rows(self._expert_state(each), rows) for each in range(experts))
            return self._from_experts(states, experts, self.format)
        return self._from_state(cut_rows(self.state_dict(), rows), self.format)

    def _expert(self, expert: int) -> "QuantizedWeight":
        """A copy of one matrix of a stack, as a dense weight."""
        return self._from_state(self._expert_state(expert), self.format)

    def _expert_state(self, expert: int) -> dict[str, Tensor]:
        """The plain tensors of one matrix of a stack."""
        return packing.unpack(self._data, self._layout, slice(0, self._layout.n), expert)

    def _assign(self, other: "QuantizedWeight", compute: str = "exact") -> bool:
        """Take another weight's values in place, from any device, so that captured CUDA graphs see them.

        Return False, and change nothing, if the kernels that serve this weight could not serve the other.
        """
        # The kernels for wide scales serve narrow ones too.
        fits = other._layout_text == self._layout_text or other._wide_text == self._layout_text
        fits &= compute == "exact" or not self._fp8_text or bool(other._fp8_text)
        if not fits or bool(self._order) != bool(other._order) or self._data.is_meta or other._data.is_meta:
            return False
        self._data.copy_(other._data)
        if self._permutation is not None and other._permutation is not None:
            self._permutation.copy_(other._permutation)
        self._order = other._order
        self._note_range(bool(other._fp8_text))
        _finished(self._data)
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        """Copy the packed bytes, which needs no values and so works on the meta device too."""
        with torch.inference_mode(False):
            permutation = None if self._permutation is None else self._permutation.clone()
            return self._with(_finished(self._data.clone()), permutation)

    def __getstate__(self) -> dict[str, Any]:
        state = self.state_dict()
        if self._layout.scale_bytes == 1:  # torch cannot load float8 from a plain pickle
            state["scales"] = state["scales"].view(torch.uint8)
        return {**state, "format": self.format}

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = dict(state)
        # The oldest pickles name no format, and hold one of these two.
        format = plain.pop("format", "nvfp4" if "global_scale" in plain else "int4")
        self.__dict__.update(self._from_state(plain, format).__dict__)

    def __repr__(self) -> str:
        return f"QuantizedWeight({_described(self._layout)}, device={self.device})"


def _described(layout: Layout) -> str:
    options = (f"{name}={value}" for name, value in layout.variant.items() if value != "narrow")
    return ", ".join(["x".join(map(str, layout.shape)), *options])


def _allocate(layout: Layout, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor could not be updated in place, or saved for backward
        return torch.empty(layout.nbytes, dtype=torch.uint8, device=device)


def _finished(data: Tensor) -> Tensor:
    """Wait for the writes to a weight, because with PDL a kernel reads weights before the work ahead of it ends."""
    if data.is_cuda:
        torch.cuda.current_stream(data.device).synchronize()
    return data


# Pickles name a class by its module, and only the public one is sure to stay. `torch.load` allows a class by that
# name too, so it is also told the name that the oldest pickles use.
QuantizedWeight.__module__ = "fp4tune"
torch.serialization.add_safe_globals([QuantizedWeight, (QuantizedWeight, "fp4tune.codegen.weight.QuantizedWeight")])
