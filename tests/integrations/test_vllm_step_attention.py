"""RoPE with the cache's write in vLLM's own models, with a backend that attends to what the cache holds."""

from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from served_checkpoints import write
from vllm_ranks import CLOSE, DEVICE, TOKENS, Rank, _attention, edit_tensors, error_of, ranks_of

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
SLOTS = torch.randperm(32, generator=torch.Generator().manual_seed(0))[: len(TOKENS)].to(DEVICE)


@pytest.fixture(autouse=True)
def step(vllm):
    """The module under test, which takes the CPU's backend too."""
    from vllm import ir

    from fp4tune.integrations.vllm import releases

    if not releases.knows_step():
        pytest.skip("the step is not taken on this release")
    from fp4tune.integrations.vllm.step import attention

    backends = {*attention.BACKENDS, "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackendImpl"}
    with mock.patch.object(attention, "BACKENDS", backends), ir.ops.fused_add_rms_norm.set_priority(["native"]):
        yield attention


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write(tmp_path_factory.mktemp("qwen"), "qwen3", "int4", dtype="float16")


def from_the_cache(layer, query, key, value, cache, _, output, **__):
    """Only the tokens that have slots are attended to."""
    slots = SLOTS[: layer.attended]
    keys, values = (each[slots // 8, :, slots % 8] for each in cache.split(layer.head_size, -1))
    assert torch.equal(keys, key[: len(slots)]) and torch.equal(values, value[: len(slots)])
    inputs = (each.flatten(1) for each in (query[: len(slots)], keys, values))
    output.zero_()[: len(slots)] = _attention(layer, *inputs).unflatten(1, (-1, layer.head_size))


def with_caches(stack, ranks, attended=None):
    """Gives the ranks what the engine would. Their first `attended` tokens get slots."""
    from vllm import forward_context

    layers = [layer for rank in ranks for layer in rank.model.modules() if hasattr(layer, "kv_cache")]
    for layer in layers:
        shape, dtype = (4, layer.num_kv_heads, 8, 2 * layer.head_size), ranks[0].config.model_config.dtype
        layer.kv_cache, layer.attended = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE), attended
        layer.impl.forward = from_the_cache
    slots = {layer.layer_name: SLOTS[:attended] for layer in layers}
    context = partial(forward_context.set_forward_context, slot_mapping=slots)
    stack.enter_context(mock.patch.object(forward_context, "set_forward_context", context))
    return layers


@pytest.mark.parametrize(
    ("model_type", "kind", "size", "changes"),
    [
        ("llama", "int4", 1, {"rope_parameters": LLAMA3}),
        ("qwen2", "int4", 2, {}),
        ("qwen3", "int4", 2, {}),
        ("qwen3_moe", "int4", 1, {}),
        ("mixtral", "int4", 1, {"num_local_experts": 4}),
        ("gpt_oss", "gpt-oss", 1, {}),
    ],
)
def test_a_model_is_the_dequantized_one(tmp_path, step_log, model_type, kind, size, changes):
    def unlike_norms(tensors):
        for name in (name for name in tensors if name.endswith(("q_norm.weight", "k_norm.weight"))):
            tensors[name] = reference.get_parameter(name).uniform_(0.5, 1.5).half().float()

    folder, reference = write(tmp_path, model_type, kind, dtype="float16", **changes)
    edit_tensors(folder, unlike_norms)
    with ExitStack() as stack:
        layers = with_caches(stack, ranks := ranks_of(folder, size))
        assert error_of(ranks, reference) < CLOSE
    assert any("the cache's write: 1" in line for line in step_log)
    assert all(layer.kv_cache.isfinite().float().mean() == len(SLOTS) / 32 for layer in layers)


def test_tokens_that_pad_a_batch_have_no_slots(qwen):
    rank, x = Rank(qwen[0]), qwen[1].get_input_embeddings()(TOKENS)
    with ExitStack() as stack:
        (layer,) = with_caches(stack, [rank], 11)
        torch.testing.assert_close(rank.forward(x)[:11], rank.forward(x[:11]), atol=0.01, rtol=0.01)
    assert layer.kv_cache.isfinite().float().mean() == 11 / 32


def test_a_run_that_measures_memory_has_no_cache(qwen):
    rank = Rank(qwen[0])
    layer = rank.model.model.layers[0].self_attn.attn
    layer.impl.forward = mock.Mock(side_effect=lambda *_, output, **__: output.zero_())
    assert rank.forward(qwen[1].get_input_embeddings()(TOKENS)).isfinite().all() and layer.impl.forward.called


def test_the_caches_are_where_each_backend_writes_them(step):
    layer = SimpleNamespace(kv_cache=torch.empty(3, 2, 8, 64), head_size=32, _k_scale=None, _v_scale=None)
    for name in (each for each in step.BACKENDS if "cpu" not in each):
        module, write = import_module(name.rpartition(".")[0]), mock.Mock()
        impl = SimpleNamespace(attn_type="decoder", head_size=32, kv_cache_dtype="auto")
        impl._is_per_token_head_quant = impl._set_kv_ptr_range = False
        writers = dict.fromkeys(("reshape_and_cache_flash", "triton_reshape_and_cache_flash"), write)
        with mock.patch.multiple(module, create=True, **writers):
            getattr(module, name.rpartition(".")[2]).do_kv_cache_update(impl, layer, None, None, layer.kv_cache, None)
        assert all(a.is_set_to(b) for a, b in zip(write.call_args.args[2:4], step.caches_of(layer), strict=True))


@pytest.mark.parametrize("attention_splits", [True, False])
def test_a_compiled_graph_is_split_at_our_operator_where_it_is_split_at_attention(step, qwen, attention_splits):
    from vllm.compilation.partition_rules import should_split

    rank, graphs = Rank(qwen[0]), []
    splits = rank.config.compilation_config.splitting_ops = ["vllm::unified_attention_with_output"] * attention_splits
    block = rank.model.model.layers[0].self_attn
    assert step.take_attention(block, rank.config)
    block.forward = torch.compile(block.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with ExitStack() as stack:
        with_caches(stack, [rank])
        assert error_of([rank], qwen[1]) < CLOSE
    assert sum(should_split(node, splits) for node in graphs[0].graph.nodes) == attention_splits


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("attn", "kv_cache_torch_dtype", torch.uint8),
        ("attn", "kv_sharing_target_layer_name", "another"),
        ("attn", "attn_type", "encoder_only"),
        ("attn", "impl", object()),
        ("rotary_emb", "is_neox_style", False),
        ("rotary_emb", "rotary_dim", 16),
        ("", "rotary_emb", torch.nn.Identity()),
        ("", "k_norm", torch.nn.Identity()),
        ("passes", "enable_qk_norm_rope_fusion", True),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_any_other_attention_stays_with_vllm(step, qwen, part, name, value):
    rank = Rank(qwen[0], additional_config={"fp4tune_whole_step": False})
    block = rank.model.model.layers[0].self_attn
    setattr(rank.config.compilation_config.pass_config if part == "passes" else block.get_submodule(part), name, value)
    assert not step.take_attention(block, rank.config) and "forward" not in vars(block)
