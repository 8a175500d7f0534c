"""Incomplete checkpoints, reloading, dummy weights and offloading, through vLLM's own loaders and without a GPU."""

import gc
import re
import weakref
from collections import OrderedDict

import pytest
import torch
from served_checkpoints import EXPERT_KINDS, KINDS, write
from vllm_ranks import CLOSE, Rank, edit_tensors, error_of, methods, ranks_of

pytestmark = pytest.mark.usefixtures("vllm")


def drop(folder, pattern):
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(pattern, name)])


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        *[("llama", kind) for kind in ("modelopt", "int4-act-order", "gptq-act-order")],
        *[("qwen3_moe", kind) for kind in ("int4", "nvfp4", "awq")],
        ("gpt_oss", "gpt-oss"),
    ],
)
def test_reloading_restores_everything_at_the_same_addresses(tmp_path, model_type, kind):
    first, _ = write(tmp_path / "first", model_type, kind, dtype="float16")
    second, reference = write(tmp_path / "second", model_type, kind, dtype="float16", seed=1)
    is_dense = model_type == "llama"
    ranks = ranks_of(first, 1 if is_dense else 2, enable_expert_parallel=not is_dense)
    for rank in ranks:
        addresses = {name: parameter.data_ptr() for name, parameter in rank.model.named_parameters()}
        for parameter in rank.model.parameters():  # as the second level of sleep mode does
            parameter.data.zero_()
        rank.reload(second)
        assert {name: parameter.data_ptr() for name, parameter in rank.model.named_parameters()} == addresses
    assert error_of(ranks, reference) < CLOSE


LACKING = [
    ("llama", "int4", r"up_proj.weight_packed", "gate_up_proj .* weight_packed for part 2 of 2"),
    ("llama", "int4-zero-points", r"k_proj.weight_zero_point", "qkv_proj .* weight_zero_point for part 2 of 3"),
    ("llama", "mxfp4", r"o_proj.weight_scale", "o_proj .* weight_scale"),
    ("llama", "modelopt", r"v_proj.weight_scale_2", "qkv_proj .* weight_scale_2 for part 3 of 3"),
    ("llama", "gptq-act-order", r"q_proj.g_idx", "qkv_proj .* g_idx for part 1 of 3"),
    ("qwen3_moe", "int4", r"experts.1[.]", "experts .* for expert 1"),
    ("qwen3_moe", "awq", r"experts.2.up_proj.qzeros", "experts .* w13_qzeros for expert 2"),
    ("qwen3_moe", "modelopt", r"experts.3.down_proj.weight$", "experts .* w2_weight for expert 3"),
    ("gpt_oss", "gpt-oss", r"down_proj_bias", "experts .* w2_bias"),
]


@pytest.mark.parametrize(("model_type", "kind", "pattern", "cause"), LACKING)
def test_what_a_checkpoint_or_a_reload_lacks_is_named(tmp_path, model_type, kind, pattern, cause):
    folder, _ = write(tmp_path, model_type, kind)
    rank = Rank(folder, 1, tensor_parallel_size=2)
    drop(folder, pattern)
    with pytest.raises(ValueError, match=cause):
        rank.reload(folder)
    with pytest.raises(ValueError, match=cause):
        Rank(folder, 1, tensor_parallel_size=2)
    assert not torch.nn.modules.module._global_parameter_registration_hooks


def test_a_dense_layers_missing_bias_is_noticed(tmp_path):
    folder, _ = write(tmp_path, "llama", "int4")
    drop(folder, "k_proj.bias")
    with pytest.raises(ValueError, match=r"qkv_proj .* lacks its bias"):
        Rank(folder)


def test_an_expert_with_too_few_rows_is_noticed(tmp_path):
    """vLLM's loader takes it for one that the layer pads."""
    folder, name = write(tmp_path, "qwen3_moe", "int4")[0], "model.layers.0.mlp.experts.2.down_proj.weight_packed"
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name][:-1]}))
    with pytest.raises(ValueError, match="w2_weight_packed for expert 2"):
        Rank(folder)


def test_codes_of_zero_are_not_taken_for_missing_ones(tmp_path):
    folder, reference = write(tmp_path, "llama", "nvfp4", dtype="float16")
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight_packed"].zero_())
    reference.model.layers[0].mlp.down_proj.weight.zero_()
    (rank,) = ranks_of(folder)
    rank.reload(folder)
    assert error_of([rank], reference) < CLOSE


def test_a_reload_that_leaves_out_whole_layers_keeps_them(tmp_path):
    folder, reference = write(tmp_path, "qwen3_moe", "int4", dtype="float16")
    (rank,) = ranks_of(folder)
    drop(folder, "experts|o_proj")
    rank.reload(folder)
    assert error_of([rank], reference) < CLOSE


def test_no_reload_follows_one_that_failed(tmp_path):
    """vLLM would replay the first one's tensors over the second's."""
    whole, lacking = (write(tmp_path / str(seed), "llama", "int4", seed=seed)[0] for seed in range(2))
    rank = Rank(whole)
    drop(lacking, "up_proj.weight_packed")
    with pytest.raises(ValueError, match="incomplete"):
        rank.reload(lacking)
    with pytest.raises(ValueError, match="after a reload that failed"):
        rank.reload(whole)


def test_a_demand_for_direct_reloading_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    with pytest.raises(ValueError, match="do not set VLLM_RELOAD_MODE=direct"):
        Rank(write(tmp_path, "llama", "int4")[0])
    assert not torch.nn.modules.module._global_module_registration_hooks


def test_a_model_that_vllm_fails_to_build_is_freed(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    layers = []
    for name in ("_global_module_registration_hooks", "_global_parameter_registration_hooks"):
        monkeypatch.setattr(torch.nn.modules.module, name, OrderedDict())
    torch.nn.modules.module.register_module_module_registration_hook(lambda *each: layers.append(weakref.ref(each[2])))
    folder, _ = write(tmp_path, "qwen3", "int4")
    layers.clear()
    monkeypatch.setattr("vllm.model_executor.models.qwen3.ParallelLMHead", fail)
    with pytest.raises(MemoryError):
        Rank(folder)
    gc.collect()
    assert len(layers) > 4 and not any(hasattr(each(), "quant_method") for each in layers)


def test_vllms_record_for_reloading_keeps_no_layer_alive(tmp_path):
    rank = Rank(write(tmp_path, "llama", "gptq-act-order")[0])
    layer = weakref.ref(rank.model.model.layers[0].self_attn.qkv_proj)
    del rank
    gc.collect()
    assert layer() is None


@pytest.mark.parametrize("kind", KINDS)
def test_real_weights_can_follow_dummy_ones(tmp_path, kind):
    """The server's type is not the config's, nor that of the scales."""
    model_type = "gpt_oss" if kind == "gpt-oss" else "qwen3_moe" if kind in EXPERT_KINDS else "llama"
    folder, reference = write(tmp_path, model_type, kind, dtype="bfloat16")
    rank = Rank(folder, load_format="dummy", dtype="float16")
    assert methods(rank) and rank.forward(torch.ones(2, 256)).isfinite().all()
    rank.reload(folder)
    assert error_of([rank], reference) < CLOSE


@pytest.mark.parametrize(("kind", "scales"), [("gptq", "float32"), ("int4", "bfloat16")])
def test_dummy_scales_are_no_wider_than_real_ones_may_need(tmp_path, kind, scales):
    folder, _ = write(tmp_path, "llama", kind, dtype="bfloat16")
    rank = Rank(folder, load_format="dummy")
    rank.reload(folder)
    assert {run.layout.scale_dtype for method in methods(rank) for run in method.handle.dense.runs} == {scales}


@pytest.mark.parametrize("kind", ["int4", "modelopt", "gptq", "gpt-oss"])
def test_the_packed_bytes_have_names_that_an_offloader_has_seen(tmp_path, monkeypatch, kind):
    """Both of vLLM's offloaders choose parameters before loading, and after packing find them again by name."""
    from vllm.model_executor.model_loader import base_loader

    def process(model, *arguments, original=base_loader.process_weights_after_loading):
        before.update({name: each.nbytes for name, each in model.named_parameters()})
        original(model, *arguments)

    before = {}
    monkeypatch.setattr(base_loader, "process_weights_after_loading", process)
    rank = Rank(write(tmp_path, "gpt_oss" if kind == "gpt-oss" else "qwen3_moe", kind)[0], cpu_offload_gb=1)
    after = dict(rank.model.named_parameters())
    packed = [name for name, each in after.items() if each.dtype == torch.uint8]
    assert packed and all(before[name] < after[name].nbytes < 1.2 * before[name] for name in packed)
    assert after.keys() <= before.keys() and all(each.numel() for each in after.values())


def test_weights_that_are_prefetched_are_not_reloaded(tmp_path):
    """vLLM would write them to the buffer that the next prefetch overwrites."""
    rank = Rank(folder := write(tmp_path, "llama", "int4")[0], offload_group_size=1)
    with pytest.raises(ValueError, match="prefetch offloader"):
        rank.reload(folder)
