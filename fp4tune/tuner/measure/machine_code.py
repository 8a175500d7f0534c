"""Telling when two cubins would run alike.

Their bytes do not tell: NVRTC keeps each `constexpr` as a global variable, so a knob that changes no instruction
still changes the file.
"""

import hashlib

from fp4tune.runtime.elf import sections


def fingerprint(cubin: bytes, launches: str) -> str:
    """A hash of the instructions, the static shared memory and how they are launched."""
    digest = hashlib.sha256(launches.encode())
    for name, offset, size in sections(cubin):
        if name.startswith((b".text.", b".nv.constant2", b".nv.constant3")):  # code, and constants that it reads
            digest.update(name + cubin[offset : offset + size])
        elif name.startswith(b".nv.shared."):
            digest.update(b"%s %d" % (name, size))
    return digest.hexdigest()[:16]


def instruction_count(cubin: bytes) -> int:
    """Padding included. Since Volta, every instruction takes 16 bytes."""
    return sum(size for name, _, size in sections(cubin) if name.startswith(b".text.")) // 16
