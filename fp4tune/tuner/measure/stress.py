"""The harder check that a user's kernel gets. The built-in kernels get theirs in the tests, under emulation."""

from functools import cache

import torch
from torch import Tensor

from fp4tune.codegen.jinja import read_template
from fp4tune.codegen.kernel import Launch, Schedule
from fp4tune.codegen.operands import Arguments, Operand, Signature
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.program import Program
from fp4tune.runtime.user_program import UserProgram
from fp4tune.tuner.measure.measurer import RACE
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.user_kernels.real_data import real_calls

_BAND = 1 << 16  # bytes on either side of the output and the workspace
_POISON = 0xFF  # NaN in every floating-point type
_MARK = 0xA5
_UNREPEATABLE = "two runs gave different bits, as when atomics add floats in any order"
_RUNS = 3  # of each build on each call


class _Fenced:
    """Memory between two bands that a kernel must leave alone."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._whole = torch.full((nbytes + 2 * _BAND,), _MARK, dtype=torch.uint8, device=device)
        self.inside, self.address = self._whole[_BAND:-_BAND], self._whole.data_ptr() + _BAND

    def intact(self) -> bool:
        return bool((torch.cat([self._whole[:_BAND], self._whole[-_BAND:]]) == _MARK).all())


@cache
def _scrubber(device: int) -> Program:
    target = local_target(device)
    cubin = cubin_for(read_template("user/scrub_shared.cu"), target.arch)
    schedule = Schedule((Launch("scrub_shared", (target.sms, 1, 1), 1024, target.shared_bytes),))
    return Program(cubin, schedule, Signature((), Operand("out", "u8", "", 0, 1), {"words": 0}), device)


class _Memory:
    """The output and the workspace of one program's runs."""

    def __init__(self, like: Tensor, program: UserProgram) -> None:
        self._program, self._device = program, like.device.index
        self._out = _Fenced(like.untyped_storage().nbytes(), like.device)
        self._workspace = _Fenced(program.workspace_bytes, like.device)
        self._result = self._out.inside.view(like.dtype).as_strided(like.shape, like.stride())

    def run(self, call: Arguments) -> Tensor:
        self._out.inside.fill_(_POISON)
        self._workspace.inside.fill_(_POISON)
        _scrubber(self._device).launch([0], (local_target(self._device).shared_bytes // 4,), ())
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in call.inputs]
        self._program.launch([*pointers, self._out.address], (), call.factors, self._workspace.address)
        return self._result.clone()

    def overrun(self) -> str | None:
        parts = {"its output": self._out, "its workspace": self._workspace}
        spoiled = [name for name, part in parts.items() if not part.intact()]
        return f"it wrote outside {' and '.join(spoiled)}" if spoiled else None


class StressTest:
    """Runs a kernel on two sets of inputs in turn, and then on real data's ranges.

    Before each run, its output, its workspace and shared memory are filled with NaN. Whoever makes this stricter raises
    `db.schema.CHECK_VERSION`, so that the kernels which passed before are held back until they pass again.
    """

    def __init__(self, data: ProblemData) -> None:
        self._data, self._device = data, data.out.device
        self._calls = [(data.arguments, data.expected, "")]
        other, how = self._other_call()
        if (expected := data.family.expected(other)).finite_in(data.out.dtype):
            self._calls.append((other, expected, how))
        real = real_calls(data.problem, torch.Generator(self._device).manual_seed(2))
        self._real_calls = [(call, data.family.expected(call), f"on {words}, ") for words, call in real]

    def _other_call(self) -> tuple[Arguments, str]:
        """Other data. Where a factor can also be given in device memory, it is split between the two."""
        family, problem = self._data.family, self._data.problem
        signature = family.signature(problem)
        call = family.example(problem, torch.Generator(self._device).manual_seed(1))
        inputs, factors, names = list(call.inputs), list(call.factors), [each.name for each in signature.inputs]
        given = []
        for place, name in enumerate(f"{factor}_device" for factor in signature.factors):
            if name in names and inputs[names.index(name)] is None:
                inputs[names.index(name)] = torch.tensor(0.375 / (1 + place), device=self._device)
                factors[place] *= -2
                given.append(name)
        how = f"on other inputs, with {' and '.join(given)} not null, " if given else "on other inputs, "
        return call._replace(inputs=tuple(inputs), factors=tuple(factors)), how

    def mismatch(self, plain: UserProgram, shaken: UserProgram) -> str | None:
        """How a kernel is wrong, or None. `shaken` is its build with delays."""
        if reason := self._mismatch(plain):
            racy = reason != _UNREPEATABLE and (self._varies(plain) or self._varies(shaken))
            return f"{RACE}: its results differ from run to run, and {reason}" if racy else reason
        if reason := self._mismatch(shaken):
            return reason if reason == _UNREPEATABLE else f"{RACE}: when some warps are delayed, {reason}"
        memory = _Memory(self._data.out, plain)
        for call, expected, how in self._real_calls:
            if reason := expected.mismatch(memory.run(call)) or memory.overrun():
                return how + reason
        return None

    def _mismatch(self, program: UserProgram) -> str | None:
        memory, firsts = _Memory(self._data.out, program), {}
        for number, (call, expected, how) in list(enumerate(self._calls)) * _RUNS:
            result = memory.run(call)
            if number not in firsts:
                firsts[number] = result
                if reason := memory.overrun() or expected.mismatch(result):
                    return how + reason
            elif not torch.equal(firsts[number], result):
                return expected.mismatch(result) or _UNREPEATABLE
        return memory.overrun()

    def _varies(self, program: UserProgram) -> bool:
        """Whether runs on the same inputs differ by more than rounding could explain."""
        memory, (call, expected, _) = _Memory(self._data.out, program), self._calls[0]
        first, *later = (memory.run(call).double() for _ in range(2 * _RUNS))
        bound = 2 * expected.tolerance(self._data.out.dtype) + first.abs() / 64  # a wrong result may be far larger
        return any((((each - first).abs() > bound) | (each.isnan() != first.isnan())).any() for each in later)
