"""The dispatched kernel beside the read floor and the baselines: each is checked, and then all are timed in turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fp4tune.bench import peers
from fp4tune.bench.baselines import BASELINES, Baseline
from fp4tune.bench.matmuls import Matmul, matmuls
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.target import Target
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.runtime import devices
from fp4tune.runtime.explain import Explanation
from fp4tune.runtime.plan import load_plan
from fp4tune.tuner.measure import timing
from fp4tune.tuner.measure.problem_data import ProblemData

ROUNDS = 16  # enough that all are timed at the clock that the power limit settles on


@dataclass
class Entry:
    name: str
    kind: str  # "fp4tune", "floor" or "baseline"
    us: float | None = None
    spread_us: float | None = None
    note: str = ""  # why there is no time, or else what was timed


@dataclass(frozen=True)
class Comparison:
    entries: list[Entry]  # the dispatched kernel's is first
    cold_l2: bool


def use_device(device: int) -> None:
    devices.require_matching_compiler()
    if not torch.cuda.is_available():
        raise NoGpuError(f"torch {torch.__version__} cannot use the GPU: install a CUDA build of torch")
    torch.cuda.set_device(device)


def compare(chosen: Explanation, device: int) -> Comparison:
    torch.cuda.empty_cache()  # what earlier graphs reserved, which torch cannot release during a capture
    try:
        with torch.no_grad():
            return _compare(chosen, device)
    except torch.OutOfMemoryError:
        raise Fp4tuneError(f"{chosen.target.name} has too little free memory to time {chosen.problem}") from None


def _compare(chosen: Explanation, device: int) -> Comparison:
    bench, entries, timed = ProblemData(chosen.problem), [], []

    def enter(entry: Entry, make: Callable[[], timing.Replay]) -> None:
        entries.append(entry)
        try:
            timed.append((entry, make()))
        except Exception as error:  # another library may raise anything
            entry.note = f"failed: {_first_line(error)}"

    enter(
        Entry("fp4tune", "fp4tune", note=f"{chosen.source} config"),
        partial(checked_replay, bench, chosen.config, device),
    )
    plain = {**chosen.config, "overlap": 0}
    if chosen.config.get("overlap") and not bench.family.illegal(chosen.problem, chosen.target, plain):
        note = "each launch waits for the last, as the others' do"
        enter(Entry("fp4tune, no overlap", "fp4tune", note=note), partial(checked_replay, bench, plain, device))
    enter(Entry("read floor", "floor", note="only reads the operands"), bench.floor)

    batch = matmuls(chosen.problem, bench.arguments)
    exact = [peers.exact_product(each.x, each.values) for each in batch]
    for baseline in BASELINES:
        if reason := _refusal(baseline, batch, chosen.target):
            entries.append(Entry(baseline.name, "baseline", note=reason))
        else:
            enter(Entry(baseline.name, "baseline", note=baseline.note(batch)), partial(_theirs, baseline, batch, exact))

    for (entry, _), result in zip(timed, timing.time_together([replay for _, replay in timed], ROUNDS), strict=True):
        entry.us, entry.spread_us = result.us, result.spread_us
    return Comparison(entries, bench.cold_l2)


def _refusal(baseline: Baseline, batch: Sequence[Matmul], target: Target) -> str | None:
    return baseline.refusal(batch[0], target) if batch else "it does not know this family"


def checked_replay(bench: ProblemData, config: Config, device: int = 0) -> timing.Replay:
    plan = load_plan(bench.problem, config, device)
    if reason := bench.mismatch(plan):
        raise Fp4tuneError(reason)
    return bench.replay(plan)


def _theirs(baseline: Baseline, batch: Sequence[Matmul], exact: Sequence[Tensor]) -> timing.Replay:
    copies = timing.copies_needed(sum(map(baseline.weight_bytes, batch)))
    call = baseline.prepare(batch, copies)
    for copy in (0, copies - 1):
        for result, wanted in zip(call(copy), exact, strict=True):
            peers.require_close(baseline.name, result, wanted)
    flops = sum(2 * len(each.x) * each.values.numel() for each in batch)
    return timing.Replay(call, copies, timing.launches_needed(flops))


def _first_line(error: Exception) -> str:
    line = next(iter(str(error).strip().splitlines()), "")[:200]
    return line if line and isinstance(error, RuntimeError) else f"{type(error).__name__} {line}".strip()
