"""The headers that a user's kernel includes and does not own: CUDA's, and stand-ins for the host's."""

import re
from functools import cache
from pathlib import Path

from fp4tune.codegen import cpp

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\s*(?P<open>[<"])(?P<name>[^>"\n]+)[>"]', re.M)
# The toolkit's headers for the host. NVRTC has their device side built in.
_HOST_API = re.compile(
    r"cuda\.h|cuda_runtime(_api)?\.h|cuda_profiler_api\.h|cudaTypedefs\.h|device_(launch_parameters|functions)\.h"
    r"|vector_(types|functions)\.h|cu(blas|dnn)\w*\.h|curand\.h|nvtx3/.*|nvToolsExt\.h|thrust/(host|device)_vector\.h"
)
_C_LIBRARY = re.compile(r"(std(int|def|io|lib|bool)|assert|math|float|limits|string|inttypes)\.h")
_TOOLKIT = re.compile(r"cuda[_/].*|cub/.*|thrust/.*|nv/.*|cooperative_groups.*|mma\.h")
# The standard headers whose device side libcu++ has.
_IN_LIBCUDACXX = frozenset({"type_traits", "limits", "utility", "array", "tuple"})
INSTALL = "install a CUDA build of torch, or fp4tune's extra cu13 (cu12 for CUDA 12), or set CUDA_HOME"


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


def stand_ins(source: str) -> dict[str, str]:
    """The text of each included header that is for the host, which is mostly nothing.

    templates/user/prelude.cuh has what device code takes from them, such as `uint32_t`.
    """
    code = cpp.masked(source, literals=False)
    texts = {}
    for include in INCLUDE.finditer(code):
        name = include["name"]
        if name in _IN_LIBCUDACXX and "std::" in code and is_installed(f"cuda/std/{name}"):
            texts[name] = f"#include <cuda/std/{name}>\nnamespace std {{ using namespace cuda::std; }}\n"
        elif (
            _HOST_API.fullmatch(name)
            or _C_LIBRARY.fullmatch(name)
            or (include["open"] == "<" and not is_toolkit_header(name) and not is_installed(name))
        ):
            texts[name] = ""
    return texts


def left_out(source: str) -> list[str]:
    """The includes that were not found, and taken for headers of the host."""
    unknown = (name for name, text in stand_ins(source).items() if not text and "." in name)
    return [name for name in unknown if not _HOST_API.fullmatch(name) and not _C_LIBRARY.fullmatch(name)]
