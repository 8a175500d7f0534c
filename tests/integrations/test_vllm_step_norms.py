"""The residual add and the norms in vLLM's own models, alone and within a router's launch. No GPU needed."""

from unittest import mock

import pytest
import torch
from served_checkpoints import write
from vllm_ranks import DEVICE, Rank, ranks_of
from vllm_steps import OFF, blocks_of, run, tokens, write_mixture

from fp4tune.runtime import dispatch

pytestmark = pytest.mark.usefixtures("launched")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_next"])
def test_the_norm_before_a_router_runs_in_its_launch(tmp_path, launched, model_type, compiled):
    ranks = [Rank(write_mixture(tmp_path / str(i), model_type)[0], **switch) for i, switch in enumerate((OFF, {}))]

    def second_half(layer, x, residual):
        normalized, total = layer.post_attention_layernorm(x, residual)
        return layer.mlp(normalized), total

    for block in blocks_of(ranks[1]):
        block.experts._forward_entry = torch.ops.vllm.moe_forward  # as on a GPU
    ours = torch.compile(second_half, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else second_half
    for count in (70, 5, 1):
        x, residual = tokens(2 * count, torch.float16).chunk(2)
        expected = run(ranks[0], second_half, ranks[0].model.model.layers[0], x.clone(), residual.clone())
        launched.clear()
        dispatch._forget()
        result = run(ranks[1], ours, ranks[1].model.model.layers[0], x.clone(), residual.clone())
        errors = (result[0] - expected[0]).float().norm(dim=1) / expected[0].float().norm(dim=1)
        assert errors.quantile(0.95) < 0.005 and torch.equal(result[1], expected[1])
        assert launched & {"route", "rms-norm"} == {"rms-norm" if count == 70 else "route"}


def test_with_tensor_parallelism_the_norm_stays_apart_from_the_router(mixture, step_log):
    ranks_of(mixture[0], 2)
    assert step_log and all("routers: 1" in line and "norms within routers" not in line for line in step_log)


def test_an_operators_results_share_no_storage_and_free_their_buffer(sixteen):
    from torch.multiprocessing.reductions import StorageWeakRef

    from fp4tune.integrations.vllm.step.results import apart

    buffer = torch.arange(8, dtype=torch.int32, device=DEVICE)
    first, second = apart(buffer, ((2, 3), torch.int32), ((4,), torch.int16))
    alive, buffer = StorageWeakRef(buffer.untyped_storage()), None
    assert first.tolist() == [[0, 1, 2], [3, 4, 5]] and second.tolist() == [6, 0, 7, 0] and not alive.expired()
    first = second = None
    assert alive.expired()
    layer, (x, residual) = Rank(sixteen).model.model.layers[0], tokens(6, torch.float16).chunk(2)
    weights = (layer.post_attention_layernorm.weight.data, layer.mlp.gate.weight.data)
    calls = {"add_rms_norm": (x, residual, weights[0], 1e-6, "plain")}
    calls["norm_and_route"] = (x, residual, *weights, None, None, 1e-6, "plain", 3, "3 1 1 softmax True False False", 1)
    for name, arguments in calls.items():
        operator = getattr(torch.ops.fp4tune_vllm, name).default
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(("model_type", "switch", "is_joined"), [("llama", {}, 1), ("llama", OFF, 0), ("qwen3", {}, 0)])
def test_vllm_joins_the_add_to_the_norm_in_a_model_of_transformers(tmp_path, model_type, switch, is_joined):
    from vllm.compilation.passes import pass_manager

    rank, names = Rank(write(tmp_path, model_type, "int4")[0], **switch), ("AddRMSNorm", "RMSNormReshape")
    passes = {f"{name}FusionPass": lambda _, name=name: name for name in names}  # vLLM imports them only on a GPU
    with mock.patch.multiple(pass_manager, create=True, **passes):
        (manager := pass_manager.PostGradPassManager()).configure(rank.config)
    assert [each for each in manager.passes if type(each).__name__ != "NoOpEliminationPass"] == [*names] * is_joined


def test_a_norm_stays_vllms_operator_until_its_passes_have_run(sixteen, launched):
    from vllm import ir
    from vllm.compilation.caching import aot_compile_hash_factors

    rank, graphs = Rank(sixteen), []
    norm, x, residual = rank.model.model.norm, tokens(5, torch.float16), tokens(6, torch.float16)[1:]
    compiled = torch.compile(norm, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with ir.enable_torch_wrap(True), torch.inference_mode():
        result = compiled(x, residual)
    assert "vllm_ir.fused_add_rms_norm" in graphs[0].code and launched == {"rms-norm"}
    native = ir.ops.fused_add_rms_norm.impls["native"].impl_fn
    torch.testing.assert_close(result, native(x, residual, norm.weight, norm.variance_epsilon))
    for weight, more in ((None, ()), (norm.weight.float(), ()), (norm.weight, (128,))):
        assert ir.ops.fused_add_rms_norm.dispatch(x, residual, weight, 1e-6, *more).provider != "fp4tune"
    # Were the switch's default to change, only the list of providers would tell the cached graphs apart.
    key = aot_compile_hash_factors(rank.config)
    rank.config.kernel_config.ir_op_priority.fused_add_rms_norm.remove("fp4tune")
    assert key != aot_compile_hash_factors(rank.config)


@pytest.mark.parametrize("fusion", [None, "fuse_allreduce_rms", "fuse_norm_quant"])
def test_gemmas_norm_is_vllms_and_is_left_to_a_pass_that_may_fuse_it(mixture, launched, fusion):
    from vllm.config import CompilationMode
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm

    from fp4tune.integrations.vllm.step.norms import take_gemma_norm

    rank, x, residual = Rank(mixture[0], **OFF), tokens(5, torch.float16), tokens(6, torch.float16)[1:]
    with rank.active():
        norm = GemmaRMSNorm(256).to(DEVICE, torch.float16).requires_grad_(False)
    norm.weight.copy_(tokens(1, torch.float16)[0])
    expected, compilation = (norm(x, residual), norm(x)), rank.config.compilation_config
    compilation.mode = CompilationMode.VLLM_COMPILE
    for name in ("fuse_allreduce_rms", "fuse_norm_quant"):
        setattr(compilation.pass_config, name, name == fusion)
    take_gemma_norm(norm, rank.config)
    torch.testing.assert_close((norm(x, residual), norm(x)), expected)
    assert launched == (set() if fusion else {"rms-norm"})


@pytest.mark.parametrize(
    ("compute", "reader", "joins"), [("fp8", None, 1), ("fp8", "model", 0), ("fp8", "pass", 0), ("exact", None, 0)]
)
def test_with_fp8_a_norm_joins_the_layer_that_alone_reads_it(tmp_path, compute, reader, joins):
    from torch.fx.experimental.proxy_tensor import make_fx
    from vllm import ir
    from vllm.compilation.passes.pass_manager import PostGradPassManager

    rank = Rank(write(tmp_path, "qwen3", "int4", dtype="float16")[0], additional_config={"fp4tune_compute": compute})
    if reader == "pass":
        rank.config.compilation_config.inductor_compile_config["post_grad_custom_post_pass"] = object()
    layer = rank.model.model.layers[0]
    norm, product = layer.post_attention_layernorm, layer.mlp.gate_up_proj
    handle, (data,) = product.quant_method.handle, (each.data for each in product.parameters() if each.numel() > 8)

    def second_half(x, residual, weight, data, tag):
        x, total = ir.ops.fused_add_rms_norm.torch_op(x, residual, weight, 1e-6)
        return torch.ops.fp4tune_vllm.dense(x, data, None, None, tag, handle.n), total, *[x] * (reader == "model")

    inputs = (*tokens(10, torch.float16).chunk(2), norm.weight.data, data, handle.tag)
    graph = make_fx(second_half, tracing_mode="fake")(*inputs)
    (manager := PostGradPassManager()).configure(rank.config)
    for each in manager.passes:
        if type(each).__module__.startswith("fp4tune"):
            each(graph.graph)
    graph.recompile()
    assert graph.code.count("fp4tune_vllm.norm_and_dense") == joins == 1 - graph.code.count("fp4tune_vllm.dense")
    torch.testing.assert_close(graph(*inputs), second_half(*inputs), rtol=0, atol=0)
