"""Rounding float tensors to 4 bits: to nearest, with no calibration."""

import torch
from torch import Tensor

from fp4tune.formats.layout import require_whole_blocks
from fp4tune.formats.nibbles import E2M1, pack_nibbles
from fp4tune.formats.weight import QuantizedWeight, checked_group_size

_CHUNK_ELEMENTS = 1 << 23  # rounded at a time, which bounds the memory that it takes


def quantize(
    tensor: Tensor, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> QuantizedWeight:
    """An `[n, k]` weight as "nvfp4" or "int4", on the same device.

    INT4 takes a `group_size` of 32, 64, 128 (the default) or -1 for a whole row, and may have `zero_points`.
    """
    largest = _largest(tensor)
    if tensor.dim() != 2:
        raise ValueError(f"a weight must have shape [n, k], not {list(tensor.shape)}")
    if format == "nvfp4":
        if group_size not in (None, 16) or zero_points:
            raise ValueError("NVFP4 has blocks of 16 and no zero points: leave out group_size and zero_points")
        codes, scales, global_scale = quantize_nvfp4(tensor)
        return QuantizedWeight.from_state_dict({"codes": codes, "scales": scales, "global_scale": global_scale})
    if format != "int4":
        raise ValueError(f"unknown format {format!r}: choose from nvfp4, int4")
    k, group_size = tensor.shape[1], 128 if group_size is None else group_size
    if k % 8:
        raise ValueError(f"k must be a multiple of 8 for INT4, not {k}")
    # fp16 scales are the more precise, where they have the range.
    dtype = torch.float16 if tensor.dtype != torch.bfloat16 and 2**-6 < largest < 2**16 else torch.bfloat16
    parts = [_round_int4(rows, checked_group_size(group_size) or k, zero_points, dtype) for rows in _chunks(tensor)]
    codes, scales, zeros = (torch.cat(each) for each in zip(*parts, strict=True))
    state = {"codes": codes, "scales": scales, "group_size": group_size, "zero_points": zeros if zero_points else None}
    return QuantizedWeight.from_state_dict(state)


def quantize_nvfp4(tensor: Tensor, global_scale: float | Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Plain NVFP4 `(codes, scales, global_scale)` of `[..., k]`, for `nvfp4_gemv` and `nvfp4_dual_gemm`.

    Codes are uint8 `[..., k/2]` and scales float8_e4m3fn `[..., k/16]`. The global scale, a 0-d float32 tensor,
    multiplies. Unless it is given it is the largest magnitude over 6 * 448; values beyond a given one saturate.
    """
    largest = _largest(tensor)
    require_whole_blocks(tensor.shape[-1])
    if global_scale is None:
        global_scale = max(largest / (6 * 448), 2.0**-117) if largest else 1.0  # times any scale, still a normal float
    factor = torch.as_tensor(global_scale, dtype=torch.float32, device=tensor.device).detach()
    if factor.numel() != 1 or not 0 < float(factor) < float("inf"):
        raise ValueError(f"global_scale must be one positive, finite number, not {global_scale}")
    factor = factor.reshape(())
    parts = [_round_nvfp4(rows, factor) for rows in _chunks(tensor)]
    codes, scales = (torch.cat(each).view(*tensor.shape[:-1], -1) for each in zip(*parts, strict=True))
    return codes, scales.view(torch.float8_e4m3fn), factor


def _largest(tensor: Tensor) -> float:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.element_size() < 2:
        raise TypeError(
            f"only a float tensor of 16 bits or more can be quantized, not {getattr(tensor, 'dtype', type(tensor))}"
        )
    if not tensor.dim() or not tensor.numel():
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no rows to quantize")
    largest = float(torch.stack(tensor.detach().aminmax()).float().abs().max())
    if not largest < float("inf"):
        raise ValueError("the tensor holds NaN or infinity, which 4 bits cannot")
    return largest


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    k = tensor.shape[-1]
    return tensor.detach().reshape(-1, k).split(max(1, _CHUNK_ELEMENTS // k))


def _round_nvfp4(rows: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    blocks = rows.float().unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(-1) / (6 * global_scale)).clamp(2.0**-9, 448).to(torch.float8_e4m3fn)
    magnitudes = blocks.abs() / (scales.float() * global_scale).unsqueeze(-1)
    codes = (blocks < 0).to(torch.uint8) << 3
    for code in range(1, 8):
        midpoint = (E2M1[code - 1] + E2M1[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint  # ties go to the even code
    return pack_nibbles(codes.flatten(1)), scales.view(torch.uint8)


def _round_int4(rows: Tensor, group: int, zero_points: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    k = rows.shape[1]
    groups = torch.nn.functional.pad(rows.float(), (0, -k % group)).unflatten(1, (-1, group))
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scales = (high / 15 - low / 15 if zero_points else torch.maximum(high, -low) / 7.5).to(dtype)
    step = scales.float().masked_fill(scales == 0, 1)
    zeros = (-low / step).round().clamp(0, 15) if zero_points else torch.full_like(step, 8)
    codes = ((groups / step).round() + zeros).clamp(0, 15).to(torch.uint8)
    return pack_nibbles(codes.flatten(1)[:, :k]), scales[..., 0], zeros[..., 0].to(torch.uint8)
