"""The tuned GEMVs beside the read floor, and the untuned defaults beside their tuned times."""

import argparse

from harness import heading, mean, row, shape_of, tune, winner

from fp4tune.bench.comparison import checked_replay
from fp4tune.families import get_family
from fp4tune.tuner.measure.live import GpuMeasurer
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.tuner.measure.timing import time_together

HEADLINE = {
    "nvfp4-gemv": ("7168x16384x1", "4096x7168x8", "7168x2048x4"),
    "int4-gemv": ("4096x4096", "6144x4096", "28672x4096", "4096x14336", "8192x28672"),
}
OTHERS = (
    "576x1536",
    "2112x7168",
    "3584x18944",
    "18944x3584",
    "5120x1728",
    "130x29568",
    "5120x25600",
    "12288x6144",
    "6656x17920",
    "7168x9216",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, help="for each shape; by default, as many as a plain search takes")
    trials = parser.parse_args().trials
    with GpuMeasurer() as measurer:
        for name, headline in HEADLINE.items():
            for shapes in (headline, OTHERS):
                runs, ratios = tune(measurer, map(get_family(name).problem, shapes), trials), []
                heading(
                    f"{name} on {measurer.target.name}", "Shape", "Floor, us", "Tuned, us", "x floor", "Default x tuned"
                )
                for run in runs:
                    bench = ProblemData(run.problem)
                    configs = winner(run), bench.family.default(run.problem, measurer.target)
                    replays = [bench.floor(), *(checked_replay(bench, config) for config in configs)]
                    floor, tuned, default = (timing.us for timing in time_together(replays))
                    ratios.append(tuned / floor)
                    row(shape_of(run.problem), floor, tuned, tuned / floor, default / tuned)
                row("Geometric mean", "", "", mean(ratios), "")


if __name__ == "__main__":
    main()
