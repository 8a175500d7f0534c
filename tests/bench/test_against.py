"""`bench --against`, `bench --config` and `run`. Without a GPU, the check runs on the CPU and nothing is timed."""

import json
import os
import sys
import time
from functools import partial
from unittest import mock

import cloudpickle
import pages
import pytest
import torch
from commands import fp4 as fp4
from fakes import GPU
from own_kernels import EXAMPLE, edited
from pytest import approx

from fp4tune.bench import comparison, isolated, python_kernel
from fp4tune.bench.entries import Comparison, Entry, Located, Rivals, locate
from fp4tune.codegen.operands import Arguments
from fp4tune.families import get_family
from fp4tune.runtime import devices
from fp4tune.runtime.explain import Explanation
from fp4tune.tuner.measure import timing

# As the contests' own are written. It takes the scales from where Blackwell's kernels do.
SUBMISSION = """\
import torch
from task import input_t, output_t
from utils import make_match_reference

def values(codes, plain, permuted):
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], device=codes.device)
    assert codes.dtype == torch.float4_e2m1fn_x2 and codes.stride(1) == 1 and plain.float().min() >= 0
    row, block = (torch.arange(size, device=codes.device) for size in plain.shape[:2])
    row = row[:, None]
    scales = permuted.float()[row % 32, row % 128 // 32, row // 128, block % 4, block // 4]
    assert torch.equal(scales, plain.float())
    packed = codes.view(torch.uint8).long()
    return table[torch.stack((packed & 15, packed >> 4), 2).flatten(1, 2)] * scales.repeat_interleave(16, 1)

def custom_kernel(data: input_t) -> output_t:
    *operands, c = data
    count = len(operands) // 3
    a, *others = (values(*operands[i::count]) for i in range(count))
    products = [torch.einsum("mkl,nkl->mnl", a, each) for each in others]
    assert count == 3 or len(others[0]) == 128
    c.copy_(products[0][:, :1] if count == 2 else torch.nn.functional.silu(products[0]) * products[1])
    return c
"""
FUNCTIONS = """\
import fp4tune, torch
from fp4tune import QuantizedWeight

def nvfp4_gemv(sfb, sfa, b, a, out):
    fp4tune.nvfp4_gemv(a, b, sfa, sfb, out=out)

def int4_gemv(weights, scales, x, block=128):
    return fp4tune.int4_gemv(weights, scales, x)

def linear(x, codes, scales, global_scale):
    state = dict(codes=codes, scales=scales, global_scale=global_scale)
    return x.double() @ QuantizedWeight.from_state_dict(state).dequantize().double().T

def rounded(x, codes, scales, global_scale, bias):
    state = dict(codes=codes, scales=scales, global_scale=global_scale)
    return torch.nn.functional.linear(x, QuantizedWeight.from_state_dict(state).dequantize().to(x.dtype), bias)

def moe(x, gate, up, down, topk_ids, topk_weights):
    return fp4tune.moe(x, *map(QuantizedWeight.from_state_dict, (gate, up, down)), topk_ids, topk_weights)

kept = []
def remembers(a, b, sfa, sfb):
    kept.append(fp4tune.nvfp4_gemv(a, b, sfa, sfb))
    return kept[0]

def idle(out): pass
def halved(a, b, sfa, sfb): return fp4tune.nvfp4_gemv(a, b, sfa, sfb, alpha=0.5)
def short(out): return out[1:]
def pair(out): return out, out
def misnamed(matrix): pass
def raises(a):
    raise KeyError("no such tile")

def linear16(x, weight, bias): return x.double() @ weight.double().T + bias
def linear8(x, weight, x_scale, weight_scale):
    return (x.double() * x_scale[:, None]) @ (weight.double() * weight_scale[:, None]).T
def moe_shared(x, gate, up, down, topk_ids, topk_weights, shared_gate, shared_up, shared_down, shared_router):
    weights = map(fp4tune.QuantizedWeight.from_state_dict, (gate, up, down, shared_gate, shared_up, shared_down))
    gate, up, down, *shared = weights
    return fp4tune.moe(x, gate, up, down, topk_ids, topk_weights, shared=shared, shared_router=shared_router)
def rms_norm(x, weight, residual, eps): return fp4tune.add_rms_norm(x, residual, weight, eps)
def shared_expert(routed, shared, scale): return scale * routed.double() + shared
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("submission", "task", "utils"):
        sys.modules.pop(name, None)


def checked(folder, text, function, line, **variant):
    """The check's note, or its error as the table shows it."""
    (folder / "mine.py").write_text(text)
    family, shape = line.split()
    located = locate(f"{folder}/mine.py{function and f':{function}'}")
    try:
        found = python_kernel.load(located, family)
        return python_kernel.PythonKernel(
            *found, get_family(family).problem(shape, **variant), torch.device("cpu")
        ).check()
    except Exception as error:
        return f"failed: {python_kernel.explained(error, located.path)}"


@pytest.mark.parametrize("line", ["nvfp4-gemv 130x336x2", "nvfp4-dual-gemm 130x40x7168x2"])
def test_a_submission_gets_the_contests_data(tmp_path, line):
    assert checked(tmp_path, SUBMISSION, "", line) == ""
    assert "elements are wrong" in checked(tmp_path, edited(SUBMISSION, "-4, -6", "-4, -5"), "", line)


@pytest.mark.parametrize(
    "line",
    [
        *("nvfp4-gemv 40x256x2", "int4-gemv 40x256", "linear 4x40x256", "moe 2x32x64x4x2"),
        *("linear16 4x40x256", "rms-norm 4x256", "shared-expert 4x256"),
        *("linear8 4x40x256", "moe-shared 1x128x128x4x2"),
    ],
)
def test_a_plain_function_gets_the_operands_that_it_names(tmp_path, line):
    assert checked(tmp_path, FUNCTIONS, "", line) == ""


def test_the_manuals_function_is_right(tmp_path):
    pages.save_files(pages.ROOT / "docs" / "workbench.md", tmp_path)
    assert checked(tmp_path, (tmp_path / "kernels.py").read_text(), "", "linear 4x40x256", weights="int4") == ""


def test_a_function_that_rounds_more_than_ours_is_timed_with_a_note(tmp_path):
    note = checked(tmp_path, FUNCTIONS, "rounded", "linear 4x256x256")
    assert note.startswith("off by 0.00") and note.endswith("of 1024 elements outside fp4tune's bound")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("remembers", "on new activations, "),
        ("idle", "80 of 80 elements are wrong; [0, 0, 0] is nan"),
        ("halved", "elements are wrong"),
        ("short", "its result has shape [39, 1, 2], not [40, 1, 2]"),
        ("pair", "it returned a tuple"),
        ("misnamed", "its parameter matrix is no operand: choose from a, b, sfa, sfb, sfa_swizzled, sfb_swizzled, out"),
        ("raises", "mine.py:32: KeyError: 'no such tile'"),
        ("absent", "it has no function absent"),
    ],
)
def test_a_function_that_is_wrong_gets_the_cause(tmp_path, function, cause):
    note = checked(tmp_path, FUNCTIONS, function, "nvfp4-gemv 40x256x2")
    assert note.startswith("failed: ") and cause in note


def test_routing_is_refused_as_no_norm_would_show_wrong_ids(tmp_path):
    assert "route has several results" in checked(tmp_path, FUNCTIONS, "idle", "route 1x64x8x2")


def test_a_submission_needs_a_family_with_a_contest(tmp_path):
    assert "int4-gemv has no contest" in checked(tmp_path, SUBMISSION, "", "int4-gemv 40x256")


@pytest.mark.parametrize("encode", [lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(), str.encode])
def test_a_file_imports_from_its_own_folder(tmp_path, encode):
    (tmp_path / "task.py").write_text("input_t = 'its own'")
    (path := tmp_path / "my kernel.txt").write_bytes(encode("import task\ndef f():\n    return task.input_t\n"))
    assert python_kernel.load(locate(f"{path}:f"), "linear")[1]() == "its own"


@pytest.mark.parametrize(
    ("name", "cause"), [("absent.py", "no file absent.py"), (EXAMPLE, "as --kernel"), ("bad.py", "(bad.py, line 2)")]
)
def test_a_file_that_cannot_run_is_refused_before_a_gpu_is_looked_for(fp4, tmp_path, name, cause):
    (tmp_path / "bad.py").write_text("import torch\ndef f(:\n")
    assert cause in fp4(f"bench --shape 128x256 --against {name}", status=2).err


class Event:
    """Of a GPU on which each call of ours takes 10 us and each of theirs 30, and which theirs may wait for."""

    clock_ms, caught_up = 0.0, False

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.at = Event.clock_ms

    def query(self):
        return Event.caught_up

    def elapsed_time(self, end):
        Event.caught_up = False
        return end.at - self.at


@pytest.mark.parametrize("waits", [False, True])
def test_the_function_and_our_kernel_are_timed_alike_on_copies_of_the_weights(tmp_path, monkeypatch, waits):
    family, weights = get_family("int4-gemv"), set()
    problem = family.problem("8x128")

    def ours(inputs, out, *_):
        out.copy_(family.reference(Arguments(inputs)))
        Event.clock_ms += 0.01

    def theirs(weights_, scales, x):
        weights.add(weights_.data_ptr())
        Event.clock_ms, Event.caught_up = Event.clock_ms + 0.03, waits
        return family.reference(Arguments((weights_, scales, x)))

    stand_ins = {"Event": Event, "synchronize": lambda: None, "_sleep": int.bit_length, "empty_cache": lambda: None}
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(timing, "quantized_copies_needed", lambda *_: 3)
    monkeypatch.setattr(timing, "l2_is_cold", lambda *_: True)
    monkeypatch.setattr(comparison, "ProblemData", partial(comparison.ProblemData, device=torch.device("cpu")))
    monkeypatch.setattr(comparison, "load_plan", lambda *_: ours)
    monkeypatch.setattr(comparison, "contestants", lambda *_: [(Entry("fp4tune", "fp4tune"), None)])
    monkeypatch.setattr(python_kernel, "load", lambda *_: ("f", lambda weights, scales, x: theirs(weights, scales, x)))
    chosen = Explanation(problem, GPU, {}, "default", "", None)
    _, queued, mine = comparison.compare(chosen, 0, Rivals(function=Located(tmp_path / "mine.py", None))).entries
    assert (queued.name, queued.us, mine.name, mine.us) == ("fp4tune, queued", approx(10), "mine.py", approx(30))
    assert len(weights) == 3 and ("waited for the host" in mine.note) == waits and "waited" not in queued.note


class Side:
    """In the place of the GPU. A function's name, or the knob `rows`, says how the worker fares."""

    def compare(self, family, chosen, device, rivals):
        conduct = rivals.function and rivals.function.function
        if conduct == "aborts" or chosen.config["rows"] == 1:
            os.abort()
        time.sleep(60 * (conduct == "hangs"))
        theirs = [Entry(each.name, "yours", 30.0, 0.1) for each in [rivals.function] if each]
        served = [Entry("fp4tune, as served", "fp4tune", 5.0, 0.1)] * bool(rivals.served)
        return Comparison([Entry("fp4tune", "fp4tune", 10.0, 0.1), *served, *theirs], True)


def test_a_crash_or_a_hang_costs_only_that_row(fp4, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "local_target", lambda *_: GPU)
    monkeypatch.setattr(isolated, "_Side", Side)
    (tmp_path / "mine.py").write_text("")
    line = "bench --shape 7168x16384x1 --json"

    def rows(more, status):
        (result,) = json.loads(fp4(f"{line} {more}", status).out)
        return result["config"]["rows"], [(each["name"], each["us"], each["note"][:32]) for each in result["kernels"]]

    with mock.patch.object(cloudpickle.cloudpickle, "_PICKLE_BY_VALUE_MODULES", {__name__}):
        ours, served = ("fp4tune", 10.0, ""), ("fp4tune, as served", 5.0, "")
        assert rows("--config rows=8 --against mine.py", 0) == (8, [ours, served, ("mine.py", 30.0, "")])
        assert rows("--against mine.py:aborts", 1)[1] == [
            ours,
            ("mine.py:aborts", None, "crashed: the worker ended with s"),
        ]
        assert "rows=1 row_warps" in fp4(f"{line} --config rows=1", status=1).err
        monkeypatch.setattr(isolated, "DEADLINE", 3)
        assert rows("--against mine.py:hangs", 1)[1] == [ours, ("mine.py:hangs", None, "hung: no answer within 3 s")]


def timed(fp4, line, status=0):
    (result,) = json.loads(fp4(f"bench --json {line}", status).out)
    print(line, *result["kernels"], sep="\n  ", file=sys.__stderr__)
    return {each["name"]: each for each in result["kernels"]}


@pytest.mark.gpu
def test_our_own_submission_is_right_and_its_launches_are_timed(fp4):
    """It launches on the default stream, which a graph's capture would miss."""
    fp4("export --shape 7168x16384x1 --format gpumode -o submission.py")
    rows = timed(fp4, "--shape 7168x16384x1 --against submission.py")
    assert "off by" not in rows["submission.py"]["note"]
    assert min(rows[name]["us"] for name in ("submission.py", "fp4tune, queued")) > 3  # 66 MB at 20 TB/s


@pytest.mark.gpu
def test_a_users_kernel_and_a_function_that_waits_for_the_gpu(fp4, tmp_path):
    (tmp_path / "mine.py").write_text(SUBMISSION)
    rows = timed(fp4, f"--shape 512x2048x2 --kernel {EXAMPLE} --config ROWS=2 --against mine.py")
    assert all(rows[name]["us"] for name in ("gemv.cu", "fp4tune, as served", "read floor", "mine.py"))
    assert "waited for the host" in rows["mine.py"]["note"]


@pytest.mark.gpu
def test_a_function_that_spoils_the_context_costs_only_its_row(fp4, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\ndef nvfp4_gemv(out):\n    return out[torch.tensor([9999]).cuda()]\n"
    )
    rows = timed(fp4, "--shape 512x2048x1 --against mine.py", status=1)
    assert rows["fp4tune"]["us"] and rows["mine.py"]["note"].startswith("crashed: ")


@pytest.mark.gpu
def test_run_checks_one_call(fp4, tmp_path):
    assert "rows=2" in fp4("run --shape 512x2048x2 --config rows=2").out
    assert "result  right" in fp4(f"run --shape 512x2048x2 --kernel {EXAMPLE} --config ROWS=4").out
    (tmp_path / "wrong.cu").write_text(edited(EXAMPLE.read_text(), "16384 * alpha", "8192 * alpha"))
    assert "elements are wrong" in fp4("run --shape 512x2048x2 --kernel wrong.cu", status=1).err
