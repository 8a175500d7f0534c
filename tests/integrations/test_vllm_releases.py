"""A release of vLLM that the tests have not run on is judged by the self-test. The installed one stands in for it."""

import re
import sys

import pages
import pytest
import torch
from served_checkpoints import write
from vllm_ranks import CLOSE, Rank, engine_config, error_of, ranks_of

pytestmark = pytest.mark.usefixtures("vllm")


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")


def test_ci_installs_the_newest_release_that_is_called_tested():
    from fp4tune.integrations.vllm.releases import TESTED

    assert re.findall(r"^vllm==(.*)", (pages.ROOT / ".ci/vllm.txt").read_text(), re.M) == [TESTED[-1]]


@pytest.mark.parametrize(
    ("model_type", "kind", "size", "by_expert"),
    [
        ("llama", "gptq-act-order", 2, False),
        ("llama", "int4-by-row", 4, False),
        ("qwen3_moe", "int4-zero-points", 1, False),
        ("qwen3_moe", "modelopt", 2, False),
        ("qwen3_moe", "awq", 2, False),
        ("qwen3_moe", "nvfp4", 2, True),
        ("qwen3_moe", "gptq", 1, False),
        ("qwen3_moe", "mxfp4", 1, False),
        ("qwen3_moe", "quark-int4", 1, False),
        ("gpt_oss", "gpt-oss", 2, False),
    ],
)
def test_a_newer_release_that_passes_serves(tmp_path, newer, vllm_log, model_type, kind, size, by_expert):
    """The ranks have no way to communicate while they are made."""
    folder, reference = write(tmp_path, model_type, kind, dtype="float16")
    assert error_of(ranks_of(folder, size, enable_expert_parallel=by_expert), reference) < CLOSE
    passed = [line for line in vllm_log if "self-test" in line]
    assert len(passed) == size * (2 if model_type == "qwen3_moe" else 1) and all("passed" in line for line in passed)


def test_the_self_test_leaves_nothing_behind(tmp_path, monkeypatch):
    def traces():
        torch.manual_seed(0)
        config = Rank(folder).config
        compiling = config.compilation_config
        tables = list(compiling.static_forward_context), compiling.static_all_moe_layers, compiling.enabled_custom_ops
        return *tables, config.additional_config, config.quant_config.tally, torch.rand(1)

    folder, _ = write(tmp_path, "qwen3_moe", "int4")
    without = traces()
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    assert traces() == without


def swapping(loader, swaps):
    def load(self, *arguments, shard_id, **options):
        return loader(self, *arguments, shard_id=swaps.get(shard_id, shard_id), **options)

    return load


def test_loaders_that_misplace_tensors_are_caught(tmp_path, newer, monkeypatch):
    from vllm.model_executor import parameter
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    folder, _ = write(tmp_path, "qwen3_moe", "modelopt")
    scale, row = parameter.PerTensorScaleParameter, parameter.RowvLLMParameter
    faults = [
        (
            "a layer of experts has",
            RoutedExperts,
            "_load_w13",
            swapping(RoutedExperts._load_w13, {"w1": "w3", "w3": "w1"}),
        ),
        ("a fused q, k and v has", scale, "load_qkv_weight", swapping(scale.load_qkv_weight, {"q": "v", "v": "q"})),
        (
            "a dense layer has",
            row,
            "load_row_parallel_weight",
            lambda p, loaded_weight: p.copy_(loaded_weight[:, : p.shape[1]]),
        ),
        ("lacks w2_weight", RoutedExperts, "_load_w2", lambda *_, **__: None),
    ]
    for cause, *fault in faults:
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=f"vLLM 0.99.0: its self-test .*{cause}"):
            patch.setattr(*fault)
            Rank(folder, 1, tensor_parallel_size=2)


def test_a_release_that_only_reloads_wrongly_serves_and_refuses_to_reload(tmp_path, newer, monkeypatch):
    from vllm.model_executor.model_loader.reload import layerwise

    folder, reference = write(tmp_path, "llama", "int4", dtype="float16")
    monkeypatch.setattr(layerwise, "_copy_and_restore_kernel_tensors", layerwise._place_kernel_tensors)
    (rank,) = ranks_of(folder)
    assert error_of([rank], reference) < CLOSE
    with pytest.raises(ValueError, match="self-test of reloading failed"):
        rank.reload(folder)


def test_a_release_that_lacks_an_interface_is_refused_with_its_name(tmp_path, newer, monkeypatch):
    folder, _ = write(tmp_path, "llama", "int4")
    engine_config(folder)
    for name in ("configs", "layouts"):
        monkeypatch.delitem(sys.modules, f"fp4tune.integrations.vllm.{name}")
    monkeypatch.delattr("vllm.model_executor.layers.quantization.utils.quant_utils.is_layer_skipped")
    with pytest.raises(ValueError, match=r"vLLM 0.99.0: .*is_layer_skipped"):
        engine_config(folder)


def test_an_older_release_is_refused_only_with_the_flag(tmp_path, monkeypatch):
    folder, _ = write(tmp_path, "llama", "gptq")
    monkeypatch.setattr("vllm.__version__", "0.34.1")
    assert type(engine_config(folder, quantization=None).quant_config).__name__ == "AutoGPTQConfig"
    with pytest.raises(ValueError, match=r"vLLM 0.34.1: it needs 0.35.0"):
        engine_config(folder)
