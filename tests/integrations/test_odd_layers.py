"""Layers that no kernel takes, or that a model uses in an unusual way."""

import copy
import pickle
import re

import pytest
import torch
from golden import read
from safetensors.torch import save_file
from torch import nn

import fp4tune
from fp4tune.integrations.torch.launches import launches
from fp4tune.integrations.torch.stacked_experts import LoopedExperts

transformers = pytest.importorskip("transformers")
import tiny_models  # noqa: E402
from tiny_models import IDS, PROJECTIONS, tiny, write_checkpoint  # noqa: E402


def load_and_compare(folder, reference):
    model = fp4tune.load_model(folder, dtype=torch.float32)
    torch.testing.assert_close(model(IDS).logits, reference(IDS).logits, rtol=0, atol=2e-4)
    return model


def edit(folder, change):
    tensors, metadata = read(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata)


def fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_embedding_is_expanded_with_one_notice(tmp_path, caplog, tied):
    model = tiny("llama", tie_word_embeddings=tied)
    model = load_and_compare(*write_checkpoint(tmp_path, model, "int4", "(_proj|embed_tokens|lm_head)"))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    (notice,) = caplog.messages
    assert "embed_tokens" in notice and f"{64 * 64 * 4:,} bytes" in notice


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_fp8_layers_and_experts_are_expanded(tmp_path, caplog, kind):
    def fp8_if_square(weight):  # the experts, and k and v
        return fp8(weight) if weight.shape == (64, 64) else tiny_models.modelopt_nvfp4(weight)

    folder, reference = write_checkpoint(tmp_path, tiny(kind), "nvfp4", pack=fp8_if_square)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"NVFP4"', '"MIXED_PRECISION"'))
    assert isinstance(load_and_compare(folder, reference).model.layers[0].self_attn.o_proj, fp4tune.nn.Linear)
    (notice,) = caplog.messages
    assert "14 in fp8" in notice


@pytest.mark.parametrize("kept", [r"experts\.1\.w1", "w2"])
def test_experts_that_are_partly_unquantized(tmp_path, caplog, kept):
    load_and_compare(*write_checkpoint(tmp_path, tiny("mixtral"), "int4", f"^(?!.*{kept}){PROJECTIONS}"))
    assert "experts.gate_up_proj" in caplog.text


@pytest.mark.parametrize("cause", ["act-order", "activation"])
def test_experts_that_moe_cannot_run_stay_packed(tmp_path, caplog, cause):
    def shuffled(weight):
        return tiny_models.gptq(weight, torch.randperm(weight.shape[1]) if cause == "act-order" else None)

    original = tiny("mixtral", hidden_act="relu" if cause == "activation" else "silu")
    folder, reference = write_checkpoint(tmp_path, original, "gptq", pack=shuffled)
    model = load_and_compare(folder, reference)
    assert isinstance(model.model.layers[0].mlp.experts, LoopedExperts) and cause in caplog.text
    assert not any("experts" in name for name, _ in model.named_parameters())
    model.save_pretrained(tmp_path / "again")
    load_and_compare(tmp_path / "again", reference)


def test_stacked_tensors_of_compressed_tensors(tmp_path):
    folder, reference = write_checkpoint(tmp_path, tiny("qwen3_moe"), "mxfp4")

    def stack(tensors):
        start = "model.layers.0.mlp.experts"
        for part in ("weight_packed", "weight_scale"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{start}.{expert}.{role}_proj.{part}") for expert in range(4)])
                for role in ("gate", "up", "down")
            )
            tensors |= {f"{start}.gate_up_proj.{part}": torch.cat([gate, up], 1), f"{start}.down_proj.{part}": down}

    edit(folder, stack)
    assert isinstance(load_and_compare(folder, reference).model.layers[0].mlp.experts, fp4tune.nn.Experts)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda key: None if "experts.2.w3" in key else key, "up matrix of expert 2 is missing"),
        (lambda key: key.replace("experts.2.", "experts.4."), r"experts\.4\.w.*only 4 experts"),
        (lambda key: key.replace("experts.2.w3", "experts.2.gate_proj"), "holds the same matrix"),
        (lambda key: key.replace("experts.2.w3", "experts.2.w4"), "expert 2 is missing"),
        (lambda key: key.replace("layers.0.self_attn.o_proj", "layers.0.self_attn.x_proj"), "x_proj.*no such module"),
    ],
)
def test_a_misfit_is_refused_before_any_weight_is_read(tmp_path, monkeypatch, change, reason):
    folder, _ = write_checkpoint(tmp_path, tiny("mixtral"), "nvfp4")

    def rename(tensors):
        renamed = {change(key): tensors.pop(key) for key in list(tensors)}
        tensors.update({key: each for key, each in renamed.items() if key})

    edit(folder, rename)
    monkeypatch.setattr("fp4tune.checkpoints.plan.some_of", lambda _: [])  # the scales that show swizzling come first
    monkeypatch.delattr("fp4tune.checkpoints.checkpoint.Checkpoint.tensor")
    monkeypatch.delattr("transformers.modeling_utils.convert_and_load_state_dict_in_model")
    with pytest.raises(ValueError, match=reason):
        fp4tune.load_model(folder)


def test_layers_for_predicting_a_second_token_are_passed_over(tmp_path):
    folder, reference = write_checkpoint(tmp_path, tiny("deepseek_v3"), "int4")
    edit(
        folder, lambda all: all.update({re.sub(r"layers\.0", "layers.61", key): all[key].clone() for key in list(all)})
    )
    edit(folder, lambda tensors: tensors["model.layers.61.input_layernorm.weight"].fill_(torch.nan))
    load_and_compare(folder, reference)


def test_a_fused_layer_that_transformers_splits_stays_packed(tmp_path, caplog):
    folder, reference = write_checkpoint(
        tmp_path, tiny("hrm_text", H_cycles=1, L_cycles=1, num_key_value_heads=4), "int4"
    )
    assert any("gate_up_proj.weight_packed" in key for key in read(folder / "model.safetensors")[0])
    assert not any("_proj" in name for name, _ in load_and_compare(folder, reference).named_parameters())
    assert not caplog.messages


def test_a_model_that_reads_a_weight_itself(tmp_path, device):
    folder, reference = write_checkpoint(tmp_path, tiny("falcon_mamba", time_step_rank=32), "int4")
    model = load_and_compare(folder, reference)
    assert isinstance(model.backbone.layers[0].mixer.dt_proj.weight, torch.Tensor)
    assert "backbone.layers.0.mixer.dt_proj.weight.codes" in model.state_dict()
    logits = model.to(device, torch.float16)(IDS.to(device)).logits
    torch.testing.assert_close(logits.float().cpu(), reference(IDS).logits, rtol=0, atol=0.03)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Spelled(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def through_a_helper(x, layer):
    return x @ layer.weight.T


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.doubling, self.spelled = Doubling(32, 32), Spelled(32, 32)
        self.listed, self.passed = nn.ModuleList([nn.Linear(32, 32)]), nn.Linear(32, 32)

    def forward(self, x):
        return self.read(self.spelled(self.doubling(x)))

    def read(self, x):
        return through_a_helper(x @ self.listed[0].weight.T, self.passed)


def test_subclasses_and_weights_that_are_read_indirectly():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    original = nn.Sequential(Reader(), encoder).eval().requires_grad_(False)
    model = fp4tune.quantize_model(copy.deepcopy(original), "nvfp4")
    names = [name for name, each in model.named_modules() if isinstance(each, fp4tune.nn.Linear)]
    assert names == ["0.spelled", "0.listed.0", "0.passed", "1.linear1", "1.linear2"]
    for name in names:
        original.get_submodule(name).weight.copy_(model.get_submodule(name).weight.dequantize())
    x = torch.randn(1, 3, 32)
    torch.testing.assert_close(model(x), original(x))


def test_a_subclass_with_code_of_its_own_is_expanded(tmp_path, caplog):
    original = tiny("phimoe", num_local_experts=4)
    model = load_and_compare(*write_checkpoint(tmp_path, original, "int4", r"(_proj|\.w[123]|\.gate)"))
    assert type(model.model.layers[0].mlp.router) is type(original.model.layers[0].mlp.router)
    assert "router" in caplog.text


@pytest.mark.parametrize(("top", "activation"), [(1, "silu"), (2, "silu"), (2, "tanh")])
def test_llama_4_runs_only_the_experts_that_are_chosen(tmp_path, device, top, activation):
    """The reference is transformers' own list of MLPs, which is also what the checkpoint is saved from."""
    sizes = {"num_local_experts": 4, "num_experts_per_tok": top, "intermediate_size_mlp": 64, "hidden_act": activation}
    original, listed = tiny("llama4_text", **sizes), tiny("llama4_text", **sizes)
    block, stacks = listed.model.layers[0].feed_forward, original.model.layers[0].feed_forward.experts
    block.experts = transformers.quantizers.base.SequentialLlama4TextExperts(listed.config)
    for mlp, gate_up, down in zip(block.experts, stacks.gate_up_proj, stacks.down_proj, strict=True):
        mlp.gate_proj.weight.data, mlp.up_proj.weight.data, mlp.down_proj.weight.data = *gate_up.T.chunk(2), down.T
    fp4tune.quantize_model(listed, "int4").save_pretrained(tmp_path)
    for model in (load_and_compare(tmp_path, listed), fp4tune.quantize_model(original, "int4")):
        torch.testing.assert_close(model(IDS).logits, listed(IDS).logits, rtol=0, atol=2e-4)
        if activation == "silu":
            assert [each.top for each in launches(model) if each.family == "moe"] == [1]
            model.load_state_dict(listed.state_dict())
    block, x = pickle.loads(pickle.dumps(model.model.layers[0].feed_forward)), torch.randn(5, 64)
    wanted, block = block(x)[0], block.to(device, torch.float16)
    for each in (block, torch.compile(block, fullgraph=activation == "silu", backend="aot_eager")):
        torch.testing.assert_close(each(x.to(device, torch.float16))[0].float().cpu(), wanted, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("value", "reason"), [(float("nan"), "NaN"), (1e6, "values too large for torch.float16")])
def test_a_norm_that_is_not_finite_is_refused_by_name(tmp_path, value, reason):
    folder, _ = write_checkpoint(tmp_path, tiny("llama"), "int4")
    edit(folder, lambda tensors: tensors["model.norm.weight"][3].fill_(value))
    with pytest.raises(ValueError, match=f"model.norm.weight holds {reason}"):
        fp4tune.load_model(folder, dtype=torch.float16)
