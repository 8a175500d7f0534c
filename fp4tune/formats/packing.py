"""Between matrices' plain tensors and their packed bytes. The decoder templates describe the order of the bits."""

from __future__ import annotations

from fp4tune.checks import require_contiguous, require_dtype
from fp4tune.formats import get_format
from fp4tune.formats.format import State
from fp4tune.formats.layout import CODE_BYTES, K_TILE, STRIP, Layout
from fp4tune.formats.nibbles import pack_nibbles, unpack_nibbles
from fp4tune.integers import ceil_div
from fp4tune.lazy_torch import Tensor, torch

# Column 32 * quarter + 8 * slot + 2 * pair + half of a k-tile lies in that slot of that half of a word. These take
# [strip, row, k-tile, quarter, slot, pair, half] to [slot, strip, k-tile, row, lane, word, half].
_ORDERS = {"mma": (4, 0, 2, 1, 5, 3, 6), "block": (4, 0, 2, 1, 3, 5, 6)}
_CHUNK_ELEMENTS = 1 << 23  # handled at a time, which bounds the memory that packing takes


def require_fit(name: str, data: Tensor, layout: Layout) -> None:
    """Refuse packed bytes that cannot be those of a layout. This reads none of them, so it never waits for a GPU."""
    format = get_format(layout.format)
    format.require_whole_blocks(layout.k)
    if (
        layout.group_size not in format.group_sizes
        or layout.scale_dtype not in format.scale_dtypes
        or (layout.zero_points and not format.has_zero_points)
    ):
        raise ValueError(f"{name} is described as {layout}, but {format.label} has no such variant")
    require_dtype(name, data, "uint8")
    if data.numel() != layout.nbytes:
        raise ValueError(f"{name} has {data.numel()} bytes, but is described as {layout}, which takes {layout.nbytes}")
    require_contiguous(name, data)


def pack(state: State, data: Tensor, layout: Layout, first: int = 0) -> tuple[bool, bool]:
    """Write checked matrices, which have a leading axis, from expert `first` on.

    Return whether any of their scales are wide, and whether they all fit FP8.
    """
    packed, count = get_format(layout.format).pack_scales(state), len(state["codes"])
    codes, scale_tiles, factors, padding = _sections(data, layout, slice(first, first + count))
    # Packing takes five times a chunk's bytes, so a dense matrix goes in quarters. An expert is small beside its stack.
    most = _CHUNK_ELEMENTS if layout.experts else min(_CHUNK_ELEMENTS, max(1 << 16, layout.n * layout.k // 4))
    for strips in _chunks(layout, slice(0, layout.n), most):
        codes[:, strips] = _pack_codes(state["codes"][:, STRIP * strips.start : STRIP * strips.stop], layout)
    tensors = [packed.scales, state["zero_points"]] if layout.zero_points else [packed.scales]
    missing = layout.scale_tiles * layout.tile_groups - layout.groups
    for part, tensor in zip(_scale_parts(scale_tiles, layout), tensors, strict=True):
        plain = tensor.reshape(-1).contiguous().view(torch.uint8).view(count, layout.n, layout.groups, -1)
        part.copy_(torch.nn.functional.pad(plain, (0, 0, 0, missing, 0, -layout.n % STRIP)).view(part.shape))
    factors.copy_(packed.factor.reshape(-1))
    padding.zero_()
    return packed.wide, packed.fits_fp8


def unpack(data: Tensor, layout: Layout, rows: slice, expert: int = 0) -> State:
    """A copy of the rows from `rows.start` to `rows.stop`, with the columns in their stored order."""
    codes, scale_tiles, factor, _ = (section[0] for section in _sections(data, layout, slice(expert, expert + 1)))
    chunks = _chunks(layout, rows)
    wanted = slice(rows.start % STRIP, rows.start % STRIP + rows.stop - rows.start)
    scales, *zero_points = (
        part.flatten(2, 3).flatten(0, 1)[wanted, : layout.groups].reshape(-1).clone()
        for part in _scale_parts(scale_tiles[chunks[0].start : chunks[-1].stop], layout)
    )
    scales = scales.view(getattr(torch, layout.scale_dtype)).view(-1, layout.groups)
    state = {"codes": torch.cat([_unpack_codes(codes[strips], layout) for strips in chunks])[wanted].contiguous()}
    state |= get_format(layout.format).unpack_scales(scales, factor.clone(), layout)
    if zero_points:
        state["zero_points"] = zero_points[0].view(-1, layout.groups)
    return state


def values(data: Tensor, layout: Layout, rows: slice, dtype: torch.dtype, expert: int = 0) -> Tensor:
    """What some rows stand for, with the columns in their stored order."""
    return get_format(layout.format).values(unpack(data, layout, rows, expert), layout, dtype)


def fp8_values(data: Tensor, layout: Layout, rows: slice, expert: int = 0) -> Tensor:
    """The same in float64, as the FP8 kernels round them."""
    factor = _sections(data, layout, slice(expert, expert + 1))[2][0]
    return get_format(layout.format).fp8_values(unpack(data, layout, rows, expert), factor, layout)


def _sections(data: Tensor, layout: Layout, experts: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of some matrices' codes [strip, byte], scale tiles [strip, tile, byte], factors and padding."""
    matrices, edges = data.view(-1, layout.expert_bytes)[experts], (layout.scales_at, layout.factor_at)
    codes, scales, factors, padding = matrices.tensor_split((*edges, layout.factor_at + 4), 1)
    scales = scales.unflatten(1, (layout.strips, layout.scale_tiles, -1))
    return codes.unflatten(1, (layout.strips, -1)), scales, factors.view(torch.float32)[:, 0], padding


def _chunks(layout: Layout, rows: slice, elements: int = _CHUNK_ELEMENTS) -> list[slice]:
    """The strips that hold some rows, a few at a time."""
    first, end, count = rows.start // STRIP, ceil_div(rows.stop, STRIP), max(1, elements // (STRIP * layout.k))
    return [slice(start, min(end, start + count)) for start in range(first, end, count)]


def _scale_parts(tiles: Tensor, layout: Layout) -> list[Tensor]:
    """Views of the scales' and of the zero points' bytes, as [..., strip, row, tile, group, byte]."""
    sizes = [layout.scale_bytes, 1] if layout.zero_points else [layout.scale_bytes]
    parts = tiles.split([STRIP * layout.tile_groups * size for size in sizes], -1)
    return [part.unflatten(-1, (STRIP, layout.tile_groups, -1)).transpose(-4, -3) for part in parts]


def _swizzled(words: Tensor) -> Tensor:
    """In [..., row, lane, word], swap lane t of row g with lane t ^ (g / 2). Doing it twice undoes it.

    This spreads a warp's reads over the banks of shared memory.
    """
    lanes = torch.arange(32, device=words.device)
    return words.flatten(-3, -2).index_select(-2, lanes ^ lanes // 8).view(words.shape)


def _by_quarter(words: Tensor, layout: Layout) -> Tensor:
    """A view of one k-tile [strip, row, lane, word] in the order of a short one: [strip, quarter, row, pair]."""
    return words.movedim(3 if get_format(layout.format).code_order == "mma" else 2, 1)


def _pack_codes(codes: Tensor, layout: Layout) -> Tensor:
    format = get_format(layout.format)
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[2] % (K_TILE // 2), 0, -codes.shape[1] % STRIP))
    slots = unpack_nibbles(codes).reshape(-1, STRIP, layout.k_tiles, 4, 4, 4, 2).permute(_ORDERS[format.code_order])
    halves = torch.zeros(slots.shape[1:], dtype=torch.int16, device=codes.device)
    for slot, (low, top) in zip(slots, format.bit_places, strict=True):
        halves |= (slot & 7).short() << low | (slot >> 3).short() << top
    words = halves.view(torch.int32).squeeze(-1)
    packed = _swizzled(words)
    if layout.tail_quarters:
        packed[:, -1] = _by_quarter(words[:, -1], layout).reshape(-1, STRIP, 4, 4)
    return packed.flatten(1).view(torch.uint8)[:, : layout.strip_bytes].unflatten(0, (len(codes), -1))


def _unpack_codes(packed: Tensor, layout: Layout) -> Tensor:
    format = get_format(layout.format)
    if layout.tail_quarters:
        packed = torch.nn.functional.pad(packed, (0, -layout.strip_bytes % CODE_BYTES))
    stored = packed.view(torch.int32).view(-1, layout.k_tiles, STRIP, 4, 4)
    words = _swizzled(stored)
    if layout.tail_quarters:
        _by_quarter(words[:, -1], layout).copy_(stored[:, -1].view(-1, 4, STRIP, 4))
    halves = words.view(torch.int16).unflatten(-1, (4, 2))
    nibbles = torch.empty((len(halves), STRIP, layout.k_tiles, 4, 4, 4, 2), dtype=torch.uint8, device=packed.device)
    for slot, (low, top) in zip(nibbles.permute(_ORDERS[format.code_order]), format.bit_places, strict=True):
        slot.copy_(halves >> low & 7 | halves >> (top - 3) & 8)
    return pack_nibbles(nibbles).view(-1, layout.k_tiles * K_TILE // 2)[:, : layout.k // 2]
