"""The part of a search that touches the GPU. It lives in the worker process."""

import contextlib
from collections.abc import Iterator

import torch

from fp4tune.codegen.family import Family
from fp4tune.codegen.problem import Problem
from fp4tune.errors import Fp4tuneError
from fp4tune.families import register_family
from fp4tune.runtime.plan import KernelPlan, Plan, load_plan
from fp4tune.runtime.user_program import UserProgram
from fp4tune.tuner.measure import timing
from fp4tune.tuner.measure.measurer import Candidate, Floor, Rejected, Time
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.tuner.measure.stress import StressTest
from fp4tune.tuner.measure.worker import Refusal

_FINAL_ROUNDS = 7
_MOST_IDLE_BYTES = 1 << 30
_HOPELESS = 4  # a candidate this many times slower than the best so far is timed only roughly
_RESOLVED_US = 300  # a single launch this long can be timed well enough without a graph


class GpuSide:
    def __init__(self, device: int) -> None:
        if not torch.cuda.is_available():
            cause = f"torch {torch.__version__} cannot use the GPU"
            raise Refusal(Fp4tuneError(f"{cause}: install a CUDA build of torch that the driver supports"))
        torch.cuda.set_device(device)
        self._device = device
        self._data: ProblemData | None = None
        self._stress: StressTest | None = None
        self._floor: timing.Replay | None = None
        self._finalists: list[timing.Replay] = []

    @contextlib.contextmanager
    def _memory(self) -> Iterator[None]:
        """Running out of memory is no fault of a candidate's, and must not be stored as one."""
        # The workspace of a finished graph stays reserved, and torch cannot release it during the next capture.
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MOST_IDLE_BYTES:
            torch.cuda.empty_cache()
        try:
            yield
        except torch.OutOfMemoryError:
            cause = f"{self._problem} and its test data do not fit in the free memory of GPU {self._device}"
            raise Refusal(Fp4tuneError(f"{cause}: free some, or tune a smaller shape")) from None

    def prepare(self, family: Family, problem: Problem) -> Floor:
        with contextlib.suppress(ValueError):  # known already, from an earlier pickle of its class
            register_family(family)
        self._problem, self._data, self._floor, self._finalists = problem, None, None, []
        self._stress = None
        torch.cuda.empty_cache()
        with self._memory():
            self._data = ProblemData(problem)
            self._floor = self._data.floor()
            return Floor(self._floor.time().us, self._data.cold_l2)

    def _checked(self, candidate: Candidate) -> tuple[ProblemData, Plan]:
        data = self._data = self._data or ProblemData(self._problem)
        plan = load_plan(self._problem, candidate.config, self._device, candidate.cubin)
        data = data.fitted(plan)
        if reason := self._stressed(data, plan, candidate) or data.mismatch(plan):
            self._data = self._stress = None  # a wrong kernel may have written over the test data too
            raise Refusal(Rejected("wrong", reason))
        return data, plan

    def _stressed(self, data: ProblemData, plan: Plan, candidate: Candidate) -> str | None:
        """How a user's kernel fails its harder check. None if it passes, and for any other kernel."""
        if not candidate.shaken:
            return None
        shaken = load_plan(self._problem, candidate.config, self._device, candidate.shaken)
        assert isinstance(plan, KernelPlan) and isinstance(plan.program, UserProgram)
        assert isinstance(shaken, KernelPlan) and isinstance(shaken.program, UserProgram)
        if not self._stress or self._stress.contract != plan.program.contract:
            self._stress = StressTest(data, plan.program.contract)
        return self._stress.mismatch(plan.program, shaken.program)

    def measure(self, candidate: Candidate, best_us: float | None) -> Time:
        with self._memory():
            data, plan = self._checked(candidate)
            if best_us and (us := _hopeless_time(data, plan, max(_HOPELESS * best_us, _RESOLVED_US))):
                return Time(us)
            return data.replay(plan).time()

    def enter_final(self, candidate: Candidate, first: bool) -> None:
        if first:
            self._finalists = []
        with self._memory():
            data, plan = self._checked(candidate)
            self._finalists.append(data.replay(plan))

    def run_final(self) -> tuple[list[Time], float]:
        assert self._floor
        *times, floor = timing.time_together([*self._finalists, self._floor], _FINAL_ROUNDS)
        return times, floor.us


def _hopeless_time(data: ProblemData, plan: Plan, limit_us: float) -> float | None:
    """The best of three single calls, if all are over the limit. That spares a slow candidate hundreds of launches."""
    times = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        data.run(plan)
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
        if times[-1] <= limit_us:
            return None
    return min(times)
