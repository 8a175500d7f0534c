"""MXFP4 weights: their values, and the range of their scales."""

import pytest
import torch
from golden import golden, read
from tensors import normal

import fp4tune
from fp4tune import QuantizedWeight
from fp4tune.families import get_family

MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
ALL_CODES = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2, dtype=torch.uint8)


def weight_of(scales, codes=ALL_CODES):
    """One row for each scale byte."""
    state = {"codes": codes.expand(len(scales), 16), "scales": torch.tensor(scales, dtype=torch.uint8)[:, None]}
    return QuantizedWeight.from_state_dict(state)


@pytest.mark.parametrize("name", ["ct_mxfp4", "gptoss_mxfp4"])
def test_golden_files_decode_to_their_writers_values_and_round_back_to_them(name, device):
    tensors = {key.rpartition(".")[2]: tensor.to(device) for key, tensor in read(golden(name))[0].items()}
    values = tensors.pop("weight")
    codes, scales = sorted(tensors.values(), key=torch.numel, reverse=True)
    weight = QuantizedWeight.from_state_dict({"codes": codes.view(*values.shape[:-1], -1), "scales": scales})
    assert weight.format == "mxfp4" and torch.equal(weight.dequantize(), values)
    again = fp4tune.quantize(values, "mxfp4")
    assert torch.equal(again.dequantize(), values) and torch.equal(again.state_dict()["scales"], scales)


@pytest.mark.parametrize("emax", [0, 1, 80, 160, 240, 252])
def test_every_exponent_decodes_exactly_and_comes_back(emax, device):
    scales = list(range(max(0, emax - 80), emax + 1))
    weight = weight_of(scales).to(device)
    row = [sign * magnitude for sign in (1, -1) for magnitude in MAGNITUDES] * 2
    assert weight.dequantize().tolist() == [[value * 2.0 ** (e - 127) for value in row] for e in scales]
    assert weight.state_dict()["scales"].flatten().tolist() == scales


def test_packed_scales_are_relative_to_the_largest():
    weight = weight_of([120, 117])
    layout = weight._layout
    assert weight._data[layout.scales_at : layout.factor_at].tolist() == [254, 0, 0, 0, 251] + [0] * 27
    assert weight._data[layout.factor_at :].view(torch.float32).item() == 2.0**-7
    state = weight.state_dict()
    as_float8 = QuantizedWeight.from_state_dict(state | {"scales": state["scales"].view(torch.float8_e8m0fnu)})
    assert torch.equal(as_float8._data, weight._data)


@pytest.mark.parametrize(
    ("scales", "message"), [([255], "255, which is NaN"), ([253], "overflow float32"), ([127, 46], r"at most 2\^80")]
)
def test_scales_that_no_kernel_could_serve_are_refused(scales, message):
    with pytest.raises(ValueError, match=message):
        weight_of(scales)


def test_only_nonzero_blocks_make_a_weight_wide_and_only_float16_cares():
    narrow, wide = weight_of([127, 103]), weight_of([127, 102])
    zeros = weight_of([252, 0], torch.stack([ALL_CODES, torch.full_like(ALL_CODES, 0x80)]))
    assert [each._layout.scale_range for each in (narrow, wide, zeros)] == ["narrow", "wide", "narrow"]
    assert zeros.state_dict()["scales"].flatten().tolist() == [252, 0]
    assert QuantizedWeight._from_experts([narrow, wide, narrow], 3)._layout.scale_range == "wide"
    for dtype, expected in (("float16", "wide"), ("bfloat16", "narrow")):
        problem = get_family("linear").problem((1, 2, 32), dtype=dtype, **wide._layout.variant)
        assert problem.option("scale_range") == expected


def test_a_wide_and_a_narrow_weight_meet_in_swiglu(device):
    narrow, wide = weight_of([127, 103, 126]).to(device), weight_of([102, 127, 126]).to(device)
    x = normal(3, 32).half().to(device)
    for gate, up in ((narrow, wide), (wide, narrow)):
        exact = torch.nn.functional.silu(x.float() @ gate.dequantize().T) * (x.float() @ up.dequantize().T)
        torch.testing.assert_close(fp4tune.swiglu(x, gate, up).float(), exact, rtol=2e-3, atol=2.0**-23)


def test_a_block_takes_the_next_scale_from_seven_up():
    tensor = torch.zeros(3, 32)
    tensor[:, 0] = torch.tensor([4.0, 6.99, -7.0])
    weight = fp4tune.quantize(tensor, "mxfp4")
    assert weight.state_dict()["scales"].flatten().tolist() == [127, 127, 128]
    assert weight.dequantize()[:, 0].tolist() == [4, 6, -8]


@pytest.mark.parametrize("sizes", [(3.4e38, 1.0, 1e-44, 0.0), (1e-38, 1e-45, 0.0), (0.0,), (1.0, 1e-20, 1e-30)])
def test_quantize_takes_any_finite_tensor(sizes):
    tensor = torch.tensor(sizes)[:, None].expand(-1, 32)
    values = fp4tune.quantize(tensor, "mxfp4").dequantize()
    assert ((values - tensor).abs() <= 0.25 * tensor + max(2.0**-128, 2.0**-80 * sizes[0])).all()
