"""The whole step in vLLM's own models: when it is taken, and that the model stays right. No GPU needed."""

from unittest import mock

import pytest
import torch
from served_checkpoints import write
from tiny_models import tiny
from vllm_ranks import CLOSE, Rank, error_of, ranks_of
from vllm_steps import OFF, PRODUCTS, tokens, write_mixture

from fp4tune.runtime import dispatch

pytestmark = pytest.mark.usefixtures("launched")
STEP = {"route", "rms-norm", "linear16", "shared-expert"}


@pytest.mark.parametrize("size", [1, 2])
def test_a_mixture_is_the_dequantized_model(mixture, launched, step_log, size):
    assert error_of(ranks_of(mixture[0], size), mixture[1]) < CLOSE
    assert launched == PRODUCTS | STEP
    assert any("routers: 1" in line for line in step_log)


def test_gpt_oss_is_the_dequantized_model(tmp_path, launched):
    folder, reference = write(tmp_path, "gpt_oss", "gpt-oss", dtype="float16")
    assert error_of(ranks_of(folder), reference) < CLOSE and launched == {"moe", *STEP} - {"shared-expert"}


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


def test_reloaded_weights_are_read(tmp_path, mixture, launched):
    rank = Rank(mixture[0])
    rank.forward(tokens(3, torch.float16))
    folder, reference = write_mixture(tmp_path, seed=1)
    rank.reload(folder)
    dispatch._forget()
    launched.clear()
    assert error_of([rank], reference) < CLOSE and launched == PRODUCTS | STEP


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
