"""A constant 4-bit weight, packed once for every kernel and token count."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp4tune.checks import dtype_name, require_dtype, require_shape
from fp4tune.formats import packing
from fp4tune.formats.layout import Layout

_NAMES = {
    "nvfp4": ({"codes", "scales"}, {"global_scale"}),
    "int4": ({"codes", "scales", "group_size"}, {"zero_points", "permutation"}),
}


class QuantizedWeight:
    """An `[n, k]` matrix in NVFP4 or INT4. Make one with `quantize`, `read_weights` or `from_state_dict`.

    The packed layout is private and may change. `state_dict` and pickles hold the plain one, which does not.
    """

    def __init__(self, data: Tensor, layout: Layout, permutation: Tensor | None = None, order: str = "") -> None:
        self._data, self._layout, self._layout_text = data, layout, str(layout)
        self._permutation, self._order = permutation, order  # equal permutations have an equal `order`

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._layout.n, self._layout.k))

    @property
    def format(self) -> str:
        """Either "nvfp4" or "int4"."""
        return self._layout.format

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + (0 if self._permutation is None else self._permutation.nbytes)

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        if isinstance(device, torch.dtype):
            raise TypeError("a QuantizedWeight has no dtype to change: pass a device, or call dequantize()")
        permutation = None if self._permutation is None else self._permutation.to(device)
        return QuantizedWeight(self._data.to(device), self._layout, permutation, self._order)

    def dequantize(self) -> Tensor:
        """float32 `[n, k]`."""
        values = packing.values(self._data, self._layout, slice(0, self._layout.n), torch.float32)
        if self._permutation is None:
            return values
        return torch.empty_like(values).index_copy_(1, self._permutation.long(), values)

    def state_dict(self) -> dict[str, Tensor]:
        """The plain tensors that `from_state_dict` takes."""
        layout = self._layout
        codes, scales, zero_points = packing.unpack(self._data, layout, slice(0, layout.n))
        state: dict[str, Tensor | None] = {"codes": codes, "scales": scales}
        if layout.format == "nvfp4":
            state["global_scale"] = packing.factor_of(self._data, layout)[0].clone()
        else:
            state["group_size"] = torch.tensor(layout.group_size or -1, device=self.device)
            state |= {"zero_points": zero_points, "permutation": self._permutation}
        return {name: tensor for name, tensor in state.items() if tensor is not None}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "QuantizedWeight":
        """Pack plain tensors, on the device of `codes`, which is uint8 `[n, k/2]` with the low nibble first.

        NVFP4 has float8_e4m3fn `scales` `[n, k/16]`, and may have a `global_scale` that multiplies.
        INT4 is `(code - zero_point) * scale`. It has a `group_size` (32, 64, 128, or -1 for a whole row) and float16,
        bfloat16 or float32 `scales` `[n, groups]`. It may have uint8 `zero_points` `[n, groups]`, which are otherwise
        8, and a `permutation` `[k]`: stored column j is column `permutation[j]` of the matrix.
        """
        state = {name: torch.as_tensor(value) for name, value in state.items() if value is not None}
        layout = _layout_of(state)
        device = state["codes"].device
        state = {name: tensor.detach().to(device) for name, tensor in state.items()}
        plain = packing.Plain(state["codes"].view(torch.uint8), state["scales"], state.get("zero_points"))
        if plain.zero_points is not None and plain.zero_points.max() > 15:
            raise ValueError("zero_points must be from 0 to 15")
        permutation, order = _checked_permutation(state.get("permutation"), layout.k)
        data = packing.pack(plain, _factor(state, layout), layout)
        if data.is_cuda:
            torch.cuda.current_stream(device).synchronize()  # overlapped launches read weights without waiting
        return cls(data, layout, permutation, order)

    def __getstate__(self) -> dict[str, Tensor]:
        state = self.state_dict()
        if self.format == "nvfp4":  # torch cannot load float8 from a plain pickle
            state["scales"] = state["scales"].view(torch.uint8)
        return state

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        if state["scales"].dtype == torch.uint8:
            state = state | {"scales": state["scales"].view(torch.float8_e4m3fn)}
        self.__dict__.update(self.from_state_dict(state).__dict__)

    def __repr__(self) -> str:
        variant = ", ".join(f"{name}={value}" for name, value in self._layout.variant.items())
        return f"QuantizedWeight({self._layout.n}x{self._layout.k}, {variant}, device={self.device})"


def checked_group_size(group_size: int) -> int:
    """An INT4 group size as a `Layout` holds it."""
    if group_size not in (32, 64, 128, -1):
        raise ValueError(f"group_size of INT4 must be 32, 64, 128, or -1 for a whole row, not {group_size!r}")
    return max(0, group_size)


def _layout_of(state: dict[str, Tensor]) -> Layout:
    name = "nvfp4" if "scales" in state and state["scales"].dtype == torch.float8_e4m3fn else "int4"
    required, optional = _NAMES[name]
    if missing := required - set(state):
        raise ValueError(f"an {name.upper()} weight needs {', '.join(sorted(missing))}")
    if extra := set(state) - required - optional:
        raise ValueError(f"an {name.upper()} weight has no {', '.join(sorted(extra))}")
    codes, scales, unit = state["codes"], state["scales"], 16 if name == "nvfp4" else 8
    require_dtype("codes", codes, "uint8", *["float4_e2m1fn_x2"] * (name == "nvfp4"))
    if codes.dim() != 2 or not codes.numel() or 2 * codes.shape[1] % unit:
        raise ValueError(f"codes must have shape [n, k/2] with k a multiple of {unit}, not {list(codes.shape)}")
    group_size = 16
    if name == "int4":
        require_dtype("scales", scales, "float16", "bfloat16", "float32")
        group_size = checked_group_size(int(state["group_size"]))
    layout = Layout(name, len(codes), 2 * codes.shape[1], group_size, "zero_points" in state, dtype_name(scales.dtype))
    require_shape("scales", scales, (layout.n, layout.groups), "to match codes")
    if layout.zero_points:
        require_dtype("zero_points", state["zero_points"], "uint8")
        require_shape("zero_points", state["zero_points"], scales.shape, "to match scales")
    return layout


def _factor(state: dict[str, Tensor], layout: Layout) -> Tensor:
    if layout.format == "nvfp4":
        factor = state.get("global_scale", torch.ones(()))
        if factor.numel() != 1:
            raise ValueError(f"global_scale must be one number, not of shape {list(factor.shape)}")
        return factor.float()
    largest = float(state["scales"].abs().nan_to_num(0, 0).max())
    return torch.tensor(2.0 ** min(100, max(-100, 15 - torch.frexp(torch.tensor(largest)).exponent.item())))


def _checked_permutation(permutation: Tensor | None, k: int) -> tuple[Tensor | None, str]:
    if permutation is None:
        return None, ""
    require_dtype("permutation", permutation, "int32", "int64")
    require_shape("permutation", permutation, (k,), "to match codes")
    columns, identity = permutation.cpu().long(), torch.arange(k)
    if not torch.equal(columns.sort().values, identity):
        raise ValueError(f"permutation must hold each of 0 to {k - 1} once")
    if torch.equal(columns, identity):
        return None, ""
    return permutation.to(torch.int32, copy=True), hashlib.sha256(columns.numpy().tobytes()).hexdigest()
