import copy

import pytest
import torch
from golden import DATA, LAYER, edited_model, read, shard
from torch.utils._python_dispatch import TorchDispatchMode

import fp4tune
from fp4tune.integrations.transformers.planning import workload
from fp4tune.runtime import dispatch

transformers = pytest.importorskip("transformers")
TINY = ("tiny_modelopt_nvfp4", "tiny_ct_nvfp4a16", "tiny_ct_w4a16")
K_PROJ = "model.layers.0.self_attn.k_proj"
IDS = torch.arange(3, 13)[None]


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def packed_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, fp4tune.nn.Linear)}


def dequantized(original, quantized):
    """The 16-bit model, changed to hold the values of the 4-bit one."""
    for name, layer in packed_layers(quantized).items():
        original.get_submodule(name).weight.copy_(layer.weight.dequantize())
    return original


def logits_and_reference(name, **options):
    reference, _ = read(DATA / f"{name}_logits.safetensors")
    model = fp4tune.load_model(DATA / name, precompile_tokens=0, **options)
    logits = model(reference["input_ids"].to(model.device)).logits.float().cpu()
    assert len(packed_layers(model)) == 7 and not model.training
    return logits, reference["expected.logits"]


@pytest.mark.parametrize("name", TINY)
def test_golden_logits_in_float32(name):
    # The references of compressed-tensors come from weights that were rounded to bf16.
    tolerance = 2e-5 if "modelopt" in name else 0.02
    torch.testing.assert_close(*logits_and_reference(name, dtype=torch.float32), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0.08), (torch.float16, 0.025)])
@pytest.mark.parametrize("name", TINY)
def test_golden_logits_in_16_bits(name, device, dtype, tolerance):
    torch.testing.assert_close(*logits_and_reference(name, device=device, dtype=dtype), rtol=0, atol=tolerance)


def test_generate_and_compile(tmp_path, device):
    path = shard(edited_model(tmp_path, TINY[0]))
    model = fp4tune.load_model(path, device=device, dtype="float16", precompile_tokens=0)
    ids = IDS.to(device)
    tokens = model.generate(ids, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    logits = model(tokens[:, :-1], use_cache=False).logits
    assert torch.equal(logits[:, -4:].argmax(-1), tokens[:, -4:])
    static = model.generate(ids, max_new_tokens=4, min_new_tokens=4, do_sample=False, cache_implementation="static")
    assert torch.equal(static, tokens)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(tokens[:, :-1], use_cache=False).logits, logits, rtol=0, atol=0.01)


def test_loading_makes_no_float_copy_of_a_packed_layer():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    with Watch():
        fp4tune.load_model(DATA / TINY[0])
    assert max(sizes) == 64 * 128  # the embedding; q, o and the MLP are larger


def small(kind, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.2)
    return model


@pytest.mark.parametrize(
    ("kind", "options", "families"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True}, {"linear"}),
        ("qwen2", {"tie_word_embeddings": True}, {"linear", "swiglu"}),
        ("qwen3", {}, {"linear", "swiglu"}),
        ("gemma3_text", {}, {"linear"}),
        ("phi3", {}, {"linear"}),
    ],
)
@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_quantize_save_load_and_predict_the_launches(tmp_path, monkeypatch, kind, options, families, format):
    original = small(kind, **options)
    model = fp4tune.quantize_model(
        copy.deepcopy(original), format, ignore=["layers.1.self_attn.v_proj"][: kind != "phi3"]
    )
    wanted = dequantized(original, model)(IDS).logits
    torch.testing.assert_close(model(IDS).logits, wanted, rtol=0, atol=1e-4)
    model.save_pretrained(tmp_path)
    loaded = fp4tune.load_model(tmp_path)
    torch.testing.assert_close(loaded(IDS).logits, wanted, rtol=0, atol=1e-4)
    assert packed_layers(loaded).keys() == packed_layers(model).keys()
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == original.config.tie_word_embeddings

    launched = []

    def spy(family, inputs, out, factors, layout):
        launched.append(dispatch.get_family(family).bind(dispatch.Arguments(inputs, factors, layout), out).problem)
        return dispatch.dispatch(family, inputs, out, factors, layout)

    monkeypatch.setattr("fp4tune.runtime.ops.dispatch", spy)
    loaded.bfloat16()(IDS)
    assert {problem.family for problem in launched} == families
    assert {use.problem: use.calls for use in workload(tmp_path, [10])} == {
        each: launched.count(each) for each in launched
    }


def test_layers_with_different_global_scales_keep_them(tmp_path):
    path = edited_model(tmp_path, TINY[0], {f"{K_PROJ}.weight_scale_2": lambda scale: 3 * scale})
    layers = packed_layers(fp4tune.load_model(path))
    for name, weight in fp4tune.read_weights(path).items():
        assert torch.equal(layers[name].weight.dequantize(), weight.dequantize())
    assert sum(use.calls for use in workload(path, [1])) == 6


def test_what_changes_nothing_is_passed_over(tmp_path):
    extras = {f"{LAYER}.bias": torch.zeros(128), f"{K_PROJ}.k_scale": torch.ones(())}
    extras |= {"model.layers.0.self_attn.v_scale": torch.ones(1)}
    model = fp4tune.load_model(edited_model(tmp_path, TINY[0], extras, tie_word_embeddings=True))
    assert torch.equal(model(IDS).logits, fp4tune.load_model(DATA / TINY[0])(IDS).logits)
    assert not model.config.tie_word_embeddings  # the checkpoint has a head of its own


def test_a_packed_head(tmp_path):
    head = fp4tune.nn.Linear(fp4tune.quantize(torch.randn(64, 128), "int4"))
    changes = {"lm_head.weight": None} | head.state_dict(prefix="lm_head.")
    model = fp4tune.load_model(edited_model(tmp_path, TINY[0], changes, tie_word_embeddings=True))
    assert torch.equal(model(IDS).logits, head(model.model(IDS).last_hidden_state))
    assert model.generate(IDS, max_new_tokens=1).shape == (1, 11)


@pytest.mark.parametrize(
    ("changes", "settings", "reason"),
    [
        ({"model.norm.weight": None}, {}, r"model\.norm\.weight.*missing"),
        ({"model.rotation": torch.eye(128)}, {}, r"model\.rotation.*no place"),
        ({f"{LAYER}.bias": torch.ones(128)}, {}, "down_proj.*has a bias"),
        ({}, {"mlp_bias": True}, "down_proj.*bias is missing"),
        ({}, {"intermediate_size": 512}, "down_proj.*shapes disagree"),
        ({}, {"vocab_size": 65}, "embed_tokens.*shapes disagree"),
        ({}, {"num_hidden_layers": 2}, r"layers\.1.*missing"),
        ({}, {"model_type": "theirs", "auto_map": {"AutoConfig": "code.Config"}}, "own code"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model_is_refused(tmp_path, changes, settings, reason):
    with pytest.raises(ValueError, match=reason):
        fp4tune.load_model(edited_model(tmp_path, TINY[0], changes, **settings))
