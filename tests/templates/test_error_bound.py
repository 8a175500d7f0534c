"""Tensor cores truncate as they add, so with massive activations the error grows with k, like docs/api.md's bound."""

import pytest
import torch
from backends import Card

import fp4tune
from fp4tune.accuracy import ACCUMULATION
from fp4tune.codegen.operands import Arguments
from fp4tune.families import get_family

K = 4096


def guaranteed(k):
    return (32 + 3 * k) * 2.0**-24


def exponents(values):
    return torch.where(values == 0, -1000, torch.frexp(values).exponent - 1)


def truncated(values, steps):
    return (values / steps).trunc() * steps


def hopper_product(x, weights):
    """x times weights^T in one accumulator, as Hopper's tensor cores add.

    Sixteen products and the accumulator are aligned to the largest exponent, and each loses its bits below 2^-25 of it.
    """
    total = torch.zeros(len(x), len(weights), dtype=torch.float64)
    for a, b in zip(x.double().split(16, 1), weights.double().split(16, 1), strict=True):
        largest = torch.maximum((exponents(a)[:, None] + exponents(b)).amax(-1), exponents(total))
        step = 2.0 ** (largest.clamp(min=-900).double() - 25)
        total = truncated(total, step) + truncated(a[:, None] * b, step[..., None]).sum(-1)
        total = truncated(total, 2.0 ** (exponents(total).clamp(min=-900).double() - 23))
    return total


@pytest.fixture(scope="module")
def massive():
    """Each token's first and last activation are massive, and cancel. The weights are positive, so losses add up."""
    generator = torch.Generator().manual_seed(0)
    floats, x = torch.rand(64, K, generator=generator) + 0.5, torch.rand(16, K, generator=generator)
    floats[:, -16:] = floats[:, :16]
    x[:, 0] = 2.0 ** torch.arange(12, 28)
    x[:, -16] = -x[:, 0]
    x, weight = x.bfloat16(), fp4tune.quantize(floats, "nvfp4")
    scale = float(weight.state_dict()["global_scale"])
    blocks = (weight.dequantize().double() / scale).bfloat16().double()  # a code times its block scale is exact
    return x, weight, blocks, scale


def worst_share(result, x, blocks, scale, eps=0.0):
    """The largest error beyond the result's rounding, over sum(|a * b|)."""
    exact = x.double() @ blocks.T * scale
    return float((((result - exact).abs() - eps * exact.abs()) / (x.double().abs() @ blocks.T * scale)).max())


def test_truncation_breaks_a_bound_that_does_not_grow_with_k_but_not_the_stated_one(massive):
    x, _, blocks, scale = massive
    assert 10 * ACCUMULATION < worst_share(hopper_product(x, blocks) * scale, x, blocks, scale) < guaranteed(K)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["mma", "ring", "even", "wgmma", "balanced", "gemm"])
def test_a_card_keeps_the_stated_bound_and_truncates_as_modelled(massive, kernel):
    x, weight, blocks, scale = massive
    config = {"kernel": kernel} | {k.name: k.values[0] for k in get_family("linear").kernel({"kernel": kernel}).knobs}
    result = Card().result("sm_90a", config, Arguments((x, weight._data, None), (), weight._layout_text), "linear")
    assert worst_share(result.double(), x, blocks, scale, eps=2.0**-7) < guaranteed(K)
    if kernel in ("wgmma", "balanced", "gemm"):  # these go through k in its order, with one accumulator
        assert torch.equal(result, (hopper_product(x, blocks).float() * scale).bfloat16())
