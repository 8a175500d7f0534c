"""The sections and symbols of a cubin, which is an ELF64 file."""

import struct

_SECTION = struct.Struct("<I20xQQ24x")  # the name, offset and size in a section header
_SYMBOL = struct.Struct("<I20x")  # the name in a symbol


def sections(cubin: bytes) -> list[tuple[bytes, int, int]]:
    """Each section's name, offset and size."""
    table, count, names_index = struct.unpack_from("<Q12xHH", cubin, 40)
    headers = [_SECTION.unpack_from(cubin, table + i * _SECTION.size) for i in range(count)]
    return [(_string(cubin, headers[names_index][1] + at), offset, size) for at, offset, size in headers]


def content(cubin: bytes, section: bytes) -> bytes:
    return next((cubin[offset : offset + size] for name, offset, size in sections(cubin) if name == section), b"")


def symbols(cubin: bytes) -> list[bytes]:
    names = content(cubin, b".strtab")
    return [_string(names, at) for (at,) in _SYMBOL.iter_unpack(content(cubin, b".symtab"))]


def _string(data: bytes, start: int) -> bytes:
    return data[start : data.index(0, start)]
