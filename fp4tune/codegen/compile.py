"""CUDA source to a cubin, with NVRTC. It needs no GPU, no driver and no headers, and releases the GIL."""

from functools import cache
from typing import Any, NamedTuple

from fp4tune.codegen.nvcc import compile_with_nvcc
from fp4tune.codegen.target import TABLE, capability_of
from fp4tune.errors import CompileError, Fp4tuneError

FLAGS = ("-std=c++17",)
_QUICK = ("-minimal",)  # templates use no textures and no device runtime, so NVRTC need not declare those
_ENTRIES = b"\0fp4tune entries\n"  # follows the ELF file in a cubin that has entry names


class Extras(NamedTuple):
    """What a user's kernel needs, and a template does not."""

    options: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()  # each with its text
    entries: tuple[str, ...] = ()  # C++ expressions for its kernels, such as `gemv<4>`
    nvcc: str = ""  # its version, if it is to compile in the place of NVRTC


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


def entry_names(cubin: bytes) -> list[str]:
    """The mangled name of each of the entries that a cubin was compiled with."""
    _, found, names = cubin.rpartition(_ENTRIES)
    return names.decode().split() if found else []


def _with_entries(code: bytes, names: list[str], arch: str) -> bytes:
    return code + _ENTRIES + "\n".join(names).encode() if names and arch.startswith("sm_") else code


def compile_source(source: str, arch: str, extras: Extras | None = None) -> bytes:
    """A cubin for an `sm_` architecture, or PTX for a `compute_` one."""
    more, headers, entries, nvcc = extras or Extras()
    if nvcc:
        return _with_entries(*compile_with_nvcc(source, arch, more, entries), arch)
    nvrtc, compiled_as = _nvrtc(), _compiled_as(arch)
    # NVRTC looks for includes beside the source. Nothing that it finds there could be stored with a user's kernel.
    name = b"/dev/null/kernel.cu" if extras else b"kernel.cu"
    names, texts = ([header[i].encode() for header in headers] for i in (0, 1))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name, len(headers), texts, names)
    for entry in entries:
        nvrtc.nvrtcAddNameExpression(program, entry.encode())

    def fetch(what: str) -> bytes:
        # Not bytes: NVRTC would write an empty log into the one-byte object that Python shares.
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        options = [option.encode() for option in (f"-arch={compiled_as}", *(more if extras else FLAGS + _QUICK))]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            note = "" if compiled_as == arch else f" (it knows only {compiled_as}: {_upgrade(arch)})"
            raise CompileError(f"{compiler_version()} could not compile for {arch}{note}: {log or status}")
        code = fetch("CUBIN" if arch.startswith("sm_") else "PTX")
        mangled = [nvrtc.nvrtcGetLoweredName(program, entry.encode())[1].decode() for entry in entries]
        return _with_entries(code, mangled, arch)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
