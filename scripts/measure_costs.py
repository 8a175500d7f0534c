"""Time configs of random problems on this machine's GPU, for scripts/fit_costs.py.

The times go into scripts/measurements/, in a recording for each GPU. Run it again to go on: it skips the problems that
are there, unless their code has changed. The shapes of benchmarks/layers.py, and of the shipped winners and
recordings of the families with cost models, are never drawn.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import random
import runpy
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from multiprocessing.pool import AsyncResult, Pool
from pathlib import Path

from fp4tune.cli.shape_file import read_shape_file
from fp4tune.codegen.code_hash import source_hash
from fp4tune.codegen.compile import compiler_version
from fp4tune.codegen.kernel import Config, TemplateKernel, config_text
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.db import shipped
from fp4tune.db.records import Trial
from fp4tune.families import DEFAULT_FAMILY, get_family
from fp4tune.formats.layout import COMPUTES
from fp4tune.runtime import devices
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.tuner import shipping
from fp4tune.tuner.measure.measurer import Floor
from fp4tune.tuner.measure.recording import Recording, Sweep, find_recording, shipped_names

FOLDER = Path(__file__).parent / "measurements"
# The families with cost models take turns in this order, each with one of these token counts.
FEW, SOME, MANY = (1, 1, 1, 1, 2, 4), (8, 16, 16, 16, 32), (32, 64, 64, 64, 128, 256, 512, 1024, 2048)
TURNS = (
    *(("linear", FEW), ("linear", SOME), ("int4-gemv", FEW), ("linear", MANY), ("swiglu", FEW)),
    *(("swiglu", FEW + SOME + MANY[:5]), ("nvfp4-gemv", FEW), ("linear", SOME), ("nvfp4-dual-gemm", SOME[:2] + MANY)),
    *(("linear", FEW), ("swiglu", SOME), ("linear", MANY)),
)
# The ranges of the rows, of k and of the number of weights: mostly large layers, and then small, flat and tall ones.
MATRICES = (
    *[((2048, 40000), (2048, 30000), (32e6, 200e6))] * 7,
    *[((512, 16000), (768, 12000), (2e6, 32e6))] * 3,
    ((8, 512), (128, 4096), (0, 1e9)),
    ((16, 512), (4096, 65536), (0, 1e9)),
    ((12000, 131072), (128, 1536), (0, 1e9)),
)
FP8_TURNS = tuple((name, (64, 128, 256, 256, 384, 512, 1024, 2048)) for name in ("linear", "linear", "swiglu"))
NEAR = 0.06  # a config that is estimated this much slower than the best is drawn 1 / e times as often
_AHEAD = 8  # problems that compile while one is timed


def draw_problem(index: int, compute: str = "exact") -> Problem:
    generator = random.Random(index)
    turns = TURNS if compute == "exact" else FP8_TURNS
    name, tokens = turns[index % len(turns)]
    family, m = get_family(name), generator.choice(tokens)

    def size(least: int, most: int, unit: int) -> int:
        unit = min(unit, least)
        return unit * round(math.exp(generator.uniform(math.log(least), math.log(most))) / unit)

    variant = {"weights": generator.choice(("nvfp4", "nvfp4", "nvfp4", "int4", "int4", "int4", "mxfp4"))}
    if variant["weights"] == "int4" and generator.random() < 0.3:
        variant |= {"zero_points": "yes", "dtype": "float16"}
    if variant["weights"] == "int4" and index % 5 == 0:
        variant["group_size"] = "32" if index % 2 else "64"
    rows, depth, (fewest, most) = generator.choice(MATRICES)
    unit = generator.choice((32, 128, 256, 512, 1024, 1024, 1024))
    shapes = ((size(*rows, unit), size(*depth, unit)) for _ in itertools.count())
    n, k = next((n, k) for n, k in shapes if fewest <= n * k <= most)
    if name == "int4-gemv":
        return family.problem((n, k), dtype=generator.choice(("float32", "float32", "bfloat16")))
    if name == "nvfp4-gemv":
        return family.problem((max(1, n // m), k, m))
    if name == "nvfp4-dual-gemm":
        return family.problem((min(m, 512), n // 2, k))
    return family.problem((m, n // 2 if name == "swiglu" else n, k), compute=compute, **variant)


def held_out() -> set[tuple[int, int]]:
    """The matrices that judge the model: those of the benchmark, the shipped winners and the recordings."""
    layers = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "layers.py"))["LAYERS"]
    standard = read_shape_file(shipping.SHAPES, DEFAULT_FAMILY, {}).problems
    recorded = [problem for name in shipped_names() for problem in find_recording(name).sweeps]
    modelled = [problem for problem in (*standard, *recorded) if problem.family in dict(TURNS)]
    return {(layer.n, layer.k) for layer in layers} | set(map(matrix_of, modelled))


def matrix_of(problem: Problem) -> tuple[int, int]:
    return dict(problem.dims).get("n", problem["m"]), problem["k"]


def draw_configs(problem: Problem, target: Target, count: int, near: float = NEAR) -> list[Config]:
    """The default, the best that the model sees, more that it rates well, and some a step from those."""
    family, generator = get_family(problem.family), random.Random(str(problem))
    ranked = list(family.ranked(problem, target))
    chosen = [family.default(problem, target), *(config for _, config in ranked[:3])]
    for kernel in family.kernels:
        chosen += [config for us, config in ranked if config["kernel"] == kernel.name and us < 1.5 * ranked[0][0]][:2]
    # The default's kernel is drawn as if it were the best, in case the model is wrong about it.
    best = {config["kernel"]: us for us, config in reversed(ranked) if config["kernel"] == chosen[0]["kernel"]}

    def lot(us: float, config: Config) -> float:
        """Sorting by this draws without replacement."""
        return us / best.get(config["kernel"], ranked[0][0]) / near + math.log(generator.expovariate(1))

    for place, (_, config) in enumerate(sorted(ranked, key=lambda pair: lot(*pair))):
        if place % 3 == 0:
            knob = generator.choice(family.kernel(config).knobs)
            at = knob.values.index(config[knob.name])
            values = [each for i, each in enumerate(knob.values) if abs(i - at) == 1 or (i != at and not knob.ordered)]
            config = {**config, knob.name: generator.choice(values or [config[knob.name]])}
        chosen.append(config)
    distinct = {config_text(config): config for config in chosen}.values()
    return list(itertools.islice((each for each in distinct if not family.illegal(problem, target, each)), count))


def build(problem: Problem, target: Target, config: Config, arch: str) -> tuple[Config, bytes, str]:
    cubin = cubin_for(render(problem, target, config).text, arch)
    return config, cubin, source_hash(problem, target, config)


def compiled(
    pool: Pool, problems: Iterable[Problem], target: Target, count: int
) -> Iterator[tuple[Problem, list[tuple[Config, bytes, str]]]]:
    """Each problem with the cubins of its configs."""
    queue: deque[tuple[Problem, AsyncResult[list[tuple[Config, bytes, str]]]]] = deque()
    for problem in problems:
        jobs = [
            (problem, target, config, devices.local_target().arch) for config in draw_configs(problem, target, count)
        ]
        queue.append((problem, pool.starmap_async(build, jobs, chunksize=1)))
        if len(queue) > _AHEAD:
            oldest, builds = queue.popleft()
            yield oldest, builds.get()
    yield from ((problem, builds.get()) for problem, builds in queue)


def measure(problem: Problem, target: Target, builds: list[tuple[Config, bytes, str]]) -> Sweep:
    import torch

    from fp4tune.runtime.plan import KernelPlan
    from fp4tune.runtime.program import Program
    from fp4tune.tuner.measure.problem_data import ProblemData
    from fp4tune.tuner.measure.timing import time_together

    if torch.cuda.memory_reserved() > 8 << 30:
        torch.cuda.empty_cache()
    data, replays = ProblemData(problem), []
    floor = Floor(data.floor().time(5).us, data.cold_l2)
    for config, cubin, _ in builds:
        kernel, signature = data.family.kernel(config), data.family.signature(problem)
        assert isinstance(kernel, TemplateKernel)
        plan = KernelPlan(Program(cubin, kernel.schedule(problem, target, config), signature, 0), signature.inputs)
        if reason := data.mismatch(plan):
            raise SystemExit(f"{problem}: {config_text(config)} is wrong: {reason}")
        replays.append(data.replay(plan))
    # Tensor cores that are kept busy lower the clock within a second, so whatever is timed first seems faster.
    times = time_together(replays, 3 if data.family.flops(problem) > 1e10 else 2)
    trials = [
        Trial(config, "timed", each.us, source_hash=code_hash)
        for (config, _, code_hash), each in zip(builds, times, strict=True)
    ]
    return Sweep(floor, tuple(trials))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120, help="start no problem after this many")
    parser.add_argument("--problems", type=int, default=600, help="draw this many at most")
    parser.add_argument("--first", type=int, default=0, help="the number of the first problem to draw")
    parser.add_argument("--configs", type=int, default=20, help="for each problem")
    parser.add_argument("--family", action="append", help="only this one; it may be repeated")
    parser.add_argument("--least-tokens", type=int, default=1, help="skip the problems that have fewer")
    parser.add_argument("--most-tokens", type=int, default=1 << 30, help="skip the problems that have more")
    parser.add_argument("--size", choices=("small", "large"), help="only weights of under, or of at least, 16 MB")
    parser.add_argument("--compute", choices=COMPUTES, default="exact", help="draw problems for these kernels")
    parser.add_argument("--arch", help="time the configs of this older architecture, such as sm_80")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    arguments, started = parser.parse_args(), time.monotonic()
    # Processes, not threads: a thread that held the interpreter's lock would leave gaps between the timed graphs.
    with multiprocessing.get_context("spawn").Pool(max(1, len(os.sched_getaffinity(0)) - 1)) as pool:
        local, excluded = devices.local_target(), held_out()
        target = replace(local, arch=Target.for_arch(arguments.arch).arch) if arguments.arch else local
        path = arguments.folder / f"{shipped.path_of(target).stem}.json"
        driver = "cuda {}.{}".format(*devices.driver_version())
        recording = Recording.load(path) if path.exists() else Recording(target, compiler_version(), driver)
        drawn = (draw_problem(arguments.first + index, arguments.compute) for index in range(arguments.problems))
        problems = (
            problem
            for problem in drawn
            if problem.family in (arguments.family or [problem.family]) and matrix_of(problem) not in excluded
            if "n" not in dict(problem.dims) or arguments.least_tokens <= problem["m"] <= arguments.most_tokens
            if arguments.size in (None, "large" if get_family(problem.family).read_bytes(problem) >= 16e6 else "small")
            if problem not in recording.sweeps or not recording.sweeps[problem].is_fresh(problem, target)
        )
        for problem, builds in compiled(pool, problems, target, arguments.configs):
            sweep = measure(problem, target, builds)
            recording = recording.with_sweep(problem, sweep)
            recording.save(path)
            times, spent = [trial.us or math.inf for trial in sweep.trials], time.monotonic() - started
            print(f"{spent:5.1f} s  default {times[0] / min(times):.3f} x the best  {problem}", flush=True)
            if spent > arguments.seconds:
                break
    print(f"{path} holds {len(recording.sweeps)} problems.")


if __name__ == "__main__":
    main()
