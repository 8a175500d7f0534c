"""Stacks of experts."""

import pickle
from dataclasses import replace

import pytest
import torch
from tensors import int4_state, normal

import fp4tune
from fp4tune import QuantizedWeight
from fp4tune.formats import FORMATS
from fp4tune.formats.layout import Layout

VARIANTS = [(name, {}) for name in FORMATS] + [("int4", {"group_size": size, "zero_points": True}) for size in (32, -1)]


def experts(count, n, k):
    """Of different sizes, so that each has its own factor."""
    return (normal(count, n, k) * 3.0 ** torch.arange(count).remainder(5).view(-1, 1, 1)).bfloat16()


@pytest.mark.parametrize(("name", "options"), VARIANTS)
@pytest.mark.parametrize("k", [32, 192, 352, 256])
def test_a_stack_is_its_experts_quantized_one_by_one(name, options, k, device):
    tensor = experts(3, 13, k).to(device)
    stack = fp4tune.quantize(tensor, name, **options)
    dense = [fp4tune.quantize(each, name, **options) for each in tensor]
    assert stack.shape == (3, 13, k) and Layout.parse(stack._layout_text) == stack._layout
    assert torch.equal(stack.dequantize(), torch.stack([each.dequantize() for each in dense]))
    assert torch.equal(stack._expert(2)._data, dense[2]._data)
    assert torch.equal(stack._expert(1).dequantize(), dense[1].dequantize())
    assert torch.equal(stack._rows(slice(1, None, 2)).dequantize(), stack.dequantize()[:, 1::2])
    twins = (QuantizedWeight.from_state_dict(stack.state_dict()), QuantizedWeight._from_experts(iter(dense), 3))
    for twin in (*twins, pickle.loads(pickle.dumps(stack))):
        assert twin._layout == stack._layout and torch.equal(twin._data, stack._data)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_an_expert_is_laid_out_as_a_dense_weight_but_for_its_short_last_k_tile(name, quarters):
    tensor = experts(2, 16, 128 + 32 * quarters)
    stack, dense = fp4tune.quantize(tensor, name), fp4tune.quantize(tensor[1], name)
    layout = stack._layout
    assert layout.strip_bytes == 512 + 128 * quarters and layout.expert_bytes % 128 == 0
    expert = stack._data[layout.expert_bytes :]
    assert torch.equal(expert[layout.scales_at : layout.factor_at + 4], dense._data[dense._layout.scales_at :])
    words = expert[: layout.scales_at].view(torch.int32).view(2, -1).tolist()
    for strip, (first, last) in enumerate(dense._data[:2048].view(torch.int32).view(2, 2, 128).tolist()):
        places = ((c, g, j) for c in range(quarters) for g in range(8) for j in range(4))
        lanes = ((g, j, c) if FORMATS[name].code_order == "mma" else (g, c, j) for c, g, j in places)
        assert words[strip] == first + [last[16 * g + 4 * (lane ^ g // 2) + word] for g, lane, word in lanes]


def test_each_expert_has_its_own_global_scale_or_all_share_one():
    state = fp4tune.quantize(experts(3, 8, 32), "nvfp4").state_dict()
    assert state["global_scale"].shape == (3,) and len(state["global_scale"].unique()) == 3
    assert QuantizedWeight.from_state_dict(state | {"global_scale": 2}).state_dict()["global_scale"].tolist() == [2] * 3


def test_a_tiny_expert_among_large_ones_keeps_its_precision():
    tensor = normal(2, 8, 128) * torch.tensor([1, 1e-9]).view(2, 1, 1)
    assert (fp4tune.quantize(tensor, "int4").dequantize()[1] - tensor[1]).norm() < 0.13 * tensor[1].norm()


def test_a_stack_may_have_many_experts():
    tensor = experts(520, 8, 32)
    stack = fp4tune.quantize(tensor, "mxfp4")
    assert torch.equal(stack._expert(519).dequantize(), fp4tune.quantize(tensor[519], "mxfp4").dequantize())


@pytest.mark.parametrize(
    ("hidden", "inner"),
    [(2048, 768), (4096, 14336), (2048, 512), (2816, 704), (2880, 2880), (4096, 2048), (7168, 2048)],
)
def test_a_stack_is_hardly_larger_than_its_checkpoint(hidden, inner):
    """The layers of Qwen3-30B-A3B, Mixtral, Qwen3.5-35B-A3B, Gemma-4-26B-A4B, gpt-oss, DeepSeek-V4 and Kimi-K2."""
    variants = [fp4tune.quantize(experts(1, 8, 128), name)._layout for name in FORMATS]
    variants += [Layout("int4", 1, 8, 32, False, "bfloat16"), Layout("int4", 1, 8, 128, True, "float16")]
    for variant in variants:
        for n, k in ((inner, hidden), (hidden, inner)):
            layout = replace(variant, n=n, k=k, experts=8)
            checkpoint = 8 * n * (k / 2 + layout.groups * (layout.scale_bytes + layout.zero_points / 2))
            assert QuantizedWeight._placeholder(layout).nbytes <= 1.02 * checkpoint


def test_linear_and_swiglu_refuse_a_stack():
    stack, x = fp4tune.quantize(experts(3, 8, 32), "nvfp4"), normal(1, 32).bfloat16()
    with pytest.raises(ValueError, match="weight is a stack of 3 experts"):
        fp4tune.linear(x, stack)
    with pytest.raises(ValueError, match="gate is a stack of 3 experts"):
        fp4tune.swiglu(x, stack, stack)


@pytest.mark.parametrize("name", FORMATS)
def test_experts_that_are_packed_together_get_the_bytes_that_each_gets_alone(name):
    sizes = 2.0 ** torch.arange(-16, 19)[:, None, None]
    one_by_one = fp4tune.quantize((experts(35, 12, 160) * sizes).bfloat16(), name)
    together = QuantizedWeight.from_state_dict(one_by_one.state_dict())
    assert together._layout == one_by_one._layout and torch.equal(together._data, one_by_one._data)


def test_a_fault_among_many_experts_is_named_by_its_own():
    state = fp4tune.quantize(experts(35, 8, 32), "mxfp4").state_dict()
    state["scales"][21, 3] = 255
    with pytest.raises(ValueError, match="expert 21: scales holds the E8M0 byte 255"):
        QuantizedWeight.from_state_dict(state)


def test_a_bad_stack_is_refused():
    nvfp4, int4 = (fp4tune.quantize(experts(3, 8, 32), name).state_dict() for name in ("nvfp4", "int4"))
    for state, message in [
        (nvfp4 | {"global_scale": torch.ones(2)}, r"global_scale must have shape \[3\]"),
        (nvfp4 | {"scales": nvfp4["scales"][0]}, r"scales must have shape \[3, n"),
        (int4 | {"permutation": torch.arange(32).flip(0)}, "act-order permutation"),
    ]:
        with pytest.raises(ValueError, match=message):
            QuantizedWeight.from_state_dict(state)
    states = [int4_state(n, 64, 32) | {"permutation": None} for n in (8, 16)]
    with pytest.raises(ValueError, match=r"expert 1: it is 16x64.*but expert 0 is 8x64"):
        QuantizedWeight._from_experts(states, 2)
