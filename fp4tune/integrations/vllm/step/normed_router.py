"""The residual add and the norm before a mixture's router, in the router's own launch.

The norm then gives its block the routing beside the activations, and the block passes it on in the place of the logits.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp4tune.codegen.problem import Problem
from fp4tune.integrations.vllm.step.norms import add_rms_norm, kind_of
from fp4tune.integrations.vllm.step.problems import class_of, problems_of
from fp4tune.integrations.vllm.step.results import apart
from fp4tune.integrations.vllm.step.router import FEW_TOKENS, TakenRouter, route
from fp4tune.layers.dense import opaque_operator

# On one rank, these layers give the result of `post_attention_layernorm` to `mlp` and to nothing else.
_LAYERS = (
    "vllm.model_executor.models.gpt_oss.TransformerBlock",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeDecoderLayer",
    "vllm.model_executor.models.qwen3_next.Qwen3NextDecoderLayer",
    "vllm.models.qwen3_5.nvidia.model.Qwen3_5DecoderLayer",
)


def take_normed_router(layer: Any, config: Any) -> list[Problem]:
    """With tensor parallelism the norm stays apart, so that vLLM can fuse it with the all-reduce."""
    parallel = config.parallel_config
    if class_of(layer) not in _LAYERS or parallel.tensor_parallel_size * parallel.prefill_context_parallel_size > 1:
        return []
    norm, block = layer.post_attention_layernorm, layer.mlp
    taken = getattr(getattr(getattr(block, "experts", None), "router", None), "_compute_routing", None)
    if not isinstance(taken, TakenRouter) or getattr(block, "replicate_shared_expert", False):
        return []
    if not (kind := kind_of(norm, config)):
        return []
    if problems := taken.problems(config, norm=kind):
        norm.forward, block.forward = partial(_norm_forward, norm, taken, kind), partial(_block_forward, block)
        block.experts.gate = None  # the block still holds it, under the name that it is loaded by
        problems += problems_of("rms-norm", {"k": len(norm.weight)}, config, norm=kind, residual=True)
    return problems


def _norm_forward(norm: Any, taken: TakenRouter, kind: str, x: Tensor, residual: Tensor) -> tuple[Any, Tensor]:
    run: Any = _operator if torch.compiler.is_compiling() else _norm_and_route
    weights = (norm.weight, taken.gate.weight, taken.gate.bias, taken.correction())
    settings = (norm.variance_epsilon, kind, taken.rule.top, taken.texts[kind], taken.scale)
    x, residual, routing = run(x, residual, *weights, *settings)
    return (x, routing), residual


def _block_forward(block: Any, given: Tensor | tuple[Tensor, Tensor]) -> Any:
    return block.experts(*given) if isinstance(given, tuple) else type(block).forward(block, given)


def _norm_and_route(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    router: Tensor,
    bias: Tensor | None,
    correction: Tensor | None,
    eps: float,
    kind: str,
    top: int,
    rule: str,
    scale: float,
) -> tuple[Tensor, ...]:
    """Many tokens get only their norm, and a routing that is never read."""
    if not 0 < len(x) <= FEW_TOKENS:
        return *add_rms_norm(x, residual, weight, eps, kind), x.new_empty((2, len(x), top), dtype=torch.int32)
    result = route(x, router, bias, correction, rule, scale, (residual.contiguous(), weight, eps))
    rows, routing = (tuple(x.shape), x.dtype), ((2, len(x), top), torch.int32)
    return apart(result, rows, rows, routing)


def _empty_results(x: Tensor, *more: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, top, _, _ = more
    return x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty((2, x.shape[0], top), dtype=torch.int32)


_TENSORS = "Tensor x, Tensor residual, Tensor weight, Tensor router, Tensor? bias, Tensor? correction"
_SCHEMA = f"norm_and_route({_TENSORS}, float eps, str kind, int top, str rule, float scale) -> (Tensor, Tensor, Tensor)"
_operator = opaque_operator(_SCHEMA, _norm_and_route, _empty_results)
