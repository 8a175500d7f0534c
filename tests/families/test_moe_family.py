"""The expert layer's reference against a plain formula, its bound, its limits and its examples."""

import pytest
import torch
from moe_layers import MOE, Layer, odd_routings

import fp4tune
from fp4tune.families.moe import reference
from fp4tune.families.moe.activations import ACTIVATIONS
from fp4tune.families.moe.examples import random_routing
from fp4tune.families.moe.shapes import layouts_of
from fp4tune.formats import FORMATS
from fp4tune.formats.nibbles import unpack_nibbles

VARIANTS = [
    *({"activation": activation} for activation in ACTIVATIONS),
    *({"weights": name, "activation": "relu2", "gated": "no", "dtype": "fp16"} for name in FORMATS),
    {"weights": "int4", "zero_points": "yes", "group_size": 64, "activation": "gelu_tanh", "gated": "no"},
]


def assert_same(layer):
    plain = layer.plain()
    for result in (MOE.reference(layer.arguments), MOE.expected(layer.arguments).exact):
        torch.testing.assert_close(result, plain, rtol=0, atol=1e-6 * float(plain.abs().max()))  # float32 weights


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_reference_is_the_plain_formula(variant, monkeypatch):
    monkeypatch.setitem(reference._CHUNK_ELEMENTS, "cpu", 10_000)
    assert_same(Layer.of((5, 96, 160, 6, 3), **variant).with_biases(torch.float32))


def test_the_reference_takes_any_routing():
    for layer in odd_routings(Layer.of((7, 32, 64, 4, 3)).with_biases(torch.float32)).values():
        assert_same(layer)


def kernel_like(layer, fault=lambda stack, values: None):
    """The layer in float32, with every rounding that a kernel may make, and perhaps with a fault in its weights."""

    def rounded(tensor):
        return tensor.to(layer.x.dtype).float()

    def values(stack):
        result = stack.dequantize()
        if stack.format == "int4" and len(layer.x) > 64:
            state, k = stack.state_dict(), stack.shape[-1]
            group = k if state["group_size"] < 0 else int(state["group_size"])
            scales = rounded(state["scales"] * 1024).repeat_interleave(group, -1)[..., :k]
            zero_points = state["zero_points"].repeat_interleave(group, -1)[..., :k] if "zero_points" in state else 8
            result = rounded((unpack_nibbles(state["codes"]).float() - zero_points) * scales) / 1024
        fault(stack, result)
        return result

    return layer.plain(torch.float32, values, rounded).to(layer.x.dtype)


@pytest.mark.parametrize(
    "variant",
    [
        {"activation": "gpt_oss"},
        {"weights": "int4", "activation": "relu2", "dtype": "fp16", "scale_dtype": "fp32"},
        {"weights": "int4", "group_size": 32, "scale_dtype": "fp16", "activation": "gelu_tanh"},
        # Weights and inner values with a mean, whose rounding errors do not cancel.
        {"weights": "int4", "group_size": "row", "zero_points": "yes", "scale_dtype": "fp32", "gated": "no"},
    ],
    ids=str,
)
def test_the_bound_allows_honest_roundings(variant):
    layer = Layer.of((65, 2048, 128, 2, 2), **variant)
    for each in (layer, odd_routings(layer)["named twice"]):
        each.check(kernel_like(each))


def test_the_bound_allows_inner_values_that_are_subnormal_in_fp16():
    layer = Layer.of((8, 1024, 128, 2, 1), dtype="fp16")
    layer = layer.but(x=layer.x / 1024, down=fp4tune.quantize(layer.down.dequantize() * 1024, "nvfp4"))
    result = kernel_like(layer)
    assert (result - layer.plain()).norm() > 4 * torch.finfo(torch.float16).eps * result.norm()
    layer.check(result)


@pytest.mark.parametrize(("tokens", "weights"), [(1, "nvfp4"), (65, "int4")])
def test_the_bound_catches_one_missing_k_tile(tokens, weights, device):
    """Of one expert. A GPU has time for Mixtral's real sizes, and the CPU for its long rows of down."""
    layer = Layer.of((tokens, 14336, 4096 if device == "cuda" else 128, 2, 2), device, weights=weights)
    layer = layer.but(topk_weights=torch.full_like(layer.topk_weights, 0.5))
    expected = MOE.expected(layer.arguments)
    assert expected.mismatch(kernel_like(layer)) is None
    for faulty in (layer.up, layer.down):
        result = kernel_like(
            layer, lambda stack, values, faulty=faulty: stack is faulty and values[1, :, -128:].zero_()
        )
        assert ((result - expected.exact).abs() > expected.tolerance(result.dtype)).double().mean() > 0.02


def test_the_bound_of_some_tokens_is_that_of_the_whole_call():
    arguments = Layer.of((65, 32, 64, 3, 2), weights="int4").arguments
    torch.testing.assert_close(reference.expected(arguments, slice(-2, None)).slack, MOE.expected(arguments).slack[-2:])


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("1x64x64x2049x2", {}, "experts must be at most 2048"),
        ("1x64x64x128x65", {}, "top must be at most 64"),
        (f"{2**24}x32x32x128x64", {}, r"m x top must be below 2\^30"),
        ("1x48x64x4x2", {"weights": "mxfp4"}, "n must be a multiple of 32 for MXFP4"),
        ("1x64x24x4x2", {}, "k must be a multiple of 16"),
        ("1x64x64x4x2", {"activation": "gpt_oss", "gated": "no"}, "gpt_oss needs a gate"),
    ],
)
def test_a_problem_past_a_limit_is_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        MOE.problem(shape, **options)


def test_routings_are_mildly_uneven():
    ids, weights = random_routing(2048, 128, 8, torch.Generator().manual_seed(0))
    counts = ids.flatten().bincount(minlength=128)
    assert counts.min() > 0 and 2 * 128 < counts.max() < 4 * 128
    assert (ids.sort().values.diff() > 0).all() and torch.allclose(weights.sum(1), torch.ones(2048))


@pytest.mark.parametrize(("tokens", "experts", "top"), [(1, 128, 8), (1, 8, 2), (4, 128, 8), (2, 384, 6)])
def test_timing_walks_through_the_stack(tokens, experts, top):
    problem, generator = MOE.problem((tokens, 16, 16, experts, top)), torch.Generator().manual_seed(0)
    calls = MOE.timed_calls(problem, MOE.example(problem, generator), generator)
    chosen = [set(call.inputs[4].flatten().tolist()) for call in calls]
    assert len(calls) >= 4 and sum(map(len, chosen)) == len(set.union(*chosen))
    assert all((call.inputs[4].sort().values.diff() > 0).all() for call in calls)
    assert MOE.bytes_read(problem, calls[:1]) == len(chosen[0]) * 3 * layouts_of(problem)[0].expert_bytes
    assert MOE.bytes_read(problem, calls) / len(calls) == pytest.approx(MOE.read_bytes(problem), rel=0.1)


def test_an_example_may_have_more_choices_than_experts():
    """As a rank of an expert-parallel model does."""
    problem, generator = MOE.problem((2, 16, 16, 2, 3)), torch.Generator().manual_seed(0)
    for call in MOE.timed_calls(problem, MOE.example(problem, generator), generator):
        assert call.inputs[4].sort().values.tolist() == [[-1, 0, 1]] * 2
