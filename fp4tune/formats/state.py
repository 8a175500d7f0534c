"""Checking the plain tensors of a weight, and dividing those of a stack among its experts."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp4tune.checks import dtype_name, require_dtype, require_shape
from fp4tune.formats import FORMATS, WeightFormat, get_format
from fp4tune.formats.format import BY_ROW, SHARED_BY_EXPERTS, State
from fp4tune.formats.layout import Layout, dtype_bytes


def as_tensors(given: Mapping[str, Any]) -> State:
    """Numbers and arrays as tensors, whatever torch's default dtype and device are. A None is left out."""

    def tensor(value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach()
        made = torch.as_tensor(value, device="cpu")
        if made.is_floating_point() and not hasattr(value, "dtype"):
            return torch.tensor(value, dtype=torch.float32, device="cpu")
        return made

    state = {name: tensor(value) for name, value in given.items() if value is not None}
    if missing := [name for name in ("codes", "scales") if name not in state]:
        raise ValueError(f"a weight needs {', '.join(missing)}")
    return state


def checked_matrices(state: State, format_name: str | None, device: torch.device) -> tuple[State, Layout]:
    """A stack's tensors on a device, and one matrix's dense layout. Without a name, the tensors tell the format."""
    format = _format_of(state) if format_name is None else get_format(format_name)
    if missing := set(format.required) - set(state):
        raise ValueError(f"an {format.label} weight needs {', '.join(sorted(missing))}")
    if extra := set(state) - {"codes", "scales", *format.required, *format.optional}:
        raise ValueError(f"an {format.label} weight has no {', '.join(sorted(extra))}")
    codes, scales = state["codes"], state["scales"]
    require_dtype("codes", codes, *format.code_dtypes)
    if codes.dim() != 3 or not codes.numel() or 2 * codes.shape[2] % format.k_multiple:
        raise ValueError(
            f"codes must have shape [n, k/2] with k a multiple of {format.k_multiple}, not {list(codes.shape[1:])}"
        )
    for name in set(format.numbers) & set(state):
        if state[name][0].numel() != 1:
            raise ValueError(f"{name} must be one number, not of shape {list(state[name].shape[1:])}")
    if scales.dtype == torch.uint8 and dtype_bytes(format.scale_dtypes[0]) == 1:
        scales = scales.view(getattr(torch, format.scale_dtypes[0]))
    require_dtype("scales", scales, *format.scale_dtypes)
    state = state | {"codes": codes.view(torch.uint8), "scales": scales}
    layout = layout_of(state, format)
    require_shape("scales", scales[0], (layout.n, layout.groups), f"to match codes in {format.label}")
    if layout.zero_points:
        require_dtype("zero_points", state["zero_points"], "uint8")
        require_shape("zero_points", state["zero_points"][0], scales.shape[1:], "to match scales")
        if state["zero_points"].max() > 15:
            raise ValueError("zero_points must be from 0 to 15")
    return {name: tensor.to(device) for name, tensor in state.items()}, layout


def layout_of(state: State, format: WeightFormat | None = None) -> Layout:
    """The dense layout of a matrix, or of each in a stack. Only packing tells its `scale_range`."""
    format, (n, width) = format or _format_of(state), state["codes"].shape[-2:]
    group_size = format.checked_group_size(int(state["group_size"]) if "group_size" in state else None)
    return Layout(format.name, n, 2 * width, group_size, "zero_points" in state, dtype_name(state["scales"].dtype))


def checked_permutation(permutation: Tensor | None, k: int) -> tuple[Tensor | None, str]:
    """An int32 copy, and a digest by which to compare it with others. The identity counts as no permutation."""
    if permutation is None:
        return None, ""
    require_dtype("permutation", permutation, "int32", "int64")
    require_shape("permutation", permutation, (k,), "to match codes")
    columns, identity = permutation.cpu().long(), torch.arange(k, device="cpu")
    if not torch.equal(columns.sort().values, identity):
        raise ValueError(f"permutation must hold each of 0 to {k - 1} once")
    if torch.equal(columns, identity):
        return None, ""
    with torch.inference_mode(False):
        return permutation.to(torch.int32, copy=True), hashlib.sha256(columns.numpy().tobytes()).hexdigest()


def with_numbers_for_each(state: State) -> State:
    """A stack's tensors, all with its number of experts. A single number, such as a global scale, serves them all."""
    experts, numbers = len(state["codes"]), {}
    for name, tensor in state.items():
        if name in BY_ROW:
            if tensor.dim() != 3 or len(tensor) != experts:
                raise ValueError(f"{name} must have shape [{experts}, n, ...] to match codes, not {list(tensor.shape)}")
        elif name not in SHARED_BY_EXPERTS:
            if tensor.numel() not in (1, experts):
                raise ValueError(f"{name} must have shape [{experts}], one for each expert, not {list(tensor.shape)}")
            numbers[name] = tensor.reshape(-1).expand(experts)
    return state | numbers


def cut_experts(stack: State, experts: int | slice | None) -> State:
    """Views of one expert or of some. None makes a stack of one out of a matrix."""
    return {name: tensor if name in SHARED_BY_EXPERTS else tensor[experts] for name, tensor in stack.items()}


def cut_rows(state: State, rows: slice) -> State:
    """Views of some rows of a matrix, or of each matrix of a stack."""
    return {name: tensor[..., rows, :] if name in BY_ROW else tensor for name, tensor in state.items()}


def _format_of(state: State) -> WeightFormat:
    for format in reversed(FORMATS.values()):  # so that a new format need not narrow what the older ones recognize
        if format.recognizes(state):
            return format
    known = "; ".join(f"{' or '.join(each.scale_dtypes)} for {each.label}" for each in FORMATS.values())
    raise TypeError(f"scales must be {known}; not {dtype_name(state['scales'].dtype)}")
