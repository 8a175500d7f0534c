"""The shared expert of Qwen's mixtures, with its sigmoid gate and the final sum. It runs inside `moe_forward`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.families.moe.shared import can_join
from fp4tune.integrations.vllm.linear import Fp4tuneLinearMethod
from fp4tune.integrations.vllm.step.problems import problems_of
from fp4tune.integrations.vllm.step.router import gate_of
from fp4tune.runtime.step import add_shared_expert


def take_shared_expert(block: Any, config: Any) -> list[Problem]:
    """The shared expert then leaves out its gate, and the runner returns the sum as if it had no shared expert."""
    if gate_of(block, config) is None or (shared := (runner := block.experts).shared_experts) is None:
        return []
    if (gate := getattr(shared._layer, "expert_gate", None)) is None or runner.routed_scaling_factor != 1:
        return []
    if gate.weight.dim() != 2 or gate.weight.dtype != config.model_config.dtype:
        return []
    if not (problems := problems_of("shared-expert", {"k": gate.weight.shape[1]}, config)):
        return []
    joined = _joined_problem(runner, shared._layer, config)
    shared._layer.expert_gate = None  # the block still holds it, under the name that it is loaded by
    runner._forward_impl = partial(_forward_with_sum, runner, gate, bool(joined))
    runner._forward_entry = torch.ops.vllm.moe_forward
    return problems + joined


def _joined_problem(runner: Any, mlp: Any, config: Any) -> list[Problem]:
    """That of one token, if its shared expert can join the launches of the others."""
    method, layers = runner._quant_method, (mlp.gate_up_proj, mlp.down_proj)
    if method.gathers or runner.routed_experts.apply_router_weight_on_input or mlp.down_proj.reduce_results:
        return []
    if any(type(each.quant_method) is not Fp4tuneLinearMethod or each.bias is not None for each in layers):
        return []
    first, second = (each.quant_method.handle.dense for each in layers)
    if not first.swiglu or len(second.steps) > 1 or first.gathers or second.gathers:
        return []
    (gate, up), (down,), top = first.steps, second.steps, method.arrangement.top
    if not can_join(method.text, (up.layout, gate.layout, down.layout), top):
        return []
    (experts, n, k), variant = method.description.up.shape, method.description.checked_variant()
    return [get_family("moe-shared").problem((1, n, k, experts, top), dtype=config.model_config.dtype, **variant)]


def _forward_with_sum(
    runner: Any, gate: Any, joins: bool, x: Tensor, logits: Tensor, shared_x: Tensor, input_ids: Tensor | None = None
) -> Tensor:
    if not joins or len(x) != 1:
        shared, routed = MoERunner._forward_impl(runner, x, logits, shared_x, input_ids)
        return add_shared_expert(routed, shared, shared_x, gate.weight.data)
    logits = logits if runner.gate is None else runner.gate(x)[0]
    weights, ids = runner.router.select_experts(x, logits, input_ids=input_ids)
    mlp = runner.shared_experts._layer
    (gate_data, up), (down,) = (each.quant_method.runs_of(each) for each in (mlp.gate_up_proj, mlp.down_proj))
    y: Tensor = runner._quant_method.product(runner.routed_experts, x, ids, weights, (up, gate_data, down, gate.weight))
    return y
