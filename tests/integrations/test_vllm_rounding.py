"""16-bit layers that the plug-in rounds as they load, and the table that it logs."""

import json
import logging
import re
import weakref

import pytest
import torch
import vllm_engine
from engines import UNITS, log_of, require_logprobs, results_of, starting
from served_checkpoints import write
from tiny_models import tiny
from vllm_ranks import CLOSE, DEVICE, Rank, edit_tensors, error_of, methods, ranks_of

import fp4tune

pytestmark = pytest.mark.usefixtures("vllm")
SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SHARED |= {"shared_expert_intermediate_size": 256}


def floats(folder, model_type, format="nvfp4", seed=0, **changes):
    """A float16 model's folder, and what `quantize_model` makes of that model."""
    _, model = write(folder / "4-bit", model_type, "int4", seed=seed, dtype="float16", **changes)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:  # off the grid of INT4, and with a largest value that only the last rank has
            parameter += torch.randn(parameter.shape, generator=generator) * parameter.std() / 8
            parameter[..., -1, -1] = (8 if "gate.weight" not in name else 1) * parameter.std()
    model.half().save_pretrained(folder / "floats")
    return folder / "floats", fp4tune.quantize_model(model, format).float()


def asking(**options):
    return {"additional_config": {f"fp4tune_{name}": value for name, value in options.items()}}


def weight_of(rank, name):
    """The values that a dense layer multiplies by."""
    layer = rank.model.get_submodule(name)
    eye = torch.eye(layer.input_size_per_partition, dtype=torch.float16, device=DEVICE)
    return layer.quant_method.apply(layer, eye).T.cpu()


def is_same(values, expected):
    """But for the last bit, which a kernel may round otherwise than the reference."""
    return torch.allclose(values.float(), expected.float(), rtol=2**-9, atol=0)


def rounded(matrix, format="nvfp4"):
    return fp4tune.quantize(matrix.half(), format).dequantize().half()


@pytest.mark.parametrize(("format", "size"), [("nvfp4", 1), ("nvfp4", 4), ("int4", 4), ("mxfp4", 2)])
def test_a_dense_model_is_rounded_as_quantize_model_rounds_it(tmp_path, format, size):
    folder, reference = floats(tmp_path, "llama", format)
    ranks = ranks_of(folder, size, **({} if format == "nvfp4" else asking(quantize=format)))
    assert error_of(ranks, reference) < CLOSE
    launches = [[each.family for each in method.launches] for method in methods(ranks[0])]
    assert sorted(launches) == [["linear"]] * 3 + [["swiglu"]]
    # Ranks cut through INT4's groups here, and only one has the value that sets NVFP4's global scale.
    down = torch.cat([weight_of(rank, "model.layers.0.mlp.down_proj") for rank in ranks], 1)
    assert is_same(down, reference.model.layers[0].mlp.down_proj(torch.eye(384)).T.half())


@pytest.mark.parametrize(
    ("format", "size", "by_expert"), [("nvfp4", 2, False), ("nvfp4", 2, True), ("int4", 2, False), ("mxfp4", 1, False)]
)
def test_a_mixture_is_rounded_as_quantize_model_rounds_it(tmp_path, format, size, by_expert):
    folder, reference = floats(tmp_path, "qwen3_moe", format)
    ranks = ranks_of(folder, size, enable_expert_parallel=by_expert, **asking(quantize=format))
    assert error_of(ranks, reference) < CLOSE and len(methods(ranks[0])) == 3


def test_only_one_layers_floats_exist_at_a_time(tmp_path, monkeypatch):
    from fp4tune.layers.rounding import Rounding

    folder, _ = floats(tmp_path, "llama", num_hidden_layers=2)
    layers, held, round = weakref.WeakSet(), [], Rounding.round

    def counting(*arguments):
        weights = [layer.weight for layer in layers if "proj" in getattr(layer, "prefix", "")]
        held.append(sum(each.is_floating_point() and not each.is_meta for each in weights))
        return round(*arguments)

    monkeypatch.setattr(Rounding, "round", counting)
    with torch.nn.modules.module.register_module_module_registration_hook(lambda *made: layers.add(made[2])):
        Rank(folder)
    assert held == [1] * 8


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_real_weights_follow_dummy_ones_and_others_follow_those(tmp_path, model_type):
    sources = [floats(tmp_path / str(seed), model_type, seed=seed) for seed in (0, 1)]
    ranks = ranks_of(sources[0][0], 2, load_format="dummy", enable_expert_parallel=model_type != "llama")

    def addresses():
        return [each.data_ptr() for rank in ranks for each in rank.model.parameters() if each.dtype == torch.uint8]

    before = addresses()
    for folder, reference in sources:
        for rank in ranks:
            rank.reload(folder)
        assert error_of(ranks, reference) < CLOSE and addresses() == before


@pytest.mark.parametrize(("tied", "is_stored"), [(False, True), (True, False), (True, True)])
def test_the_head_is_rounded_only_if_asked_and_a_tied_one_gets_a_copy(tmp_path, tied, is_stored):
    sources = [floats(tmp_path / str(s), "qwen3", seed=s, tie_word_embeddings=tied, vocab_size=100) for s in (0, 1)]
    for folder, reference in sources if is_stored else ():
        edit_tensors(
            folder, lambda tensors, head=reference.lm_head: tensors.update({"lm_head.weight": head.weight.half()})
        )
    assert len(methods(Rank(sources[0][0], **asking(quantize="nvfp4")))) == 4
    ranks = ranks_of(sources[0][0], 2, **asking(quantize_lm_head=True))
    for index, (folder, reference) in enumerate(sources):
        for rank in ranks if index else ():
            rank.reload(folder)
        head = torch.cat([weight_of(rank, "lm_head") for rank in ranks])
        assert is_same(head[:100], rounded(reference.lm_head.weight))
        embeddings = torch.cat([rank.model.model.embed_tokens.weight for rank in ranks]).cpu()
        assert torch.equal(embeddings[:100], reference.model.embed_tokens.weight.half())


def test_a_model_whose_code_has_no_head_says_that_none_is_rounded(tmp_path, vllm_log):
    for model_type, warns in (("cohere", True), ("qwen3", False)):
        tiny(model_type, tie_word_embeddings=True).save_pretrained(folder := tmp_path / model_type)
        Rank(folder, load_format="dummy", **asking(quantize_lm_head=True))
        assert ("fp4tune_quantize_lm_head has no effect" in vllm_log[-1]) == warns


def test_gpt_oss_has_its_attention_and_its_head_rounded_only_if_asked(tmp_path):
    folder, reference = write(tmp_path, "gpt_oss", "gpt-oss", dtype="float16")
    assert len(methods(Rank(folder))) == 1
    assert len(methods(only_head := Rank(folder, **asking(quantize_lm_head="int4")))) == 2
    assert is_same(weight_of(only_head, "lm_head"), rounded(reference.lm_head.weight, "int4"))
    ranks = ranks_of(folder, 2, **asking(quantize="nvfp4"))
    assert error_of(ranks, fp4tune.quantize_model(reference, "nvfp4", ignore=["experts"])) < CLOSE
    assert len(methods(ranks[0])) == 3


def test_shared_experts_of_a_4_bit_checkpoint_are_rounded_but_never_a_router(tmp_path):
    _, model = write(tmp_path, "qwen2_moe", "int4", dtype="float16", **SHARED)
    fp4tune.quantize_model(model.half(), "mxfp4", ignore=["self_attn", "shared_expert"]).save_pretrained(
        tmp_path / "saved"
    )
    assert len(methods(Rank(tmp_path / "saved"))) == 1
    ranks = ranks_of(tmp_path / "saved", **asking(quantize="nvfp4"))
    assert error_of(ranks, fp4tune.quantize_model(model, "nvfp4").float()) < CLOSE and len(methods(ranks[0])) == 5


@pytest.mark.parametrize(
    ("model_type", "name", "value", "message"),
    [
        ("llama", "self_attn.k_proj.weight", None, "qkv_proj is incomplete: .* weight for part 2 of 3"),
        ("llama", "mlp.down_proj.weight", None, "down_proj is incomplete"),
        ("llama", "self_attn.v_proj.bias", None, "lacks its bias"),
        ("qwen3_moe", "mlp.experts.2.up_proj.weight", None, "lacks w13_weight for expert 2"),
        ("llama", "mlp.down_proj.weight", torch.inf, "cannot round .*down_proj: .* NaN or infinity"),
    ],
)
def test_a_missing_or_infinite_tensor_is_refused(tmp_path, model_type, name, value, message):
    folder, _ = floats(tmp_path, model_type)
    key = f"model.layers.0.{name}"
    edit_tensors(folder, lambda tensors: tensors.pop(key) if value is None else tensors[key][0].fill_(value))
    with pytest.raises(ValueError, match=message):
        Rank(folder)


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match="fp4tune_quantize in --additional-config must be nvfp4, mxfp4, int4"):
        Rank(floats(tmp_path, "qwen3")[0], **asking(quantize="fp8"))


def test_the_table_has_every_layer_with_its_share_of_a_tokens_bytes(tmp_path, vllm_log):
    folder, _ = write(tmp_path, "gpt_oss", "gpt-oss", dtype="float16", num_hidden_layers=2)
    rank = Rank(folder, **asking(quantize="nvfp4"))
    (first, _, *rows), config = vllm_log[0].splitlines(), rank.config.model_config.hf_config
    rows = {row[0]: row[1:4] for row in (re.split(r"\s{2,}", row.strip()) for row in rows)}
    assert len(vllm_log) == 1 and first.startswith("fp4tune runs 4 dense layers and 2 layers of experts")
    assert {name: (count, runner) for name, (count, _, runner) in rows.items()} == {
        "mlp.experts": ("2", "fp4tune: mxfp4"),
        "attn.qkv_proj": ("2", "fp4tune: rounded to nvfp4"),
        "attn.o_proj": ("2", "fp4tune: rounded to nvfp4"),
        "mlp.router": ("2", "vLLM: not 4-bit"),
        "lm_head": ("1", "vLLM: not 4-bit"),
    }
    shares = {name: float(share.rstrip("%")) for name, (_, share, _) in rows.items()}
    chosen = 2 * config.num_experts_per_tok * 3 * 160 * 256 * 17 / 32
    assert sum(shares.values()) == pytest.approx(100, abs=0.3)
    assert shares["mlp.experts"] / shares["lm_head"] == pytest.approx(chosen / (128 * 256 * 2), rel=0.15)


def test_taking_no_layer_is_a_warning(tmp_path, monkeypatch):
    logger, records = logging.getLogger("vllm.fp4tune"), []
    monkeypatch.setattr(logger, "filters", [records.append])
    Rank(floats(tmp_path, "qwen3")[0], load_format="dummy", **asking(quantize=False))
    assert [each.levelname for each in records] == ["WARNING"] and "gains nothing" in records[0].getMessage()


@pytest.mark.gpu
def test_the_real_engine_rounds_a_mixture_and_its_tied_head_and_again_in_a_reload(tmp_path):
    sources = [floats(tmp_path / str(seed), "qwen3_moe", seed=seed, tie_word_embeddings=True) for seed in (0, 1)]
    arguments = {"compilation_config": vllm_engine.GRAPHS_ONLY, **asking(quantize_lm_head=True)}
    job = {"first": str(sources[0][0]), "second": str(sources[1][0]), "arguments": arguments, "quickly": True}
    (tmp_path / "job.json").write_text(json.dumps(job))
    with starting(tmp_path) as start:
        results = results_of(start(tmp_path, vllm_engine.__file__, tmp_path), tmp_path, 400)
    assert "reloaded" in results, log_of(tmp_path)[-6000:]
    for stage, (_, reference) in zip(("started", "reloaded"), sources, strict=True):
        reference.lm_head.weight = torch.nn.Parameter(rounded(reference.lm_head.weight).float(), requires_grad=False)
        require_logprobs(results[stage], reference, UNITS["float16"])
    assert len(results["taken"]) == 4 and re.search(r"lm_head .* rounded to nvfp4 .*\d+ default", log_of(tmp_path))
