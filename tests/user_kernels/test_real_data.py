"""The calls with real data's ranges: sound kernels keep the bound on them, and those that save on bits do not."""

import pytest
import torch
from backends import target_for

from fp4tune import extend
from fp4tune.codegen.kernel import TemplateKernel
from fp4tune.families import BUILT_IN, STEP, get_family
from fp4tune.user_kernels.real_data import real_calls

GEMV, INT4, DUAL = map(get_family, ("nvfp4-gemv", "int4-gemv", "nvfp4-dual-gemm"))
DTYPES = ("float32", "float16", "bfloat16")
PROBLEMS = [GEMV.problem("20x1024x2"), DUAL.problem("8x32x256"), *(INT4.problem("20x1024", dtype=d) for d in DTYPES)]
LAYERS = [
    get_family("linear").problem("2x300x256", weights=weights, dtype=dtype)
    for weights in ("int4", "nvfp4", "mxfp4")
    for dtype in DTYPES[1:]
]
TARGET = target_for("sm_90a")


def calls(problem):
    return dict(real_calls(problem, torch.Generator().manual_seed(0)))


def test_every_family_that_takes_users_kernels_has_them():
    assert {family.name for family in BUILT_IN if not family.packed_weights and family not in STEP} == {
        each.family for each in PROBLEMS
    }


@pytest.mark.parametrize(
    "problem",
    [
        *PROBLEMS,
        GEMV.problem("1x16"),
        GEMV.problem("300x48x3"),
        DUAL.problem("3x300x16x2"),
        INT4.problem("3x8"),
        *LAYERS,
    ],
    ids=str,
)
def test_they_are_dense_calls_of_the_problem_with_results_that_can_be_judged(problem):
    family = get_family(problem.family)
    usual = family.bind(family.example(problem, torch.Generator()), None)
    found = calls(problem)
    assert len(found) == 3
    for call in found.values():
        expected = family.expected(call)
        assert family.bind(call, None) == usual and expected.finite_in(usual.out_dtype)
        assert expected.mismatch(torch.zeros_like(expected.exact, dtype=usual.out_dtype))


@pytest.mark.parametrize(
    ("problem", "kernel"),
    [(p, each) for p in PROBLEMS for each in get_family(p.family).kernels if isinstance(each, TemplateKernel)],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_the_built_in_kernels_pass(backend, problem, kernel):
    family = get_family(problem.family)
    config = next(each for each in kernel.configs(problem, TARGET) if not family.illegal(problem, TARGET, each))
    for call in calls(problem).values():
        backend.check(TARGET.arch, config, call, family.name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [GEMV.problem("7168x16384"), DUAL.problem("256x4096x7168"), *(INT4.problem("4096x14336", dtype=d) for d in DTYPES)],
    ids=str,
)
def test_the_dispatched_kernels_pass_at_a_models_sizes(problem):
    for words, call in real_calls(problem, torch.Generator("cuda").manual_seed(0)):
        result = extend.call(problem.family, *call.inputs, factors=call.factors)
        assert get_family(problem.family).expected(call).mismatch(result) is None, words


def halved(tensor):
    return tensor.half().to(tensor.dtype)


@pytest.mark.parametrize(("dtype", "operand"), [("bfloat16", 2), ("float32", 2), *((each, 1) for each in DTYPES)])
def test_int4_scales_or_activations_in_a_half_are_caught(dtype, operand):
    def passes(call):
        inputs = tuple(halved(each) if place == operand else each for place, each in enumerate(call.inputs))
        result, exact = (INT4.reference(each) for each in (call._replace(inputs=inputs), call))
        return (result - exact).norm() < 0.01 * exact.norm()  # so it is the range that shows, and not the rounding

    problem = INT4.problem("20x1024", dtype=dtype)
    assert passes(INT4.example(problem, torch.Generator().manual_seed(0)))
    assert not all(map(passes, calls(problem).values()))


def test_the_dual_gemm_has_gates_that_overflow_an_exponential():
    call = calls(PROBLEMS[1])["large activations with outliers"]
    a, b1, _, sfa, sfb1, *_ = call.inputs
    gates = GEMV.reference(call._replace(inputs=(b1, a, sfb1, sfa, None), factors=call.factors[:1]))
    assert gates.abs().float().exp().isinf().any()
