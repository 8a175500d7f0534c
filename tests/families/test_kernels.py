"""Every template against the float64 reference, emulated and on a card."""

import re

import pytest
import torch
from backends import Host, target_for
from cases import CASES, example
from emulation import EmulationError, edited

from fp4tune.codegen.render import render
from fp4tune.families import get_family


@pytest.mark.parametrize("case", CASES, ids=str)
def test_result_is_within_the_bound(backend, case):
    arguments = example(case.problem)
    result = backend.check(case.arch, case.config, arguments, case.problem.family)
    assert result.isfinite().all()


@pytest.mark.parametrize("case", [case for case in CASES if case.problem.family == "swiglu"][::2], ids=str)
def test_fewer_tokens_than_the_bucket_into_a_strided_out(emulator, case):
    arguments, tokens = example(case.problem), case.problem["m"] // 2 + 1
    x = arguments.inputs[0][:tokens].clone()
    frame = torch.zeros(case.problem["m"] + 1, 2 * case.problem["n"], dtype=x.dtype)
    out = frame[:tokens, 1::2]
    Host(emulator).check(case.arch, case.config, arguments._replace(inputs=(x, *arguments.inputs[1:])), "swiglu", out)
    assert not frame[tokens:].any() and not frame[:, ::2].any()


@pytest.mark.parametrize(
    ("sound", "broken", "symptom"),
    [
        ("vector < ROW_VECTORS", "vector <= ROW_VECTORS", "heap-buffer-overflow"),
        ("b + byte)", "b + byte + 4)", "misaligned"),
        (
            "partial[row_warp][lane][k_warp]",
            "(&partial[row_warp][lane][k_warp])[ROWS * SLICES]",
            "global-buffer-overflow",
        ),
        ("__syncthreads();", "", "elements are wrong"),
    ],
)
def test_emulation_notices_a_broken_kernel(emulator, sound, broken, symptom):
    family, target = get_family("nvfp4-gemv"), target_for("sm_90a")
    problem = family.problem("4x2880")
    config = family.default(problem, target) | {"k_warps": 4, "vector": 16, "unroll": 1, "split": 1}
    source, arguments, out = render(problem, target, config), example(problem), torch.zeros(4, 1, 1).half()
    source = edited(source, re.escape(sound), broken)
    try:
        emulator.run(target, config, problem, arguments, out, source=source)
        complaint = family.expected(arguments).mismatch(out)
    except EmulationError as error:
        complaint = str(error)
    assert symptom in complaint
