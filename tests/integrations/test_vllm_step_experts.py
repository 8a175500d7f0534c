"""Routing and the shared expert in vLLM's own models, against vLLM's own. No GPU needed."""

from unittest import mock

import pytest
import torch
from model_kinds import write_model
from vllm_ranks import CLOSE, DEVICE, Rank, error_of, ranks_of
from vllm_replica import Replica
from vllm_steps import OFF, PRODUCTS, blocks_of, run, tokens, write_mixture

pytestmark = pytest.mark.usefixtures("launched")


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


def test_with_lora_the_gates_stay_with_vllm(mixture, launched):
    assert error_of(ranks_of(mixture[0], enable_lora=True), mixture[1]) < CLOSE
    assert launched == {"moe", "linear", "rms-norm", "linear16"}
