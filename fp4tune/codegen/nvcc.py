"""CUDA source to a cubin with nvcc, for users' kernels that NVRTC cannot compile."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fp4tune.errors import CompileError

_SECONDS = 600
_ENTRY = re.compile(r"(?m)^.*\.global .* fp4tune_entry_(\d+) = (\S+);$")


@cache
def find_nvcc() -> str | None:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    folders = [*(os.path.join(home, "bin") for home in homes if home), *os.get_exec_path(), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


@cache
def nvcc_version() -> str:
    """Such as `nvcc 13.0.88`."""
    printed = subprocess.run([str(find_nvcc()), "--version"], capture_output=True, text=True).stdout
    return " ".join(["nvcc", *re.findall(r"\bV(\d[\d.]*)", printed)])


def run_nvcc(name: str, text: str, arch: str, options: Sequence[str]) -> bytes:
    """What nvcc makes of a file with this name and text. No other file lies beside it."""
    virtual, real = arch.replace("sm_", "compute_"), arch.replace("compute_", "sm_")
    with tempfile.TemporaryDirectory(prefix="fp4tune-") as folder:
        Path(folder, name).write_text(text, encoding="utf-8")
        command = [str(find_nvcc()), f"-gencode=arch={virtual},code={real}", *options, name, "-o", "result"]
        lead = f"{nvcc_version()} could not compile for {arch}"
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise CompileError(f"{lead}: error: it took more than {_SECONDS} s") from None
        if done.returncode:
            raise CompileError(f"{lead}: {(done.stdout + done.stderr).decode(errors='replace').strip()}")
        return Path(folder, "result").read_bytes()


def compile_with_nvcc(
    source: str, arch: str, options: Sequence[str], entries: Sequence[str]
) -> tuple[bytes, list[str]]:
    """A cubin, or PTX for a `compute_` architecture, and the mangled name of each entry.

    A variable that points to an entry instantiates it, and its line in the PTX gives the name. The cubin has none.
    """
    pointers = (f"__device__ const void* fp4tune_entry_{i} = (const void*)&{each};" for i, each in enumerate(entries))
    ptx = run_nvcc("kernel.cu", "\n".join([source, *pointers, ""]), arch, ["-ptx", *options]).decode(errors="replace")
    names, ptx = dict(_ENTRY.findall(ptx)), _ENTRY.sub("", ptx)
    code = run_nvcc("kernel.ptx", ptx, arch, ["-cubin", *options]) if arch.startswith("sm_") else ptx.encode()
    return code, [names[str(i)] for i in range(len(entries))]
