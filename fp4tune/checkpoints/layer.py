"""One layer's tensors in a checkpoint, and what a format's reader makes of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.formats.layout import Layout
from fp4tune.formats.nibbles import pack_nibbles, unpack_nibbles
from fp4tune.formats.swizzle import unswizzle_scales
from fp4tune.integers import ceil_div

FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
# Gives some rows, from a multiple of 8 on, as uint8 with the low nibble first.
Codes = Callable[[slice, torch.device], Tensor]


@dataclass(frozen=True)
class ParsedLayer:
    """A checked layer. Its codes and scales, which are nearly all of its bytes, are read only when called for."""

    layout: Layout
    codes: Codes
    scales: Callable[[], Tensor]
    global_scale: Tensor | None = None
    zero_points: Tensor | None = None
    permutation: Tensor | None = None


class LayerTensors:
    """The tensors under one module's name. It notes which of them a reader has asked for."""

    def __init__(self, checkpoint: Checkpoint, name: str, parts: Iterable[str]) -> None:
        self.checkpoint, self.name, self.parts = checkpoint, name, set(parts)
        self.config, self.used = checkpoint.quantization, set[str]()

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"cannot read {self.name or 'the layer'} of {self.checkpoint.name}: {reason}")

    def key(self, part: str) -> str:
        return f"{self.name}.{part}" if self.name else part

    def dtype(self, part: str) -> str | None:
        return self.checkpoint.headers[self.key(part)].dtype if part in self.parts else None

    def require(self, part: str, dtypes: Iterable[str], *sizes: int | None) -> tuple[int, ...]:
        """The shape of a tensor that must be there, with these sizes. None allows any."""
        if part not in self.parts:
            self.refuse(f"its {part} is missing")
        dtype, shape = self.checkpoint.headers[self.key(part)]
        if dtype not in dtypes:
            self.refuse(f"{part} is {dtype}, not {' or '.join(dtypes)}")
        if len(sizes) == 2 and len(shape) == 3:
            self.refuse(f"{part} has shape {list(shape)}, and quantized stacks of experts are not supported")
        if len(shape) != len(sizes) or 0 in shape or any(a not in (None, b) for a, b in zip(sizes, shape, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in sizes)
            self.refuse(f"the shapes disagree: {part} is {list(shape)}, not [{wanted}]")
        self.used.add(part)
        return shape

    def tensor(self, part: str) -> Tensor:
        return self.checkpoint.tensor(self.key(part))

    def factor(self, part: str) -> Tensor:
        """A global scale, as a 0-d tensor."""
        rank = len(self.checkpoint.headers[self.key(part)].shape) if part in self.parts else 0
        self.require(part, FLOATS, *[1] * rank)
        value = self.tensor(part).float().reshape(()).clone()
        if not 0 < value < torch.inf:
            self.refuse(f"{part} is {float(value)}, not a positive, finite number")
        return value

    def rows_of(self, part: str) -> Codes:
        """For a tensor whose bytes are in the plain order already."""
        return lambda rows, device: self.tensor(part)[rows].to(device).view(torch.uint8)


def nvfp4(
    stored: LayerTensors, codes: str, scales: str, factor: Callable[[], Tensor | None], *, swizzled: bool = False
) -> ParsedLayer:
    n, width = stored.require(codes, ["U8"], None, None)
    if width % 8:
        stored.refuse(f"k is {2 * width}, and NVFP4 needs a multiple of 16")
    blocks, layout = width // 8, Layout("nvfp4", n, 2 * width, 16, False, "float8_e4m3fn")
    stored.require(
        scales, ["F8_E4M3"], *((32 * ceil_div(n, 128), 16 * ceil_div(blocks, 4)) if swizzled else (n, blocks))
    )

    def read_scales() -> Tensor:
        return unswizzle_scales(stored.tensor(scales), n, blocks) if swizzled else stored.tensor(scales)

    return ParsedLayer(layout, stored.rows_of(codes), read_scales, factor())


def int4(
    stored: LayerTensors,
    shape: tuple[int, int],
    group_size: object,
    codes: Codes,
    scales: Callable[[], Tensor],
    scale_dtype: str | None,
    zero_points: Tensor | None,
    groups_of_columns: Tensor | None,
) -> ParsedLayer:
    """Scales and zero points are `[n, groups]`. Larger groups than the kernels take become several equal ones."""
    n, k = shape
    size = k if group_size == -1 else group_size
    assert isinstance(size, int)
    if k % 8:
        stored.refuse(f"k is {k}, and INT4 needs a multiple of 8")
    unit = 0 if size >= k and size not in (32, 64, 128) else next((u for u in (128, 64, 32) if size % u == 0), None)
    if unit is None:
        stored.refuse(f"its groups have {size} weights, and only multiples of 32 and whole rows are supported")
    if zero_points is not None and bool((zero_points == 8).all()):
        zero_points = None
    layout = Layout("int4", n, k, unit, zero_points is not None, FLOATS[str(scale_dtype)])

    def spread(values: Tensor) -> Tensor:
        return values.repeat_interleave(size // unit, 1)[:, : layout.groups] if 0 < unit < size else values

    permutation = None if groups_of_columns is None else _permutation(stored, groups_of_columns, size)

    def sorted_codes(rows: slice, device: torch.device) -> Tensor:
        packed = codes(rows, device)
        return packed if permutation is None else pack_nibbles(unpack_nibbles(packed)[:, permutation.to(device)])

    zeros = None if zero_points is None else spread(zero_points)
    return ParsedLayer(layout, sorted_codes, lambda: spread(scales()), None, zeros, permutation)


def group_count(stored: LayerTensors, k: int, group_size: object) -> int:
    if type(group_size) is not int or (group_size < 1 and group_size != -1):
        stored.refuse(f"group_size in its config is {group_size!r}, not a positive number or -1")
    return 1 if group_size == -1 else ceil_div(k, group_size)


def _permutation(stored: LayerTensors, groups: Tensor, size: int) -> Tensor | None:
    """The order of the columns that puts each group together, unless they have it."""
    ordered, permutation = groups.long().sort(stable=True)
    if not torch.equal(ordered, torch.arange(len(groups)) // size):
        stored.refuse(f"its g_idx does not divide the columns into groups of {size}")
    return None if torch.equal(ordered, groups.long()) else permutation
