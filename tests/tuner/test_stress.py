"""The verdicts of the check of users' kernels, on programs that write the CPU's memory."""

import ctypes
import itertools
import re
from types import SimpleNamespace

import fakes
import numpy as np
import pytest
import torch
import toy

from fp4tune.codegen.operands import Arguments
from fp4tune.families import get_family
from fp4tune.tuner.measure import stress, timing
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.user_kernels.contract import contract_of

N = 64


def floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def memory(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


def verdict_on(problem, *launches):
    """Of a kernel that takes every plain operand. The two functions stand for its plain and its shaken build."""
    signature = get_family(problem.family).signature(problem)
    contract = contract_of(problem, [*(each.name for each in signature.inputs), *signature.factors], (), (), False)
    alike = {"contract": contract, "workspace_bytes": 4, "packed_bytes": {}, "pack": lambda _: None, "overlaps": False}
    test = stress.StressTest(ProblemData(problem, device=torch.device("cpu")), contract)
    return str(test.mismatch(*(SimpleNamespace(launch=launch, **alike) for launch in launches)))


def program(change=None):
    """Adds x and y, and then lets `change` spoil the result. The output is given with one element past its end."""
    runs = itertools.count()

    def launch(pointers, integers, factors, scratch):
        x, y, out, workspace = map(floats, (*pointers, scratch), (N, N, N + 1, 1))
        out[:N] = x + y
        if change:
            change(out, workspace, next(runs))

    return launch


def now_and_then(out, workspace, run):
    out[3] += run % 3


def always(out, workspace, run):
    out[3:9] += 1


def in_the_last_bits(out, workspace, run):
    out[:N] += 1e-4 * run


def past_the_end(out, workspace, run):
    out[N] = 0


def from_the_workspace(out, workspace, run):
    out[0] += workspace[0]
    workspace[0] = 0


@pytest.mark.parametrize(
    ("plain", "shaken", "verdict"),
    [
        (None, None, "None"),
        (always, always, r"6 of 64 elements are wrong; \[3\] is .*; \[4\] is .*; \[5\] is [^;]*"),
        (now_and_then, None, "it has a race: its results differ from run to run, and on other inputs, 1 of 64 .*"),
        (always, now_and_then, "it has a race: its results differ .*"),
        (None, now_and_then, "it has a race: when some warps are delayed, .*"),
        (in_the_last_bits, None, "two runs gave different bits.*"),
        (None, in_the_last_bits, "two runs gave different bits.*"),
        (past_the_end, past_the_end, "it wrote outside its output"),
        (from_the_workspace, from_the_workspace, r"1 of 64 elements are wrong; \[0\] is nan.*"),
    ],
)
def test_verdicts(plain, shaken, verdict):
    with toy.registered() as family:
        assert re.fullmatch(verdict, verdict_on(family.problem([N]), program(plain), program(shaken)))


@pytest.mark.parametrize(("largest_scale", "verdict"), [(448, "None"), (255, "on quantize_nvfp4's output, .*")])
def test_a_kernel_is_run_on_real_data_too(largest_scale, verdict):
    family = get_family("nvfp4-gemv")
    problem = family.problem("4x64")

    def launch(pointers, integers, factors, scratch):
        *inputs, alpha, out = pointers
        sizes = (4 * 32, 32, 4 * 4, 4)
        a, b, sfa, sfb = (torch.from_numpy(memory(*each)) for each in zip(inputs, sizes, strict=True))
        sfa, sfb = (each.view(torch.float8_e4m3fn).float().clamp(max=largest_scale) for each in (sfa, sfb))
        alpha = torch.from_numpy(floats(alpha, 1)) if alpha else None
        scales = (each.to(torch.float8_e4m3fn).view(-1, 4) for each in (sfa, sfb))
        result = family.reference(Arguments((a.view(4, -1), b.view(1, -1), *scales, alpha), factors))
        memory(out, 8)[:] = result.flatten().half().view(torch.uint8).numpy()

    assert re.fullmatch(verdict, verdict_on(problem, launch, launch))


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(timing, "_l2_bytes", lambda: 0)
    monkeypatch.setattr(timing, "_free_bytes", lambda: 0)
    monkeypatch.setattr(timing, "ROTATED_BYTES", 1)
    monkeypatch.setattr(stress, "_scrubber", lambda _: SimpleNamespace(launch=lambda *_: None))
    monkeypatch.setattr(stress, "local_target", lambda _: fakes.GPU)
