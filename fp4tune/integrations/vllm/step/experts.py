"""What surrounds our experts: the router's product with its top-k, and the shared expert's gate with the final sum.

Both run inside vLLM's own opaque operator, `moe_forward`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from fp4tune.codegen.problem import Problem
from fp4tune.integrations.vllm.moe import Fp4tuneMoEMethod
from fp4tune.integrations.vllm.step.problems import class_of, problems_of
from fp4tune.runtime.step import add_shared_expert, route

FEW_TOKENS = 64
# The blocks whose gate is known to get the input of their experts, and to feed only their router. With the gate's name.
_BLOCKS = {
    "vllm.model_executor.models.deepseek_v2.DeepseekV2MoE": "gate",
    "vllm.model_executor.models.gpt_oss.MLPBlock": "router",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeSparseMoeBlock": "gate",
    "vllm.model_executor.models.qwen3_next.Qwen3NextSparseMoeBlock": "gate",
    "vllm.models.nemotron_h.common.model.NemotronHMoE": "gate",
}


def _gate_of(block: Any, config: Any) -> Any:
    """None unless all the code around the experts is known. LoRA may later wrap either gate."""
    if (name := _BLOCKS.get(class_of(block))) is None or config.lora_config:
        return None
    runner, gate = block.experts, getattr(block, name)
    if type(runner) is not MoERunner or not isinstance(runner._quant_method, Fp4tuneMoEMethod):
        return None
    extras = (runner.routed_input_transform, runner.routed_output_transform, runner.shared_expert_gate)
    return gate if all(each is None for each in extras) and runner.gate in (None, gate) else None


def take_router(block: Any, config: Any) -> list[Problem]:
    """The gate then passes its input on, and the router multiplies."""
    gate, dtype = _gate_of(block, config), config.model_config.dtype
    if type(gate) is not GateLinear or not gate.is_unquantized or gate.skip_bias_add:
        return []
    if gate.weight.dim() != 2 or gate.weight.dtype != dtype or gate.out_dtype not in (None, dtype, torch.float32):
        return []
    router, (experts, k) = block.experts.router, gate.weight.shape
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return []
    sizes = {"top": router.top_k, "groups": 1, "top_groups": 1}
    if type(router) is GroupedTopKRouter:
        sizes |= {"groups": router.num_expert_group, "top_groups": router.topk_group}
    is_by_token = getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None
    if is_by_token or sizes["groups"] >= experts:  # vLLM ignores groups of one
        return []
    # Without float32 as the result of the product itself, vLLM rounds the logits before it widens them.
    rule = {"scoring": router.scoring_func, "renormalize": bool(router.renormalize)}
    rule["float32_logits"] = gate.allow_cublas_router_gemm
    if problems := problems_of("route", {"k": k, "experts": experts, **sizes}, config, FEW_TOKENS, **rule):
        ours = partial(route, **sizes, **rule, scale=getattr(router, "routed_scaling_factor", 1))
        router._compute_routing = partial(_compute_routing, router, gate, ours)
        gate.forward = gate._return
    return problems


def _compute_routing(router: Any, gate: Any, ours: Any, x: Tensor, _: Tensor, *more: Any, **options: Any) -> Any:
    if len(x) > FEW_TOKENS:
        logits = GateLinear.forward(gate, x)
        return type(router)._compute_routing(router, x, logits[0] if gate.return_bias else logits, *more, **options)
    correction, padding = getattr(router, "e_score_correction_bias", None), get_moe_padding_mask(len(x))
    routing = ours(x, gate.weight.data, bias=gate.bias, correction=correction, padding=padding)
    return routing.weights, routing.ids


def take_shared_sum(block: Any, config: Any) -> list[Problem]:
    """The shared expert then leaves out its gate, and the runner returns the sum as if it had no shared expert."""
    if _gate_of(block, config) is None or (shared := (runner := block.experts).shared_experts) is None:
        return []
    if (gate := getattr(shared._layer, "expert_gate", None)) is None or runner.routed_scaling_factor != 1:
        return []
    if gate.weight.dim() != 2 or gate.weight.dtype != config.model_config.dtype:
        return []
    if problems := problems_of("shared-expert", {"k": gate.weight.shape[1]}, config):
        shared._layer.expert_gate = None  # the block still holds it, under the name that it is loaded by
        runner._forward_impl = partial(_forward_with_sum, runner, gate)
        runner._forward_entry = torch.ops.vllm.moe_forward
    return problems


def _forward_with_sum(runner: Any, gate: Any, x: Tensor, logits: Tensor, shared_x: Tensor, *more: Any) -> Tensor:
    shared, routed = MoERunner._forward_impl(runner, x, logits, shared_x, *more)
    return add_shared_expert(routed, shared, shared_x, gate.weight.data)
