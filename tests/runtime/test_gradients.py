"""`linear`, `swiglu`, `moe` and the modules against autograd on the dequantized weights. Other ops raise."""

import pytest
import torch
import toy
from blocks import Attention, Mlp, block
from calls import Call
from moe_layers import Layer, odd_routings
from tensors import int4_state, normal
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

import fp4tune
from fp4tune import Fp4tuneError, QuantizedWeight, extend
from fp4tune.formats import FORMATS
from fp4tune.runtime import dispatch, float32


def pair(kind, device):
    if kind == "permuted":
        state = int4_state(24, 64, 32)
        state["scales"] /= 32
        return [QuantizedWeight.from_state_dict(state | {"codes": state["codes"] ^ i}).to(device) for i in (0, 85)]
    return [fp4tune.quantize(normal(24, 64, seed=seed) / 8, kind).to(device) for seed in (1, 2)]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, normal(*result.shape, seed=3).bfloat16().to(result))


def assert_same_gradients(function, plain, *inputs, error=2**-7):
    wanted = gradients(plain, *(each.float() for each in inputs))
    for each, found, exact in zip(inputs, gradients(function, *inputs), wanted, strict=True):
        assert found.dtype == each.dtype and (found - exact).norm() <= error * exact.norm()


@pytest.mark.parametrize("kind", [*FORMATS, "permuted"])
@pytest.mark.parametrize("leading", [(), (2, 2), (0,)], ids=str)
def test_linear_and_swiglu(kind, leading, device, monkeypatch):
    monkeypatch.setattr(float32, "_CPU_CHUNK", 16 * 64)
    (gate, up), x = pair(kind, device), normal(*leading, 64).to(device, torch.bfloat16)
    a, b = gate.dequantize(), up.dequantize()
    for bias in (normal(24).to(device), normal(24).to(x)):
        assert_same_gradients(lambda x, bias: fp4tune.linear(x, gate, bias), lambda x, bias: x @ a.T + bias, x, bias)
    assert_same_gradients(lambda bias: fp4tune.linear(x, gate, bias), lambda bias: x.float() @ a.T + bias, bias)
    assert_same_gradients(lambda x: fp4tune.swiglu(x, gate, up), lambda x: F.silu(x @ a.T) * (x @ b.T), x)


def test_compiled_and_through_out(device):
    (gate, up), x, bias = pair("permuted", device), normal(4, 64).to(device, torch.bfloat16), normal(24).to(device)
    a, b = gate.dequantize(), up.dequantize()

    def both(x, bias):
        out = x.new_zeros(2, len(x), 24)
        fp4tune.linear(x, gate, bias, out=out[0]), fp4tune.swiglu(x, gate, up, out=out[1])
        return out

    for function in (both, compiled(both)):
        assert_same_gradients(function, lambda x, c: torch.stack([x @ a.T + c, F.silu(x @ a.T) * (x @ b.T)]), x, bias)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), ("cpu", torch.bfloat16), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)],
)
def test_a_fused_model(device, dtype):
    model, plain = block().to(device, dtype), nn.Sequential(Attention(), Mlp()).to(device)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, fp4tune.nn.Linear)}
    plain.load_state_dict({f"{n}.weight": each.weight.dequantize() for n, each in layers.items()}, strict=False)
    plain.load_state_dict(dict(model.named_parameters()), strict=False)
    x, error = normal(4, 64).to(device, dtype), 1e-5 if dtype == torch.float32 else 0.03
    gradients_of_biases = torch.autograd.grad(plain(x.float()).sum(), [plain[0].k_proj.bias, plain[1].down_proj.bias])
    biases = [model[0].k_proj.bias.requires_grad_(), model[1].down_proj.bias.requires_grad_()]
    for function in (model, compiled(model)):
        assert_same_gradients(function, plain, x, error=error)
        found = torch.autograd.grad(function(x.detach().requires_grad_()).sum(), biases)
        assert all((a - b).norm() <= error * b.norm() for a, b in zip(found, gradients_of_biases, strict=True))


def test_second_derivatives():
    (gate, up), x = pair("int4", "cpu"), normal(4, 64).bfloat16()
    a, b = gate.dequantize(), up.dequantize()

    def slope(function):
        return lambda x: torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    plain = slope(lambda x: F.silu(x @ a.T) * (x @ b.T))
    assert_same_gradients(slope(lambda x: fp4tune.swiglu(x, gate, up)), plain, x)


def test_autograd_is_left_out_when_nothing_needs_a_gradient(device, monkeypatch):
    call = Call.of("linear", "4x24x64", device)
    learning = call.replacing(0, lambda x: x.clone().requires_grad_())
    assert learning().requires_grad and not call().requires_grad
    monkeypatch.setattr(dispatch, "differentiable", lambda *_: pytest.fail("autograd was asked"))
    with torch.no_grad():
        call.check(learning())
    call.check(call())


def test_backward_notices_that_out_overwrote_what_it_needs(device):
    call, factor = Call.of("linear", "4x24x64", device), torch.ones(24, device=device, requires_grad=True)
    loss = (factor * (out := call())).sum()
    call(out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tangent_is_refused_rather_than_dropped(device):
    layer, x = fp4tune.nn.Linear(pair("nvfp4", device)[0]), normal(4, 64).to(device, torch.bfloat16)
    wanted = layer(x)
    with forward_ad.dual_level():
        assert torch.equal(layer(x), wanted)
        with pytest.raises(Fp4tuneError, match="forward-mode"):
            layer(forward_ad.make_dual(x, x))
    for each in (x, x.float()) if device == "cpu" else (x,):
        with pytest.raises(Fp4tuneError, match="forward-mode"):
            torch.func.jvp(layer, (each,), (each,))


def test_q_may_be_scaled_in_place():
    attention, x = block()[0], normal(1, 64).bfloat16()
    attention.q_proj.bias = None
    scales = torch.tensor([2.0] * 32 + [1.0] * 32).bfloat16()
    found = gradients(lambda x: attention(x, lambda _, __, q: q.mul_(2)), x)
    torch.testing.assert_close(found, gradients(lambda x: scales * attention(x), x), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"activation": "gpt_oss"}, {"activation": "relu2", "gated": "no"}])
def test_moe_has_gradients_under_any_routing(device, options):
    usual = Layer.of((4, 32, 64, 6, 3), device, **options).with_biases(torch.float32)
    names = ("x", "topk_weights", "up_bias", "down_bias")
    for layer in (usual, *(odd_routings(usual)[each] for each in ("named twice", "some -1", "out of range"))):
        inputs = [getattr(layer, name).requires_grad_() for name in names]
        found, wanted = (torch.autograd.grad(y.sum(), inputs) for y in (layer(), layer.plain()))
        torch.testing.assert_close(found, wanted, rtol=0.01, atol=1e-3)


def ops_without_a_gradient(device):
    """For each, a function of one tensor, and that tensor."""
    int4, gemv = Call.of("int4-gemv", "16x256", device), Call.of("nvfp4-gemv", "16x256", device)
    dual = Call.of("nvfp4-dual-gemm", "3x16x64", device)
    one, (weights, scales, x) = torch.ones((), device=device), int4.arguments.inputs
    return {
        "int4-gemv": (lambda x: fp4tune.int4_gemv(weights, scales, x), x),
        "nvfp4-gemv": (lambda alpha: fp4tune.nvfp4_gemv(*gemv.arguments.inputs[:4], alpha=alpha), one),
        "nvfp4-dual-gemm": (lambda alpha: fp4tune.nvfp4_dual_gemm(*dual.arguments.inputs[:6], alpha2=alpha), one),
        "toy": (lambda y: extend.call("toy", x, y), x.flip(0)),
    }


def test_other_ops_run_forward_and_raise_in_backward(device):
    with toy.registered():
        for family, (function, tensor) in ops_without_a_gradient(device).items():
            for each in (function, compiled(function)) if family in ("int4-gemv", "toy") else (function,):
                result = each(tensor.detach().requires_grad_())
                torch.testing.assert_close(result, function(tensor), rtol=0, atol=0, equal_nan=True)
                with pytest.raises(Fp4tuneError, match=f"{family} has no gradient"):
                    result.sum().backward()
