"""A weight's memory, its pickles, and its independence of torch's ambient state."""

import contextlib
import io
import pickle

import pytest
import torch
from golden import DATA
from tensors import int4_state, normal

import fp4tune
from fp4tune import QuantizedWeight
from fp4tune.formats import FORMATS


def test_pickles_of_the_first_release_load_to_the_same_values_and_packed_bytes():
    saved = torch.load(DATA / "weights_v1.pt")
    assert {"zero_points", "permutation"} < set(saved["weights"]["int4"].state_dict())
    for name, weight in saved["weights"].items():
        assert weight.format == name and torch.equal(weight.dequantize(), saved["values"][name])
        assert torch.equal(weight._data, saved["packed"][name])
    saved = torch.load(DATA / "module_v1.pt", weights_only=False)
    # The order of a float32 sum depends on the CPU, so its error goes by the largest result.
    torch.testing.assert_close(saved["module"](saved["x"]), saved["y"], rtol=0, atol=2**-20 * saved["y"].abs().max())


@pytest.mark.parametrize("name", FORMATS)
def test_a_pickle_names_only_the_public_class(name):
    weight, file = fp4tune.quantize(normal(8, 32), name), io.BytesIO()
    assert b"fp4tune\nQuantizedWeight" in pickle.dumps(weight, 2) and b"fp4tune." not in pickle.dumps(weight, 2)
    torch.save(weight, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True)._data, weight._data)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


AMBIENT = {
    "float16": lambda: default_dtype(torch.float16),
    "float64": lambda: default_dtype(torch.float64),
    "device": lambda: torch.device("meta"),
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("ambient", AMBIENT)
def test_ambient_torch_state_changes_no_byte(ambient):
    tensor, x, act_order = (0.02 * normal(2, 9, 160)).half(), normal(2, 160).half(), int4_state(9, 160, 32)
    nvfp4 = fp4tune.quantize(tensor[0], "nvfp4").state_dict() | {"global_scale": 1.2345e-7}

    def run():
        dense = [fp4tune.quantize(tensor[0], name) for name in FORMATS]
        dense += [QuantizedWeight.from_state_dict(state) for state in (act_order, nvfp4)]
        weights = dense + [fp4tune.quantize(tensor, name) for name in FORMATS]
        weights += [pickle.loads(pickle.dumps(weight)) for weight in weights]
        assert not any(weight._data.is_inference() for weight in weights)
        return [(each._data, each.dequantize()) for each in weights], [fp4tune.linear(x, each) for each in dense]

    with AMBIENT[ambient]():
        results = run()
    torch.testing.assert_close(results, run(), rtol=0, atol=0)


def peak_bytes(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events())
    return int(torch.tensor([nbytes for _, nbytes in changes]).cumsum(0).max())


@pytest.mark.parametrize("name", [*FORMATS, "act-order", "stack"])
def test_dequantize_takes_little_more_than_its_result(name):
    if name == "act-order":
        weight = QuantizedWeight.from_state_dict(int4_state(160, 1024, 32))
    else:
        weight = fp4tune.quantize(*((normal(4, 40, 1024), "nvfp4") if name == "stack" else (normal(160, 1024), name)))
    assert 1 <= peak_bytes(weight.dequantize) / (4 * 160 * 1024) <= 1.25


def test_assign_copies_in_place_when_the_layouts_agree(device):
    state = int4_state(9, 64, 32)
    with torch.inference_mode():
        weight = QuantizedWeight.from_state_dict(state).to(device)
    other = QuantizedWeight.from_state_dict(state | {"codes": ~state["codes"], "permutation": torch.arange(64).flip(0)})
    before, addresses = weight.state_dict(), (weight._data.data_ptr(), weight._permutation.data_ptr())
    assert not weight._assign(QuantizedWeight.from_state_dict(state | {"permutation": None}))
    assert not weight._assign(QuantizedWeight.from_state_dict(state | {"zero_points": None}))
    assert not weight.to("meta")._assign(other)
    assert weight._assign(other) and weight._order == other._order
    assert torch.equal(weight.dequantize().cpu(), other.dequantize())
    assert addresses == (weight._data.data_ptr(), weight._permutation.data_ptr())
    torch.testing.assert_close(before, state, rtol=0, atol=0, check_device=False)


def test_a_wide_weight_can_take_narrow_values_but_not_the_reverse():
    narrow, wide = (fp4tune.quantize(normal(2, 32) * torch.tensor([[1], [size]]), "mxfp4") for size in (1, 1e-10))
    assert not narrow._assign(wide) and wide._assign(narrow)
    assert torch.equal(wide.dequantize(), narrow.dequantize())
