"""The residual add with RMSNorm. A norm with no add stays with vLLM, which fuses it with its neighbours."""

from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm import ir
from vllm.config import CompilationMode
from vllm.model_executor.layers.layernorm import RMSNorm

from fp4tune.codegen.problem import Problem
from fp4tune.integrations.vllm.step.problems import class_of, problems_of
from fp4tune.integrations.vllm.step.results import apart
from fp4tune.layers.dense import opaque_operator
from fp4tune.runtime.dispatch import dispatch

PROVIDER = "fp4tune"
_GEMMA_NORMS = (
    "vllm.model_executor.layers.layernorm.GemmaRMSNorm",
    "vllm.models.qwen3_5.nvidia.model.Qwen3_5RMSNorm",
)
_compiled: set[tuple[int, torch.dtype]] = set()  # the widths of the plain norms that have kernels


def take_plain_norms(config: Any) -> list[Problem]:
    """vLLM chooses an implementation after its own fusions, so a norm that it joins to an all-reduce never gets here.

    The list of providers, with a hash of this file, is in the key of every graph in vLLM's compile cache.
    """
    model, priority = config.model_config, config.kernel_config.ir_op_priority
    own = [name for name in priority.fused_add_rms_norm if name not in (PROVIDER, "vllm_c", "native")]  # the user's
    priority.fused_add_rms_norm = list(dict.fromkeys([*own, PROVIDER, *priority.fused_add_rms_norm]))
    ir.ops.fused_add_rms_norm.set_default(priority.fused_add_rms_norm)
    if problems := problems_of("rms-norm", {"k": model.get_hidden_size()}, config, norm="plain", residual=True):
        _compiled.add((model.get_hidden_size(), model.dtype))
        # A model that runs through transformers adds its residual apart. vLLM joins the add to the norm only for the
        # sake of certain fusions, and this is the one that does nothing else off ROCm.
        config.compilation_config.pass_config.fuse_act_padding |= model.using_transformers_backend()
    return problems


def _is_plain(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if weight is None or variance_size is not None or weight.dim() != 1:
        return False
    is_alike = x.dtype == x_residual.dtype == weight.dtype and x.shape == x_residual.shape
    return is_alike and (int(weight.shape[0]), x.dtype) in _compiled


def _plain(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    both: tuple[Tensor, Tensor] = _operator(x, x_residual, weight, epsilon, "plain")
    return both


# vLLM would warn that its list of providers has been set without this one, which `take_plain_norms` then mends.
with mock.patch.object(ir.ops.fused_add_rms_norm, "get_priority", list):
    ir.ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_is_plain)(_plain)


def kind_of(norm: Any, config: Any) -> str | None:
    """Its value of the option `norm`. None unless it is of the model's size and dtype, and would run on fp4tune."""
    model, kind = config.model_config, "gemma" if class_of(norm) in _GEMMA_NORMS else "plain"
    is_ours = config.kernel_config.ir_op_priority.fused_add_rms_norm[:1] == [PROVIDER]
    is_plain = type(norm) is RMSNorm and norm.has_weight and not norm.variance_size_override
    if kind == "plain" and not (is_plain and is_ours):
        return None
    return kind if (norm.weight.shape, norm.weight.dtype) == ((model.get_hidden_size(),), model.dtype) else None


def take_gemma_norm(norm: Any, config: Any) -> list[Problem]:
    """These add 1 to their weight in launches of their own, or bypass vLLM's operator. So their `forward` is replaced.

    That hides them from vLLM's passes, and they are left alone if a pass may fuse them.
    """
    if kind_of(norm, config) != "gemma":
        return []
    passes = config.compilation_config.pass_config
    may_be_fused = passes.fuse_allreduce_rms or passes.fuse_norm_quant
    if may_be_fused and config.compilation_config.mode != CompilationMode.NONE:
        return []
    if problems := problems_of("rms-norm", {"k": len(norm.weight)}, config, norm="gemma", residual=True):
        norm.forward = partial(_gemma, norm)
    return problems


def _gemma(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is None or not x.dtype == residual.dtype == norm.weight.dtype:
        return type(norm).forward(norm, x, residual)
    run = _operator if torch.compiler.is_compiling() else add_rms_norm
    return run(x, residual, norm.weight, norm.variance_epsilon, "gemma")


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, norm: str) -> tuple[Tensor, ...]:
    both = dispatch("rms-norm", (x.contiguous(), weight, residual.contiguous()), None, (eps,), norm, True)
    return apart(both, *[(tuple(x.shape), x.dtype)] * 2)


def _empty_results(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


_SCHEMA = "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps, str norm) -> (Tensor, Tensor)"
_operator = opaque_operator(_SCHEMA, add_rms_norm, _empty_results)
