"""The tuned dual GEMM, every pass counted, beside cuBLAS on weights that were dequantized beforehand."""

import argparse

from harness import cublas, heading, mean, row, shape_of, tune, winner

from fp4tune.bench.comparison import checked_replay
from fp4tune.bench.matmuls import matmuls
from fp4tune.families import get_family
from fp4tune.tuner.measure.live import GpuMeasurer
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.tuner.measure.timing import time_together

SHAPES = ("256x4096x7168", "512x4096x7168", "256x3072x4096", "512x3072x7168")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, help="for each shape; by default, as many as a plain search takes")
    with GpuMeasurer() as measurer:
        runs = tune(measurer, map(get_family("nvfp4-dual-gemm").problem, SHAPES), parser.parse_args().trials)
    columns = "Shape", "Matmul, us", "With SiLU and product, us", "Tuned, us", "x matmul", "Default x tuned"
    heading(f"nvfp4-dual-gemm on {measurer.target.name}", *columns)
    ratios = []
    for run in runs:
        bench = ProblemData(run.problem)
        (product,) = matmuls(run.problem, bench.arguments)
        a, both = product.x, product.values.half()
        ours = (checked_replay(bench, c) for c in (winner(run), bench.family.default(run.problem, measurer.target)))
        # Many rounds, so that all four are timed at the clock that the power limit settles on.
        timings = time_together([cublas(a, both), cublas(a, both, gated=True), *ours], rounds=16)
        matmul, unfused, tuned, default = (timing.us for timing in timings)
        ratios.append(tuned / matmul)
        row(shape_of(run.problem), matmul, unfused, tuned, tuned / matmul, default / tuned)
    row("Geometric mean", "", "", "", mean(ratios), "")


if __name__ == "__main__":
    main()
