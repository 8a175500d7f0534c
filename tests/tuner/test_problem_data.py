"""The calls on which candidates are checked and timed."""

from types import MappingProxyType

import pytest
import torch
import toy

from fp4tune.codegen.accuracy import Expected
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.tuner.measure import timing
from fp4tune.tuner.measure.problem_data import ProblemData

ROW = 1024  # bytes


class Lookup(toy.Toy):
    """Reads one row of a table, as an expert layer reads only the chosen experts."""

    dimensions = MappingProxyType({"rows": None, "calls": None})

    def signature(self, problem):
        table = Operand("table", "float", "", problem["rows"] * ROW, 4, cold=True)
        absent = Operand("absent", "float", "", 1 << 20, 4, optional=True, cold=True)
        return Signature((table, Operand("row", "i64", "", 8, 8), absent), Operand("out", "float", "", ROW, 4), {})

    def bind(self, arguments, out):
        return Binding(None, (), (ROW // 4,), (1,), torch.float32)

    def example(self, problem, generator):
        return Arguments((torch.randn(problem["rows"], ROW // 4, generator=generator), torch.tensor(0), None))

    def timed_calls(self, problem, example, generator):
        return [Arguments((example.inputs[0], torch.tensor(row), None)) for row in range(problem["calls"])]

    def bytes_read(self, problem, calls):
        return ROW * len({int(call.inputs[1]) for call in calls})

    def expected(self, arguments):
        table, row, _ = arguments.inputs
        return Expected(table[row].double(), torch.zeros(ROW // 4, dtype=torch.float64))


@pytest.fixture
def data(monkeypatch):
    """On the CPU, with an L2 cache of four rows."""
    monkeypatch.setattr(timing, "ROTATED_BYTES", 0)
    monkeypatch.setattr(timing, "_l2_bytes", lambda: 4 * ROW)
    with toy.registered(Lookup()) as family:
        yield lambda calls: ProblemData(family.problem([64, calls]), device=torch.device("cpu"))


@pytest.mark.parametrize(("calls", "tables"), [(1, 16), (4, 4), (16, 1)])
def test_weights_are_copied_only_until_the_rows_that_are_read_overflow_the_l2(data, calls, tables):
    made = data(calls)
    assert len({inputs[0].data_ptr() for inputs in made.copies}) == tables
    assert len({inputs[0][inputs[1]].data_ptr() for inputs in made.copies}) == 16
    assert made.cold_l2 and made.floor_bytes == ROW


@pytest.mark.parametrize("wrong_row", [None, 0, 3])
def test_a_candidate_is_checked_on_every_call(data, wrong_row):
    def plan(inputs, out, integers, factors):
        if inputs[1] != wrong_row:
            out.copy_(inputs[0][inputs[1]])

    assert (data(4).mismatch(plan) is None) == (wrong_row is None)
