"""Few tokens on the layers that stay in 16 bits."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.utils import cpu_unquantized_gemm, cuda_unquantized_gemm

from fp4tune.codegen.problem import Problem
from fp4tune.integrations.vllm.step.problems import problems_of
from fp4tune.layers.dense import opaque_operator
from fp4tune.layers.rounding import TOWER, within
from fp4tune.runtime.dispatch import dispatch

FEW_TOKENS = 16


def take_linear(layer: Any, config: Any) -> list[Problem]:
    """A kernel that the user chose with --linear-backend stays, as does one that vLLM has tuned for this shape."""
    if not isinstance(layer, LinearBase) or type(method := layer.quant_method) is not UnquantizedLinearMethod:
        return []
    is_plain = method._gemm_impl in (cuda_unquantized_gemm, cpu_unquantized_gemm)
    if not is_plain or getattr(layer, "use_skinny_gemm", False) or within(layer.prefix, TOWER):
        return []
    weight, dtypes = layer.weight, {each.dtype for each in (layer.weight, layer.bias) if each is not None}
    if weight.dim() != 2 or dtypes != {config.model_config.dtype}:
        return []
    if problems := problems_of("linear16", {"n": weight.shape[0], "k": weight.shape[1]}, config, FEW_TOKENS):
        method._gemm_impl = _gemm
    return problems


def _gemm(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y: Tensor = _linear16(x, weight, bias)
    return y


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A model may still widen or rearrange a weight after `take_linear` has seen it."""
    if x.numel() > FEW_TOKENS * x.shape[-1] or weight.element_size() != 2 or not weight.is_contiguous():
        return torch.nn.functional.linear(x, weight, bias).contiguous()
    return dispatch("linear16", (x.contiguous(), weight, bias), None, (), None, True)


def _empty_result(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_linear16 = opaque_operator("linear16(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _product, _empty_result)
