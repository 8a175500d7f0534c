"""The calls on which candidates are checked and timed."""

from types import MappingProxyType

import pytest
import torch
import toy

from fp4tune.accuracy import Expected
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.families import get_family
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

    def flops(self, problem):
        return 0

    def bytes_read(self, problem, calls):
        return ROW * len({int(call.inputs[1]) for call in calls})

    def expected(self, arguments):
        table, row, _ = arguments.inputs
        return Expected(table[row].double(), torch.zeros(ROW // 4, dtype=torch.float64))


@pytest.fixture
def data(monkeypatch):
    """On the CPU, with an L2 cache of four rows."""
    monkeypatch.setattr(timing, "ROTATED_BYTES", 0)
    monkeypatch.setattr(timing, "ROTATED_L2S", 0)
    monkeypatch.setattr(timing, "_l2_bytes", lambda: 4 * ROW)
    monkeypatch.setattr(timing, "_free_bytes", lambda: 1 << 30)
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


def test_the_scales_of_all_copies_overflow_the_l2_by_themselves(monkeypatch):
    monkeypatch.setattr(timing, "ROTATED_BYTES", 0)
    monkeypatch.setattr(timing, "_l2_bytes", lambda: 4096)
    monkeypatch.setattr(timing, "_free_bytes", lambda: 1 << 30)
    made = ProblemData(get_family("int4-gemv").problem("16x256"), device=torch.device("cpu"))
    assert sum({scales.data_ptr(): scales.nbytes for _, scales, _ in made.copies}.values()) > 2 * 4096


@pytest.mark.parametrize(
    ("flops", "held_mib", "free_mib", "copies"),
    [(10**6, 10, 80_000, 200), (10**6, 10, 4000, 100), (10**6, 1000, 80_000, 26), (10**11, 10, 80_000, 30)],
    ids=["plenty", "little memory", "an expert layer", "many tokens"],
)
def test_copies_for_the_scales_stop_at_the_free_memory_and_the_work(monkeypatch, flops, held_mib, free_mib, copies):
    monkeypatch.setattr(timing, "_l2_bytes", lambda: 50 << 20)
    monkeypatch.setattr(timing, "_free_bytes", lambda: free_mib << 20)
    assert timing.quantized_copies_needed(10 << 20, flops, held_mib << 20) == copies


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.int32])
def test_clones_have_the_layout_and_bits_of_a_clone_in_memory_of_their_own(dtype):
    tensor = torch.arange(120, dtype=torch.uint8).view(dtype).view(2, 3, -1).permute(1, 2, 0)
    first, second = timing.clones(tensor, 2)
    assert second.data_ptr() - first.data_ptr() == 512
    for clone in (first, second):
        assert (clone.dtype, clone.stride()) == (dtype, tensor.stride()) and torch.equal(
            clone.double(), tensor.double()
        )
