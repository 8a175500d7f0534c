"""`fp4tune.moe` as users call it. Most tests share one layer's shape, so that a GPU compiles few kernels."""

import pytest
import torch
from moe_layers import MOE, Layer, odd_routings

import fp4tune
from fp4tune.families.moe.examples import random_routing
from fp4tune.formats import FORMATS

N, K, EXPERTS, TOP = 96, 160, 6, 3
TOKENS = (4, 100)  # for the kernels that do not sort, and for those that do


def layer_of(tokens=4, device="cpu", **options):
    return Layer.of((tokens, N, K, EXPERTS, TOP), device, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_quantized_stacks_give_nearly_the_unquantized_result(format, device):
    generator = torch.Generator().manual_seed(0)
    shapes = {"gate": (N, K), "up": (N, K), "down": (K, N)}
    dense = {name: torch.randn(EXPERTS, *shape, generator=generator).to(device) / 8 for name, shape in shapes.items()}
    layer = layer_of(4, device).but(**{name: fp4tune.quantize(each, format) for name, each in dense.items()})
    layer.check(result := layer())
    unquantized = layer.but(**dense).plain(values=lambda tensor: tensor)
    assert (result - unquantized).norm() < 0.3 * unquantized.norm()


@pytest.mark.parametrize("tokens", TOKENS)
def test_any_routing(tokens, device):
    for layer in odd_routings(layer_of(tokens, device).with_biases(torch.bfloat16)).values():
        layer.check(layer())


@pytest.mark.parametrize(
    ("activation", "limit"), [("clamped_silu", 10), ("gpt_oss", 7), ("situ", 4), ("swiglustep", 7)]
)
def test_the_default_limits(activation, limit):
    layer = layer_of(activation=activation)
    layer = layer.but(x=layer.x * 8, limit=limit)
    assert torch.equal(layer(limit=None), layer()) and not torch.equal(layer(limit=limit + 1), layer())


def test_a_weighted_input_is_not_a_weighted_result(device):
    layer = Layer.of((5, N, K, EXPERTS, 1), device)
    weights = 2.0 ** -torch.arange(5, device=device)[:, None]
    result = layer(topk_weights=weights, weighted_input=True)
    layer.but(x=layer.x * weights.bfloat16(), topk_weights=torch.ones_like(weights)).check(result)
    assert not torch.allclose(result, layer(topk_weights=weights), rtol=0.1)


def test_other_dtypes_and_strides_give_the_same_result(device):
    layer = layer_of(4, device).with_biases(torch.bfloat16)
    layer = layer.but(topk_weights=layer.topk_weights.bfloat16().float())
    layer.check(wanted := layer())
    changes = [
        *({"topk_ids": layer.topk_ids.to(dtype)} for dtype in (torch.int64, torch.int16, torch.uint8, torch.uint32)),
        *({"topk_weights": layer.topk_weights.to(dtype)} for dtype in (torch.bfloat16, torch.float16, torch.float64)),
        *({"up_bias": layer.up_bias.to(dtype)} for dtype in (torch.float32, torch.float64)),
        *({name: t.T.contiguous().T} for name, t in vars(layer).items() if isinstance(t, torch.Tensor)),
    ]
    for change in changes:
        assert torch.equal(layer(**change), wanted), change


@pytest.mark.parametrize("leading", [(), (2, 2), (0,), (2, 0)], ids=str)
def test_any_leading_dimensions(leading, device):
    flat = layer_of(4, device).tokens(torch.Size(leading).numel())
    result = flat(
        x=flat.x.view(*leading, K), **{n: vars(flat)[n].view(*leading, TOP) for n in ("topk_ids", "topk_weights")}
    )
    assert result.shape == (*leading, K)
    flat.check(result.view(-1, K))


def test_calls_that_differ_only_in_top_or_in_a_bias(device):
    layer = layer_of(4, device)
    fewer = layer.but(topk_ids=layer.topk_ids[:, :2], topk_weights=layer.topk_weights[:, :2])
    biased = [layer.with_biases(torch.bfloat16, [name]) for name in ("gate_bias", "up_bias", "down_bias")]
    for each in (layer, fewer, *biased, layer):
        each.check(each())


@pytest.mark.parametrize("tokens", TOKENS)
def test_a_strided_out(tokens, device):
    layer = layer_of(tokens, device)
    frame = layer.x.new_zeros(2 * K, tokens + 1)
    out = frame.T[1:, ::2]
    assert layer(out=out) is out and torch.equal(out, layer())
    assert not frame[1::2].any() and not frame[:, 0].any()


def test_one_wide_stack_makes_the_call_wide():
    layer = layer_of(weights="mxfp4", dtype="fp16")
    wide = layer_of(weights="mxfp4", dtype="fp16", scale_range="wide")
    assert MOE.bind(layer.arguments, None).problem.option("scale_range") == "narrow"
    for name in ("gate", "up", "down"):
        assert MOE.bind(layer.but(**{name: vars(wide)[name]}).arguments, None).problem.option("scale_range") == "wide"


def stack(*shape, format="nvfp4"):
    return fp4tune.quantize(torch.ones(shape), format)


BAD_CALLS = {
    r"gate must have shape \[6, 96, 160\] to match up, not \[5, 96, 160\]": lambda _: {"gate": stack(5, N, K)},
    r"down must have shape \[6, 160, 96\] to match up": lambda layer: {"down": layer.up},
    "up must be a stack": lambda _: {"up": stack(N, K)},
    "up has weights=nvfp4 and down has weights=mxfp4": lambda _: {"down": stack(EXPERTS, K, N, format="mxfp4")},
    "up must be a QuantizedWeight, not Tensor": lambda layer: {"up": layer.x},
    "down must be a QuantizedWeight, not NoneType": lambda _: {"down": None},
    "x must be bfloat16 or float16, not float32": lambda layer: {"x": layer.x.float()},
    "x must have shape .* k = 160": lambda layer: {"x": layer.x[:, :N]},
    "topk_ids must be a tensor, not list": lambda layer: {"topk_ids": layer.topk_ids.tolist()},
    "topk_ids must be int32 or int64, not float32": lambda layer: {"topk_ids": layer.topk_weights},
    r"topk_ids must have shape \[4, top\] to match x": lambda layer: {"topk_ids": layer.topk_ids[1:]},
    r"top from 1 to 64, not \[4, 0\]": lambda layer: {"topk_ids": layer.topk_ids[:, :0]},
    "topk_weights must be float32 or bfloat16, not int32": lambda layer: {"topk_weights": layer.topk_ids},
    r"topk_weights must have shape \[4, 3\]": lambda _: {"topk_weights": torch.ones(4, EXPERTS)},
    r"weighted_input, topk_weights must have shape \[4, 1\]": lambda _: {"weighted_input": True},
    "topk_weights is on meta": lambda layer: {"topk_weights": layer.topk_weights.to("meta")},
    r"down_bias must have shape \[6, 160\]": lambda _: {"down_bias": torch.ones(K)},
    "up_bias must be a tensor, not float": lambda _: {"up_bias": 1.0},
    "gate_bias is given, but there is no gate": lambda _: {"gate": None, "gate_bias": torch.ones(EXPERTS, N)},
    "activation must be one of silu, .*, not 'gelu'": lambda _: {"activation": "gelu"},
    r"activation must be one of .*, not \[\]": lambda _: {"activation": []},
    "gpt_oss needs a gate": lambda _: {"gate": None, "activation": "gpt_oss"},
    "take a limit, not 'silu'": lambda _: {"limit": 7},
    "limit must be positive, not nan": lambda _: {"activation": "gpt_oss", "limit": float("nan")},
    "limit must be a number, not str": lambda _: {"activation": "gpt_oss", "limit": "7"},
    r"out must have shape \[4, 160\]": lambda layer: {"out": layer.x[1:].clone()},
    "out shares memory with x": lambda layer: {"out": layer.x},
}


def test_bad_input_is_refused_by_name():
    layer = layer_of()
    for message, change in BAD_CALLS.items():
        with pytest.raises((TypeError, ValueError), match=message):
            layer(**change(layer))


def test_torch_compile_traces_once_for_all_token_counts(device):
    layer, graphs = layer_of(100, device, activation="gpt_oss"), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if device == "cuda" else "aot_eager")(graph, inputs)

    @torch.compile(fullgraph=True, backend=backend)
    def run(x, ids, weights):
        biases = {"gate_bias": layer.gate_bias, "up_bias": layer.up_bias, "down_bias": layer.down_bias}
        return 2 * fp4tune.moe(x, layer.gate, layer.up, layer.down, ids, weights, activation="gpt_oss", **biases)

    for tokens in (4, 100, 3):
        some = layer.tokens(tokens)
        for tensor in (some.x, some.topk_ids, some.topk_weights):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert torch.equal(run(some.x, some.topk_ids, some.topk_weights), 2 * some(limit=None))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", TOKENS)
def test_one_graph_serves_any_routing(tokens):
    layer = layer_of(tokens, "cuda")
    layer = layer.but(topk_ids=layer.topk_ids.long())
    fresh = random_routing(tokens, EXPERTS, TOP, torch.Generator("cuda").manual_seed(1))
    others = [layer.but(topk_ids=fresh.ids, topk_weights=fresh.weights), *odd_routings(layer).values()]
    others = [other.tokens(tokens) for other in others]  # copies, since the layer's own tensors are overwritten
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer()
    for other in others:
        layer.topk_ids.copy_(other.topk_ids)
        layer.topk_weights.copy_(other.topk_weights)
        graph.replay()
        other.check(result)
        assert torch.equal(result, other())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", TOKENS)
def test_chained_calls_on_two_streams(tokens):
    """Each call's tokens and routing come from the work just ahead of it, which an early launch must wait for."""

    def chain(layer, between):
        x = layer.x
        for _ in range(20):
            weights, ids = x[:, :EXPERTS].float().softmax(1).topk(TOP)
            between()
            y = layer(x=x, topk_ids=ids, topk_weights=weights)
            between()
            x = layer(x=y, topk_ids=ids, topk_weights=weights).sin()
        return x

    layers = [layer_of(tokens, "cuda", seed=seed) for seed in (0, 1)]
    wanted, results = [chain(layer, torch.cuda.synchronize) for layer in layers], []
    torch.cuda.synchronize()
    for layer in layers:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # so that the launches queue up, and then run back to back
            results.append(chain(layer, lambda: None))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, wanted))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 768, 2048, 128, 8), {"weights": "int4"}),
        ((13, 704, 2816, 16, 8), {"activation": "gelu_tanh", "dtype": "fp16"}),
        ((1500, 2880, 2880, 16, 4), {"weights": "mxfp4", "activation": "gpt_oss"}),
        ((200, 4096, 2048, 8, 2), {"weights": "int4", "group_size": 32, "zero_points": "yes"}),
        ((3, 32, 32, 2048, 64), {}),
        ((20_000, 32, 64, 64, 8), {"activation": "relu2", "gated": "no"}),
    ],
    ids=str,
)
def test_every_element_of_real_sizes_and_at_the_limits(shape, options):
    layer = Layer.of(shape, "cuda", **options)
    for each in (layer, odd_routings(layer)["all on the last expert"]):
        each.check(result := each())
        assert torch.equal(each(), result)
