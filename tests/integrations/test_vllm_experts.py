"""Our experts in vLLM's own models, without its engine: activations, data parallelism and LoRA."""

from unittest import mock

import pytest
import torch
from model_kinds import write_adapter
from served_checkpoints import write
from vllm_ranks import CLOSE, DEVICE, Rank, error_of, methods, ranks_of
from vllm_replica import Replica

pytestmark = pytest.mark.usefixtures("vllm")
CLAMPED = {"activation": "swigluoai_uninterleave", "swiglu_limit": 6.0}
SITU = {"activation": "situ", "activation_situ_beta": 3.0}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write(tmp_path_factory.mktemp("mixture"), "qwen3_moe", "modelopt", dtype="float16")


def with_options(folder, options, **arguments):
    from vllm.model_executor.models import qwen3_moe

    def experts(create=qwen3_moe.FusedMoEFactory, **usual):
        return create(**usual | options)

    with mock.patch.object(qwen3_moe, "FusedMoEFactory", experts):
        return Rank(folder, **arguments)


@pytest.mark.parametrize(
    ("options", "module", "parameters"),
    [
        ({"swiglu_limit": 10.0}, "SiluAndMulWithClamp", (10,)),  # DeepSeek V4
        (CLAMPED | {"swiglu_alpha": 1.702, "swiglu_beta": 1.0}, "SiluAndMulWithClamp", (6, 1.702, 1)),  # MiniMax M3
        (SITU | {"activation_situ_linear_beta": 25.0}, "SituAndMul", (3, 25)),  # Kimi K3
        ({"activation": "swiglustep", "swiglu_limit": 2.0}, "SwigluStepAndMul", (2,)),
    ],
    ids=str,
)
def test_an_activation_is_vllms(mixture, options, module, parameters):
    from vllm.model_executor.layers import activation

    rank, stacks = with_options(mixture[0], options), mixture[1].model.layers[0].mlp.experts
    x = (torch.randn(3, 256, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [4], [16]])).half()
    routing = torch.ones(3, 1, device=DEVICE), torch.ones(3, 1, dtype=torch.int32, device=DEVICE)
    with rank.active():
        inner = getattr(activation, module)(*parameters).forward_native(x.float() @ stacks.gate_up_proj[1].T)
        result = rank.model.model.layers[0].mlp.experts.routed_experts.forward_modular(x.to(DEVICE), *routing)
    expected = inner @ stacks.down_proj[1].T
    assert ((result.cpu() - expected).norm(dim=1) < 0.002 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    "options", [CLAMPED | {"swiglu_alpha": 1.5, "swiglu_beta": 1.0}, SITU, {"activation": "swigluoai"}], ids=str
)
def test_another_form_of_an_activation_is_left_to_vllm(mixture, options):
    from fp4tune.integrations.vllm.taking import TakesLayers

    def stock(config, layer, prefix, scheme, leave=TakesLayers.leave_to_vllm):
        if prefix.endswith("experts"):
            raise LookupError(config.tally[prefix])
        return leave(config, layer, prefix, scheme)

    with mock.patch.object(TakesLayers, "leave_to_vllm", stock), pytest.raises(LookupError, match="this form of"):
        with_options(mixture[0], options)


def test_llama_4_weights_the_inputs_of_its_experts(tmp_path, monkeypatch):
    from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

    for name in ("is_transposed", "is_concatenated"):  # which the checkpoint's writer asks
        monkeypatch.setattr(Llama4TextExperts, name, True, raising=False)
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 256, "use_qk_norm": False}
    folder, reference = write(tmp_path, "llama4_text", "int4", dtype="float16", **sizes)
    ranks = ranks_of(folder, 2)
    assert error_of(ranks, reference) < CLOSE and len(methods(ranks[0])) == 5


@pytest.mark.parametrize(("tp", "by_expert"), [(1, True), (2, True), (2, False)])  # the second is sequence-parallel
def test_ranks_of_data_parallelism_serve_each_others_tokens(mixture, tp, by_expert):
    from vllm.forward_context import set_forward_context

    counts, brought = torch.tensor([5, 2], dtype=torch.int32), {}
    inputs = torch.randn(7, 256, generator=torch.Generator().manual_seed(0)).half().split(counts.tolist())
    ranks = [Replica(mixture[0], place, tp, brought, enable_expert_parallel=by_expert) for place in range(2 * tp)]

    def run(rank):
        x = inputs[rank.place // tp]
        with rank.active(), set_forward_context(None, rank.config, len(x), counts), torch.inference_mode():
            result = rank.model.model.layers[0].mlp(x.to(DEVICE)).cpu()
        expected = mixture[1].model.layers[0].mlp(x[None].float())[0]
        return (result - expected).norm() / expected.norm()

    first, *_, last = ([run(rank) for rank in ranks] for _ in range(4))
    assert max(last) < CLOSE < first[0] and all(len(methods(rank)) == 3 for rank in ranks)
    assert methods(ranks[0])[-1].moe.is_sequence_parallel == (tp > 1 and by_expert)


def test_an_adapter_of_attention_is_loaded_and_one_of_experts_is_refused(tmp_path):
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    from fp4tune.integrations.vllm import releases

    if not releases.can_keep_experts_from_lora():
        pytest.skip("this vLLM takes the experts")
    folder, reference = write(tmp_path, "qwen3_moe", "gptq", dtype="float16")
    rank = Rank(folder, enable_lora=True)
    assert len(methods(rank)) == 3
    with rank.active():
        manager = LRUCacheWorkerLoRAManager(rank.config, torch.device(DEVICE), rank.model.embedding_modules)
        manager.create_lora_manager(rank.model, rank.config)
        manager.add_adapter(LoRARequest("a", 1, write_adapter(tmp_path / "a", reference, ["self_attn.o_proj"])))
        both = write_adapter(tmp_path / "b", reference, ["self_attn.o_proj", "mlp.experts.1.up_proj"])
        with pytest.raises(
            ValueError, match=r"changes .*experts.1.up_proj, .* --lora-target-modules, and list experts"
        ):
            manager.add_adapter(LoRARequest("b", 2, both))
    assert manager.list_adapters() == {1} and rank.model.model.layers[0].self_attn.o_proj.lora_b_stacked[0].any()
