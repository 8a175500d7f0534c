"""What a call gets on the layers of current models, over the read floor or cuBLAS, with and without PDL.

Each config is the dispatcher's: a winner of your store, a shipped winner, or the default. With an empty store and no
--search, these are the figures of a user who does not tune. The baselines' launches never overlap.
"""

import argparse
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from harness import bare_matmul, checked_replays, heading, mean, row, served, shape_of, tune
from layers import LARGE, SMALL, Layer

from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import get_family
from fp4tune.runtime.devices import local_target
from fp4tune.tuner.measure.live import GpuMeasurer
from fp4tune.tuner.measure.timing import time_together

FORMATS = ("int4", "nvfp4")
CONTEST = ("256x4096x7168", "512x4096x7168", "256x3072x4096", "512x3072x7168")


class Row(NamedTuple):
    title: str
    baseline: str  # "floor" or "cuBLAS"
    problems: list[Problem]
    target: Target


def rows_of(layers: Sequence[Layer], target: Target) -> list[Row]:
    linear, dual = get_family("linear"), get_family("nvfp4-dual-gemm")

    def linears(tokens: int, weights: str, chosen: Sequence[Layer]) -> list[Problem]:
        return [linear.problem((tokens, layer.n, layer.k), weights=weights) for layer in chosen]

    rows = [
        Row(f"`{name}`", "floor", [get_family(name).problem((layer.n, layer.k)) for layer in layers], target)
        for name in ("nvfp4-gemv", "int4-gemv")
    ]
    rows += (
        Row(f"`linear`, m={tokens}, {weights}", "floor", linears(tokens, weights, layers), target)
        for tokens in (1, 16, 64)
        for weights in FORMATS
    )
    gated = [dual.problem((m, each.n // 2, each.k)) for each in layers if "gate_up" in each.name for m in (256, 512)]
    rows.append(Row("Dual GEMM, m=256 and 512", "cuBLAS", gated, target))
    rows.append(Row("Dual GEMM, contest shapes", "cuBLAS", list(map(dual.problem, CONTEST)), target))
    ampere = Target("", "sm_80", target.sms)
    rows += (
        Row(f"`linear`, m=2048, {weights}, sm_80's configs", "cuBLAS", linears(2048, weights, layers[::4]), ampere)
        for weights in FORMATS
    )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true", help="take the layers of under 16 MB")
    parser.add_argument("--rows", nargs="+", default=[""], metavar="TEXT", help="only rows with this in their title")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth problem of a row")
    parser.add_argument("--search", type=int, metavar="TRIALS", help="first tune each problem, into the usual store")
    arguments, started, target = parser.parse_args(), time.monotonic(), local_target()
    rows = rows_of(SMALL if arguments.small else LARGE, target)
    rows = [each for each in rows if any(text in each.title for text in arguments.rows)]
    cells = [(each, problem) for each in rows for problem in each.problems[:: arguments.every]]
    if arguments.search:
        with GpuMeasurer() as measurer:
            tune(measurer, (problem for each, problem in cells if each.target == target), arguments.search)

    choices = [served(problem, each.target) for each, problem in cells]
    results: dict[str, list[tuple[float, float, str]]] = {each.title: [] for each in rows}
    columns = "Row", "Shape", "Source", "Baseline, us", "Ours, us", "x baseline", "No PDL"
    heading(f"Each problem on {target.name}", *columns)
    for (each, problem), choice, (bench, replays) in zip(cells, choices, checked_replays(choices), strict=True):
        baseline = bench.floor() if each.baseline == "floor" else bare_matmul(bench)
        # Tensor-core times need more rounds, to reach the clock that the power limit settles on.
        base, *ours = (t.us for t in time_together([baseline, *replays], 2 if each.baseline == "floor" else 6))
        results[each.title].append((ours[0] / base, ours[-1] / base, choice.source))
        row(each.title, shape_of(problem), choice.source, base, ours[0], ours[0] / base, ours[-1] / base)

    columns = "Row", "Over", "Mean", "Worst", "No PDL: mean", "Worst", "Configs"
    heading(f"Geometric means on {target.name}, measured in {time.monotonic() - started:.0f} s", *columns)
    for each in rows:
        ours, plain, sources = zip(*results[each.title], strict=True)
        counts = ", ".join(f"{count} {source}" for source, count in Counter(sources).items())
        row(each.title, each.baseline, mean(ours), max(ours), mean(plain), max(plain), counts)


if __name__ == "__main__":
    main()
