"""The dispatched kernel beside the read floor and the baselines: each is checked, and then all are timed in turns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from fp4tune.bench import humming_experts, python_kernel
from fp4tune.bench.baselines import BASELINES, Baseline, CublasFp8
from fp4tune.bench.entries import Comparison, Entry, Located, Rivals
from fp4tune.bench.matmuls import Matmul, matmuls
from fp4tune.bench.queued import Queued
from fp4tune.codegen.kernel import Config
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.runtime import devices
from fp4tune.runtime.explain import Explanation
from fp4tune.runtime.plan import load_plan
from fp4tune.tuner.measure import timing
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.user_kernels.kernel import user_kernel

ROUNDS = 16  # enough that all are timed at the clock that the power limit settles on
# An entry, with the function that checks its kernel and captures it for timing, or None if it cannot run.
Contestant = tuple[Entry, Callable[[], timing.Replay] | None]


def use_device(device: int) -> None:
    devices.require_matching_compiler()
    if not torch.cuda.is_available():
        raise NoGpuError(f"torch {torch.__version__} cannot use the GPU: install a CUDA build of torch")
    torch.cuda.set_device(device)


def compare(chosen: Explanation, device: int, rivals: Rivals) -> Comparison:
    torch.cuda.empty_cache()  # what earlier graphs reserved, which torch cannot release during a capture
    try:
        with torch.no_grad():
            data = ProblemData(chosen.problem)
            field = list(contestants(data, chosen, device))
            for name, other in (("exact", rivals.exact), ("as served", rivals.served)):
                if other:
                    own = data if other.problem == chosen.problem else ProblemData(other.problem)
                    note = f"{other.source} config" + f", with compute={other.problem.compute}" * (own is not data)
                    entry = Entry(f"fp4tune, {name}", "fp4tune", note=note)
                    field.insert(1, (entry, partial(checked_replay, own, other.config, device)))
            if rivals.function:
                entry = Entry(f"{field[0][0].name}, queued", "fp4tune", note="outside a CUDA graph, as the next one is")
                field.append((entry, partial(_queued_replay, data, chosen.config, device)))
                entry = Entry(rivals.function.name, "yours")
                field.append((entry, partial(_function_replay, data, rivals.function, entry)))
            return Comparison(time_in_turns(field), data.cold_l2)
    except torch.OutOfMemoryError:
        raise Fp4tuneError(f"{chosen.target.name} has too little free memory to time {chosen.problem}") from None


def contestants(data: ProblemData, chosen: Explanation, device: int) -> Iterator[Contestant]:
    """Our kernel, the floor, and other libraries' kernels."""
    problem, family = chosen.problem, data.family
    own, note = user_kernel(chosen.config), f"{chosen.source} config"
    name, kind = (own.file, "yours") if own and chosen.source == "pinned" else ("fp4tune", "fp4tune")
    yield Entry(name, kind, note=note), partial(checked_replay, data, chosen.config, device)
    plain = {**chosen.config, "overlap": 0}
    if chosen.config.get("overlap") and not own and not family.illegal(problem, chosen.target, plain):
        note = "without PDL: each launch waits for the last, as the others' do"
        yield Entry("fp4tune, no overlap", "fp4tune", note=note), partial(checked_replay, data, plain, device)
    yield Entry("read floor", "floor", note="only reads the operands"), data.floor

    if problem.family == "moe":
        reason = humming_experts.refusal(problem)
        entry = Entry("Humming", "baseline", note=reason or humming_experts.NOTE)
        yield entry, None if reason else partial(_humming_experts_replay, data)
        return
    batch = matmuls(problem, data.arguments)
    for baseline in (*[CublasFp8()] * (problem.compute == "fp8"), *BASELINES):
        reason = baseline.refusal(batch[0], chosen.target) if batch else "it does not know this family"
        entry = Entry(baseline.name, "baseline", note=reason or baseline.note(batch))
        yield entry, None if reason else partial(_baseline_replay, baseline, batch)


def time_in_turns(field: Iterable[Contestant], rounds: int = ROUNDS) -> list[Entry]:
    """Fill in the entries. One that raises, or whose result is wrong, gets a note and no time."""
    entries, timed = [], []
    for entry, make_replay in field:
        entries.append(entry)
        try:
            timed += [(entry, make_replay())] if make_replay else []
        except Exception as error:  # another library may raise anything
            entry.note = f"failed: {_first_line(error)}"
    times = timing.time_together([replay for _, replay in timed], rounds)
    for (entry, replay), result in zip(timed, times, strict=True):
        entry.us, entry.spread_us = result.us, result.spread_us
        if isinstance(replay, Queued) and replay.waited_for_host:
            entry.note = "; ".join(filter(None, (entry.note, "the GPU waited for the host, and that time counts")))
    return entries


def checked_replay(data: ProblemData, config: Config, device: int = 0) -> timing.Replay:
    plan = load_plan(data.problem, config, device)
    if reason := data.mismatch(plan):
        raise Fp4tuneError(reason)
    return data.replay(plan)


def profiled_call(chosen: Explanation, device: int) -> str | None:
    """Make one call while the profiler is on. Returns how it failed, or None if its result is right."""
    plan = load_plan(chosen.problem, chosen.config, device)
    data = ProblemData(chosen.problem).fitted(plan)
    data.out.fill_(float("nan"))
    torch.cuda.synchronize()
    try:
        with torch.cuda.profiler.profile():
            data.run(plan)
            torch.cuda.synchronize()
    except RuntimeError as error:
        return _first_line(error)
    return data.expected.mismatch(data.out)


def _queued_replay(data: ProblemData, config: Config, device: int) -> Queued:
    plan = load_plan(data.problem, config, device)
    data = data.fitted(plan)
    if reason := data.mismatch(plan):
        raise Fp4tuneError(reason)
    return Queued(partial(data.run, plan), len(data.copies))


def _function_replay(data: ProblemData, located: Located, entry: Entry) -> Queued:
    try:
        kernel = python_kernel.PythonKernel(
            *python_kernel.load(located, data.family.name), data.problem, data.out.device
        )
        entry.note = kernel.check()
        return kernel.replay()
    except (Exception, SystemExit) as error:
        raise RuntimeError(python_kernel.explained(error, located.path)) from None


def _baseline_replay(baseline: Baseline, batch: Sequence[Matmul]) -> timing.Replay:
    copies = timing.copies_needed(sum(map(baseline.weight_bytes, batch)))
    flops = sum(2 * len(each.x) * each.values.numel() for each in batch)
    return timing.Replay(baseline.checked_call(batch, copies), copies, timing.launches_needed(flops))


def _humming_experts_replay(data: ProblemData) -> timing.Replay:
    """It cycles through the same calls, and as many copies of the weights, as our kernel does."""
    layers = (humming_experts.HummingExperts(data.calls[0]) for _ in range(len(data.copies) // len(data.calls)))
    copies = [layer.checked_call(data.calls) for layer in layers]
    launches = timing.launches_needed(data.family.flops(data.problem), data.floor_bytes)
    return timing.Replay(lambda i: copies[i % len(copies)](i // len(copies)), len(data.copies), launches)


def _first_line(error: Exception) -> str:
    line = next(iter(str(error).strip().splitlines()), "")[:200]
    return line if line and isinstance(error, RuntimeError) else f"{type(error).__name__} {line}".strip()
