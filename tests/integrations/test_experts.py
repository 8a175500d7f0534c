"""`fp4tune.nn.Experts`, and its activations against the models that they come from."""

import copy
import pickle

import pytest
import torch
from moe_layers import Layer

import fp4tune

N, K, EXPERTS, TOP = 96, 160, 6, 3


def layer_of(device="cpu", seed=0, **options):
    return Layer.of((4, N, K, EXPERTS, TOP), device, seed, **options)


def split(layer):
    """A module, and the arguments of its forward."""
    given = dict(vars(layer))
    inputs = [given.pop(name) for name in ("x", "topk_ids", "topk_weights")]
    return fp4tune.nn.Experts(**given), inputs


def assert_as_in_transformers(layer, theirs, state):
    ours, (x, ids, weights) = split(layer)
    theirs.load_state_dict(state)
    x = 4 * x.float()  # so that the default limits are reached
    wanted = theirs(x, ids.long(), weights)
    torch.testing.assert_close(ours(x, ids, weights), wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


def test_gpt_oss_as_in_transformers():
    model = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    layer = layer_of(weights="mxfp4", activation="gpt_oss").but(limit=None)
    state = {
        "gate_up_proj": torch.stack((layer.gate.dequantize().mT, layer.up.dequantize().mT), -1).flatten(2),
        "gate_up_proj_bias": torch.stack((layer.gate_bias, layer.up_bias), -1).flatten(1),
        "down_proj": layer.down.dequantize().mT,
        "down_proj_bias": layer.down_bias,
    }
    config = model.GptOssConfig(hidden_size=K, intermediate_size=N, num_local_experts=EXPERTS)
    config._experts_implementation = "eager"
    assert_as_in_transformers(layer, model.GptOssExperts(config), state)


def test_deepseek_as_in_transformers():
    model = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    layer = layer_of(weights="mxfp4", activation="clamped_silu").but(limit=None)
    gate_up = torch.cat((layer.gate.dequantize(), layer.up.dequantize()), 1)
    config = model.DeepseekV4Config(hidden_size=K, moe_intermediate_size=N, n_routed_experts=EXPERTS)
    config._experts_implementation = "eager"
    state = {"gate_up_proj": gate_up, "down_proj": layer.down.dequantize()}
    assert_as_in_transformers(layer, model.DeepseekV4Experts(config), state)


def test_minimax_m3_as_in_transformers():
    model = pytest.importorskip("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl")
    layer = layer_of(activation="gpt_oss").but(limit=None, gate_bias=None, up_bias=None, down_bias=None)
    gate_up = torch.cat((layer.gate.dequantize(), layer.up.dequantize()), 1)
    config = model.MiniMaxM3VLTextConfig(hidden_size=K, intermediate_size=N, num_local_experts=EXPERTS)
    config._experts_implementation = "eager"
    state = {"gate_up_proj": gate_up, "down_proj": layer.down.dequantize()}
    assert_as_in_transformers(layer, model.MiniMaxM3VLExperts(config), state)


@pytest.mark.parametrize(
    ("folder", "name", "settings", "found"),
    [
        ("deepseek_v4", "DeepseekV4", {}, ("clamped_silu", 10)),
        ("minimax_m3_vl", "MiniMaxM3VL", {}, ("gpt_oss", 7)),
        ("inkling2", "Inkling2", {"mlp_gate_softcap": 3.0}, ("situ", 3)),
        ("step3p7", "Step3p7", {"swiglu_limits": [5.0]}, ("swiglustep", 5)),
    ],
)
def test_quantize_model_finds_the_activation(folder, name, settings, found):
    code = vars(pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}"))
    config = (code.get(f"{name}TextConfig") or code[f"{name}Config"])(**settings)
    config.hidden_size, config.intermediate_size, config.moe_intermediate_size = K, N, N
    config.num_local_experts = config.n_routed_experts = EXPERTS
    config._experts_implementation = "eager"
    theirs, layer = code[f"{name}Experts"](config, *[0] * (name == "Step3p7")), layer_of()
    for stack in theirs.parameters():
        stack.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    (ours,) = fp4tune.quantize_model(torch.nn.Sequential(theirs), "nvfp4")
    assert (ours.activation, ours.limit) == found
    state = {"gate_up_proj": torch.cat((ours.gate.dequantize(), ours.up.dequantize()), 1)}
    layer = layer.but(gate=ours.gate, up=ours.up, down=ours.down, activation=ours.activation, limit=ours.limit)
    assert_as_in_transformers(layer, theirs, state | {"down_proj": ours.down.dequantize()})


def test_it_weights_its_input_as_moe_does():
    layer = Layer.of((4, N, K, EXPERTS, 1))
    layer = layer.but(topk_weights=layer.topk_weights / 3)
    module = fp4tune.nn.Experts(layer.gate, layer.up, layer.down, weighted_input=True)
    assert torch.equal(module(layer.x, layer.topk_ids, layer.topk_weights), layer(weighted_input=True))


def test_it_moves_and_follows_autocast(device):
    layer = layer_of(activation="gpt_oss")
    module, inputs = split(layer)
    x, ids, weights = (tensor.to(device) for tensor in inputs)
    module.to(device, torch.float32)
    assert module.gate.device == module.down.device == module.up_bias.device == x.device
    with torch.autocast(device, torch.bfloat16):
        layer.check(module(x.float(), ids, weights).cpu())
    if device == "cuda":
        with pytest.raises(TypeError, match="float32 input works only on the CPU"):
            module(x.float(), ids, weights)


@pytest.mark.parametrize("options", [{"activation": "gpt_oss"}, {"weights": "int4", "gated": "no"}], ids=str)
def test_it_is_saved_and_loaded_in_place(options):
    (module, inputs), (other, _) = split(layer_of(**options)), split(layer_of(seed=1, **options))
    wanted, state, address = module(*inputs), module.state_dict(), other.down._data.data_ptr()
    assert {"up.codes", "down.scales"} < set(state)
    assert ("gate.codes" in state) == ("gate_bias" in state) == ("gated" not in options)
    assert not torch.equal(other(*inputs), wanted)
    other.load_state_dict(state)
    assert other.down._data.data_ptr() == address
    for each in (other, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(each(*inputs), wanted)
    with pytest.raises(RuntimeError, match=r"Missing key.*down\.codes"):
        other.load_state_dict({name: tensor for name, tensor in state.items() if not name.startswith("down.")})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_compiles_and_so_does_its_backward(dtype):
    module, (x, ids, weights) = split(layer_of(activation="gpt_oss"))
    x, weights = x.to(dtype).requires_grad_(), weights.requires_grad_()
    results = [f(x, ids, weights) for f in (module, torch.compile(module, fullgraph=True, backend="aot_eager"))]
    assert torch.equal(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, weights)) for each in results))


def test_a_layer_that_cannot_run_is_refused_when_it_is_made():
    layer = layer_of()
    for message, change in {
        "down must have shape": {"down": layer.up},
        "gate must be a QuantizedWeight": {"gate": layer.x},
        "up_bias must have shape": {"up_bias": torch.ones(N)},
        "activation must be one of": {"activation": "tanh"},
        "take a limit": {"limit": 1},
        "down is on meta": {"down": layer.down.to("meta")},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            split(layer.but(**change))
