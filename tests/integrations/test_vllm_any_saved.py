"""Whatever is saved is served, over architectures, formats and `ignore`. It needs vLLM, but no GPU."""

import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers
from tiny_models import TEXT, tiny
from vllm_ranks import CLOSE, DEVICE, TOKENS, hidden_states, methods, ranks_of

import fp4tune
from fp4tune.integrations.transformers import stored_layout

pytestmark = pytest.mark.usefixtures("vllm")
_TEXT = TEXT | {"hidden_size": 128, "head_dim": 64, "intermediate_size": 192, "num_hidden_layers": 2}
_LOCAL = _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN = _TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
_BERT = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2}
_BERT |= {"num_attention_heads": 2}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 64, "enable_moe_block": True}
_GEMMA4 |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 0, "top_k_experts": 2}
_WHISPER = {"vocab_size": 64, "d_model": 128, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "max_source_positions": 8}
_WHISPER |= {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
_WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
MODELS = {
    "LlamaForCausalLM": _TEXT | {"tie_word_embeddings": True},
    "GPT2LMHeadModel": {"vocab_size": 64, "n_embd": 128, "n_layer": 2, "n_head": 2, "activation_function": "relu"},
    "Qwen3ForSequenceClassification": _TEXT,
    "Qwen3Model": _TEXT,
    "BertModel": _BERT,
    "XLMRobertaForSequenceClassification": _BERT,
    "WhisperForConditionalGeneration": _WHISPER,
    "Qwen3MoeForCausalLM": _QWEN,
    "MixtralForCausalLM": _LOCAL,
    "MixtralModel": _LOCAL | {"hidden_size": 256, "intermediate_size": 80},
    "GraniteMoeForCausalLM": _LOCAL | {"head_dim": 32},
    "Llama4ForCausalLM": _LOCAL | {"intermediate_size_mlp": 64, "num_experts_per_tok": 1},
    "Gemma4ForCausalLM": _TEXT | _GEMMA4 | {"num_experts": 4, "moe_intermediate_size": 96},
}


def drawn(model, draw):
    fits_fp4 = getattr(model.config, "intermediate_size", 0) != 80
    options = {"format": draw.choice(["int4", *["nvfp4", "mxfp4"] * fits_fp4])}
    if options["format"] == "int4":
        options |= {"group_size": draw.choice([32, 64, 128, -1]), "zero_points": draw.random() < 0.5}
    layers = [key for key, each in model.named_modules() if type(each) is torch.nn.Linear or key.endswith("experts")]
    layers = draw.sample(layers, min(len(layers), draw.randrange(3)))
    ignore = [draw.choice([key, key.rpartition(".")[2], key.rpartition(".")[0] or key]) for key in layers]
    return options | {"ignore": ignore}


def float_model(name):
    kind = getattr(transformers, name)
    return tiny(kind.config_class.model_type, kind, **MODELS[name])


def served(model, folder, in_own_layout=False):
    """The ranks, once they have been seen to compute what the model does."""
    with mock.patch.object(stored_layout, "_compressed", side_effect=ValueError) if in_own_layout else nullcontext():
        model.save_pretrained(folder)
    ranks = ranks_of(folder, dtype="float16")
    x = model.get_input_embeddings()(TOKENS)
    if model.config.is_encoder_decoder:  # its attention needs the engine
        theirs, ours = (each.model.decoder.layers[0] for each in (ranks[0].model, model))
        layers = (theirs.self_attn.qkv_proj, theirs.encoder_attn.kv_proj, theirs.mlp.fc1)
        result = torch.cat([layer(x.to(DEVICE).half())[0] for layer in layers], 1).cpu()
        own, cross = ours.self_attn, ours.encoder_attn
        layers = (own.q_proj, own.k_proj, own.v_proj, cross.k_proj, cross.v_proj, ours.fc1)
        expected = torch.cat([layer(x) for layer in layers], 1)
    else:
        result = hidden_states(ranks, x)
        expected = model(inputs_embeds=x[None], output_hidden_states=True).hidden_states[-1][0]
    # Rounding may send a token to another expert.
    assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).median() < CLOSE
    return ranks


@pytest.mark.parametrize("name", MODELS)
def test_what_is_saved_is_served(tmp_path, name):
    draw, model = random.Random(name), float_model(name)
    served(fp4tune.quantize_model(model, **drawn(model, draw)), tmp_path, in_own_layout=draw.random() < 0.3)


@pytest.mark.parametrize(
    ("name", "options", "taken"),
    [
        ("Qwen3Model", {"ignore": ["layers.0.self_attn.k_proj", "layers.1.mlp.down_proj"]}, 6),
        ("MixtralForCausalLM", {"ignore": ["layers.1.mlp"]}, 5),  # vLLM does not know the names of its float stacks
        ("MixtralModel", {"group_size": 32}, 4),  # the experts' last group is short
        ("Llama4ForCausalLM", {"zero_points": True, "group_size": 64}, 8),
        ("Llama4ForCausalLM", {"ignore": ["layers.0.feed_forward.experts"]}, 9),
        ("WhisperForConditionalGeneration", {"ignore": ["fc1", "encoder_attn.out_proj"]}, 8),
    ],
)
def test_only_what_vllm_cannot_hold_is_expanded(tmp_path, name, options, taken):
    assert len(methods(served(fp4tune.quantize_model(float_model(name), "int4", **options), tmp_path)[0])) == taken


def test_dummy_weights_have_the_layers_expanded_that_real_ones_have(tmp_path):
    model = fp4tune.quantize_model(float_model("LlamaForCausalLM"), "int4", ignore=["k_proj"])
    model.save_pretrained(tmp_path)
    (rank,) = ranks_of(tmp_path, dtype="float16", load_format="dummy")
    assert len(methods(rank)) == 6


def test_a_classifiers_4_bit_head_is_expanded(tmp_path):
    model = fp4tune.quantize_model(float_model("Qwen3ForSequenceClassification"), "int4", zero_points=True)
    (rank,) = served(model, tmp_path, in_own_layout=True)
    torch.testing.assert_close(rank.model.score.weight.cpu(), model.score(torch.eye(128)).T, atol=1e-3, rtol=0)


def test_gpt_oss_in_another_layout_than_its_own_is_refused(tmp_path):
    model = tiny("gpt_oss", transformers.GptOssForCausalLM, **_LOCAL)
    with pytest.raises(ValueError, match=r"vLLM cannot load model.layers.0.mlp.experts.*'mxfp4'"):
        served(fp4tune.quantize_model(model, "nvfp4"), tmp_path)
