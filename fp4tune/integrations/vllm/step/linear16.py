"""Few tokens on the layers that stay in 16 bits.

Their weights count as constant, as packed ones do: vLLM writes them between steps, or by a copy that a layer waits for.
A head's do not. It follows a kernel that lets none start early, and its many blocks lose by the further registers.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.utils import cpu_unquantized_gemm, cuda_unquantized_gemm
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from fp4tune.codegen.problem import Problem
from fp4tune.integrations.vllm.step.problems import problems_of
from fp4tune.layers.dense import opaque_operator
from fp4tune.layers.rounding import TOWER, within
from fp4tune.runtime.dispatch import dispatch

FEW_TOKENS = 16


def may_get_few_tokens(layer: Any) -> bool:
    return isinstance(layer, LinearBase) and not within(layer.prefix, TOWER)


def take_linear(layer: Any, config: Any) -> list[Problem]:
    return _take(layer, config) if may_get_few_tokens(layer) else []


def take_head(layer: Any, config: Any) -> list[Problem]:
    """Some models with tied weights take their logits straight from the embeddings."""
    is_tied = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
    is_head = isinstance(layer, VocabParallelEmbedding if is_tied else ParallelLMHead)
    return _take(layer, config) if is_head and config.model_config.runner_type != "pooling" else []


def _take(layer: Any, config: Any) -> list[Problem]:
    """A kernel that the user chose with --linear-backend stays, as does one that vLLM has tuned for this shape."""
    method, plain = layer.quant_method, (cuda_unquantized_gemm, cpu_unquantized_gemm)
    is_linear = type(method) is UnquantizedLinearMethod and method._gemm_impl in plain
    if not (is_linear or type(method) is UnquantizedEmbeddingMethod) or getattr(layer, "use_skinny_gemm", False):
        return []
    weight, bias = layer.weight, getattr(layer, "bias", None)
    if weight.dim() != 2 or {each.dtype for each in (weight, bias) if each is not None} != {config.model_config.dtype}:
        return []
    problems = problems_of(
        "linear16", {"n": weight.shape[0], "k": weight.shape[1]}, config, FEW_TOKENS, constant=is_linear
    )
    if problems and is_linear:
        method._gemm_impl = _gemm
    elif problems:
        method.apply = _logits
    return problems


def _logits(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return _gemm(layer, x, layer.weight, bias, False)


def _gemm(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, constant: bool = True) -> Tensor:
    y: Tensor = (_linear16 if torch.compiler.is_compiling() else _product)(x, weight, bias, constant)
    return y


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, constant: bool) -> Tensor:
    """A model may still widen or rearrange a weight after it has been taken."""
    if x.numel() > FEW_TOKENS * x.shape[-1] or weight.element_size() != 2 or not weight.is_contiguous():
        return torch.nn.functional.linear(x, weight, bias).contiguous()
    return dispatch("linear16", (x.contiguous(), weight, bias), None, (), "constant" if constant else None, True)


def _empty_result(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_SCHEMA = "linear16(Tensor x, Tensor weight, Tensor? bias, bool constant) -> Tensor"
_linear16 = opaque_operator(_SCHEMA, _product, _empty_result)
