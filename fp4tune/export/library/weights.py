"""A model's packed weights as one file, which the library maps.

    header   32 bytes, little-endian: MAGIC; VERSION and the bytes of the index, as uint32; the bytes of the whole file
             and the checksum of the data, as uint64
    index    a line of UTF-8 for each tensor, which names its layer, its operand and its layout
    data     the tensors, each at a multiple of ALIGNMENT bytes, with zeros between them

The library has the index as a constant, and takes any file with the same one. So a file outlives retuning, and a
library takes the weights of any checkpoint with the same layers. The layout of a weight that FP8 kernels may read
ends in "fp8", so that they never get one whose scales they cannot hold.
"""

import json
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp4tune.checks import dtype_name
from fp4tune.export.library.manifest import Call
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integers import round_up

NAME = "weights.bin"
MAGIC = "FP4TUNEW"
VERSION = 1  # of this file, and so of the packed layouts in it
ALIGNMENT = 256
_HEADER = struct.Struct("<8sIIQQ")
_WORDS_AT_ONCE = 1 << 20


class StoredTensor(NamedTuple):
    line: str  # of the index
    call: int
    operand: str
    offset: int  # from the start of the data
    content: memoryview


def stored_tensors(calls: Sequence[Call]) -> list[StoredTensor]:
    tensors, offset = [], 0
    for number, call in enumerate(calls):
        for operand, value in call.operands.items():
            if isinstance(value, QuantizedWeight):
                shape, kind, data = value.shape, " ".join(value._layout.variant.values()), value._data
                kind += " fp8" * (call.problem.compute == "fp8")
            else:
                shape, kind, data = value.shape, dtype_name(value.dtype), value.contiguous().view(-1).view(torch.uint8)
            line = f"{json.dumps('+'.join(call.layers))} {operand} {'x'.join(map(str, shape))} {kind}"
            tensors.append(StoredTensor(line, number, operand, offset, data.numpy().data))
            offset += round_up(data.numel(), ALIGNMENT)
    return tensors


def _index(tensors: Sequence[StoredTensor]) -> bytes:
    return "".join(f"{each.line}\n" for each in tensors).encode()


def extent(tensors: Sequence[StoredTensor]) -> tuple[int, int]:
    """Where the data start in the file, and their bytes."""
    start = round_up(_HEADER.size + len(_index(tensors)), ALIGNMENT)
    return start, tensors[-1].offset + round_up(len(tensors[-1].content), ALIGNMENT)


def file_parts(tensors: Sequence[StoredTensor]) -> list[bytes | memoryview]:
    """The file in pieces, which share the tensors' memory."""
    index, (start, size) = _index(tensors), extent(tensors)
    checksum = sum(_checksum(each.content, each.offset) for each in tensors) % 2**64
    head = _HEADER.pack(MAGIC.encode(), VERSION, len(index), start + size, checksum) + index
    parts: list[bytes | memoryview] = [head.ljust(start, b"\0")]
    for each in tensors:
        parts += [each.content, bytes(-len(each.content) % ALIGNMENT)]
    return parts


def _checksum(content: memoryview, offset: int) -> int:
    """The sum of the data's 32-bit words, each times twice its place plus one. Both sides do it at memory speed."""
    total = 0
    for first in range(0, len(content), 4 * _WORDS_AT_ONCE):
        chunk = bytes(content[first : first + 4 * _WORDS_AT_ONCE])
        words = np.frombuffer(chunk + bytes(-len(chunk) % 4), "<u4").astype(np.uint64)
        places = np.arange(len(words), dtype=np.uint64) + np.uint64((offset + first) // 4)
        total += int(words @ (2 * places + 1))
    return total
