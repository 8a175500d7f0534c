"""Whatever is saved loads again, over architectures, formats and `ignore`. transformers reads it rightly, or raises."""

import contextlib
import random

import pytest
import torch

import fp4tune

transformers = pytest.importorskip("transformers")
from tiny_models import ARCHITECTURES, IDS, TEXT, tiny  # noqa: E402

_TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_BERT = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_BART = _TOKENS | {
    "d_model": 96,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
_T5 = _TOKENS | {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_heads": 2, "num_layers": 1}
_LOCAL = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2, "global_head_dim": 32}
_GEMMA4 |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 32, "enable_moe_block": True}
_V4 = {"n_routed_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 1, "head_dim": 64, "o_groups": 2}
_V4 |= {"q_lora_rank": 32, "o_lora_rank": 32, "index_n_heads": 2, "index_head_dim": 32, "index_topk": 4}
# Widths of 96, 160 and 192 are no multiple of some groups. One of 72 fits only INT4, in fp4tune's own layout.
MODELS = {
    "LlamaForCausalLM": TEXT | {"tie_word_embeddings": True, "intermediate_size": 72},
    "GPT2LMHeadModel": {"vocab_size": 64, "n_embd": 64, "n_layer": 2, "n_head": 2},
    "Qwen3ForSequenceClassification": TEXT,
    "Qwen3Model": TEXT,
    "BertModel": _BERT,
    "BertForMaskedLM": _BERT,
    "XLMRobertaForSequenceClassification": _BERT,
    "ModernBertForTokenClassification": _BERT | _TOKENS | {"cls_token_id": 1, "sep_token_id": 2},
    "T5ForConditionalGeneration": _T5,
    "T5EncoderModel": _T5,
    "BartForConditionalGeneration": _BART | {"encoder_attention_heads": 2, "decoder_attention_heads": 2},
    "WhisperForConditionalGeneration": _BART | {"max_source_positions": 8},
    "Qwen3MoeForCausalLM": ARCHITECTURES["qwen3_moe"] | {"moe_intermediate_size": 192, "num_hidden_layers": 2},
    "Qwen3MoeModel": ARCHITECTURES["qwen3_moe"] | {"moe_intermediate_size": 96},
    "MixtralForSequenceClassification": _LOCAL | {"intermediate_size": 160},
    "MixtralForCausalLM": _LOCAL | {"intermediate_size": 72, "hidden_act": "tanh"},
    "DeepseekV3ForCausalLM": ARCHITECTURES["deepseek_v3"],
    "DeepseekV4ForCausalLM": TEXT | _V4 | {"moe_intermediate_size": 96, "num_hidden_layers": 2},
    "GptOssForCausalLM": _LOCAL | {"intermediate_size": 96},
    "GraniteMoeForCausalLM": _LOCAL | {"head_dim": 16},
    "Llama4ForCausalLM": _LOCAL | {"intermediate_size_mlp": 64, "intermediate_size": 96},
    "Gemma4ForCausalLM": TEXT | _GEMMA4 | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96},
    "Gemma3ForConditionalGeneration": ARCHITECTURES["gemma3"],
    "Qwen3_5MoeForConditionalGeneration": ARCHITECTURES["qwen3_5_moe"],
}


def quantized(name, draw):
    """It is rounded once, or in two steps of different formats. What is left out is drawn from its modules."""
    kind = getattr(transformers, name)
    model = tiny(kind.config_class.model_type, kind, **MODELS[name])
    dtype = draw.choice([torch.float32, torch.bfloat16])
    for parameter in model.parameters():  # and not the buffers, which a loaded model has in float32
        parameter.data = parameter.data.to(dtype)
    fits_fp4 = MODELS[name].get("intermediate_size") != 72
    for _ in range(draw.choice([1, 1, 2])):
        options = {"format": draw.choice(["int4", *["nvfp4", "mxfp4"] * fits_fp4])}
        if options["format"] == "int4":
            options |= {"group_size": draw.choice([32, 64, 128, -1]), "zero_points": draw.random() < 0.5}
        layers = [
            key for key, each in model.named_modules() if type(each) is torch.nn.Linear or key.endswith("experts")
        ]
        layers = draw.sample(layers, min(len(layers), draw.randrange(3)))
        ignore = [draw.choice([key, key.rpartition(".")[2], key.rpartition(".")[0] or key]) for key in layers]
        try:
            fp4tune.quantize_model(model, **options, ignore=ignore)
        except ValueError as error:
            assert "left to quantize" in str(error)
    return model if packed(model) else quantized(name, draw)


def packed(model):
    return {name for name, each in model.named_modules() if isinstance(each, fp4tune.nn.Linear | fp4tune.nn.Experts)}


def result_of(model):
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if hasattr(model.base_model, "decoder") else {})
    if "Whisper" in type(model).__name__:
        inputs = {"input_features": torch.ones(1, 80, 16, dtype=model.dtype), "decoder_input_ids": IDS}
    return model(**inputs)[0].float()


@pytest.mark.parametrize("name", MODELS)
def test_what_is_saved_is_loaded(tmp_path, name):
    draw = random.Random(name)
    model = loaded = quantized(name, draw)
    wanted = result_of(model)
    for folder in (tmp_path / "first", tmp_path / "second"):
        loaded.save_pretrained(folder, max_shard_size=draw.choice(["1GB", "30KB"]))
        loaded = fp4tune.load_model(folder)
        assert type(loaded) is type(model) and packed(loaded) == packed(model) and loaded.dtype == model.dtype
        assert error(result_of(loaded), wanted) < (1e-5 if model.dtype == torch.float32 else 0.03)
    theirs = None
    with contextlib.suppress(Exception):
        theirs = result_of(type(model).from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False))
    assert theirs is None or error(theirs, wanted) < 0.1


def error(result, wanted):
    """The median over the tokens, since rounding may send one to another expert."""
    return float(((result - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())
