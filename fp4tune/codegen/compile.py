"""CUDA source to a cubin, with NVRTC. It needs no GPU, no driver and no headers, and releases the GIL."""

from functools import cache
from typing import Any

from fp4tune.codegen.target import TABLE, capability_of
from fp4tune.errors import CompileError, Fp4tuneError

FLAGS = ("-std=c++17",)


@cache
def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    try:
        nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise Fp4tuneError(
            "NVRTC, the CUDA compiler library, was not found: install a CUDA build of torch, "
            "or fp4tune's extra cu13 (cu12 for a CUDA 12 driver)"
        ) from error
    return nvrtc


@cache
def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def compiler_version() -> str:
    return "nvrtc {}.{}".format(*nvrtc_version())


@cache
def supported_capabilities() -> tuple[int, ...]:
    """The compute capabilities that this NVRTC compiles for, such as 90."""
    return tuple(_nvrtc().nvrtcGetSupportedArchs()[1])


def _compiled_as(arch: str) -> str:
    """What to ask NVRTC for. A card that is newer than NVRTC runs the plain cubins of its own major version."""
    if not arch.startswith("sm_") or (capability := capability_of(arch)) in supported_capabilities():
        return arch
    if older := [each for each in supported_capabilities() if each // 10 == capability // 10 and each < capability]:
        return f"sm_{max(older)}"
    raise CompileError(f"{compiler_version()} cannot compile for {arch}: {_upgrade(arch)}")


def _upgrade(arch: str) -> str:
    release = "CUDA {}.{} or later".format(*TABLE[arch].cuda) if arch in TABLE else "a newer CUDA"
    return f"install torch, or NVRTC, for {release}"


def compile_source(source: str, arch: str) -> bytes:
    """A cubin for an `sm_` architecture, or PTX for a `compute_` one."""
    nvrtc, compiled_as = _nvrtc(), _compiled_as(arch)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(what: str) -> bytes:
        # Not bytes: NVRTC would write an empty log into the one-byte object that Python shares.
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        options = [option.encode() for option in (f"-arch={compiled_as}", *FLAGS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            note = "" if compiled_as == arch else f" (it knows only {compiled_as}: {_upgrade(arch)})"
            raise CompileError(f"{compiler_version()} could not compile for {arch}{note}: {log or status}")
        return fetch("CUBIN" if arch.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
