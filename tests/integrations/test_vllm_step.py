"""Routing, norms, 16-bit layers and the shared expert's sum in vLLM's own models, against vLLM's own. No GPU needed."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from model_kinds import MODELS, write_model
from served_checkpoints import KINDS, write
from tiny_models import tiny
from vllm_ranks import CLOSE, DEVICE, Rank, error_of, ranks_of
from vllm_replica import Replica

from fp4tune.runtime import dispatch

OFF = {"additional_config": {"fp4tune_whole_step": False}}
PRODUCTS, STEP = {"moe", "linear", "swiglu"}, {"route", "rms-norm", "linear16", "shared-expert"}
ROUTERS = "vllm.model_executor.layers.fused_moe.router"


def _topk(scoring, weights, ids, _, logits, renormalize, correction=None, scale=1.0, is_padding=None):
    """vLLM's router for the CPU, in the place of its CUDA kernels."""
    from vllm.model_executor.layers.fused_moe.router.cpu_router import _grouped_topk

    weights[:], ids[:] = _grouped_topk(logits.float(), ids.shape[1], renormalize, 1, 1, scoring, scale, correction)


@pytest.fixture(autouse=True)
def launched(vllm):
    """The families of the calls that fp4tune gets. On a CPU vLLM builds the routers that it would build on a GPU."""
    from vllm import ir
    from vllm.model_executor.layers.fused_moe.router import grouped_topk_router as grouped
    from vllm.platforms import current_platform

    from fp4tune.integrations.vllm import releases

    if not releases.knows_step():
        pytest.skip("the step is not taken on this release")
    families, prepare = set(), dispatch._prepare

    def noting(family, *arguments):
        families.add(family.name)
        return prepare(family, *arguments)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(dispatch, "_prepare", noting))
        stack.enter_context(ir.ops.fused_add_rms_norm.set_priority(["native"]))  # which restores the list
        if DEVICE == "cpu":
            platform = mock.Mock(wraps=current_platform, is_cpu=lambda: False)
            stack.enter_context(mock.patch(f"{ROUTERS}.router_factory.current_platform", platform))
            stack.enter_context(mock.patch("vllm._custom_ops.topk_sigmoid", partial(_topk, "sigmoid")))
            stack.enter_context(mock.patch("vllm_ranks._topk_softmax", partial(_topk, "softmax")))
            stack.enter_context(mock.patch.object(grouped, "grouped_topk", grouped.grouped_topk.__wrapped__))
        dispatch._forget()
        yield families


def write_mixture(folder, model_type="qwen3_next", **changes):
    """As in most published mixtures, attention stays in 16 bits. Qwen3-Next has Qwen3.6's norms and shared expert."""
    kind = KINDS["modelopt"]._replace(config=KINDS["modelopt"].config | {"ignore": ["*attn*", "*gate", "lm_head"]})
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    if model_type == "qwen3_next":
        sizes |= {"layer_types": ["full_attention"], "shared_expert_intermediate_size": 128}
    return write(folder, model_type, kind, dtype="float16", which=r"expert.*_proj", **sizes | changes)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_mixture(tmp_path_factory.mktemp("mixture"))


def tokens(count, dtype, width=256):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count)).to(DEVICE, dtype)


def run(rank, module, *inputs, **context):
    from vllm.forward_context import set_forward_context

    with rank.active(), set_forward_context(None, rank.config, **context), torch.inference_mode():
        return module(*inputs)


def blocks_of(rank):
    return [each for each in rank.model.modules() if hasattr(getattr(each, "experts", None), "router")]


@pytest.mark.parametrize("size", [1, 2])
def test_a_mixture_is_the_dequantized_model(mixture, launched, step_log, size):
    assert error_of(ranks_of(mixture[0], size), mixture[1]) < CLOSE
    assert launched == PRODUCTS | STEP
    assert any("routers: 1" in line for line in step_log)


def test_gpt_oss_is_the_dequantized_model(tmp_path, launched):
    folder, reference = write(tmp_path, "gpt_oss", "gpt-oss", dtype="float16")
    assert error_of(ranks_of(folder), reference) < CLOSE and launched == {"moe", *STEP} - {"shared-expert"}


@pytest.mark.parametrize(("tp", "by_expert"), [(1, True), (2, True), (2, False)])  # the second is sequence-parallel
def test_ranks_of_data_parallelism_route_their_own_tokens(mixture, launched, tp, by_expert):
    counts, brought = torch.tensor([5, 70], dtype=torch.int32), {}
    ranks = [Replica(mixture[0], at, tp, brought, enable_expert_parallel=by_expert) for at in range(2 * tp)]

    def error(rank):
        x = tokens(int(counts[rank.place // tp]), torch.float16)
        result = run(rank, blocks_of(rank)[0], x, num_tokens=len(x), num_tokens_across_dp=counts).cpu()
        expected = mixture[1].model.layers[0].mlp(x[None].float().cpu())[0]
        return (result - expected).norm() / expected.norm()

    first, *_, last = ([error(rank) for rank in ranks] for _ in range(4))
    assert max(last) < CLOSE < first[0] and {"route", "shared-expert"} < launched


def test_nothing_changes_with_the_switch_off_or_without_the_flag(tmp_path, mixture, launched):
    from vllm import ir

    assert error_of(ranks_of(mixture[0], **OFF), mixture[1]) < CLOSE
    mixture[1].save_pretrained(tmp_path)
    assert error_of(ranks_of(tmp_path, quantization=None, dtype="float16"), mixture[1]) < CLOSE
    assert launched == PRODUCTS and ir.ops.fused_add_rms_norm.get_priority() == ["native"]


@pytest.mark.parametrize(("version", "variables"), [("0.35.0", {}), ("0.36.0", {"VLLM_BATCH_INVARIANT": True})])
def test_other_releases_and_batch_invariance_are_left_alone(tmp_path, launched, version, variables):
    from vllm import envs

    (reference := tiny("qwen3")).save_pretrained(tmp_path)
    arguments = {"additional_config": {"fp4tune_quantize": False}, "dtype": "float16"}
    with mock.patch("vllm.__version__", version), mock.patch.dict(vars(envs), variables):
        ranks = ranks_of(tmp_path, **arguments)
    assert error_of(ranks, reference) < CLOSE and not launched


def test_the_switch_is_true_or_false(mixture):
    with pytest.raises(ValueError, match="fp4tune_whole_step in --additional-config must be true or false, not 'no'"):
        Rank(mixture[0], additional_config={"fp4tune_whole_step": "no"})


def as_on_hopper():
    """Elsewhere vLLM keeps Nemotron's gate in float32."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    def create(gate, *sizes, force_fp32_compute=False, create=GateLinear.__init__, **options):
        create(gate, *sizes, **options)

    return mock.patch.object(GateLinear, "__init__", create)


@pytest.mark.parametrize(
    ("name", "families"),
    [
        ("gpt-oss", {"route"}),
        ("deepseek-v3", {"route", "linear"}),
        ("nemotron-h", {"route", "linear"}),
    ],
)
def test_a_block_of_experts_gives_what_it_gives_with_vllms_router(tmp_path, launched, name, families):
    folder, _ = write_model(tmp_path, name)
    with as_on_hopper():
        ranks = [Rank(folder, language_model_only=True, **switch) for switch in (OFF, {})]
    assert len({tuple(dict(rank.model.named_parameters())) for rank in ranks}) == 1
    for count in (1, 5, 70):
        x = tokens(count, torch.bfloat16)
        expected, result = (run(rank, blocks_of(rank)[0], x).float() for rank in ranks)
        errors = (result - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.quantile(0.95) < 0.01  # vLLM's grouped router ranks in bfloat16 on a CPU, and so has more ties
        assert launched - {"moe"} == (families - {"route"} if count == 70 else families)
        launched.clear()


def with_router(folder, correction=False, **options):
    from vllm.model_executor.models import qwen3_moe

    def experts(create=qwen3_moe.FusedMoEFactory, **usual):
        bias = torch.linspace(-0.2, 0.2, usual["num_experts"], dtype=torch.float32) if correction else None
        return create(**usual | options, e_score_correction_bias=bias)

    with mock.patch.object(qwen3_moe, "FusedMoEFactory", experts):
        return Rank(folder)


@pytest.fixture(scope="module")
def sixteen(tmp_path_factory):
    sizes = {"num_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    return write_mixture(tmp_path_factory.mktemp("sixteen"), "qwen3_moe", **sizes)[0]


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
SIGMOID = {"scoring_func": "sigmoid"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"renormalize": False},
        SIGMOID,
        SIGMOID | {"correction": True, "routed_scaling_factor": 2.5},
        {"correction": True, "routed_scaling_factor": 2.5, "renormalize": False},
        GROUPS,
        GROUPS | SIGMOID | {"correction": True},
        GROUPS | {"correction": True, "renormalize": False},
        GROUPS | SIGMOID | {"correction": True, "num_expert_group": 1, "topk_group": 1},  # Kimi K2.5, GLM-5
    ],
    ids=str,
)
def test_the_routing_is_vllms(sixteen, launched, options):
    rank, x = with_router(sixteen, **options), tokens(64, torch.float16) / 8
    router, gate, captured = blocks_of(rank)[0].experts.router, blocks_of(rank)[0].gate, []
    router.set_capture_fn(captured.append)
    padding = (torch.arange(64) >= 60).to(DEVICE)
    x[padding] = torch.nan
    logits = torch.nn.functional.linear(x, gate.weight).float()
    theirs = run(rank, type(router)._compute_routing, router, x, logits, None, is_padding=padding)
    weights, ids = run(rank, router.select_experts, x, x, is_padding=padding)
    assert launched == {"route"} and captured[0] is ids and (ids[60:] == -1).all() and not weights[60:].any()
    result, expected = (logits[:60].mul(0).scatter(1, i[:60].long(), w[:60]) for w, i in ((weights, ids), theirs))
    torch.testing.assert_close(result, expected, atol=0, rtol=0.003)


@pytest.mark.parametrize(
    "options",
    [
        {"custom_routing_function": print},
        {"scoring_func": "sqrtsoftplus", "correction": True},
        {"hash_indices_table": torch.zeros(128, 3, dtype=torch.int32)},
        GROUPS | {"num_expert_group": 16},
        GROUPS | {"num_expert_group": 3},
        {"routed_input_transform": torch.nn.Identity()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_any_other_router_stays_with_vllm(sixteen, step_log, options):
    rank = with_router(sixteen, **options)
    assert run(rank, blocks_of(rank)[0].gate, tokens(2, torch.float16))[0].shape == (2, 16)
    assert step_log and not any("routers" in line for line in step_log)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("width", [256, 512])
def test_one_tokens_shared_expert_joins_the_others_if_it_is_like_them(tmp_path, launched, size, width):
    folder, reference = write_mixture(tmp_path, moe_intermediate_size=256, shared_expert_intermediate_size=width)
    ranks = ranks_of(folder, size)
    for count in (1, 2):
        x = tokens(count, torch.float16)
        result = sum(share_of(rank, x) for rank in ranks)
        expected = reference.model.layers[0].mlp(x[None].float().cpu())[0]
        assert (result - expected).norm() / expected.norm() < CLOSE
        apart = PRODUCTS | {"route", "shared-expert"}
        assert launched == ({"route", "moe-shared"} if (count, width) == (1, 256) else apart)
        launched.clear()


def share_of(rank, x):
    from vllm.forward_context import set_forward_context

    with rank.active(all_reduce=lambda own: own), set_forward_context(None, rank.config), torch.inference_mode():
        return blocks_of(rank)[0](x.clone()).float().cpu()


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


@pytest.mark.parametrize("backend", ["auto", "cutlass"])
def test_few_tokens_on_an_fp8_layer_are_ours_unless_the_user_chose_a_kernel(tmp_path, launched, backend):
    from vllm.model_executor.kernels.linear.fp8.cutlass import CutlassFp8LinearKernel

    def cutlass(a, b, scale_a, scale_b, out_dtype, bias=None):
        return ((scale_a * a.float()) @ (scale_b.view(-1) * b.float())).to(out_dtype)

    def chosen(**_):
        return CutlassFp8LinearKernel

    with ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(mock.patch("vllm.model_executor.kernels.linear.choose_scaled_mm_linear_kernel", chosen))
            stack.enter_context(mock.patch.object(CutlassFp8LinearKernel, "is_supported", lambda *_: (True, None)))
            stack.enter_context(mock.patch("vllm._custom_ops.cutlass_scaled_mm", cutlass))
        mixed = MODELS["qwen3.6"]._replace(model_type="qwen3", sizes={}, four_bit=r"mlp\..*_proj")
        stack.enter_context(mock.patch.dict(MODELS, mixed=mixed))
        folder, reference = write_model(tmp_path, "mixed")
        rank = Rank(folder, linear_backend=backend)
        ours, theirs = (next(m for n, m in each.named_modules() if "o_proj" in n) for each in (rank.model, reference))
        graphs = []
        layer = torch.compile(ours, backend=lambda own, _: graphs.append(own) or own, fullgraph=True, dynamic=True)
        for count in (17, 16, 2):
            x = tokens(count, torch.bfloat16, ours.input_size)
            result, expected = run(rank, layer, x)[0].float().cpu(), theirs(x.float().cpu())
            assert (result - expected).norm() / expected.norm() < 0.01
            assert launched == ({"linear8"} if count <= 16 and backend == "auto" else set())
        assert len(graphs) == 1


def test_with_lora_the_gates_stay_with_vllm(mixture, launched):
    assert error_of(ranks_of(mixture[0], enable_lora=True), mixture[1]) < CLOSE
    assert launched == {"moe", "linear", "rms-norm", "linear16"}


def test_reloaded_weights_are_read(tmp_path, mixture, launched):
    rank = Rank(mixture[0])
    rank.forward(tokens(3, torch.float16))
    folder, reference = write_mixture(tmp_path, seed=1)
    rank.reload(folder)
    dispatch._forget()
    launched.clear()
    assert error_of([rank], reference) < CLOSE and launched == PRODUCTS | STEP


def test_one_graph_of_a_16_bit_layer_serves_few_and_many_tokens(mixture, launched):
    layer, graphs = Rank(mixture[0]).model.model.layers[0].self_attn.o_proj, []
    compiled = torch.compile(
        layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for count in (17, 100, 16, 2):
        x = tokens(count, torch.float16, layer.input_size)
        with torch.inference_mode():
            torch.testing.assert_close(compiled(x)[0], x @ layer.weight.T, atol=0.004, rtol=0.002)
        assert launched == ({"linear16"} if count <= 16 else set())
    assert len(graphs) == 1


@pytest.mark.parametrize(("model_type", "tied"), [("llama", False), ("llama", True), ("qwen3", False), ("qwen3", True)])
def test_a_16_bit_head_is_ours_for_few_tokens(tmp_path, launched, model_type, tied):
    folder, reference = write(tmp_path, model_type, "int4", dtype="float16", tie_word_embeddings=tied)
    rank = Rank(folder)
    for count in (17, 16):
        x = tokens(count, torch.float16)
        logits = run(rank, rank.model.compute_logits, x).float().cpu()
        torch.testing.assert_close(logits, reference.lm_head(x.float().cpu()), atol=0.004, rtol=0.002)
        assert launched == ({"linear16"} if count == 16 else set())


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


@pytest.mark.parametrize("gemma", [True, False])
def test_a_card_would_compile_every_kernel_as_it_loads_and_keep_the_users_passes(mixture, sixteen, gemma):
    from vllm.config import CompilationMode

    from fp4tune.integrations.vllm.step import taking

    off = {"fuse_norm_quant": False, "enable_qk_norm_rope_fusion": False}
    compilation = {"custom_ops": ["none"], "pass_config": dict(off)}
    folder, compiled, used = mixture[0] if gemma else sixteen, {}, set()
    on_card = {"current_platform": mock.Mock(is_cuda=lambda: True), "load_plans": compiled.update}
    with mock.patch.multiple(taking, **on_card), mock.patch("torch.cuda.current_device", lambda: 0):
        rank = Rank(folder, max_num_batched_tokens=70, compilation_config=compilation)
        rank.config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        taking.take_step(rank.model.model.layers[0].self_attn, rank.config)
    assert off.items() <= vars(rank.config.compilation_config.pass_config).items()

    def noting(family, arguments, out, prepare=dispatch._prepare):
        used.add(family.bind(arguments, out).problem)
        return prepare(family, arguments, out)

    with mock.patch.object(dispatch, "_prepare", noting):
        for count in (1, 3, 16, 64, 70):
            rank.forward(tokens(count, torch.float16))
    assert {each.family for each in used - set(compiled)} <= PRODUCTS and len(used & set(compiled)) >= 15
