"""Few tokens on the layers that a checkpoint keeps in FP8. vLLM still quantizes their input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.kernels.linear.fp8.cutlass import CutlassFp8LinearKernel

from fp4tune.checks import dtype_name
from fp4tune.codegen.problem import Problem
from fp4tune.integrations.vllm.step.linear16 import FEW_TOKENS, may_get_few_tokens
from fp4tune.integrations.vllm.step.problems import problems_of
from fp4tune.layers.dense import opaque_operator
from fp4tune.runtime.dispatch import dispatch


def take_fp8_linear(layer: Any, config: Any) -> list[Problem]:
    """CUTLASS's kernel for scales by tensor or by row, unless the user named it or it has padded the weight."""
    chosen = config.kernel_config
    if not may_get_few_tokens(layer) or chosen.linear_backend != "auto" or chosen.linear_backend_per_quant:
        return []
    holder = getattr(layer, "scheme", layer.quant_method)
    kernel: Any = getattr(holder, "fp8_linear", getattr(holder, "kernel", None))
    if type(kernel) is not CutlassFp8LinearKernel or kernel.config.out_dtype not in (None, config.model_config.dtype):
        return []
    n, k = kernel.config.weight_shape
    if kernel._get_layer_params(layer)[0].shape != (k, n):
        return []
    if problems := problems_of("linear8", {"n": n, "k": k}, config, FEW_TOKENS):
        kernel.apply_scaled_mm = partial(_apply_scaled_mm, n)
    return problems


def _apply_scaled_mm(
    n: int, *, A: Tensor, B: Tensor, out_dtype: torch.dtype, As: Tensor, Bs: Tensor, bias: Any, output_shape: list
) -> Tensor:
    y: Tensor = (_linear8 if torch.compiler.is_compiling() else _product)(A, B, As, Bs, bias, out_dtype)
    return y.view(*output_shape[:-1], n)


def _product(x: Tensor, columns: Tensor, x_scale: Tensor, scale: Tensor, bias: Any, dtype: torch.dtype) -> Tensor:
    if len(x) > FEW_TOKENS:
        y: Tensor = ops.cutlass_scaled_mm(x, columns, x_scale, scale, dtype, bias)
        return y
    inputs = (x.contiguous(), columns.t(), x_scale.contiguous(), scale, bias)
    return dispatch("linear8", inputs, None, (), dtype_name(dtype), True)


def _empty_result(x: Tensor, columns: Tensor, *more: Any) -> Tensor:
    return x.new_empty((x.shape[0], columns.shape[1]), dtype=more[-1])


_SCHEMA = "linear8(Tensor x, Tensor columns, Tensor x_scale, Tensor scale, Tensor? bias, ScalarType dtype) -> Tensor"
_linear8 = opaque_operator(_SCHEMA, _product, _empty_result)
