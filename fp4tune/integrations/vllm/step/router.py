"""The router's product with its top-k, for our experts. It runs inside vLLM's own opaque operator, `moe_forward`."""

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
from fp4tune.families.step.routing import Rule, unpacked
from fp4tune.integrations.vllm.moe import Fp4tuneMoEMethod
from fp4tune.integrations.vllm.step.problems import class_of, problems_of
from fp4tune.runtime.dispatch import dispatch

FEW_TOKENS = 64
# The blocks whose gate is known to get the input of their experts, and to feed only their router. With the gate's name.
_BLOCKS = {
    "vllm.model_executor.models.deepseek_v2.DeepseekV2MoE": "gate",
    "vllm.model_executor.models.gpt_oss.MLPBlock": "router",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeSparseMoeBlock": "gate",
    "vllm.model_executor.models.qwen3_next.Qwen3NextSparseMoeBlock": "gate",
    "vllm.models.nemotron_h.common.model.NemotronHMoE": "gate",
}


class TakenRouter:
    """Stands in for a router's `_compute_routing`."""

    def __init__(self, router: Any, gate: Any, rule: Rule) -> None:
        self.router, self.gate, self.rule = router, gate, rule
        self.scale = float(getattr(router, "routed_scaling_factor", 1))
        self.texts = {"plain": str(rule), "gemma": str(rule._replace(gemma=True))}  # by the kind of a norm before it

    def correction(self) -> Tensor | None:
        return getattr(self.router, "e_score_correction_bias", None)

    def problems(self, config: Any, norm: str = "none") -> list[Problem]:
        (experts, k), (top, groups, top_groups, scoring, renormalize, float32, _) = self.gate.weight.shape, self.rule
        sizes = {"k": k, "experts": experts, "top": top, "groups": groups, "top_groups": top_groups}
        variant = {"scoring": scoring, "renormalize": renormalize, "float32_logits": float32, "norm": norm}
        return problems_of("route", sizes, config, FEW_TOKENS, **variant)

    def __call__(self, x: Tensor, given: Tensor, *more: Any, **options: Any) -> Any:
        """`given` is x again, or the int32 words of the weights and the ids that the norm has already chosen."""
        if len(x) > FEW_TOKENS:
            result = GateLinear.forward(self.gate, x)
            logits = result[0] if self.gate.return_bias else result
            return type(self.router)._compute_routing(self.router, x, logits, *more, **options)
        if given.dtype == torch.int32:
            return given[0].view(torch.float32), given[1]
        result = route(x, self.gate.weight, self.gate.bias, self.correction(), self.texts["plain"], self.scale)
        ids, weights, *_ = unpacked(result, x, self.rule.top, False)
        return weights, ids


def route(
    x: Tensor,
    router: Tensor,
    bias: Tensor | None,
    correction: Tensor | None,
    rule: str,
    scale: float,
    norm: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0),
) -> Tensor:
    """The buffer that the family `route` fills. `norm` is the residual, the weight and the epsilon of one before it."""
    correction, padding = None if correction is None else correction.float(), get_moe_padding_mask(len(x))
    inputs = (x.contiguous(), router, bias, correction, padding, *norm[:2])
    return dispatch("route", inputs, None, (scale, norm[2]), rule, True)


def gate_of(block: Any, config: Any) -> Any:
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
    gate, dtype = gate_of(block, config), config.model_config.dtype
    if type(gate) is not GateLinear or not gate.is_unquantized or gate.skip_bias_add:
        return []
    if gate.weight.dim() != 2 or gate.weight.dtype != dtype or gate.out_dtype not in (None, dtype, torch.float32):
        return []
    router, experts = block.experts.router, len(gate.weight)
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return []
    sizes = {"top": router.top_k, "groups": 1, "top_groups": 1}
    if type(router) is GroupedTopKRouter:
        sizes |= {"groups": router.num_expert_group, "top_groups": router.topk_group}
    is_by_token = getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None
    if is_by_token or sizes["groups"] >= experts:  # vLLM ignores groups of one
        return []
    # Without float32 as the result of the product itself, vLLM rounds the logits before it widens them.
    switches = {"renormalize": bool(router.renormalize), "float32_logits": bool(gate.allow_cublas_router_gemm)}
    taken = TakenRouter(router, gate, Rule(**sizes, scoring=router.scoring_func, **switches, gemma=False))
    if problems := taken.problems(config):
        router._compute_routing, gate.forward = taken, gate._return
    return problems
