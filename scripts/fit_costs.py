"""Fit the cost model's constants to scripts/measurements/, and print its error on problems left out of the fit.

It needs no GPU. The matrices are dealt into five parts, and each part is judged by a fit to the other four.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from measure_costs import FOLDER, matrix_of
from scipy.optimize import least_squares

from fp4tune.codegen.cost import Constants, ModelledKernel, Work, microseconds
from fp4tune.families import get_family
from fp4tune.tuner.measure.recording import Recording

PARTS = 5
NOISE = 0.02  # errors beyond this count linearly, so that a few odd configs do not bend the fit
LEVEL = 0.5  # the weight of an error that all of a problem's configs share, which changes no choice
PULL = 0.06  # the weight that draws each constant's logarithm towards zero
REGRET = 4  # the weight of the time that a problem loses by the model's choice
KEEN = 20  # for that, a config's odds of being chosen fall with this power of its estimate


class Timing(NamedTuple):
    kernel: str
    work: Work
    us: float


class Case(NamedTuple):
    """One problem on one GPU. Problems with the same `matrix` are much alike."""

    group: str  # the family and the GPU
    matrix: tuple[int, int]
    timings: list[Timing]


def load(paths: Iterable[Path]) -> dict[Path, list[Case]]:
    """The measurements, by the file of constants that they bear on."""
    cases = defaultdict(list)
    for recording in map(Recording.load, paths):
        target = recording.target
        for problem, sweep in recording.sweeps.items():
            family, timings = get_family(problem.family), []
            for trial in sweep.trials:
                config, kernel = trial.config, family.kernel(trial.config)
                if isinstance(kernel, ModelledKernel) and trial.us and not family.illegal(problem, target, config):
                    path = kernel.constants_path
                    timings.append(Timing(kernel.name, kernel.work(problem, target, config), trial.us))
            if timings:
                group = "`linear` and `swiglu` in FP8" if problem.compute == "fp8" else f"`{family.name}`"
                cases[path].append(Case(f"{group} | {target.name}", matrix_of(problem), timings))
    return cases


class Table:
    """Cases as arrays, so that the model estimates all their timings at once."""

    def __init__(self, cases: Sequence[Case]) -> None:
        timings = [timing for case in cases for timing in case.timings]
        self.case_of = np.repeat(np.arange(len(cases)), [len(case.timings) for case in cases])
        self.us = np.array([timing.us for timing in timings])
        self.kernels: dict[str, tuple[np.ndarray, dict[str, dict[str, np.ndarray]]]] = {}
        for kernel in sorted({timing.kernel for timing in timings}):
            rows = [i for i, each in enumerate(timings) if each.kernel == kernel]
            columns: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
            for row, i in enumerate(rows):
                for resource, amounts in timings[i].work.items():
                    for name, amount in amounts.items():
                        if name not in columns[resource]:
                            columns[resource][name] = np.zeros(len(rows))
                        columns[resource][name][row] = amount
            self.kernels[kernel] = np.array(rows), columns

    def names(self) -> list[tuple[str, str, str]]:
        """The kernel, resource and name of each amount that some timing has."""
        return [
            (kernel, resource, name)
            for kernel, (_, work) in self.kernels.items()
            for resource, columns in work.items()
            for name, column in columns.items()
            if column.any()
        ]

    def estimates(self, constants: dict[str, Constants]) -> np.ndarray:
        total = np.zeros(len(self.us))
        for kernel, (rows, work) in self.kernels.items():
            total[rows] = microseconds(work, constants.get(kernel, {}))
        return total


def fit(cases: Sequence[Case]) -> dict[str, Constants]:
    """Least squares on the logarithms of the times, and on the time that each problem loses by the model's choice.

    Configs that are far from their problem's best count less in the first. The second keeps them from being chosen.
    """
    table = Table(cases)
    names = table.names()
    best = np.array([min(timing.us for timing in case.timings) for case in cases])
    weights = (best[table.case_of] / table.us) ** 4
    losses = np.log(table.us / best[table.case_of])

    def constants(logarithms: np.ndarray) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for (kernel, resource, name), factor in zip(names, np.exp(logarithms), strict=True):
            nested.setdefault(kernel, {}).setdefault(resource, {})[name] = factor
        return nested

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        estimates = table.estimates(constants(logarithms))
        errors = np.log(estimates / table.us)
        shared = np.bincount(table.case_of, weights * errors) / np.bincount(table.case_of, weights)
        scaled = np.sqrt(weights) * (errors - (1 - LEVEL) * shared[table.case_of])
        odds = (estimates / best[table.case_of]) ** -KEEN
        regrets = np.bincount(table.case_of, odds * losses) / np.bincount(table.case_of, odds)
        return np.concatenate([scaled, REGRET * regrets, PULL * logarithms])

    return constants(least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=NOISE, ftol=1e-4).x)


class Verdict(NamedTuple):
    errors: np.ndarray  # of each estimate, as a fraction of the time
    chosen: float  # the time of the config with the least estimate, over the best time


def judge(case: Case, constants: dict[str, Constants]) -> Verdict:
    table = Table([case])
    estimates, best = table.estimates(constants), table.us.min()
    return Verdict(np.abs(estimates / table.us - 1), table.us[estimates.argmin()] / best)


def left_out(cases: Sequence[Case]) -> list[Verdict]:
    """Problems that share a matrix are so much alike that they are left out together."""
    parts = {matrix: i % PARTS for i, matrix in enumerate(dict.fromkeys(case.matrix for case in cases))}
    fits = [fit([case for case in cases if parts[case.matrix] != part]) for part in range(PARTS)]
    return [judge(case, fits[parts[case.matrix]]) for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--write", action="store_true", help="put the fit to all problems into each family's cost.json")
    arguments = parser.parse_args()
    columns = "Median error | 90th percentile | Model's choice x best | Worst"
    print(f"| Family | GPU | Problems | Timings | {columns} |\n{'|---' * 8}|")
    for path, cases in load(sorted(arguments.folder.glob("*.json"))).items():
        groups = defaultdict(list)
        for case, verdict in zip(cases, left_out(cases), strict=True):
            groups[case.group].append(verdict)
        for group, verdicts in groups.items():
            errors, ratios = zip(*verdicts, strict=True)
            cells = [str(len(verdicts)), str(sum(map(len, errors)))]
            cells += (f"{error:.1%}" for error in np.percentile(np.concatenate(errors), (50, 90)))
            cells += (f"{statistics.geometric_mean(ratios):.3f}", f"{max(ratios):.2f}")
            print(f"| {group} | {' | '.join(cells)} |", flush=True)
        if arguments.write:
            rounded = json.loads(json.dumps(fit(cases)), parse_float=lambda text: float(f"{float(text):.3g}"))
            path.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
