"""Measuring on a GPU: threads here compile, and a worker process checks and times. This does not import torch."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from fp4tune.codegen.code_hash import describe
from fp4tune.codegen.compile import compiler_version
from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.errors import CompileError, Fp4tuneError
from fp4tune.families import get_family
from fp4tune.runtime import devices
from fp4tune.runtime.building import build
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.runtime.resources import cannot_launch
from fp4tune.tuner.measure.gpu_load import BUSY_PERCENT, device_utilization
from fp4tune.tuner.measure.machine_code import fingerprint
from fp4tune.tuner.measure.measurer import Candidate, Floor, Measurer, Rejected, Time
from fp4tune.tuner.measure.worker import Worker, WorkerLost, WorkerStalled
from fp4tune.user_kernels.kernel import UserKernel

_START_SECONDS = 300.0  # importing torch from a cold network disk can take minutes


def compile_threads(sharers: int = 1) -> int:
    cores = devices.cpu_cores()
    return min(16, max(min(2, cores), cores // sharers - 1))


class WorkerMeasurer(Measurer):
    """Measures through a worker process, in which `side` builds an object with the methods of GpuSide."""

    origin = "measured"
    least_deadline = 5.0  # seconds for a trial
    first_deadline = 60.0  # for a problem's first trial, and for libraries, which load on first use

    def __init__(self, target: Target, side: Callable[[], object], compiler: str, driver: str, threads: int) -> None:
        self.target, self.compiler, self.driver, self.lookahead = target, compiler, driver, threads + 2
        self._side, self._pool = side, ThreadPoolExecutor(threads, "fp4tune-compile")
        self._worker: Worker | None = None
        self._floor: Floor | None = None  # None until the worker is ready for this problem
        self._longest = 0.0
        self._closed = False
        self._load: Future[int] | None = None  # None if it must be looked up before the next problem

    def begin(self, problem: Problem) -> None:
        if self._closed:
            raise Fp4tuneError("the search was stopped")
        self._problem, self._longest = problem, 0.0
        if self._worker and self._worker.unanswered:
            self._drop_worker()
        if self._load is None:
            # None of the load is our own while a new worker imports torch. One that is running must be kept waiting.
            self._load = self._pool.submit(self._utilization)
            if self._worker:
                self._load.result()
        self._prepare()

    def _utilization(self) -> int:
        return 0

    def load_of_others(self) -> int:
        percent = self._load.result() if self._load else 0
        return percent if percent >= BUSY_PERCENT else 0

    def suspect_load(self) -> None:
        self._load = None

    def _prepare(self) -> Worker:
        if self._closed:
            raise Fp4tuneError("the search was stopped")
        worker = self._worker = self._worker or Worker(self._side)
        self._floor = None
        worker.send("prepare", get_family(self._problem.family), self._problem)
        return worker

    def _drop_worker(self) -> None:
        worker, self._worker, self._floor = self._worker, None, None
        if worker:
            worker.kill()

    def ready(self) -> bool:
        return self._floor is not None or self._worker is None or self._worker.answered()

    def floor(self) -> Floor:
        if self._floor is None:
            try:
                self._floor = (self._worker or self._prepare()).receive(_START_SECONDS)
            except WorkerLost as error:
                self._drop_worker()
                raise Fp4tuneError(f"the worker could not get ready for {self._problem}: {error}") from None
        assert self._floor
        return self._floor

    def build(self, config: Config) -> Future[Candidate]:
        return self._pool.submit(self._build, self._problem, config)

    def _compile(self, source: str, launches: str) -> tuple[bytes, str]:
        """The cubin, and its fingerprint."""
        cubin = cubin_for(source, self.target.arch)
        return cubin, fingerprint(cubin, launches)

    def _build(self, problem: Problem, config: Config) -> Candidate:
        kernel = get_family(problem.family).kernel(config)
        if not isinstance(kernel, TemplateKernel):
            return Candidate(config)
        schedule = kernel.schedule(problem, self.target, config)
        try:
            if not isinstance(kernel, UserKernel):
                return Candidate(config, *self._compile(render(problem, self.target, config).text, describe(schedule)))
            cubin = build(problem, self.target, config)
            if reason := cannot_launch(cubin, schedule, self.target):  # the driver's refusal would cost a worker
                raise CompileError(reason)
            shaken = build(problem, self.target, config, shaken=True)
            return Candidate(config, cubin, fingerprint(cubin, describe(schedule)), shaken)
        except CompileError as error:
            raise Rejected("compile_failed", str(error)[:2000], config) from None

    def _ask(self, deadline: float, method: str, *arguments: object) -> Any:
        self.floor()
        worker, started = self._worker or self._prepare(), time.monotonic()
        try:
            worker.send(method, *arguments)
            reply = worker.receive(deadline)
        except WorkerLost as error:
            self._drop_worker()
            if self._closed:
                raise Fp4tuneError("the search was stopped") from None
            raise Rejected("timed_out" if isinstance(error, WorkerStalled) else "crashed", str(error)) from None
        self._longest = max(self._longest, time.monotonic() - started)
        return reply

    def _deadline(self, candidate: Candidate) -> float:
        usual = self._longest and candidate.cubin is not None
        return max(self.least_deadline if usual else self.first_deadline, 10 * self._longest)

    def measure(self, candidate: Candidate, best_us: float | None) -> Time:
        return Time(*self._ask(self._deadline(candidate), "measure", candidate, best_us))

    def final(self, candidates: Sequence[Candidate]) -> tuple[list[Time], float]:
        for place, candidate in enumerate(candidates):
            try:
                self._ask(self._deadline(candidate), "enter_final", candidate, place == 0)
            except Rejected as error:
                raise Rejected(error.outcome, error.detail, candidate.config) from None
        try:
            times, floor_us = self._ask(self.first_deadline + 10 * self._longest * len(candidates), "run_final")
        except Rejected as error:
            cure = "The trials are stored: run the same command again"
            raise Fp4tuneError(f"the final of {self._problem} failed: {error.detail}. {cure}") from None
        return times, floor_us

    def close(self) -> None:
        self._closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._drop_worker()


def _gpu_side(device: int) -> object:
    from fp4tune.tuner.measure.gpu_side import GpuSide

    return GpuSide(device)


class GpuMeasurer(WorkerMeasurer):
    """A card in this machine. `sharers` measurers divide the cores between them."""

    def __init__(self, device: int = 0, sharers: int = 1) -> None:
        target = devices.local_target(device)
        devices.require_matching_compiler()
        driver = "cuda {}.{}".format(*devices.driver_version())
        super().__init__(target, partial(_gpu_side, device), compiler_version(), driver, compile_threads(sharers))
        self._device = device

    def require(self, problem: Problem) -> None:
        family = get_family(problem.family)
        # The operands, a buffer for the floor to read, and the output beside its float64 reference.
        output = family.signature(problem).output
        needed = family.operand_bytes(problem) + family.read_bytes(problem) + 8 * output.nbytes
        if needed > (there := devices.memory_bytes(self._device)):
            raise ValueError(
                f"{problem} is too large for {self.target.name}: tuning it takes {needed / 2**30:.1f} GiB, "
                f"and the card has {there / 2**30:.1f} GiB"
            )

    def _utilization(self) -> int:
        return device_utilization(self._device)
