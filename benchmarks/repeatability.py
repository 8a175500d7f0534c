"""Cold searches of one shape from empty stores: how long each takes, and how far apart their winners are.

python benchmarks/repeatability.py [--family F] [--shape S] [--searches 5]      (needs a GPU; about 2 minutes)
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from fp4tune.codegen.kernel import config_text
from fp4tune.codegen.problem import Problem
from fp4tune.families import DEFAULT_FAMILY, get_family


def cold_search(problem: Problem, seed: int) -> tuple[dict[str, Any], float]:
    """The whole command, with nothing stored and nothing compiled."""
    with tempfile.TemporaryDirectory() as folder:
        empty = {"FP4TUNE_DB": f"{folder}/store.db", "FP4TUNE_CACHE": folder, "CUDA_CACHE_PATH": f"{folder}/cuda"}
        options = ["--family", problem.family, "--shape", problem.shape_text, "--seed", str(seed), "--json"]
        started = time.monotonic()
        output = subprocess.check_output([sys.executable, "-m", "fp4tune", "search", *options], env=os.environ | empty)
        return json.loads(output)[0], time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--family", default=DEFAULT_FAMILY)
    parser.add_argument("--shape", default="7168x16384x1")
    parser.add_argument("--searches", type=int, default=5)
    arguments = parser.parse_args()
    problem = get_family(arguments.family).problem(arguments.shape)
    searches = [cold_search(problem, seed) for seed in range(arguments.searches)]

    from fp4tune.runtime.plan import load_plan
    from fp4tune.tuner.measure.problem_data import ProblemData
    from fp4tune.tuner.measure.timing import time_together

    bench = ProblemData(problem)
    times = time_together([bench.replay(load_plan(problem, found["config"], 0)) for found, _ in searches], rounds=15)
    print(f"{problem} on {searches[0][0]['gpu']}\n")
    print("| Seed | Seconds | Trials | Stored us | Together us | Config |\n|---|---|---|---|---|---|")
    for seed, ((found, seconds), timing) in enumerate(zip(searches, times, strict=True)):
        figures = f"{seconds:.1f} | {sum(found['trials'].values())} | {found['us']:.2f} | {timing.us:.2f}"
        print(f"| {seed} | {figures} | {config_text(found['config'])} |")
    apart, longest = max(t.us for t in times) / min(t.us for t in times) - 1, max(seconds for _, seconds in searches)
    print(
        f"\nThe winners are {apart:.1%} apart (at most 2%), and the longest search took {longest:.1f} s (at most 30)."
    )
    sys.exit(int(apart > 0.02 or longest > 30))


if __name__ == "__main__":
    main()
