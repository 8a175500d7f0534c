"""A config's code for people to read: its PTX and its SASS."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from fp4tune.codegen.compile import compile_source
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.errors import Fp4tuneError
from fp4tune.runtime.building import build, compiler_input


def ptx(problem: Problem, target: Target, config: Config) -> str:
    source, extras = compiler_input(problem, target, config)
    return compile_source(source, target.arch.replace("sm_", "compute_"), extras).partition(b"\0")[0].decode()


def sass(problem: Problem, target: Target, config: Config) -> str:
    """Of the very cubin that is launched."""
    from cuda.pathfinder import find_nvidia_binary_utility

    cubin = build(problem, target, config)
    if not (nvdisasm := find_nvidia_binary_utility("nvdisasm") or shutil.which("nvdisasm")):
        raise Fp4tuneError("SASS needs nvdisasm: pip install nvidia-cuda-nvdisasm, or set CUDA_HOME to a toolkit")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        done = subprocess.run([nvdisasm, "--print-code", path], capture_output=True, text=True)
    if done.returncode:
        raise Fp4tuneError(f"{nvdisasm} cannot read code for {target.arch}: {done.stderr.strip()}")
    return done.stdout
