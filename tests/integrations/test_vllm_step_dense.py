"""Few tokens on the 16-bit and FP8 layers of vLLM's own models. No GPU needed."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from model_kinds import MODELS, write_model
from served_checkpoints import write
from vllm_ranks import DEVICE, Rank
from vllm_steps import run, tokens

pytestmark = pytest.mark.usefixtures("launched")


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


def test_a_layers_weight_is_read_early_and_the_heads_is_not_as_they_were_compiled(mixture):
    from fp4tune.integrations.vllm.step import linear16
    from fp4tune.runtime import dispatch

    rank = Rank(mixture[0], additional_config={"fp4tune_whole_step": False})
    layer, head = rank.model.model.layers[0].self_attn.o_proj, rank.model.lm_head
    compiled = linear16.take_linear(layer, rank.config)[0], linear16.take_head(head, rank.config)[0]
    run(rank, layer, tokens(1, torch.float16, layer.input_size))
    run(rank, rank.model.compute_logits, tokens(1, torch.float16))
    assert [problem.option("constant") for problem in compiled] == ["yes", "no"]
    assert [layout for family, layout, *_ in dispatch._calls if family == "linear16"] == ["constant", None]
