"""The plug-in among vLLM's own configs, models and weight loaders. It needs vLLM, but neither its engine nor a GPU."""

import copy
import json
import pickle
import subprocess
import sys
from itertools import pairwise
from unittest import mock

import pytest
import torch
import vllm_ranks
from golden import DATA
from safetensors.torch import load_file, save_file
from served_checkpoints import DENSE_KINDS, EXPERT_KINDS, KINDS, edit_config, write
from vllm_ranks import CLOSE, Rank, edit_tensors, engine_config, error_of, methods, ranks_of

import fp4tune
from fp4tune.layers.planning import workload

pytestmark = pytest.mark.usefixtures("vllm")
OF_FOUR = {"all": {"targets": ["re:.*experts.*"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 4}}}
ROTATED_DOWN = {
    "config_groups": {"R4": {"type": "hadamard", "apply": [{"targets": ["re:.*down_proj$"], "location": "input"}]}}
}


def launched(ranks):
    return {each.problem(1, "float16") for rank in ranks for method in methods(rank) for each in method.launches}


@pytest.mark.parametrize("size", [1, 4])  # with four ranks, each head of keys and values is on two
@pytest.mark.parametrize("kind", DENSE_KINDS)
def test_a_dense_model_is_the_dequantized_one_and_launches_what_tune_lists(tmp_path, vllm_log, kind, size):
    folder, reference = write(tmp_path, "llama", kind, dtype="float16")
    ranks = ranks_of(folder, size)
    assert error_of(ranks, reference) < CLOSE
    assert [each.partition(",")[0] for each in vllm_log] == [
        "fp4tune runs 4 dense layers and 0 layers of experts"
    ] * size
    assert launched(ranks) == {use.problem for use in workload(folder, [1], size)}


@pytest.mark.parametrize(("size", "by_expert"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("kind", [*EXPERT_KINDS, "gpt-oss"])
def test_a_mixture_is_the_dequantized_one_and_launches_what_tune_lists(tmp_path, kind, size, by_expert):
    folder, reference = write(tmp_path, "gpt_oss" if kind == "gpt-oss" else "qwen3_moe", kind, dtype="float16")
    ranks = ranks_of(folder, size, enable_expert_parallel=by_expert)
    assert error_of(ranks, reference) < CLOSE
    assert len(methods(ranks[0])) == (1 if kind == "gpt-oss" else 3)
    assert launched(ranks) == {use.problem for use in workload(folder, [1], size, expert_parallel=by_expert)}


@pytest.mark.parametrize(("model_type", "size"), [("mixtral", 2), ("phi3", 1), ("qwen2", 2), ("qwen3", 2)])
def test_other_names_and_layers_that_are_fused_on_disk(tmp_path, model_type, size):
    folder, reference = write(tmp_path, model_type, "modelopt", dtype="float16")
    ranks = ranks_of(folder, size)
    assert error_of(ranks, reference) < CLOSE and len(methods(ranks[0])) >= 3


def test_shared_experts_in_a_model_that_vllm_runs_through_transformers(tmp_path):
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
    folder, reference = write(
        tmp_path, "qwen2_moe", "int4", dtype="float16", num_experts=4, num_experts_per_tok=2, **sizes
    )
    ranks = ranks_of(folder)
    assert error_of(ranks, reference) < CLOSE and len(methods(ranks[0])) == 5
    assert launched(ranks) == {use.problem for use in workload(folder, [1])}


@pytest.mark.parametrize("kind", ["int4", "modelopt"])
def test_deepseeks_latent_attention_loads_and_launches_what_tune_lists(tmp_path, kind):
    sizes = {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    folder, _ = write(tmp_path, "deepseek_v3", kind, v_head_dim=128, moe_intermediate_size=128, **sizes)
    edit_config(folder, topk_method="noaux_tc", scoring_func="sigmoid")
    ranks = ranks_of(folder, attention_backend=None)
    listed = [use.problem for use in workload(folder, [1], dtype="float16")]
    assert launched(ranks) == {each for each in listed if each.family != "swiglu"}


@pytest.mark.parametrize("name", ["tiny_ct_nvfp4a16", "tiny_ct_w4a16", "tiny_modelopt_nvfp4"])
def test_the_golden_checkpoints_agree_with_load_model(name):
    ranks = ranks_of(DATA / name, dtype="float16")
    assert error_of(ranks, fp4tune.load_model(DATA / name, device="cpu", dtype=torch.float32)) < CLOSE
    assert len(methods(ranks[0])) >= 4


@pytest.mark.parametrize(("model_type", "format"), [("llama", "int4"), ("qwen3_moe", "nvfp4"), ("qwen3_moe", "mxfp4")])
def test_what_save_pretrained_writes_is_served(tmp_path, model_type, format):
    _, model = write(tmp_path / "unused", model_type, "int4")
    fp4tune.quantize_model(model, format)
    model.save_pretrained(tmp_path / "saved")
    ranks = ranks_of(tmp_path / "saved", dtype="float16")
    assert error_of(ranks, model) < CLOSE and len(methods(ranks[0])) == (4 if model_type == "llama" else 3)


def test_modelopts_mixed_precision_in_its_own_file(tmp_path):
    folder, reference = write(tmp_path, "qwen3_moe", "modelopt", dtype="float16")
    names = [key.rpartition(".")[0] for key in load_file(folder / "model.safetensors") if key.endswith("scale_2")]
    layers = {name: {"quant_algo": "NVFP4", "group_size": 16} for name in names}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None, "quantized_layers": layers}
    edit_config(folder, quantization_config=None)
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    ranks = ranks_of(folder, 2)
    assert error_of(ranks, reference) < CLOSE and len(methods(ranks[0])) == 3


def test_the_comparison_notices_one_wrong_global_scale(tmp_path):
    folder, reference = write(tmp_path, "llama", "modelopt", dtype="float16")
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight_scale_2"].mul_(1.05))
    assert error_of(ranks_of(folder), reference) > 2 * CLOSE


@pytest.mark.parametrize(
    ("model_type", "kind", "changes", "fused"),
    [
        ("llama", "modelopt", {}, True),
        ("mistral", "awq", {}, True),
        ("qwen2", "int4", {}, True),
        ("qwen3", "int4-act-order", {}, True),
        ("llama", "gptq-act-order", {}, False),
        ("llama", "int4", {"mlp_bias": True}, False),
        ("llama", "int4", {"hidden_act": "gelu"}, False),
    ],
)
def test_gate_up_and_silu_are_one_launch_where_that_is_exact(tmp_path, model_type, kind, changes, fused):
    folder, reference = write(tmp_path, model_type, kind, dtype="float16", **changes)
    ranks = ranks_of(folder, 2)
    assert error_of(ranks, reference) < CLOSE
    assert launched(ranks) == {use.problem for use in workload(folder, [1], 2)}
    assert ("swiglu" in {problem.family for problem in launched(ranks)}) == fused
    assert not torch.nn.modules.module._global_module_registration_hooks


def test_the_silu_can_be_left_to_vllm(tmp_path):
    folder, reference = write(tmp_path, "llama", "int4", dtype="float16")
    ranks = ranks_of(folder, additional_config={"fp4tune_swiglu": False})
    assert error_of(ranks, reference) < CLOSE and {problem.family for problem in launched(ranks)} == {"linear"}


def test_the_packed_weights_lie_side_by_side(tmp_path):
    (rank,) = ranks_of(write(tmp_path, "qwen3_moe", "int4")[0])
    spans = sorted((each.data_ptr(), each.nbytes) for each in rank.model.parameters() if each.dtype == torch.uint8)
    assert len(spans) == 4 and all(0 <= after - start - size < 512 for (start, size), (after, _) in pairwise(spans))


def test_a_layer_compiles_once_for_any_number_of_tokens(tmp_path):
    (rank,) = ranks_of(write(tmp_path, "llama", "modelopt")[0])
    layer, graphs = rank.model.model.layers[0].self_attn.qkv_proj, []
    compiled = torch.compile(
        layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for tokens in (2, 8, 21):
        x = torch.randn(tokens, 256, dtype=torch.bfloat16, device=vllm_ranks.DEVICE)
        assert torch.equal(compiled(x)[0], layer(x)[0])
    assert len(graphs) == 1 and "fp4tune_vllm.dense" in graphs[0].code


def test_the_compile_cache_tells_apart_weights_that_need_other_graphs(tmp_path):
    from vllm.compilation.caching import aot_compile_hash_factors

    folder, _ = write(tmp_path, "llama", "nvfp4")
    keys = [aot_compile_hash_factors(Rank(folder).config) for _ in range(2)]
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.self_attn.k_proj.weight_global_scale"].mul_(2))
    assert keys[0] == keys[1] != aot_compile_hash_factors(Rank(folder).config)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("int4-act-order", "compressed-tensors"), ("modelopt", "modelopt_fp4"), ("gptq-act-order", "auto_gptq")],
)
def test_the_config_reaches_the_workers_and_keeps_vllms_name(tmp_path, kind, name):
    config = engine_config(write(tmp_path, "llama", kind)[0]).quant_config
    sent = pickle.loads(pickle.dumps(copy.deepcopy(config)))
    assert type(sent) is type(config) and sent.tally == {} and sent.get_name() == name


def test_settings_may_be_in_a_file_of_their_own(tmp_path):
    folder, reference = write(tmp_path, "llama", "gptq", dtype="float16")
    edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "sym": true, "desc_act": false}')
    assert error_of(ranks_of(folder), reference) < CLOSE


def test_layers_that_are_not_4_bit_stay_with_vllm(tmp_path, vllm_log):
    folder, reference = write(tmp_path, "llama", "int4", dtype="float16")
    name, config = "model.layers.0.mlp.down_proj", KINDS["int4"].config

    def expand(tensors):
        for part in ("weight_packed", "weight_scale", "weight_shape"):
            del tensors[f"{name}.{part}"]
        tensors[f"{name}.weight"] = reference.get_submodule(name).weight

    edit_tensors(folder, expand)
    edit_config(folder, quantization_config=config | {"ignore": [*config["ignore"], name]})
    assert error_of(ranks_of(folder), reference) < CLOSE
    assert vllm_log[0].startswith("fp4tune runs 3 dense layers and") and vllm_log[0].count("vLLM: not 4-bit") == 2


def test_experts_that_the_kernels_do_not_compute_go_to_vllms_method(tmp_path, monkeypatch):
    class Chosen(Exception):
        pass

    def stock(config, layer, layer_name):
        raise Chosen(config.tally[layer_name])

    module = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors"
    monkeypatch.setattr(f"{module}.CompressedTensorsMoEMethod.get_moe_method", stock)
    with pytest.raises(Chosen, match="experts that --lora-target-modules lists"):
        Rank(write(tmp_path, "qwen3_moe", "int4")[0], enable_lora=True, lora_target_modules=["experts"])
    monkeypatch.setattr("vllm.__version__", "0.35.0")
    with pytest.raises(Chosen, match=r"experts with LoRA before vLLM 0\.36"):
        Rank(write(tmp_path / "older", "qwen3_moe", "int4")[0], enable_lora=True)


@pytest.mark.parametrize(
    ("model_type", "kind", "settings", "cause"),
    [
        ("llama", "int4", {"quant_method": "hqq"}, "hqq, which neither vLLM nor fp4tune reads"),
        ("llama", "gptq", {"rotation": "hadamard"}, "rotates activations"),
        ("llama", "gptq", {"checkpoint_format": "marlin"}, "packed for marlin"),
        ("llama", "gptq", {"is_marlin_format": True}, "packed for marlin"),
        ("llama", "modelopt", {"scale_layout": "swizzled"}, "scale_layout swizzled"),
        ("llama", "modelopt", {"nibble_order": "high_first"}, "nibble_order high_first"),
        ("llama", "gptq", {"desc_act": True, "dynamic": {".*down_proj": {"bits": 8}}}, "down_proj is left to it"),
        ("llama", "gptq", {"dynamic": {".*[.]k_proj": {"group_size": 32}}}, "quantized in different ways"),
        ("llama", "awq", {"backend": "llm-awq"}, "qkv_proj .* packed for llm-awq"),
        ("qwen3_moe", "int4", {"config_groups": OF_FOUR}, r"cannot serve model.layers.0.mlp.experts .*groups of 4"),
        ("qwen3_moe", "gptq-act-order", {}, "does not take experts with act-order"),
        ("qwen3_moe", "int4-act-order", {}, "does not take experts with act-order"),
        ("qwen3_moe", "int4", {"transform_config": ROTATED_DOWN}, "experts.0.down_proj rotates activations"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused_before_it_is_read(tmp_path, model_type, kind, settings, cause):
    folder, _ = write(tmp_path, model_type, kind)
    edit_config(folder, quantization_config=KINDS[kind].config | settings)
    with (
        mock.patch("vllm.model_executor.model_loader.DefaultModelLoader.load_weights", side_effect=AssertionError),
        pytest.raises(ValueError, match=cause),
    ):
        Rank(folder)
    assert not torch.nn.modules.module._global_module_registration_hooks


def test_act_order_that_the_config_denies_is_refused(tmp_path):
    folder, _ = write(tmp_path, "llama", "gptq-act-order")
    edit_config(folder, quantization_config=KINDS["gptq-act-order"].config | {"desc_act": False})
    with pytest.raises(ValueError, match="g_idx reorders the columns"):
        Rank(folder)


def test_an_unknown_setting_is_refused_unless_the_user_accepts_it(tmp_path):
    folder, reference = write(tmp_path, "llama", "gptq", dtype="float16")
    edit_config(folder, quantization_config=KINDS["gptq"].config | {"smoothing": 2})
    with pytest.raises(ValueError, match=r"smoothing.*fp4tune_ignore_settings"):
        Rank(folder)
    assert error_of(ranks_of(folder, additional_config={"fp4tune_ignore_settings": ["smoothing"]}), reference) < CLOSE


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fp4tune_swigl": False}, "has fp4tune_swigl, but fp4tune knows only fp4tune_swiglu,"),
        ({"fp4tune_swiglu": "false"}, "must be true or false"),
        ({"fp4tune_ignore_settings": True}, "must be a list of names"),
    ],
)
def test_a_mistyped_option_is_refused(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        Rank(write(tmp_path, "llama", "int4")[0], additional_config=options | {"of_another_plug_in": 1})


def test_swizzled_scales_are_refused_though_nothing_says_so(tmp_path):
    def as_trained(tensors):
        for name in scales:
            rows, columns = (torch.randn(size, generator=generator) for size in tensors[name].shape)
            tensors[name] = torch.outer(rows.exp2(), columns.exp2()).to(torch.float8_e4m3fn)

    def swizzle(tensors):
        tensors.update({name: fp4tune.swizzle_scales(tensors[name]).view(tensors[name].shape) for name in scales})

    folder, generator = write(tmp_path, "qwen3_moe", "modelopt")[0], torch.Generator().manual_seed(0)
    scales = [name for name in load_file(folder / "model.safetensors") if name.endswith("weight_scale")]
    edit_tensors(folder, as_trained)
    rank = Rank(folder, tensor_parallel_size=2)
    edit_tensors(folder, swizzle)
    for load in (rank.reload, lambda folder: Rank(folder, tensor_parallel_size=2)):
        with pytest.raises(ValueError, match="look swizzled"):
            load(folder)
    edit_config(folder, quantization_config=KINDS["modelopt"].config | {"scale_layout": "linear"})
    assert methods(Rank(folder))


def test_old_shards_beside_a_single_file_are_refused(tmp_path):
    folder, _ = write(tmp_path, "llama", "int4")
    save_file(
        tensors := load_file(folder / "model.safetensors"), folder / (shard := "model-00001-of-00001.safetensors")
    )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
    with pytest.raises(ValueError, match="remove whichever is out of date"):
        Rank(folder)


def test_without_the_flag_nearly_nothing_is_imported():
    code = """if True:
        import sys, vllm.config, vllm.model_executor.layers.quantization as known
        before = set(sys.modules)
        from fp4tune.integrations.vllm import register
        register(), register()
        assert known.QUANTIZATION_METHODS.count("fp4tune") == 1
        print(*sorted(set(sys.modules) - before))"""
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    names = loaded.splitlines()[-1].split()
    packages = ["", ".integrations", ".integrations.transformers", ".integrations.vllm", ".runtime"]
    hooks = [".importing", ".integrations.transformers.save_hook", ".runtime.operators"]  # of any `import fp4tune`
    own = [".integrations.vllm.plugin", ".integrations.vllm.releases"]
    assert set(names) <= {f"fp4tune{name}" for name in (*packages, *hooks, *own)}


def test_vllm_takes_saved_float_experts_for_unquantized(tmp_path):
    from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer

    _, model = write(tmp_path, "qwen3_moe", "int4", num_hidden_layers=2)
    fp4tune.quantize_model(model, "int4", ignore=["layers.0.mlp"]).save_pretrained(tmp_path / "saved")
    ignore = model.config.quantization_config["ignore"]
    assert [should_ignore_layer(f"model.layers.{i}.mlp.experts.0.gate_proj", ignore) for i in (0, 1)] == [True, False]


def test_saved_experts_of_an_odd_width_are_served(tmp_path):
    _, model = write(tmp_path, "qwen3_moe", "int4", dtype="float16", moe_intermediate_size=192)
    fp4tune.quantize_model(model, "int4").save_pretrained(folder := tmp_path / "saved")
    edit_config(folder, dtype="float16")
    assert error_of(ranks_of(folder), model) < CLOSE
