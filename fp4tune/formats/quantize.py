"""Rounding float tensors to 4 bits: to nearest, with no calibration."""

from torch import Tensor

from fp4tune.formats import get_format
from fp4tune.formats.layout import Layout
from fp4tune.formats.nvfp4 import Nvfp4, round_to_nvfp4
from fp4tune.formats.rounding import largest_magnitude
from fp4tune.formats.weight import QuantizedWeight


def quantize(
    tensor: Tensor, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> QuantizedWeight:
    """An `[n, k]` weight, or an `[experts, n, k]` stack of them, as "nvfp4", "int4" or "mxfp4", on the same device.

    INT4 takes a `group_size` of 32, 64, 128 (the default) or -1 for a whole row, and may have `zero_points`.
    """
    tensor = _checked(tensor)
    if tensor.dim() not in (2, 3):
        raise ValueError(f"a weight must have shape [n, k] or [experts, n, k], not {list(tensor.shape)}")
    chosen, (n, k) = get_format(format), tensor.shape[-2:]
    if len(chosen.group_sizes) == 1 and group_size not in (None, *chosen.group_sizes):
        raise ValueError(f"{chosen.label} has blocks of {chosen.group_sizes[0]}: leave out group_size")
    if zero_points and not chosen.has_zero_points:
        raise ValueError(f"{chosen.label} has no zero points: leave out zero_points")
    chosen.require_whole_blocks(k)
    layout = Layout(
        format, n, k, chosen.checked_group_size(group_size), bool(zero_points), chosen.scale_dtype_for(tensor)
    )
    if tensor.dim() == 2:
        return QuantizedWeight._from_state(chosen.quantize(tensor, layout), format)
    return QuantizedWeight._from_experts((chosen.quantize(each, layout) for each in tensor), len(tensor), format)


def quantize_nvfp4(tensor: Tensor, global_scale: float | Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Plain NVFP4 `(codes, scales, global_scale)` of `[..., k]`, for `nvfp4_gemv` and `nvfp4_dual_gemm`.

    Codes are uint8 `[..., k/2]` and scales float8_e4m3fn `[..., k/16]`. The global scale, a 0-d float32 tensor,
    multiplies. Unless it is given it is the largest magnitude over 6 * 448; values beyond a given one saturate.
    """
    tensor = _checked(tensor)
    Nvfp4().require_whole_blocks(tensor.shape[-1])
    state = round_to_nvfp4(tensor, global_scale)
    return state["codes"], state["scales"], state["global_scale"]


def _checked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.element_size() < 2:
        raise TypeError(
            f"only a float tensor of 16 bits or more can be quantized, not {getattr(tensor, 'dtype', type(tensor))}"
        )
    if not tensor.dim() or not tensor.numel():
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no rows to quantize")
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values to quantize")
    largest_magnitude(tensor.detach())  # which refuses NaN and infinity
    return tensor.detach()
