"""The kinds of checkpoint that people publish, among vLLM's own models and loaders. It needs no GPU."""

import json
import pickle
import sys
from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from large_models import LARGE, write_large
from safetensors.torch import load_file, save_file
from served_checkpoints import KINDS, OTHER_KINDS, Kind, edit_config, flat_mxfp4, write
from tiny_models import PROJECTIONS, TEXT, modelopt_nvfp4
from vllm_ranks import CLOSE, DEVICE, Rank, edit_tensors, engine_config, error_of, methods, ranks_of

from fp4tune.layers.planning import workload

pytestmark = pytest.mark.usefixtures("vllm")
EXPERTS, WITH_HEAD = r"experts\.\d+\.\w+", f"({PROJECTIONS}|lm_head)"
ATTENTION = [f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"]
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8 |= {"ignored_layers": [*ATTENTION, "model.layers.0.mlp.gate", "lm_head"]}


def computes(ranks):
    return {method.scheme.compute for method in methods(ranks[0])}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_writers_checkpoints_are_served(tmp_path, kind):
    folder, reference = write(tmp_path, "qwen3_moe", kind, dtype="float16")
    ranks = ranks_of(folder, 1 + kind.startswith(("quark", "w4a8")))
    assert error_of(ranks, reference) < CLOSE and len(methods(ranks[0])) == 3


def test_auto_rounds_settings_for_single_layers_hold(tmp_path):
    folder, reference = write(tmp_path, "qwen3_moe", "auto-round", dtype="float16", which=EXPERTS)
    experts = [f"model.layers.0.mlp.experts.{i}.{role}_proj" for i in range(4) for role in ("gate", "up", "down")]
    extra = dict.fromkeys(ATTENTION, {"bits": 16}) | dict.fromkeys(experts, {"group_size": 128})  # noqa: RUF024
    settings = OTHER_KINDS["auto-round"].config | {"group_size": 32, "extra_config": extra}
    edit_config(folder, quantization_config=settings)
    assert error_of(ranks_of(folder), reference) < CLOSE


@pytest.mark.parametrize(
    ("kind", "compute"),
    [
        (
            Kind(partial(flat_mxfp4, codes=torch.int8, scales=torch.float8_e8m0fnu), FP8 | {"store_dtype": "mxfp4"}),
            "fp8",
        ),
        (Kind(flat_mxfp4, KINDS["mxfp4"].config | {"quant_method": "mxfp4"}), "exact"),  # as vLLM renames Kimi K3's
        (
            Kind(
                KINDS["nvfp4"].pack,  # MiniMax M3's
                {"quant_method": "mxfp8", "ignored_layers": FP8["ignored_layers"], "group_size": 16}
                | {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"},
            ),
            "fp8",
        ),
    ],
)
def test_experts_are_taken_from_any_config_that_gives_them_a_4_bit_method(tmp_path, kind, compute):
    folder, reference = write(tmp_path, "qwen3_moe", kind, dtype="float16", which=EXPERTS)
    ranks = ranks_of(folder, 2)
    assert error_of(ranks, reference) < CLOSE and computes(ranks) == {compute}
    sent = pickle.loads(pickle.dumps(config := engine_config(folder).quant_config))
    assert type(sent) is type(config) and sent.settings == config.settings


def test_modelopts_layers_may_be_listed_only_beside_the_config(tmp_path):
    folder, reference = write(tmp_path, "qwen3_moe", "modelopt", dtype="float16", which=EXPERTS)
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"})
    with pytest.raises(ValueError, match=r"lacks hf_quant_config\.json"):
        Rank(folder)
    settings = {"quant_algo": "MIXED_PRECISION"}
    settings["quantized_layers"] = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    listing = {"producer": {"name": "modelopt"}, "quantization": settings}
    (folder / "hf_quant_config.json").write_text(json.dumps(listing))
    assert error_of(ranks_of(folder), reference) < CLOSE


def test_torchaos_swizzled_tensors_are_converted(tmp_path):
    from fp4tune import swizzle_scales

    def pack(weight):
        parts, values = modelopt_nvfp4(weight)
        scales = swizzle_scales(parts["weight_scale"]).view(-1, weight.shape[1] // 4)
        stored = {"qdata": parts["weight"], "scale": scales, "per_tensor_scale": parts["weight_scale_2"]}
        return {f"_weight_{part}": tensor for part, tensor in stored.items()}, values

    folder, reference = write(tmp_path, "llama", Kind(pack, {"quant_method": "torchao"}), dtype="float16")
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    text = json.dumps({"_type": "NVFP4Tensor", "_data": {"is_swizzled_scales": True, "new_in_torchao": 1}})
    described = {key.replace("_weight_qdata", "weight"): text for key in tensors if key.endswith("qdata")}
    save_file(tensors, folder / "model.safetensors", described)
    with pytest.raises(ValueError, match=r"new_in_torchao.*fp4tune_ignore_settings"):
        Rank(folder)
    ranks = ranks_of(folder, 2, additional_config={"fp4tune_ignore_settings": ["new_in_torchao"]})
    assert error_of(ranks, reference) < CLOSE and len(methods(ranks[0])) == 4


def test_llama_4s_zero_points_are_refused_since_vllm_would_misplace_them(tmp_path):
    folder, _ = write(tmp_path, "llama4_text", "int4-zero-points", which="[qkv]_proj", num_local_experts=2)
    with pytest.raises(ValueError, match=r"weight_zero_point of model.layers.0.self_attn.qkv_proj in a wrong order"):
        Rank(folder)


def with_head(kind):
    config = KINDS[kind].config
    if "config_groups" not in config:
        return Kind(KINDS[kind].pack, config | ({"ignore": []} if kind == "modelopt" else {"lm_head": True}))
    group = config["config_groups"]["group_0"] | {"targets": ["Linear", "lm_head"]}
    return Kind(KINDS[kind].pack, config | {"ignore": [], "config_groups": {"group_0": group}})


@pytest.mark.parametrize(
    ("kind", "tokens", "size"),
    [("modelopt", 131, 2), ("mxfp4", 67, 4), ("gptq-act-order", 136, 1), ("awq", 136, 2)],
)
def test_a_4_bit_output_layer_gives_the_logits(tmp_path, kind, tokens, size):
    options = {"dtype": "float16", "which": WITH_HEAD, "vocab_size": tokens}
    folder, reference = write(tmp_path, "llama", with_head(kind), **options)
    ranks, x = ranks_of(folder, size), torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    ranks[-1].reload(folder)
    heads = [rank.model.lm_head for rank in ranks]
    logits = torch.cat([head.quant_method.apply(head, x.to(DEVICE).half()) for head in heads], 1)[:, :tokens]
    torch.testing.assert_close(logits.float().cpu(), reference.lm_head(x), atol=0.01, rtol=0)
    (launch,) = heads[0].quant_method.launches
    assert launch.problem(1, "float16") in {use.problem for use in workload(folder, [1], size)}


def test_an_output_layer_that_cannot_be_served_is_named(tmp_path):
    folder, _ = write(tmp_path, "llama", with_head("modelopt"), which=WITH_HEAD)
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight_scale"))
    with pytest.raises(ValueError, match="lm_head is incomplete"):
        Rank(folder)
    edit_config(folder, tie_word_embeddings=True)
    with pytest.raises(ValueError, match="lm_head is 4-bit, and also that it is tied"):
        Rank(folder, load_format="dummy")


@pytest.mark.parametrize(("own", "taken"), [({}, 4), ({"quantization": "modelopt_fp4"}, 0)])
def test_a_4_bit_drafter_inherits_the_flag(tmp_path, own, taken):
    from vllm.model_executor.models.utils import get_draft_quant_config

    drafter, _ = write(tmp_path / "drafter", "qwen3", "modelopt", dtype="float16")
    speculation = {"model": str(drafter), "method": "draft_model", "num_speculative_tokens": 1, **own}
    rank = Rank(write(tmp_path, "llama", "int4", dtype="float16")[0], speculative_config=speculation)
    assert hasattr(get_draft_quant_config(rank.config), "scheme_of") == bool(taken)


@pytest.mark.parametrize("kind", LARGE)
def test_the_largest_models_own_code_loads_their_experts(tmp_path, monkeypatch, kind):
    """Their other layers are built, but need kernels of vLLM's that are not here, and so get no weights."""

    def only_experts(model, *_):
        (layer,) = (each for each in model.modules() if type(each).__name__ == "RoutedExperts")
        layer.quant_method.process_weights_after_loading(layer)
        layers.append(layer)

    layers, (gate, up, down) = [], write_large(tmp_path, kind)
    monkeypatch.setattr("vllm.model_executor.model_loader.base_loader.process_weights_after_loading", only_experts)
    monkeypatch.setattr("vllm.model_executor.layers.quantization.fp8.init_fp8_linear_kernel", MagicMock())
    for name in ("Event", "Stream") if DEVICE == "cpu" else ():
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for name in ("common.mm_preprocess", "nvidia.ops"):  # which need torchvision and the CuTe DSL
        absent = MagicMock(**{"dense_gemm1_mxfp8.can_fuse_gemm1.return_value": False})
        monkeypatch.setitem(sys.modules, f"vllm.models.minimax_m3.{name}", absent)
    if kind == "kimi-k3":
        monkeypatch.setattr("vllm.models.kimi_k3.nvidia.model.maybe_init_gemm_rs_ar", lambda *_, **__: False)
    ranks_of(tmp_path, 2)
    generator, ids = torch.Generator().manual_seed(0), torch.tensor([[0, 3], [2, 1], [1, 0]])
    x, weights = torch.randn(3, gate.shape[-1], generator=generator).bfloat16(), torch.rand(3, 2, generator=generator)
    inputs = [each.to(DEVICE) for each in (x, weights, ids.int())]
    result = sum(layer.quant_method.apply(layer, *inputs).float().cpu() for layer in layers)
    y = LARGE[kind].activation(*(torch.einsum("tk,tenk->ten", x.float(), each[ids]) for each in (gate, up)))
    expected = torch.einsum("ten,tekn,te->tk", y, down[ids], weights)
    assert (result - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("by_expert", [False, True])
def test_modelopts_llama_4_has_one_stack_of_scales_for_gate_and_up(tmp_path, monkeypatch, by_expert):
    monkeypatch.setitem(sys.modules, "transformers.models.llama4.image_processing_llama4", MagicMock())  # torchvision
    text = TEXT | {"hidden_size": 128, "num_local_experts": 4, "intermediate_size_mlp": 64}
    vision = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2}
    config = transformers.Llama4Config(text_config=text, vision_config=vision, dtype="float16")
    config.architectures = ["Llama4ForConditionalGeneration"]
    ignore = ["*self_attn*", "*shared_expert*", "*router", "*lm_head"]
    config.quantization_config = KINDS["modelopt"].config | {"ignore": ignore}
    config.save_pretrained(tmp_path)
    tensors, stacks, generator = {}, [], torch.Generator().manual_seed(0)
    for role, rows in (("gate_up", 256), ("down", 128)):
        parts, values = modelopt_nvfp4(torch.randn(4, rows, 128, generator=generator) / 12)
        name = f"language_model.model.layers.0.feed_forward.experts.{role}_proj"
        tensors |= {name: parts["weight"].mT.contiguous(), f"{name}_input_scale": torch.ones(())}
        tensors[f"{name}_weight_scale"] = parts["weight_scale"].mT.contiguous()
        tensors[f"{name}_weight_scale_2"] = parts["weight_scale_2"]
        stacks.append(values)
    save_file(tensors, tmp_path / "model.safetensors")
    ranks = ranks_of(tmp_path, 2, language_model_only=True, enable_expert_parallel=by_expert)
    layers = [rank.model.language_model.model.layers[0].feed_forward.experts.routed_experts for rank in ranks]
    x = torch.randn(4, 128, generator=generator).half()
    inputs = [each.to(DEVICE) for each in (x, torch.ones(4, 1), torch.arange(4).int()[:, None])]
    result = sum(layer.quant_method.apply(layer, *inputs).float().cpu() for layer in layers)
    gate, up = torch.einsum("ek,enk->en", x.float(), stacks[0]).chunk(2, 1)
    expected = torch.einsum("en,ekn->ek", torch.nn.functional.silu(gate) * up, stacks[1])
    assert (result - expected).norm() < 0.01 * expected.norm()
