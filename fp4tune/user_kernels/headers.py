"""The headers that a user's kernel includes and does not own: CUDA's, and stand-ins for the host's."""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from fp4tune.codegen import cpp

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\s*(?P<open>[<"])(?P<name>[^>"\n]+)[>"]', re.M)
# The toolkit's headers for the host. NVRTC has their device side built in.
_RUNTIME = re.compile(
    r"(cuda|cuda_runtime(_api)?|cudaTypedefs|device_(launch_parameters|functions)|vector_(types|functions))\.h"
)
_HOST_API = re.compile(
    rf"{_RUNTIME.pattern}|cuda_profiler_api\.h|cu(blas|dnn)\w*\.h|curand\.h|nvtx3/.*|nvToolsExt\.h"
    r"|thrust/(host|device)_vector\.h"
)
_CUTLASS = re.compile(r"cute/.*|cutlass/(?!util/).*")  # cutlass/util is for the host
_C_LIBRARY = re.compile(r"(std(int|def|io|lib|bool)|assert|math|float|limits|string|inttypes)\.h")
_TOOLKIT = re.compile(r"cuda[_/].*|cub/.*|thrust/.*|nv/.*|cooperative_groups.*|mma\.h")
# The standard headers whose device side libcu++ has.
_IN_LIBCUDACXX = frozenset({"type_traits", "limits", "utility", "array", "tuple"})
INSTALL = "install a CUDA build of torch, or fp4tune's extra cu13 (cu12 for CUDA 12), or set CUDA_HOME"
INSTALL_CUTLASS = (
    "`pip install --no-deps nvidia-cutlass`, set CUTLASS_PATH, or name CUTLASS's include folder with --include"
)


@cache
def toolkit_folders() -> tuple[str, ...]:
    """Where CUDA's headers are: in NVIDIA's wheels, a conda environment or an installed toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(dict.fromkeys(filter(None, map(find_nvidia_header_directory, ("cudart", "cccl", "nvcc")))))


def is_toolkit_folder(folder: Path) -> bool:
    return (folder / "cuda_runtime_api.h").is_file() or (folder / "cuda" / "std").is_dir()


def is_toolkit_header(name: str) -> bool:
    return bool(_TOOLKIT.fullmatch(name))


def is_installed(name: str) -> bool:
    return any(Path(folder, name).is_file() for folder in toolkit_folders())


def is_cutlass_folder(folder: Path) -> bool:
    return (folder / "cute" / "tensor.hpp").is_file() and (folder / "cutlass").is_dir()


def uses_cutlass(source: str) -> bool:
    return any(_CUTLASS.fullmatch(each["name"]) for each in _includes(source))


def cutlass_folder(preferred: str | None) -> str | None:
    """Where CuTe's and CUTLASS's headers are: in a checkout, NVIDIA's wheel or a conda environment."""
    checkout, wheel = os.environ.get("CUTLASS_PATH"), find_spec("cutlass_library")
    folders = [
        preferred,
        *((checkout, f"{checkout}/include") if checkout else ()),
        *(f"{each}/source/include" for each in (wheel and wheel.submodule_search_locations) or ()),
        f"{sys.prefix}/include",
    ]
    return next((os.path.abspath(each) for each in folders if each and is_cutlass_folder(Path(each))), None)


def _includes(source: str) -> Iterator[re.Match[str]]:
    return INCLUDE.finditer(_without_comments(source))


@lru_cache(4)
def _without_comments(source: str) -> str:
    return cpp.masked(source, literals=False)


def _is_missing(include: re.Match[str]) -> bool:
    """Whether a header that was not pasted in is taken for one of the host, and left out."""
    name = include["name"]
    may_be_hosts = include["open"] == "<" or name.endswith((".h", ".hpp"))
    return may_be_hosts and not is_toolkit_header(name) and not is_installed(name)


def _lacks(code: str, use: str, definition: str) -> bool:
    """Whether code uses something, and does not define it for NVRTC itself."""
    return bool(re.search(use, code)) and not re.search(definition, code)


def stand_ins(source: str, has_cutlass: bool = False) -> dict[str, str]:
    """For NVRTC, the text of each included header that is for the host, which is mostly nothing.

    templates/user/prelude.cuh has what device code takes from them, such as `uint32_t`.
    """
    from fp4tune.codegen.jinja import read_template  # late, as choosing a config needs no Jinja

    code, texts = _without_comments(source), {}
    for include in _includes(source):
        name = include["name"]
        if has_cutlass and _CUTLASS.fullmatch(name):
            continue
        if name in _IN_LIBCUDACXX and "std::" in code and is_installed(f"cuda/std/{name}"):
            texts[name] = f"#include <cuda/std/{name}>\nnamespace std {{ using namespace cuda::std; }}\n"
        elif name == "algorithm" and _lacks(code, r"std::(min|max|clamp)\b", r"namespace\s+std\s*\{[^}]*\b(min|max)\b"):
            texts[name] = read_template("user/algorithm.cuh")
        elif name in ("cuda.h", "cudaTypedefs.h") and _lacks(code, "CUtensorMap", r"struct[^;{]*CUtensorMap\w*\s*\{"):
            texts[name] = read_template("user/tensor_map.cuh")
        elif _HOST_API.fullmatch(name) or _C_LIBRARY.fullmatch(name) or _is_missing(include):
            texts[name] = ""
    return texts


def nvcc_prelude(code: str) -> str:
    """The headers whose names NVRTC has without an include, or that one which is left out may have brought."""
    names = ["assert.h", "float.h", "limits.h", "stdint.h", "stdio.h"]
    names += ["algorithm", "cstdint", "limits", "type_traits", "utility"] if "std::" in code else []
    return "".join(f"#include <{name}>\n" for name in names)


def _unneeded(source: str) -> Iterator[re.Match[str]]:
    for include in _includes(source):
        name = include["name"]
        if "." in name and _is_missing(include) and not _C_LIBRARY.fullmatch(name) and not _CUTLASS.fullmatch(name):
            yield include


def unneeded_includes(source: str) -> list[tuple[int, int]]:
    """Where the includes stand that are from neither CUDA, CUTLASS nor the standard library, and were not found."""
    return [each.span() for each in _unneeded(source) if not _RUNTIME.fullmatch(each["name"])]


def left_out(source: str, brackets: str = '<"') -> list[str]:
    """The includes that open with one of the brackets, were not found, and were taken for headers of the host."""
    names = (each["name"] for each in _unneeded(source) if each["open"] in brackets)
    return [name for name in dict.fromkeys(names) if not _HOST_API.fullmatch(name)]
