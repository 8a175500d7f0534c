"""Telling when two cubins would run alike.

Their bytes do not tell: NVRTC keeps each `constexpr` as a global variable, so a knob that changes no instruction
still changes the file.
"""

import hashlib
import struct

_SECTION = struct.Struct("<I20xQQ24x")  # the name, offset and size in an ELF64 section header


def fingerprint(cubin: bytes, launches: str) -> str:
    """A hash of the instructions, the static shared memory and how they are launched."""
    digest = hashlib.sha256(launches.encode())
    for name, offset, size in _sections(cubin):
        if name.startswith((b".text.", b".nv.constant2", b".nv.constant3")):  # code, and constants that it reads
            digest.update(name + cubin[offset : offset + size])
        elif name.startswith(b".nv.shared."):
            digest.update(b"%s %d" % (name, size))
    return digest.hexdigest()[:16]


def instruction_count(cubin: bytes) -> int:
    """Padding included. Since Volta, every instruction takes 16 bytes."""
    return sum(size for name, _, size in _sections(cubin) if name.startswith(b".text.")) // 16


def _sections(cubin: bytes) -> list[tuple[bytes, int, int]]:
    table, count, names_index = struct.unpack_from("<Q12xHH", cubin, 40)
    headers = [_SECTION.unpack_from(cubin, table + i * _SECTION.size) for i in range(count)]
    names = headers[names_index][1]
    return [(cubin[names + at : cubin.index(0, names + at)], offset, size) for at, offset, size in headers]
