"""`load_state_dict` writes into the memory that a captured CUDA graph reads, and changes no other holder's weight."""

import contextlib
import copy

import pytest
import torch
from blocks import Attention, block
from tensors import int4_state, normal
from torch import nn

import fp4tune
from fp4tune import QuantizedWeight
from fp4tune.formats import FORMATS
from fp4tune.integrations.torch.fusing import fuse
from fp4tune.nn import Linear


def permuted(n, seed):
    state = int4_state(n, 64, 32)
    changed = {"codes": state["codes"] ^ seed, "permutation": state["permutation"].roll(seed)}
    return Linear(QuantizedWeight.from_state_dict(state | changed))


def permuted_attention(seed):
    attention = Attention()
    attention.q_proj, attention.k_proj, attention.v_proj = (permuted(n, seed) for n in (32, 16, 16))
    return fuse(attention)


def attention_with_three_global_scales(seed):
    attention = block()[0]
    for index, layer in enumerate(attention.children()):
        layer.weight = fp4tune.quantize(normal(layer.out_features, 64, seed=seed) * (index + 2), "nvfp4")
    return attention


MODELS = {name: lambda seed, name=name: block(name, seed) for name in FORMATS} | {
    "permuted": lambda seed: permuted(8, seed),
    "permuted attention": permuted_attention,
    "attention kept apart": attention_with_three_global_scales,
}


def memory(model):
    """The tensors that launches read."""
    layers = [each for each in model.modules() if isinstance(each, Linear)]
    weights = [w for each in layers for w in (each._shared.weights if hasattr(each, "_shared") else [each.weight])]
    return [t for weight in weights for t in (weight._data, weight._permutation) if t is not None]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_the_weights_stay_where_they_are(make, mode):
    model, other, x = make(1), make(2), normal(3, 64).bfloat16()
    held, before, snapshot = memory(model), model(x), copy.deepcopy(model.state_dict())
    assert not torch.equal(before, other(x))
    for state, wanted in ((other.state_dict(), other(x)), (snapshot, before)):
        with mode():
            model.load_state_dict(state)
        assert [t.data_ptr() for t in memory(model)] == [t.data_ptr() for t in held]
        assert torch.equal(model(x), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_captured_graph_sees_the_new_weights(make):
    model, other, x = make(1).cuda(), make(2).cuda(), normal(3, 64).to("cuda", torch.bfloat16)
    before, graph = model(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(x)
    model.load_state_dict({name: tensor.cpu() for name, tensor in other.state_dict().items()})
    graph.replay()
    assert torch.equal(result, other(x)) and not torch.equal(result, before)


def test_other_holders_of_a_weight_keep_its_values(device):
    weight = permuted(8, 1).weight.to(device)
    values, model = weight.dequantize(), nn.ModuleList([Linear(weight) for _ in range(3)])
    snapshot, others = model[0].state_dict(), [permuted(8, seed).to(device) for seed in (2, 3)]
    model[:2].load_state_dict(nn.ModuleList(others).state_dict())
    for layer, wanted in zip(model, [*(each.weight.dequantize() for each in others), values], strict=True):
        assert torch.equal(layer.weight.dequantize(), wanted)
    model[0].load_state_dict(snapshot)
    assert torch.equal(model[0].weight.dequantize(), values) and torch.equal(weight.dequantize(), values)


@pytest.mark.parametrize(("format", "assign"), [("int4", False), ("nvfp4", True)])
def test_another_layout_or_assign_takes_new_memory(format, assign):
    model, other, x = block(), block(format, seed=1), normal(3, 64).bfloat16()
    held = [(t, t.clone()) for t in memory(model)]
    model.load_state_dict(other.state_dict(), assign=assign)
    assert torch.equal(model(x), other(x)) and len(model[0].q_proj._shared.weights) == 1
    assert all(torch.equal(*pair) for pair in held)


def test_a_model_on_the_meta_device_takes_the_loaded_weights():
    model, other, x = block().to("meta"), block(seed=1), normal(3, 64).bfloat16()
    model.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(model(x), other(x))


def test_backward_refuses_a_weight_that_was_loaded_over():
    layer = permuted(8, 1)
    result = layer(normal(3, 64).bfloat16().requires_grad_())
    layer.load_state_dict(permuted(8, 2).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
