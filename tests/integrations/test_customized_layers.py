"""What a user does to a module takes effect, or is refused, or leaves the layer in floats."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize, prune

import fp4tune
from fp4tune.integrations.torch.packed import PackedModule

transformers = pytest.importorskip("transformers")
from tiny_models import IDS, tiny  # noqa: E402


def replace_forward(module, see):
    inner = module.forward
    module.forward = lambda *arguments: see() or inner(*arguments)


CHANGES = {
    "forward hook": lambda module, see: module.register_forward_hook(see),
    "pre-hook": lambda module, see: module.register_forward_pre_hook(see),
    "backward hook": lambda module, see: module.register_full_backward_hook(see),
    "backward pre-hook": lambda module, see: module.register_full_backward_pre_hook(see),
    "forward": replace_forward,
}


def layer_of(model, name):
    return model.model.layers[0].get_submodule(name)


@pytest.mark.parametrize("when", ["before", "after", "between"])
@pytest.mark.parametrize("change", CHANGES)
def test_hooks_and_replaced_forwards_run(change, when):
    for names in (["self_attn.k_proj", "mlp.gate_proj"], ["mlp"], ["mlp.down_proj"]):
        model, seen = tiny("llama").bfloat16(), []
        if when != "before":  # "between" is before the second of two calls, which fuses
            fp4tune.quantize_model(model, "nvfp4", ignore=["q_proj", "up_proj"] if when == "between" else [])
        for name in names:
            CHANGES[change](layer_of(model, name), lambda *_, name=name, seen=seen: seen.append(name))
        if when != "after":
            fp4tune.quantize_model(model, "nvfp4")
        model(inputs_embeds=torch.ones(1, 2, 64, dtype=torch.bfloat16, requires_grad=True)).logits.sum().backward()
        assert sorted(seen) == sorted(names) and isinstance(layer_of(model, "mlp.up_proj"), fp4tune.nn.Linear)


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


def subclass(experts):
    experts.__class__ = type("Mine", (type(experts),), {"forward": lambda self, x, *_: x})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mlp.experts", lambda each: each.register_forward_hook(lambda _, __, y: -y)),
        ("mlp.experts", lambda each: each.act_fn.register_forward_hook(print)),
        ("mlp.experts", lambda each: parametrize.register_parametrization(each, "down_proj", Negated())),
        ("mlp.experts", subclass),
        ("self_attn.q_proj", lambda each: parametrize.register_parametrization(each, "weight", Negated())),
        ("self_attn.q_proj", lambda each: prune.l1_unstructured(each, "weight", 0.5)),
        ("self_attn.q_proj", lambda each: each.register_state_dict_post_hook(lambda *_: None)),
    ],
)
def test_a_customized_layer_stays_in_floats(name, change, caplog):
    model = tiny("mixtral")
    change(layer := layer_of(model, name))
    fp4tune.quantize_model(model, "nvfp4")
    assert layer_of(model, name) is layer and name in caplog.text


def test_the_hooks_of_accelerate_move_to_the_new_layers():
    hooks = pytest.importorskip("accelerate.hooks")
    model, wanted = tiny("mixtral"), fp4tune.quantize_model(tiny("mixtral"), "nvfp4")
    for module in model.model.layers[0].modules():
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    fp4tune.quantize_model(model, "nvfp4")
    for layer in (layer_of(model, name) for name in ("self_attn.o_proj", "mlp.experts")):
        assert isinstance(layer, PackedModule) and layer._hf_hook.execution_device == "cpu"
    torch.testing.assert_close(model(IDS).logits, wanted(IDS).logits)


class Clamping(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=1000)


class Dropping(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.1, self.training))


def test_code_that_shows_only_in_training_or_on_large_values_stays():
    class Mlp(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return 0 * x if self.training else super().forward(x)

    model = nn.Sequential(Clamping(64, 64), Dropping(64, 64), Mlp(tiny("llama").config)).eval()
    assert [type(each) for each in fp4tune.quantize_model(model, "nvfp4")] == [Clamping, Dropping, Mlp]


def test_a_compiled_model_runs_a_replaced_forward_and_the_hooks_of_accelerate():
    hooks = pytest.importorskip("accelerate.hooks")
    mlp, x = layer_of(fp4tune.quantize_model(tiny("llama"), "nvfp4"), "mlp"), torch.ones(1, 64, dtype=torch.bfloat16)
    hooks.add_hook_to_module(mlp.gate_proj, hooks.AlignDevicesHook("cpu"))
    compiled = torch.compile(mlp, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), mlp(x)) and mlp(x).any()
    mlp.up_proj.forward = lambda x: x.new_zeros(1, 128)
    mlp.gate_proj.forward = mlp.gate_proj._old_forward
    assert not compiled(x).any()


def test_global_hooks_see_fused_layers():
    model, seen = fp4tune.quantize_model(tiny("llama").bfloat16(), "nvfp4"), []
    with register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(IDS)
    assert {each for each in model.modules() if isinstance(each, fp4tune.nn.Linear)} <= set(seen)


def test_a_hook_that_writes_the_input_of_k_changes_k_and_v():
    def negate(_, inputs):
        inputs[0].data.neg_()

    fused = fp4tune.quantize_model(tiny("llama"), "nvfp4")
    apart = copy.deepcopy(fused)
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(layer_of(apart, "self_attn"), name, fp4tune.nn.Linear(layer_of(fused, f"self_attn.{name}").weight))
    for model in (fused, apart):
        layer_of(model, "self_attn.k_proj").register_forward_pre_hook(negate)
    torch.testing.assert_close(fused(IDS).logits, apart(IDS).logits)


WRITES = [
    "layer.weight = floats",
    "layer.weight = nn.Parameter(floats)",
    "layer.weight.data = floats",
    "layer.weight.data += floats",
    "layer.weight.data.copy_(floats)",
    "layer.weight *= 2",
    "layer.weight[0] = 0",
    "layer.weight[0].zero_()",
    "layer.weight.detach().T.mul_(2)",
    "layer.weight.chunk(2)[0].zero_()",
    "nn.init.normal_(layer.weight)",
    "torch.neg(floats, out=layer.weight)",
    "layer.load_state_dict({'weight': floats}, strict=False)",
    "parametrize.register_parametrization(layer, 'weight', Negated())",
]


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("llama", {}, "model.layers.0.self_attn.q_proj"),
        ("llama", {}, "model.layers.0.mlp.up_proj"),
        ("falcon_mamba", {"time_step_rank": 32}, "backbone.layers.0.mixer.dt_proj"),  # whose weight is read as floats
    ],
)
def test_a_write_to_a_weight_is_refused(kind, changes, name):
    model = fp4tune.quantize_model(tiny(kind, **changes), "nvfp4")
    layer, wanted = model.get_submodule(name), model(IDS).logits
    for write in WRITES:
        with pytest.raises((ValueError, TypeError, AttributeError, RuntimeError)):
            exec(write, globals(), {"layer": layer, "floats": torch.ones(layer.weight.shape)})
            pytest.fail(write)
    assert torch.equal(model(IDS).logits, wanted)


@pytest.mark.parametrize("activation", ["silu", "tanh"])
def test_so_is_a_write_to_what_a_packed_module_absorbed(activation):
    experts = layer_of(fp4tune.quantize_model(tiny("mixtral", hidden_act=activation), "nvfp4"), "mlp.experts")
    with pytest.raises(TypeError, match="packed in 4 bits"):
        experts.down_proj = nn.Parameter(torch.ones(4, 64, 64))
    with pytest.raises(AttributeError, match="fused"):
        layer_of(fp4tune.quantize_model(tiny("llama"), "nvfp4"), "mlp").act_fn = nn.ReLU()


def adapted(model, **targets):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets)).eval()


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(("kind", "target"), [("llama", "up_proj"), ("gpt2", "c_attn")])
def test_an_adapter_runs_over_packed_layers_and_is_not_merged(kind, target, safe_merge):
    model = fp4tune.quantize_model(adapted(tiny(kind), target_modules=[target], fan_in_fan_out=kind == "gpt2"), "nvfp4")
    wanted = model(IDS).logits
    with pytest.raises(ValueError, match="4-bit"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(IDS).logits, wanted)
    with model.disable_adapter():
        assert not torch.allclose(model(IDS).logits, wanted, atol=0.1)


def test_a_layer_that_no_loader_would_find_is_not_saved(tmp_path):
    wrapped, pruned = adapted(tiny("llama"), target_modules=["up_proj"]).get_base_model(), tiny("llama")
    prune.l1_unstructured(layer_of(pruned, "mlp.up_proj"), "weight", 0.5)
    for model in (wrapped, pruned):
        with pytest.raises(ValueError, match=r"cannot save .*up_proj"):
            fp4tune.quantize_model(model, "nvfp4").save_pretrained(tmp_path)


@pytest.mark.parametrize("activation", ["silu", "tanh"])
def test_an_adapter_on_experts_keeps_them_in_floats_or_is_refused(activation):
    targets = {"target_modules": ["lm_head"], "target_parameters": ["mlp.experts.down_proj"]}
    model = adapted(tiny("mixtral", hidden_act=activation), **targets)
    inputs = torch.randn(3, 64), torch.tensor([[0, 1]] * 3), torch.ones(3, 2)
    wanted = layer_of(model.base_model.model, "mlp.experts")(*inputs)
    fp4tune.quantize_model(model, "nvfp4")
    assert torch.equal(layer_of(model.base_model.model, "mlp.experts")(*inputs), wanted)
    with pytest.raises(ValueError, match=r"experts\.down_proj, which is packed"):
        adapted(fp4tune.quantize_model(tiny("mixtral", hidden_act=activation), "nvfp4"), **targets)
