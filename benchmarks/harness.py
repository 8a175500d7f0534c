"""What the kernel benchmarks share."""

import statistics
from collections.abc import Iterable, Sequence

import torch

from fp4tune.bench import peers
from fp4tune.bench.baselines import Humming
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.measure.measurer import Measurer
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.tuner.measure.timing import Replay, copies_needed, launches_needed
from fp4tune.tuner.search.settings import Settings
from fp4tune.tuner.search.trial_writer import Run


def tune(measurer: Measurer, problems: Iterable[Problem], trials: int | None) -> list[Run]:
    """The search that users run, into the usual store. Candidates that fail are printed."""
    runs = run_campaign(list(problems), [measurer], Settings(trials=trials))
    for run in runs:
        if run.error:
            raise run.error
        for trial in run.trials.values():
            if trial.us is None:
                print(f"{run.problem}: {dict(trial.config)} was {trial.outcome}: {trial.detail}")
    return runs


def winner(run: Run) -> Config:
    assert run.winner
    return run.winner.config


def cublas(x: torch.Tensor, weight: torch.Tensor, *, gated: bool = False) -> Replay:
    """A matmul on weights that were dequantized beforehand. If gated, torch's SiLU and product follow it."""
    copies = copies_needed(weight.nbytes)
    matmul = peers.cublas_call(x, weight, copies)

    def with_gate(i: int) -> torch.Tensor:
        gate, up = matmul(i).chunk(2, 1)
        return torch.nn.functional.silu(gate) * up

    return Replay(with_gate if gated else matmul, copies, launches_needed(2 * len(x) * weight.numel()))


def humming(bench: ProblemData) -> Replay:
    batch, baseline = bench.family.matmuls(bench.problem, bench.arguments), Humming()
    copies = copies_needed(baseline.weight_bytes(batch[0]))
    return Replay(baseline.checked_call(batch, copies), copies)


def bench_without_bias(problem: Problem) -> ProblemData:
    """Test data without a bias, since neither a baseline nor an export's own timing adds one."""
    bench = ProblemData(problem)
    if problem.family == "linear":
        bench.copies = [(*inputs[:2], None) for inputs in bench.copies]
        bench.arguments = bench.arguments._replace(inputs=bench.copies[0])
        bench.expected = bench.family.expected(bench.arguments)
    return bench


def shape_of(problem: Problem) -> str:
    return "x".join(str(size) for _, size in problem.dims)


def name_of(problem: Problem) -> str:
    return f"`{problem.family}` {shape_of(problem)} {dict(problem.variant).get('weights', '')}".strip()


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(f'{cell:.2f}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def mean(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.3f}"
