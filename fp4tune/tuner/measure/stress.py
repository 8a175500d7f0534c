"""The harder check that a user's kernel gets. The built-in kernels get theirs in the tests, under emulation."""

from collections.abc import Iterable
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fp4tune.accuracy import Expected
from fp4tune.codegen.jinja import read_template
from fp4tune.codegen.kernel import Launch, Schedule
from fp4tune.codegen.operands import Arguments, Operand, Signature
from fp4tune.runtime.cubin_cache import cubin_for
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.program import Program
from fp4tune.runtime.user_program import UserProgram
from fp4tune.tuner.measure.measurer import RACE
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.user_kernels.contract import Contract
from fp4tune.user_kernels.fitting import accepted, operands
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


@cache
def _late_writer(device: int) -> Program:
    target = local_target(device)
    cubin = cubin_for(read_template("user/write_late.cu"), target.arch)
    *inputs, out = (Operand(name, "u32", "", 0, 4) for name in ("source", "inputs", "scratch", "out"))
    signature = Signature(tuple(inputs), out, dict.fromkeys(("input_words", "scratch_words", "out_words"), 0))
    # A few small blocks, which leave most SMs free for the kernel behind them.
    return Program(cubin, Schedule((Launch("write_late", (16, 1, 1), 512),)), signature, device)


class _Call(NamedTuple):
    operands: dict[str, Tensor | None]
    factors: tuple[float, ...]
    expected: Expected
    how: str  # words that lead a message


class _Memory:
    """The output, the workspace and the packed weights of one program's runs."""

    def __init__(self, data: ProblemData, program: UserProgram) -> None:
        like, self._program, self._device = data.out, program, data.out.device.index
        self._out = _Fenced(like.untyped_storage().nbytes(), like.device)
        self._workspace = _Fenced(program.workspace_bytes, like.device)
        self._packed = {name: _Fenced(size, like.device) for name, size in program.packed_bytes.items()}
        self._result = self._out.inside.view(like.dtype).as_strided(like.shape, like.stride())
        # Packed weights, and those of linear, are constants. Any other input may be the result of the kernel ahead.
        weights = (each.name for each in program.contract.signature.inputs if each.cold and data.family.packed_weights)
        self._constants = {*self._packed, *weights}

    def run(self, call: _Call, late: bool = False) -> Tensor:
        """With `late`, the kernel ahead writes the inputs long after it has let this one start."""
        for part in (self._out, self._workspace, *self._packed.values()):
            part.inside.fill_(_POISON)
        tensors = call.operands | {name: part.inside for name, part in self._packed.items()}
        self._program.pack(tensors)
        inputs = {each.name: tensors[each.name] for each in self._program.contract.signature.inputs}
        pointers = {name: 0 if tensor is None else tensor.data_ptr() for name, tensor in inputs.items()}
        if late:
            written = {name: _bytes(t) for name, t in inputs.items() if t is not None and name not in self._constants}
            source = torch.cat(list(written.values()))
            arena = torch.full_like(source, _POISON)
            places = accumulate(map(len, written.values()), initial=arena.data_ptr())
            pointers |= zip(written, places, strict=False)
        _scrubber(self._device).launch([0], (local_target(self._device).shared_bytes // 4,), ())
        if late:
            parts = (source, arena, self._workspace.inside, self._out.inside)
            words = tuple(len(part) // 4 for part in parts[1:])
            _late_writer(self._device).launch([part.data_ptr() for part in parts], words, ())
        self._program.launch([*pointers.values(), self._out.address], (), call.factors, self._workspace.address)
        return self._result.clone()

    def overrun(self) -> str | None:
        parts = {"its output": self._out, "its workspace": self._workspace, **self._packed}
        spoiled = [name for name, part in parts.items() if not part.intact()]
        return f"it wrote outside {' and '.join(spoiled)}" if spoiled else None


def _bytes(dense: Tensor) -> Tensor:
    """Its memory, padded so that whatever follows is aligned."""
    flat = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return torch.nn.functional.pad(flat, (0, -len(flat) % 256))


class StressTest:
    """Runs a kernel on two sets of inputs in turn, and then on real data's ranges.

    Before each run, its output, its workspace and shared memory are filled with NaN. Whoever makes this stricter raises
    `db.schema.CHECK_VERSION`, so that the kernels which passed before are held back until they pass again.
    """

    def __init__(self, data: ProblemData, contract: Contract) -> None:
        """`data` is fitted to the contract."""
        self.contract, self._data, self._device = contract, data, data.out.device
        self._calls = [
            _Call(operands(data.problem, contract, data.arguments), data.arguments.factors, data.expected, "")
        ]
        self._calls += self._fitted([self._other_call()])
        real = real_calls(data.problem, torch.Generator(self._device).manual_seed(2))
        self._real_calls = self._fitted((call, f"on {words}, ") for words, call in real)

    def _fitted(self, calls: Iterable[tuple[Arguments, str]]) -> list[_Call]:
        data, fitted = self._data, []
        for given, how in calls:
            call = accepted(data.problem, self.contract, given)
            if (expected := data.family.expected(call)).finite_in(data.out.dtype):
                fitted.append(_Call(operands(data.problem, self.contract, call), call.factors, expected, how))
        return fitted

    def _other_call(self) -> tuple[Arguments, str]:
        """Other data, with no bias. Where a factor can also be given in device memory, it is split between the two."""
        family, problem = self._data.family, self._data.problem
        signature = family.signature(problem)
        call = family.example(problem, torch.Generator(self._device).manual_seed(1))
        inputs, factors, names = list(call.inputs), list(call.factors), [each.name for each in signature.inputs]
        given = []
        for place, name in enumerate(f"{factor}_device" for factor in signature.factors):
            if name in names and inputs[names.index(name)] is None and name not in self.contract.absent:
                inputs[names.index(name)] = torch.tensor(0.375 / (1 + place), device=self._device)
                factors[place] *= -2
                given.append(f"{name} not null")
        if "bias" in names and signature.inputs[names.index("bias")].optional:
            inputs[names.index("bias")] = None
            given.append("bias null")
        how = f"on other inputs, with {' and '.join(given)}, " if given else "on other inputs, "
        return call._replace(inputs=tuple(inputs), factors=tuple(factors)), how

    def mismatch(self, plain: UserProgram, shaken: UserProgram) -> str | None:
        """How a kernel is wrong, or None. `shaken` is its build with delays."""
        if reason := self._mismatch(plain):
            racy = reason != _UNREPEATABLE and (self._varies(plain) or self._varies(shaken))
            return f"{RACE}: its results differ from run to run, and {reason}" if racy else reason
        if reason := self._mismatch(shaken):
            return reason if reason == _UNREPEATABLE else f"{RACE}: when some warps are delayed, {reason}"
        memory = _Memory(self._data, plain)
        for call in self._calls * _RUNS if plain.overlaps else ():
            if reason := call.expected.mismatch(memory.run(call, late=True)):
                return f"{RACE} with the kernel ahead, so with pdl it must wait before it reads or writes: {reason}"
        for call in self._real_calls:
            if reason := call.expected.mismatch(memory.run(call)) or memory.overrun():
                return call.how + reason
        return None

    def _mismatch(self, program: UserProgram) -> str | None:
        memory, firsts = _Memory(self._data, program), {}
        for number, call in list(enumerate(self._calls)) * _RUNS:
            result = memory.run(call)
            if number not in firsts:
                firsts[number] = result
                if reason := memory.overrun() or call.expected.mismatch(result):
                    return call.how + reason
            elif not torch.equal(firsts[number], result):
                return call.expected.mismatch(result) or _UNREPEATABLE
        return memory.overrun()

    def _varies(self, program: UserProgram) -> bool:
        """Whether runs on the same inputs differ by more than rounding could explain."""
        memory, call = _Memory(self._data, program), self._calls[0]
        first, *later = (memory.run(call).double() for _ in range(2 * _RUNS))
        bound = 2 * call.expected.tolerance(self._data.out.dtype) + first.abs() / 64  # a wrong result may be far larger
        return any((((each - first).abs() > bound) | (each.isnan() != first.isnan())).any() for each in later)
