"""Which rows are one launch, and weights that are brought to one variant."""

from dataclasses import replace

import pytest
import torch
from golden import DATA
from tensors import normal

import fp4tune
from fp4tune.checkpoints.layer import Summary
from fp4tune.formats import packing
from fp4tune.formats.layout import Layout
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.layers.fuse import runs_of
from fp4tune.layers.pack import in_one_variant

LAYOUT = Layout("int4", 16, 256, 128, False, "float16")
PART = Summary(LAYOUT, None, 1.0)


@pytest.mark.parametrize(
    ("change", "joins"),
    [
        ({"layout": replace(LAYOUT, n=8, scale_range="wide")}, True),
        ({"layout": replace(LAYOUT, k=128)}, False),
        ({"layout": replace(LAYOUT, zero_points=True)}, False),
        ({"order": b"other"}, False),
        ({"global_scale": 1 + 2**-23}, False),
    ],
)
def test_neighbours_are_one_launch_unless_they_differ_in_more_than_their_rows(change, joins):
    parts = [PART, PART, PART._replace(**change)]
    assert runs_of(parts) == ([slice(0, 3)] if joins else [slice(0, 2), slice(2, 3)])
    assert runs_of(parts, [1])[0] == slice(0, 1)


@pytest.mark.parametrize("shape", [(8, 256), (2, 8, 256)])
def test_one_variant_changes_no_value(shape, device):
    options = [{"group_size": -1}, {"group_size": 128, "zero_points": True}, {"group_size": 32}]
    weights = [fp4tune.quantize(normal(*shape).half(), "int4", **each).to(device) for each in options]
    states = in_one_variant([weight.state_dict() for weight in weights], None)
    for weight, alike in zip(weights, map(QuantizedWeight.from_state_dict, states), strict=True):
        assert (alike._layout.group_size, alike._layout.zero_points) == (32, True)
        assert torch.equal(alike.dequantize(), weight.dequantize())


def test_loading_packs_q_k_and_v_once(monkeypatch, device):
    pytest.importorskip("transformers")
    monkeypatch.setattr(packing, "unpack", lambda *_: pytest.fail("a weight was unpacked"))
    model = fp4tune.load_model(DATA / "tiny_ct_w4a16", device=device, precompile_tokens=0)
    (whole,) = model.model.layers[0].self_attn._projections.weights
    assert whole.shape == (256, 128) and whole.device.type == torch.device(device).type
