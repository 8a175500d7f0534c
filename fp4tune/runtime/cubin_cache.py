"""Cubins on disk, by source, flags, architecture and compiler. A cache that cannot be used costs only time."""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from fp4tune.codegen import compile as compiler
from fp4tune.files import replace_file

_CHECKSUM_BYTES = 32


def cache_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("FP4TUNE_CACHE") or platformdirs.user_cache_dir("fp4tune")))


def cubin_path(source: str, arch: str, extras: compiler.Extras | None = None) -> Path:
    key = "\0".join((source, arch, compiler.compiler_version(), *compiler.FLAGS, *map(repr, extras or ())))
    return cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"


def read_entry(path: Path) -> bytes | None:
    """The content of a file of the cache, if it is there and its checksum is right."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if hashlib.sha256(content).digest() == checksum:
            return content
    return None


def write_entry(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content + hashlib.sha256(content).digest())


def cached_cubin(source: str, arch: str, extras: compiler.Extras | None = None) -> bytes | None:
    return read_entry(cubin_path(source, arch, extras))


def cubin_for(source: str, arch: str, extras: compiler.Extras | None = None) -> bytes:
    """The compiled source, from the cache if it is there."""
    if not (cubin := cached_cubin(source, arch, extras)):
        write_entry(cubin_path(source, arch, extras), cubin := compiler.compile_source(source, arch, extras))
    return cubin
