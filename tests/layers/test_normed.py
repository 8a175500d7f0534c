"""The residual add and the norm in the launch that quantizes an FP8 product's activations."""

import pytest
import torch
from backends import target_for
from cases import example

from fp4tune.codegen.operands import Arguments
from fp4tune.families import get_family
from fp4tune.families.packed import layout_of
from fp4tune.layers import normed
from fp4tune.layers.dense import Dense, PartRun
from fp4tune.runtime import choice

EPS = 0.125
CASES = [
    ("linear", "64x40x1160", {"weights": "int4"}, "plain"),
    ("swiglu", "64x24x272", {"weights": "nvfp4", "dtype": "fp16"}, "gemma"),
    ("linear", "64x9x96", {"weights": "mxfp4"}, "gemma"),
]


def operands_of(problem, tokens, norm, device="cpu"):
    """The product's example and the norm's, with a check of the two results."""
    own = get_family("rms-norm").problem(problem.sizes[::2], dtype=problem.option("dtype"), norm=norm)
    call, (x, weight, residual) = example(problem, 1, device), example(own, 2, device).inputs
    x, residual = x[:tokens], residual[:tokens]
    both = get_family("rms-norm").reference(Arguments((x, weight, residual), (EPS,), norm)).to(x.dtype)

    def check(y, total):
        expected = get_family(problem.family).expected(call._replace(inputs=(both[0], *call.inputs[1:])))
        assert expected.mismatch(y) is None and torch.equal(total, both[1])

    return call._replace(inputs=(x, *call.inputs[1:])), residual, weight, check


@pytest.mark.parametrize(("name", "shape", "options", "norm"), CASES)
def test_the_kernel_is_the_product_of_the_norm(emulator, name, shape, options, norm):
    family, target = get_family(name), target_for("sm_90a")
    problem = family.problem(shape, compute="fp8", **options)
    source, schedule, signature = normed.with_norm(problem, target, family.default(problem, target), norm)
    call, residual, weight, check = operands_of(problem, 37, norm)
    y, total = residual.new_empty(37, problem["n"]), torch.full_like(residual, torch.nan)
    inputs, numbers = (*call.inputs, residual, weight, total), (*family.bind(call, y).integers, EPS)
    emulator.execute(emulator.build(source, schedule, 90), schedule, signature, inputs, y, numbers)
    check(y, total)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper")
@pytest.mark.parametrize(("name", "shape", "options", "norm"), [*CASES, ("swiglu", "256x512x16384", {}, "plain")])
def test_a_layer_takes_its_norm_only_where_fp8_serves(monkeypatch, name, shape, options, norm):
    monkeypatch.setattr(choice, "served_as", lambda problem, _: problem)  # these are too small to gain by FP8
    problem = get_family(name).problem(shape, compute="fp8", **options)
    call, residual, weight, check = operands_of(problem, problem["m"] - 3, norm, "cuda")
    x, *matrices, bias = (*call.inputs, *[None] * (name == "swiglu"))
    dense = Dense((PartRun(layout_of(problem)),) * len(matrices), name == "swiglu", problem["m"])
    data = matrices[0].new_zeros(dense.steps[-1].data.stop)
    for step, matrix in zip(dense.steps, matrices, strict=True):
        data[step.data] = matrix
    torch.cuda.synchronize()
    check(*normed.normed_product(dense, data, bias, x, residual, weight, EPS, norm))
    assert normed.normed_product(dense, data, bias, x[:32], residual[:32], weight, EPS, norm) is None
    misaligned = weight.new_zeros(len(weight) + 1)[1:]
    assert normed.normed_product(dense, data, bias, x, residual, misaligned, EPS, norm) is None
