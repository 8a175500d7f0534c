import copy

import pytest
import torch
from golden import LAYER, golden
from torch import nn
from torch.nn import functional as F

import fp4tune
from fp4tune.integrations.torch.fusing import GatedMlp
from fp4tune.nn import Linear, SwiGLU
from fp4tune.runtime import ops


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    families, dispatch = [], ops.dispatch
    monkeypatch.setattr(ops, "dispatch", lambda family, *rest: families.append(family) or dispatch(family, *rest))
    return families


def layer(format="nvfp4", n=64, bias=False):
    return Linear(fp4tune.quantize(torch.randn(n, 256) / 16, format), torch.randn(n) if bias else None)


def permuted():
    return Linear(fp4tune.read_weights(golden("gptq_v1_asym_actorder"))[LAYER])


def dense(layer, x):
    return F.linear(x.float(), layer.weight.dequantize(), None if layer.bias is None else layer.bias.float())


def assert_near(found, wanted):
    torch.testing.assert_close(found.float(), wanted.float(), rtol=0.03, atol=0.01 * float(wanted.abs().max()))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(256, n) for n in (64, 20, 20))

    def forward(self, x, other=None):
        other = x if other is None else other
        return torch.cat([self.q_proj(x), self.k_proj(other), self.v_proj(other)], -1)


class Mlp(nn.Module):
    def __init__(self, activation=F.silu, extra=None):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(112, 64, False), nn.Linear(112, 64, False)
        self.down_proj, self.activation, self.extra = nn.Linear(64, 8), activation, extra or nn.Identity()

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.extra(self.up_proj(x)))


def block(format="nvfp4"):
    return fp4tune.quantize_model(nn.Sequential(Attention(), nn.ConstantPad1d((0, 8), 0.0), Mlp()), format)


def test_linear_follows_the_module_to_a_device_and_dtype(device):
    for each in (layer(bias=True), layer("int4"), permuted()):
        x = torch.randn(2, 3, 256)
        wanted, values = dense(each, x), each.weight.dequantize()
        torch.testing.assert_close(each(x), wanted)
        for dtype in (torch.float16, torch.bfloat16):
            assert_near(each.to(device, dtype)(x.to(device, dtype)).cpu(), wanted)
        with torch.autocast(device, torch.float16):
            assert each(x.to(device)).dtype == torch.float16
        assert torch.equal(each.cpu().weight.dequantize(), values)
        with pytest.raises(TypeError, match="only on the CPU"):
            each.to("meta")(x)


@pytest.mark.parametrize(
    ("make", "families"),
    [
        (lambda: (layer(), layer()), ["swiglu"]),
        (lambda: (permuted(), permuted()), ["swiglu"]),
        (lambda: (layer(), layer("int4")), ["linear"] * 2),
        (lambda: (layer(), layer(bias=True)), ["linear"] * 2),
        (lambda: (permuted(), Linear(fp4tune.read_weights(golden("gptq_v2_asym"))[LAYER])), ["linear"] * 2),
    ],
)
def test_swiglu_is_one_launch_when_the_layouts_allow(make, families, launches):
    (gate, up), x = make(), torch.randn(5, 256).bfloat16()
    assert_near(SwiGLU(gate, up)(x), F.silu(dense(gate, x)) * dense(up, x))
    assert launches == families


def test_a_hook_on_a_fused_layer_still_runs():
    module = SwiGLU(layer(), layer())
    module.up_proj.register_forward_hook(lambda _, __, y: 0 * y)
    assert not module(torch.randn(256).bfloat16()).any()


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"activation": nn.SiLU()}, True),
        ({"activation": nn.GELU()}, False),
        ({"extra": lambda y: y.clamp(max=7)}, False),
        ({"extra": lambda y: y if y.sum() > 0 else -y}, False),
    ],
)
def test_only_a_plain_silu_mlp_is_replaced(options, fused):
    assert isinstance(fp4tune.quantize_model(nn.Sequential(Mlp(**options)), "int4")[0], GatedMlp) == fused


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_q_k_and_v_are_one_launch_and_never_stale(format, launches):
    attention = fp4tune.quantize_model(Attention(), format)
    (q, k, v), (x, other) = attention.children(), torch.randn(2, 3, 256).bfloat16()
    assert_near(attention(x), torch.cat([dense(each, x) for each in (q, k, v)], -1))
    assert launches == ["linear"]
    assert_near(attention(x, other), torch.cat([dense(q, x), dense(k, other), dense(v, other)], -1))
    q(x)
    x.neg_()
    assert_near(k(x), dense(k, x))
    assert k(x).is_contiguous()
    k.weight = layer(n=20).weight  # with a global scale of its own
    assert_near(attention(x), torch.cat([dense(each, x) for each in (q, k, v)], -1))


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_state_dicts_copies_and_pickles_hold_the_plain_layout(format, launches, device, tmp_path):
    model, other, x = block(format).to(device), block().to(device), torch.randn(3, 256, device=device).bfloat16()
    state, wanted = model.state_dict(), model(x)
    assert state["0.k_proj.weight.codes"].shape == (20, 128) and "2.gate_proj.weight.scales" in state
    torch.save(model, tmp_path / "model.pt")
    other.load_state_dict({name: tensor.cpu() for name, tensor in state.items()})
    for each in (other, copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        launches.clear()
        assert torch.equal(each(x), wanted) and launches == ["linear", "swiglu", "linear"]
    down = model[2].down_proj
    assert down.weight._data.cpu().numpy().tobytes()[:64] not in (tmp_path / "model.pt").read_bytes()


def test_a_state_dict_that_does_not_fit_is_refused():
    module = layer()
    state = module.state_dict()
    for wrong, reason in [
        (layer(n=8).state_dict(), "its shape is"),
        ({}, "Missing.*weight.codes"),
        ({"weight.codes": state["weight.codes"]}, "needs"),
        (state | {"weight": torch.ones(64, 256)}, "Unexpected"),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            module.load_state_dict(wrong)
    assert torch.equal(module.state_dict()["weight.codes"], state["weight.codes"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_compiled_graph_serves_all_token_counts_and_equal_modules(dtype):
    graphs = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        graphs.append(graph)  # only now: the line above may have the tracing start again
        return compiled

    torch.compiler.reset()
    run = torch.compile(lambda module, x: module(x), backend=backend, fullgraph=True, dynamic=True)
    for tokens in (3, 5, 70):
        model, x = block().to(dtype), torch.randn(tokens, 256).to(dtype)
        assert torch.equal(run(model, x), model(x))
    (graph,) = graphs
    assert sum("fp4tune" in str(node.target) for node in graph.graph.nodes) == (3 if dtype == torch.bfloat16 else 4)
    # CUDA graphs copy each input that is not marked as static, on every call.
    inputs = [node.meta for node in graph.graph.find_nodes(op="placeholder")]
    packed = [meta for meta in inputs if getattr(meta["example_value"], "dtype", None) == torch.uint8]
    assert len(packed) == 4 and all(meta["tensor_dict"].get("_dynamo_static_input_type") for meta in packed)


@pytest.mark.gpu
def test_compiled_with_cuda_graphs():
    model = block().to("cuda", torch.bfloat16)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for x in torch.randn(4, 1, 256, device="cuda").bfloat16():
            assert_near(compiled(x), model(x))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"format": "fp8"}, "unknown format"),
        ({"format": "int4", "group_size": 48}, "group_size"),
        ({"format": "int4", "ignore": ["nope"]}, "matches no module"),
        ({"format": "nvfp4"}, "cannot quantize 1.0.*multiple of 16"),
        ({"format": "int4"}, "cannot quantize 2.*NaN"),
    ],
)
def test_a_refused_quantization_changes_nothing(arguments, reason):
    model = nn.Sequential(nn.Linear(16, 24), nn.Sequential(nn.Linear(24, 16)), nn.Linear(16, 8))
    nn.init.constant_(model[2].weight, torch.nan)
    with pytest.raises(ValueError, match=reason):
        fp4tune.quantize_model(model, **arguments)
    assert not any(isinstance(each, Linear) for each in model.modules())
    fp4tune.quantize_model(model, "nvfp4", ignore=["1", "2"])
    assert [name for name, each in model.named_modules() if isinstance(each, Linear)] == ["0"]
