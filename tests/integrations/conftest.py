"""Fixtures that the tests of vLLM's whole step share."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
from vllm_ranks import DEVICE
from vllm_steps import write_mixture

from fp4tune.runtime import dispatch

ROUTERS = "vllm.model_executor.layers.fused_moe.router"


def _topk(scoring, weights, ids, _, logits, renormalize, correction=None, scale=1.0, is_padding=None):
    """vLLM's router for the CPU, in the place of its CUDA kernels."""
    from vllm.model_executor.layers.fused_moe.router.cpu_router import _grouped_topk

    weights[:], ids[:] = _grouped_topk(logits.float(), ids.shape[1], renormalize, 1, 1, scoring, scale, correction)


@pytest.fixture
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


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_mixture(tmp_path_factory.mktemp("mixture"))


@pytest.fixture(scope="module")
def sixteen(tmp_path_factory):
    sizes = {"num_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    return write_mixture(tmp_path_factory.mktemp("sixteen"), "qwen3_moe", **sizes)[0]
