"""What the kernel benchmarks share."""

import multiprocessing
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from fp4tune.bench.baselines import Humming, cublas_call
from fp4tune.bench.matmuls import matmuls
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.families import get_family
from fp4tune.families.packed import layout_of
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime.choice import choose
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.plan import KernelPlan
from fp4tune.runtime.program import Program
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.measure.measurer import Measurer
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.tuner.measure.timing import Replay, copies_needed, launches_needed
from fp4tune.tuner.search.events import Run
from fp4tune.tuner.search.settings import Settings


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


class Served(NamedTuple):
    """What the dispatcher chooses for a problem on a GPU, which may be an older one than this machine's."""

    problem: Problem
    target: Target
    source: str
    configs: tuple[Config, ...]  # the choice and, if that uses PDL, the same config without


def served(problem: Problem, target: Target) -> Served:
    chosen = choose(problem, target)
    plain = {**chosen.config, "overlap": 0}
    both = chosen.config.get("overlap") and not get_family(problem.family).illegal(problem, target, plain)
    return Served(problem, target, chosen.source, (chosen.config, plain) if both else (chosen.config,))


def _cubins(job: tuple[Served, str]) -> list[bytes]:
    each, arch = job
    return [cubin_for(render(each.problem, each.target, config).text, arch) for config in each.configs]


def loaded(choices: Sequence[Served]) -> Iterator[list[KernelPlan]]:
    """The plans of each choice's configs. Other processes compile ahead meanwhile."""
    jobs = [(each, local_target().arch) for each in choices]
    with multiprocessing.get_context("fork").Pool(max(1, len(os.sched_getaffinity(0)) - 1)) as pool:
        for (problem, target, _, configs), cubins in zip(choices, pool.imap(_cubins, jobs), strict=True):
            if torch.cuda.memory_reserved() > 16 << 30:
                torch.cuda.empty_cache()
            family = get_family(problem.family)
            signature = family.signature(problem)
            schedules = (family.kernel(config).schedule(problem, target, config) for config in configs)
            programs = (Program(*each, signature, 0) for each in zip(cubins, schedules, strict=True))
            yield [KernelPlan(program, signature.inputs) for program in programs]


def checked_replay(bench: ProblemData, plan: KernelPlan) -> Replay:
    if reason := bench.mismatch(plan):
        raise SystemExit(f"{bench.problem} is wrong: {reason}")
    return bench.replay(plan)


def checked_replays(choices: Sequence[Served]) -> Iterator[tuple[ProblemData, list[Replay]]]:
    """Each problem's test data, and a replay of each of its configs."""
    for choice, plans in zip(choices, loaded(choices), strict=True):
        bench = bench_without_bias(choice.problem)
        yield bench, [checked_replay(bench, plan) for plan in plans]


def bare_matmul(bench: ProblemData) -> Replay:
    """cuBLAS on the 16-bit operands of a `linear` or a dual GEMM."""
    if bench.problem.family == "linear":
        x, packed = bench.arguments.inputs[:2]
        return cublas(x, QuantizedWeight(packed, layout_of(bench.problem)).dequantize().to(x.dtype))
    (product,) = matmuls(bench.problem, bench.arguments)
    return cublas(product.x, product.values.half())


def cublas(x: torch.Tensor, weight: torch.Tensor, *, gated: bool = False) -> Replay:
    """A matmul on weights that were dequantized beforehand. If gated, torch's SiLU and product follow it."""
    copies = copies_needed(weight.nbytes)
    matmul = cublas_call(x, weight, copies)

    def with_gate(i: int) -> torch.Tensor:
        gate, up = matmul(i).chunk(2, 1)
        return torch.nn.functional.silu(gate) * up

    return Replay(with_gate if gated else matmul, copies, launches_needed(2 * len(x) * weight.numel()))


def humming(bench: ProblemData) -> Replay:
    batch, baseline = matmuls(bench.problem, bench.arguments), Humming()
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
