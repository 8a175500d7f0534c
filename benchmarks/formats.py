"""`linear` as it is dispatched, in several weight formats, on the layers of real models.

The kernels compile side by side. Every result is checked, and the formats of a shape are timed in turns. Each later
format's time is also given as a multiple of the first's.
"""

import argparse
import os
import sys
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from harness import heading, mean, row

from fp4tune.bench.comparison import Entry, checked_replay, time_in_turns
from fp4tune.codegen.kernel import config_text
from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.formats import FORMATS
from fp4tune.runtime.choice import Choice
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.serving import Serving, plan_for
from fp4tune.tuner.measure.problem_data import ProblemData

# Llama 3 8B's o_proj, fused gate and up, and down_proj, and gpt-oss's fused q, k and v.
LAYERS = ("4096x4096", "28672x4096", "4096x14336", "5120x2880")
TOKENS = (1, 16, 64, 256, 2048)
ROUNDS = 4


def measure(chosen: dict[Problem, Choice]) -> list[Entry]:
    torch.cuda.empty_cache()  # what finished graphs reserved, which torch cannot release during a capture
    field = (
        (
            Entry(problem.option("weights"), "fp4tune", note=f"{choice.source} {config_text(choice.config)}"),
            partial(checked_replay, ProblemData(problem), choice.config),
        )
        for problem, choice in chosen.items()
    )
    return time_in_turns(field, ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["nvfp4", "mxfp4"])
    parser.add_argument("--layers", nargs="+", metavar="NxK", default=LAYERS)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--dtype", default="bfloat16")
    options, target, start = parser.parse_args(), local_target(), time.monotonic()
    (first, *others), linear = options.formats, get_family("linear")
    shapes = [f"{tokens}x{layer}" for tokens in options.tokens for layer in options.layers]
    columns = [*(f"{name}, us" for name in options.formats), *(f"{name} x {first}" for name in others)]
    ratios, failed = defaultdict[str, list[float]](list), False
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds: dict[str, dict[Problem, Future[Serving]]] = {}
        for shape in shapes:
            problems = (linear.problem(shape, weights=name, dtype=options.dtype) for name in options.formats)
            builds[shape] = {problem: pool.submit(plan_for, problem, 0) for problem in problems}
        torch.zeros(1, device="cuda")  # start CUDA meanwhile
    print(f"Compiled in {time.monotonic() - start:.0f} s.", file=sys.stderr)
    heading(f"linear, {options.dtype}, on {target.name}", "Shape", *columns, "Configs")
    for shape in shapes:
        base, *rest = entries = measure({problem: build.result().choice for problem, build in builds[shape].items()})
        multiples = {each.name: each.us / base.us for each in rest if each.us and base.us}
        for name, ratio in multiples.items():
            ratios[name].append(ratio)
        failed |= not all(each.us for each in entries)
        times, notes = (each.us or "" for each in entries), "; ".join(each.note for each in entries)
        row(shape, *times, *(multiples.get(name, "") for name in others), notes)
    means = (f"{mean(ratios[name])} (worst {max(ratios[name]):.2f})" if ratios[name] else "" for name in others)
    row("Geometric mean", *[""] * len(options.formats), *means, "")
    print(f"Done in {time.monotonic() - start:.0f} s.", file=sys.stderr)
    sys.exit(failed)


if __name__ == "__main__":
    main()
