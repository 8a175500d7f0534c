"""Between a weight's plain tensors and its packed buffer. templates/formats describes the order of the bits."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4tune.formats.layout import CODE_BYTES, K_TILE, SCALE_SIZES, STRIP, Layout
from fp4tune.formats.nibbles import nvfp4_values, pack_nibbles, unpack_nibbles
from fp4tune.integers import ceil_div

# Where each of a 16-bit half's four codes has its three low bits, and its top bit.
_BIT_PLACES = {"int4": ((0, 3), (4, 7), (8, 11), (12, 15)), "nvfp4": ((9, 15), (6, 14), (3, 12), (0, 13))}
# Takes [strip, row, step, k / 32, slot, k / 2, half] to [strip, step, row, lane, word, half] for each slot.
_ORDERS = {"int4": (4, 0, 2, 1, 5, 3, 6), "nvfp4": (4, 0, 2, 1, 3, 5, 6)}
_CHUNK_ELEMENTS = 1 << 23  # handled at a time, which bounds the memory that packing takes


class Plain(NamedTuple):
    codes: Tensor  # uint8 [n, k / 2], low nibble first
    scales: Tensor  # [n, groups]
    zero_points: Tensor | None  # uint8 [n, groups]


def _sections(data: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    codes = data[: layout.records_at].view(layout.strips, layout.k_tiles, CODE_BYTES)
    return codes, data[layout.records_at : layout.factor_at].view(
        layout.strips, layout.records, layout.scale_tile_bytes
    )


def factor_of(data: Tensor, layout: Layout) -> Tensor:
    """NVFP4's global scale. For INT4, the power of two that brings the largest scale near the top of fp16's range."""
    return data[layout.factor_at :].view(torch.float32)


def _swizzled(vectors: Tensor) -> Tensor:
    """Swap the four 16-byte vectors of row g by g / 2. Doing it twice undoes it."""
    lanes = torch.arange(32, device=vectors.device)
    wide = vectors.contiguous().view(torch.int64).unflatten(-1, (32, 2))
    return wide[..., lanes ^ lanes // 8, :].flatten(-2).view(torch.uint8)


def _chunks(layout: Layout, rows: slice) -> list[slice]:
    """The strips that hold some rows, a few at a time."""
    first, end, count = rows.start // STRIP, ceil_div(rows.stop, STRIP), max(1, _CHUNK_ELEMENTS // (STRIP * layout.k))
    return [slice(start, min(end, start + count)) for start in range(first, end, count)]


def _pack_codes(codes: Tensor, layout: Layout) -> Tensor:
    codes = pad(codes, (0, -codes.shape[1] % (K_TILE // 2), 0, -len(codes) % STRIP))
    slots = unpack_nibbles(codes).view(-1, STRIP, layout.k_tiles, 4, 4, 4, 2).permute(_ORDERS[layout.format])
    halves = torch.zeros(slots.shape[1:], dtype=torch.int16, device=codes.device)
    for slot, (low, top) in zip(slots, _BIT_PLACES[layout.format], strict=True):
        halves |= (slot & 7).short() << low | (slot >> 3).short() << top
    return _swizzled(halves.flatten(2).view(torch.uint8))


def _unpack_codes(packed: Tensor, layout: Layout) -> Tensor:
    halves = _swizzled(packed).view(torch.int16).view(-1, layout.k_tiles, STRIP, 4, 4, 2)
    nibbles = torch.empty((len(halves), STRIP, layout.k_tiles, 4, 4, 4, 2), dtype=torch.uint8, device=packed.device)
    for slot, (low, top) in zip(nibbles.permute(_ORDERS[layout.format]), _BIT_PLACES[layout.format], strict=True):
        slot.copy_(halves >> low & 7 | halves >> (top - 3) & 8)
    return pack_nibbles(nibbles).view(-1, layout.k_tiles * K_TILE // 2)[:, : layout.k // 2]


def _record_parts(records: Tensor, layout: Layout) -> list[Tensor]:
    """Views of the scales' and of the zero points' bytes, as [strip, row, record, group, byte]."""
    sizes = [SCALE_SIZES[layout.scale_dtype], *[1] * layout.zero_points]
    parts = records.split([STRIP * layout.record_groups * size for size in sizes], -1)
    return [part.unflatten(-1, (STRIP, layout.record_groups, -1)).transpose(1, 2) for part in parts]


def pack(plain: Plain, factor: Tensor, layout: Layout) -> Tensor:
    data = torch.empty(layout.nbytes, dtype=torch.uint8, device=plain.codes.device)
    codes, records = _sections(data, layout)
    for strips in _chunks(layout, slice(0, layout.n)):
        codes[strips] = _pack_codes(plain.codes[STRIP * strips.start : STRIP * strips.stop], layout)
    present = (tensor for tensor in plain[1:] if tensor is not None)
    for part, tensor in zip(_record_parts(records, layout), present, strict=True):
        values = tensor.reshape(-1).contiguous().view(torch.uint8).view(layout.n, layout.groups, -1)
        missing = layout.records * layout.record_groups - layout.groups
        part.copy_(pad(values, (0, 0, 0, missing, 0, -layout.n % STRIP)).view(part.shape))
    factor_of(data, layout).copy_(factor.reshape(1))
    return data


def unpack(data: Tensor, layout: Layout, rows: slice) -> Plain:
    """The rows from `rows.start` to `rows.stop`."""
    codes, records = _sections(data, layout)
    chunks = _chunks(layout, rows)
    wanted = slice(rows.start % STRIP, rows.start % STRIP + rows.stop - rows.start)
    scales, *zero_points = (
        part.flatten(2, 3).flatten(0, 1)[wanted, : layout.groups].reshape(-1).clone()
        for part in _record_parts(records[chunks[0].start : chunks[-1].stop], layout)
    )
    return Plain(
        torch.cat([_unpack_codes(codes[strips], layout) for strips in chunks])[wanted].contiguous(),
        scales.view(getattr(torch, layout.scale_dtype)).view(-1, layout.groups),
        zero_points[0].view(-1, layout.groups) if zero_points else None,
    )


def values(data: Tensor, layout: Layout, rows: slice, dtype: torch.dtype = torch.float64) -> Tensor:
    """What some rows stand for, with the columns in their stored order."""
    codes, scales, zero_points = unpack(data, layout, rows)
    if layout.format == "nvfp4":
        return nvfp4_values(codes, scales.to(dtype) * factor_of(data, layout).to(dtype), dtype)

    def spread(per_group: Tensor) -> Tensor:
        return per_group.repeat_interleave(layout.group_size or layout.k, 1)[:, : layout.k]

    levels = unpack_nibbles(codes).to(dtype).sub_(8 if zero_points is None else spread(zero_points))
    return levels.mul_(spread(scales))
