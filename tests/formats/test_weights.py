"""`QuantizedWeight` and `quantize`."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensors import int4_state, normal

import fp4tune
from fp4tune import QuantizedWeight
from fp4tune.formats.nibbles import e2m1_values


@pytest.mark.parametrize(("n", "k", "group"), [(1, 8, 32), (13, 200, 64), (24, 576, 128), (9, 136, -1)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_int4_means_what_its_plain_layout_says_and_gives_it_back(n, k, group, dtype):
    state = int4_state(n, k, group, dtype)
    weight, columns = QuantizedWeight.from_state_dict(state), torch.arange(k)
    groups = columns // (k if group < 0 else group)
    codes = state["codes"][:, columns // 2].int() >> 4 * (columns % 2) & 15
    stored = (codes - state["zero_points"][:, groups]) * state["scales"][:, groups].float()
    assert weight.shape == (n, k) and torch.equal(weight.dequantize()[:, state["permutation"]], stored)
    torch.testing.assert_close(weight.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("options", [("nvfp4", {}), ("mxfp4", {}), ("int4", {"group_size": 32, "zero_points": True})])
def test_pickles_and_copies_hold_the_plain_layout(options):
    weight = fp4tune.quantize(normal(21, 224), options[0], **options[1])
    assert set(weight.__getstate__()) == {"format", *weight.state_dict()}
    for twin in (pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight), weight.to("cpu")):
        assert torch.equal(twin.dequantize(), weight.dequantize())


def test_nvfp4_rounding_matches_modelopt(device):
    golden = load_file(Path(__file__).parents[1] / "data" / "act_nvfp4_a.safetensors", device)
    codes, scales, global_scale = fp4tune.quantize_nvfp4(golden["x"], golden["input_scale"])
    assert torch.equal(codes, golden["packed"])
    assert torch.equal(e2m1_values(codes, scales.float() * global_scale, 16, torch.float32), golden["expected.x"])


def test_quantized_operands_go_straight_into_the_gemv():
    matrix, vector = normal(64, 512), normal(1, 512, seed=1)
    (a, sfa, alpha_a), (b, sfb, alpha_b) = fp4tune.quantize_nvfp4(matrix), fp4tune.quantize_nvfp4(vector)
    result, exact = fp4tune.nvfp4_gemv(a, b, sfa, sfb, alpha=alpha_a * alpha_b), matrix @ vector.T
    assert (result - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("size", [1e-20, 0.02, 1e20])
@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("nvfp4", {}, 0.1),
        ("mxfp4", {}, 0.12),
        ("int4", {}, 0.12),
        ("int4", {"group_size": 32, "zero_points": True}, 0.085),
    ],
)
def test_rounding_error_is_what_four_bits_allow_at_any_size(name, options, error, size):
    tensor = normal(40, 608)
    tensor[3] = 0
    restored = fp4tune.quantize(size * tensor, name, **options).dequantize() / size
    assert (restored - tensor).norm() < error * tensor.norm() and not restored[3].any()


@pytest.mark.parametrize(
    ("name", "options", "bits"),
    [("nvfp4", {}, 4.5), ("mxfp4", {}, 4.25), ("int4", {"zero_points": True}, 4 + 20 / 128)],
)
def test_a_weight_is_hardly_larger_than_its_checkpoint(name, options, bits):
    assert fp4tune.quantize(normal(256, 4096), name, **options).nbytes < 1.02 * 256 * 4096 * bits / 8


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((normal(4, 24), "nvfp4"), {}, ValueError, "multiple of 16"),
        ((normal(4, 12), "int4"), {}, ValueError, "multiple of 8"),
        ((normal(4, 32), "nf4"), {}, ValueError, "unknown format"),
        ((normal(4, 48), "mxfp4"), {}, ValueError, "multiple of 32"),
        ((normal(4, 32), "mxfp4"), {"zero_points": True}, ValueError, "no zero points"),
        ((normal(4, 32), "int4"), {"group_size": 48}, ValueError, "group_size of INT4 must be"),
        ((normal(4, 32), "nvfp4"), {"group_size": 32}, ValueError, "blocks of 16"),
        ((normal(32), "int4"), {}, ValueError, r"shape \[n, k\]"),
        ((normal(4, 32).log(), "int4"), {}, ValueError, "NaN or infinity"),
        ((normal(4, 32).int(), "int4"), {}, TypeError, "only a float tensor"),
    ],
)
def test_quantize_refuses(arguments, options, error, message):
    with pytest.raises(error, match=message):
        fp4tune.quantize(*arguments, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": torch.ones(4, 3).half()}, r"scales must have shape \[4, 2\]"),
        ({"zero_points": torch.full((4, 2), 16, dtype=torch.uint8)}, "from 0 to 15"),
        ({"permutation": torch.zeros(64, dtype=torch.int32)}, "each of 0 to 63 once"),
        ({"group_size": None}, "needs group_size"),
        ({"global_scale": 2.0}, "has no global_scale"),
    ],
)
def test_a_bad_state_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        QuantizedWeight.from_state_dict(int4_state(4, 64, 32) | change)


def test_e2m1_codes_are_not_taken_for_int4_ones():
    state = int4_state(4, 64, 32)
    with pytest.raises(TypeError, match="codes must be uint8, not float4_e2m1fn_x2"):
        QuantizedWeight.from_state_dict(state | {"codes": state["codes"].view(torch.float4_e2m1fn_x2)})


def test_a_deep_copy_has_its_own_memory_and_needs_no_values():
    weight = QuantizedWeight.from_state_dict(int4_state(4, 64, 32))
    twin, values = copy.deepcopy(weight), weight.dequantize()
    weight._data.zero_(), weight._permutation.zero_()
    assert torch.equal(twin.dequantize(), values) and copy.deepcopy(twin.to("meta")).shape == (4, 64)


def test_a_write_to_data_is_refused():
    weight = fp4tune.quantize(torch.ones(8, 32), "nvfp4")
    assert not hasattr(weight, "data")
    with pytest.raises(ValueError, match="cannot be edited"):
        weight.data = torch.zeros(8, 32)


@pytest.mark.parametrize("format", ["nvfp4", "int4", "mxfp4"])
def test_dequantizing_compiles_into_one_graph(format):
    weight = fp4tune.quantize(torch.linspace(-1, 1, 1024).view(16, 64), format)
    compiled = torch.compile(lambda x: x * weight.dequantize(), backend="eager", fullgraph=True)
    assert torch.equal(compiled(torch.ones(64)), weight.dequantize())
