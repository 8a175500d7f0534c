"""Each export, built with the nvcc line in its banner, beside the dispatched kernel. Fails if one is over 3% slower.

Arguments such as `nvfp4-gemv:7168x16384x1` choose the problems. Without any, every family runs at one shape.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fp4tune.codegen.export import export
from fp4tune.codegen.families import all_families, get_family
from fp4tune.codegen.problem import Problem
from fp4tune.runtime.choice import choose
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.plan import load_plan
from fp4tune.tuner.bench import Bench

MOST_RATIO = 1.03
ROUNDS = 3


def problems() -> list[Problem]:
    if sys.argv[1:]:
        return [get_family(name).problem(shape) for name, _, shape in (each.partition(":") for each in sys.argv[1:])]
    return [family.problem("256x4096x7168" if "n" in family.dimensions else "7168x16384") for family in all_families()]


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
    print(f"{torch.cuda.get_device_name():56}{'export':>10}{'dispatched':>12}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        programs = list(pool.map(build, chosen, (Path(folder, str(i)) for i in range(len(chosen)))))
        for problem, program in zip(chosen, programs, strict=True):
            replay = Bench(problem).replay(load_plan(problem, choose(problem, local_target()).config, 0))
            rounds = [(exported_us(program), replay.time().us) for _ in range(ROUNDS)]
            exported, dispatched = map(statistics.median, zip(*rounds, strict=True))
            ratios.append(exported / dispatched)
            print(f"{problem!s:56}{exported:7.2f} us{dispatched:9.2f} us{ratios[-1]:7.3f}", flush=True)
    sys.exit(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    main()
