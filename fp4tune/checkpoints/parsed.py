"""What a reader declares and makes of a layer's headers, and the 4-bit float formats that several readers share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fp4tune.checkpoints.settings import Keys
from fp4tune.checkpoints.storage import Storage
from fp4tune.checkpoints.tensors import E8M0, Codes, LayerTensors, as_bytes
from fp4tune.formats import get_format
from fp4tune.formats.layout import Layout
from fp4tune.formats.swizzle import unswizzle_scales
from fp4tune.integers import ceil_div

AMBIGUOUS = "its tensors alone are ambiguous. Put its config.json beside it, or pass read_weights its config"


@dataclass(frozen=True)
class Contents:
    """A 4-bit matrix whose small tensors have been read. Codes and scales, nearly all of its bytes, have not."""

    layout: Layout
    codes: Codes
    scales: Callable[[], Tensor]
    global_scale: Tensor | None = None
    zero_points: Tensor | None = None
    permutation: Tensor | None = None


@dataclass(frozen=True)
class ParsedLayer:
    """A matrix that the kernels take. Reading it may yet show that its zero points are all 8, and drop them."""

    layout: Layout
    read: Callable[[], Contents]
    doubtful_scales: Callable[[], Tensor] | None = None  # taken for plain, though the file may have swizzled them


@dataclass(frozen=True)
class ParsedExpanded:
    """A quantized matrix that no kernel takes, but whose values can be computed."""

    format: str
    shape: tuple[int, int]
    reason: str  # why it cannot stay packed
    read: Callable[[], Callable[[slice, torch.device], Tensor]]  # its result gives some rows, in float32


Parsed = ParsedLayer | ParsedExpanded


@dataclass(frozen=True)
class CheckpointReader:
    """One library's way of storing a layer."""

    methods: tuple[str, ...]  # the values of quant_method that it serves; none for any
    codes: tuple[str, ...]  # the last parts of the names of the tensors that hold its codes
    settings: Keys  # every key of its config, beside the common ones
    parse: Callable[[LayerTensors], Parsed]  # looks at headers and settings, and reads no tensor
    without_config: tuple[str, ...] = ()  # those of `codes` that it also reads where there is no quant_method
    storage: Mapping[str, Storage] = field(default_factory=dict)  # by format, or by `Scheme.stored_as`
    compute: Callable[[LayerTensors], str] = lambda _: "exact"  # what `compute_for` makes of a layer's calibration


def compute_for(bits: int | None) -> str:
    """The arithmetic that is precise enough for a layer that is calibrated for activations of so many bits."""
    return "fp8" if bits and bits <= 8 else "exact"


def _block_scales(
    stored: LayerTensors, part: str, dtypes: tuple[str, ...], layout: Layout, swizzled: bool
) -> Callable[[], Tensor]:
    n, blocks = layout.n, layout.groups
    tiles_down, tiles_across = ceil_div(n, 128), ceil_div(blocks, 4)
    # torchao shapes swizzled scales as tiles of 32 by 16, and ModelOpt as the padded matrix. The bytes are the same.
    padded, tiled = (128 * tiles_down, 4 * tiles_across), (32 * tiles_down, 16 * tiles_across)
    stored.require(
        part, dtypes, *((n, blocks) if not swizzled else padded if stored.header(part).shape == padded else tiled)
    )
    return lambda: stored.finite(part, unswizzle_scales(stored.tensor(part), n, blocks) if swizzled else None)


def _codes(stored: LayerTensors, part: str, high_first: bool) -> Codes:
    as_stored = stored.rows_of(part)

    def swapped(rows: slice, device: torch.device) -> Tensor:
        codes = as_stored(rows, device)
        return (codes << 4) | (codes >> 4)

    return swapped if high_first else as_stored


def _fp4_layout(stored: LayerTensors, format: str, n: int, k: int) -> Layout:
    (block,), (scale_dtype,) = get_format(format).group_sizes, get_format(format).scale_dtypes
    if k % block:
        stored.refuse(f"k is {k}, and {format.upper()} needs a multiple of {block}")
    return Layout(format, n, k, block, False, scale_dtype)


def nvfp4(
    stored: LayerTensors,
    codes: str,
    scales: str,
    factor: Callable[[], Tensor | None],
    *,
    swizzled: bool = False,
    high_first: bool = False,
) -> ParsedLayer:
    """Codes `[n, k/2]` and E4M3 scales `[n, k/16]`."""
    n, width = stored.require(codes, ["U8"], None, None)
    layout = _fp4_layout(stored, "nvfp4", n, 2 * width)
    read_scales = _block_scales(stored, scales, ("F8_E4M3",), layout, swizzled)
    return ParsedLayer(layout, lambda: Contents(layout, _codes(stored, codes, high_first), read_scales, factor()))


def transposed_nvfp4(stored: LayerTensors, codes: str, scales: str, factor: Callable[[], Tensor]) -> ParsedLayer:
    """Codes `[k/2, n]` and E4M3 scales `[k/16, n]`."""
    width, n = stored.require(codes, ["U8"], None, None)
    layout = _fp4_layout(stored, "nvfp4", n, 2 * width)
    stored.require(scales, ["F8_E4M3"], layout.groups, n)

    def read_codes(rows: slice, device: torch.device) -> Tensor:
        return as_bytes(stored.tensor(codes)[:, rows].to(device).T)

    return ParsedLayer(layout, lambda: Contents(layout, read_codes, lambda: stored.finite(scales).T, factor()))


def mxfp4(
    stored: LayerTensors,
    codes: str,
    scales: str,
    *,
    swizzled: bool = False,
    high_first: bool = False,
    blocked: bool = False,
    signed: bool = False,
) -> ParsedLayer:
    """Codes `[n, k/2]`, or `[n, k/32, 16]` if `blocked`, and E8M0 scales `[n, k/32]`. `signed` bytes are int8."""
    n, width, *_ = stored.require(codes, ["I8" if signed else "U8"], None, None, *[16] * blocked)
    layout = _fp4_layout(stored, "mxfp4", n, (32 if blocked else 2) * width)
    read_scales = _block_scales(stored, scales, E8M0, layout, swizzled)
    return ParsedLayer(layout, lambda: Contents(layout, _codes(stored, codes, high_first), read_scales))
