"""Each export, built with the nvcc line in its banner, beside the dispatched kernel. Fails if one is over 3% slower.

Arguments such as `linear:1x4096x4096:weights=int4` choose the problems. The usual ones cover Hopper's templates.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import bench_without_bias, heading, name_of, row

from fp4tune.bench.comparison import checked_replay
from fp4tune.cli.shape_file import read_shapes
from fp4tune.codegen.problem import Problem
from fp4tune.export.single_file import export
from fp4tune.families import DEFAULT_FAMILY
from fp4tune.runtime.choice import choose
from fp4tune.runtime.devices import local_target

MOST_RATIO = 1.03
ROUNDS = 3
PROBLEMS = (
    "nvfp4-gemv:7168x16384x1",
    "nvfp4-gemv:7168x2048x4",
    "int4-gemv:6144x4096",
    "int4-gemv:130x29568",
    "nvfp4-dual-gemm:256x4096x7168",
    "linear:1x4096x4096",
    "linear:16x6144x4096:weights=int4",
    "linear:64x4096x4096",
    "linear:256x4096x4096:weights=int4",
    "swiglu:1x14336x4096:weights=int4",
    "swiglu:16x14336x4096",
    "swiglu:64x14336x4096:weights=int4",
)


def problems() -> list[Problem]:
    lines = "\n".join(sys.argv[1:] or PROBLEMS).replace(":", " ")
    return read_shapes(lines.encode(), "the arguments", DEFAULT_FAMILY, {}).problems


def build(problem: Problem, folder: Path) -> Path:
    target = local_target()
    text = export(problem, target, choose(problem, target).config, provenance="dispatched", filename="kernel.cu")
    folder.mkdir()
    (folder / "kernel.cu").write_text(text)
    subprocess.run(re.findall(r"^//\s+(nvcc .*)", text, re.M)[0], shell=True, cwd=folder, check=True)
    return folder / "kernel_check"


def exported_us(program: Path) -> float:
    done = subprocess.run([program], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return float(re.findall(r"([\d.]+) us", done.stdout)[0])


def main() -> None:
    chosen, ratios = problems(), []
    heading(f"Exports on {local_target().name}", "Problem", "Kernel", "Export, us", "Dispatched, us", "Ratio")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        programs = list(pool.map(build, chosen, (Path(folder, str(i)) for i in range(len(chosen)))))
        for problem, program in zip(chosen, programs, strict=True):
            replay = checked_replay(bench_without_bias(problem), config := choose(problem, local_target()).config)
            rounds = [(exported_us(program), replay.time().us) for _ in range(ROUNDS)]
            exported, dispatched = map(statistics.median, zip(*rounds, strict=True))
            ratios.append(exported / dispatched)
            row(name_of(problem), config["kernel"], exported, dispatched, f"{ratios[-1]:.3f}")
    sys.exit(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    main()
