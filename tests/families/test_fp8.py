"""What the FP8 kernels round, how much that costs, and what it must not touch."""

import formulas
import numpy as np
import pytest
import torch
from backends import target_for
from emulation import edited

import fp4tune
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.render import render
from fp4tune.families import fp8, get_family
from fp4tune.formats import packing

LINEAR, HOPPER = get_family("linear"), target_for("sm_90a")
KINDS = {
    "nvfp4": {"format": "nvfp4"},
    "mxfp4": {"format": "mxfp4"},
    "int4": {"format": "int4"},
    "int4-32-zeros": {"format": "int4", "group_size": 32, "zero_points": True},
}
CONFIG = {"kernel": "fp8", "tokens": 64, "groups": 1, "stages": 3, "weight_stages": 2, "unroll": 2}
CONFIG |= {"multicast": 1, "split": 1, "persistent": 0, "overlap": 1}
# Every finite E4M3 magnitude, in the order of its byte.
E4M3 = np.array([(8 * (e > 0) + m) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)][:-1])


def nearest_e4m3(values):
    """By a search of the table. A tie goes to the even byte."""
    distances = np.abs(np.abs(values)[..., None] - E4M3)
    ties = distances == distances.min(-1, keepdims=True)
    return np.sign(values) * E4M3[np.argmax(ties * (2 - np.arange(len(E4M3)) % 2), -1)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def call(x, weight):
    assert weight._fp8_text
    return Arguments((x, weight._data, None), (), weight._fp8_text)


def test_each_token_is_scaled_to_448_and_rounded_to_nearest():
    x = (normal(12, 200) * 10 ** (3 * normal(12, 200, seed=1).tanh()) * 10 ** (8 * normal(12, 1, seed=2))).bfloat16()
    given = formulas.array(x).astype(np.float32)
    largest = np.abs(given).max(1, keepdims=True)
    expected = nearest_e4m3(given * (np.float32(448) / largest)) * largest.astype(float) / 448
    np.testing.assert_allclose(fp8.round_tokens(x), expected, rtol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_rounded_as_the_manual_says(kind):
    weight = fp4tune.quantize((normal(9, 256) * 2 ** (2 * normal(9, 1, seed=1))).bfloat16(), **KINDS[kind])
    state = weight.state_dict()
    exact, scales = formulas.matrix(state), formulas.array(state["scales"])
    if kind == "nvfp4":
        unit = 6 * float(state["global_scale"])
        expected = nearest_e4m3((exact / unit).astype(np.float32)) * unit
    elif kind == "int4-32-zeros":
        unit = 2.0 ** (np.floor(np.log2(scales.max())) - 3)
        expected = nearest_e4m3((exact / unit).astype(np.float16).astype(float)) * unit
    else:
        expected = exact
    assert weight._fp8_text and (kind in ("int4", "mxfp4")) == np.array_equal(expected, exact)
    np.testing.assert_allclose(packing.fp8_values(weight._data, weight._layout, slice(0, 9)), expected, rtol=1e-12)


@pytest.mark.parametrize("outliers", [1, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_a_layers_error_on_gaussian_data(kind, outliers):
    x = normal(256, 2048)
    x[:, 5::256] *= outliers
    arguments = call(x.bfloat16(), fp4tune.quantize(normal(256, 2048, seed=1).bfloat16(), **KINDS[kind]))
    exact = LINEAR.reference(arguments)
    error = float((LINEAR.expected(arguments).exact - exact).norm() / exact.norm())
    print(f"{kind} with outliers of {outliers}: {error:.2%}")
    assert 0.015 < error <= (0.04 if "int4" in kind else 0.032)


def one_sign_call(kind, k):
    """Tokens of positive values: plain, constant, and with one channel that dwarfs the others by up to 2^15."""
    x = normal(64, k).abs()
    x[16:32] = torch.linspace(1, 2, 16)[:, None]
    x[32:, 0] = 2 ** torch.linspace(4, 15, 32)
    return call((x / 4).half(), fp4tune.quantize((normal(8, k, seed=1).abs() / k).half(), **KINDS[kind]))


def loss(result, arguments):
    return float((1 - result / LINEAR.expected(arguments).exact).abs().max())


@pytest.mark.parametrize("kind", ["nvfp4", "int4"])
def test_long_sums_of_one_sign_lose_under_one_percent(backend, kind):
    arguments = one_sign_call(kind, 2048 if type(backend).__name__ == "Host" else 14336)
    lost = loss(backend.result("sm_90a", CONFIG, arguments, "linear"), arguments)
    print(f"{kind} loses {lost:.2%}")
    assert lost < 0.01


def test_without_promotion_they_would_lose_more(emulator):
    arguments, out = one_sign_call("nvfp4", 2048), torch.zeros(64, 8).half()
    problem = LINEAR.bind(arguments, out).problem
    source = edited(render(problem, HOPPER, CONFIG), r"8 \* FIRST, j > 0", "8 * FIRST, true")
    source = edited(source, r"float sums\[COUNT / 2\];", "auto& sums = *(float(*)[COUNT / 2])acc;")
    emulator.run(HOPPER, CONFIG, problem, arguments, out, source=edited(source, r"acc\[FIRST / 2 \+ e\] = .*", ""))
    assert 0.02 < loss(out, arguments) < 0.2


def test_odd_tokens_affect_no_other(backend):
    weight, x = fp4tune.quantize(normal(8, 256).bfloat16() / 64, "nvfp4"), normal(40, 256, seed=1).bfloat16()
    usual = backend.check("sm_90a", CONFIG, call(x, weight), "linear").clone()
    x[1], x[2], x[3], x[4, 7], x[5, 200] = 0, x[2] * 2.0**100, x[3] * 2.0**-100, float("nan"), float("inf")
    odd = backend.result("sm_90a", CONFIG, call(x, weight), "linear")
    assert torch.equal(odd[6:], usual[6:]) and torch.equal(odd[0], usual[0]) and not odd[1].any()
    assert torch.equal(odd[2], usual[2] * 2.0**100) and torch.equal(odd[3], usual[3] * 2.0**-100)
    assert odd[4:6].isnan().all()


@pytest.mark.parametrize(
    ("kind", "fits", "too_small"), [("nvfp4", 13, 15), ("mxfp4", 14, 15), ("int4-32-zeros", 10, 12)]
)
def test_a_weight_fits_only_if_none_of_its_blocks_would_be_flushed(kind, fits, too_small):
    def with_a_block_at(depth, factor=1):
        matrix = normal(1, 32).repeat(8, 4)
        matrix[3, 32:64] *= factor * 2.0**-depth
        return fp4tune.quantize(matrix.bfloat16(), **KINDS[kind])

    assert not with_a_block_at(too_small)._fp8_text and with_a_block_at(too_small, 0)._fp8_text
    weight = with_a_block_at(fits)
    rounded, exact = packing.fp8_values(weight._data, weight._layout, slice(3, 4))[0], weight.dequantize()[3]
    assert weight._fp8_text and torch.equal(rounded == 0, exact == 0)
    assert (rounded - exact)[32:64].abs().max() <= exact[32:64].abs().max() / 16


def test_a_group_of_zeros_may_have_any_scale_but_no_other_an_infinite_one():
    state = fp4tune.quantize(normal(8, 72).half(), "int4", group_size=32).state_dict()
    state["codes"][2, 32:], state["scales"][2, 2] = 0x88, 2.0**-24
    assert fp4tune.QuantizedWeight.from_state_dict(state)._fp8_text
    state["scales"][2, 1] = float("inf")
    assert not fp4tune.QuantizedWeight.from_state_dict(state)._fp8_text
