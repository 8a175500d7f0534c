"""The quantization method for vLLM's experts."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from fp4tune.families.moe.activations import LIMITS, SITU_UP_LIMIT
from fp4tune.families.moe.shapes import MOST_EXPERTS, MOST_TOP, Description
from fp4tune.families.packed import bucket
from fp4tune.integers import ceil_div, round_up
from fp4tune.integrations.vllm import releases
from fp4tune.integrations.vllm.loaders import load_expert_scales
from fp4tune.integrations.vllm.methods import Declined, PackedMethod, add_placeholders, load_nothing
from fp4tune.layers.experts import Arrangement, experts_product, local_ids, pack_experts
from fp4tune.layers.scheme import Scheme
from fp4tune.layers.shard import Columns
from fp4tune.layers.staging import Staged
from fp4tune.layers.workload import LayerLaunch
from fp4tune.runtime.moe import weigh_input

_PLAIN_EXPERTS = ("RoutedExperts", "TransformersRoutedExperts")  # the second only knows more names of tensors
_CLAMPED = {(1, 0): "clamped_silu", (1.702, 1): "gpt_oss"}  # by alpha and beta in g * sigmoid(alpha * g) * (u + beta)


def _activation(moe: Any, is_gpt_oss: bool) -> tuple[str, float]:
    """Our name and limit for what vLLM's `apply_moe_activation` computes."""
    name, limit, form = moe.activation.value, moe.swiglu_limit, (moe.swiglu_alpha or 1, moe.swiglu_beta or 0)
    if name == "swigluoai" and is_gpt_oss:
        return "gpt_oss", limit or LIMITS["gpt_oss"]
    if name == "swiglustep":
        return name, limit or LIMITS[name]
    if name == "situ" and moe.activation_situ_beta and moe.activation_situ_linear_beta == SITU_UP_LIMIT:
        return name, moe.activation_situ_beta
    if limit and form in _CLAMPED and (name == "swigluoai_uninterleave" or (name, form) == ("silu", (1, 0))):
        return _CLAMPED[form], limit
    if not limit and form == (1, 0) and (plain := name.removesuffix("_no_mul")) in ("silu", "gelu_tanh", "relu2"):
        return plain, 0
    raise Declined(f"experts with this form of {name}")


class Fp4tuneMoEMethod(PackedMethod, FusedMoEMethodBase):
    """vLLM routes, adds the shared experts and sums over the ranks. Its loader reads meaning into this class's name."""

    # `apply` exchanges tokens itself. vLLM's fallback would do so before routing, and leave the tokens' ids behind.
    supports_internal_mk = True
    refuses_adapters = True

    def __init__(self, scheme: Scheme, layer: Any, prefix: str, quant_config: Any) -> None:
        super().__init__(layer.moe_config)
        self._start(scheme, prefix, quant_config)
        moe, is_gpt_oss = self.moe, scheme.method == "mxfp4"
        activation, limit = _activation(moe, is_gpt_oss)
        size = moe.intermediate_size_per_partition_unpadded  # Kimi K3 pads a narrow share for vLLM's kernels
        if is_gpt_oss:  # its loader gives each rank whole blocks, and the last one fewer
            size = round_up(ceil_div(moe.intermediate_size, moe.tp_size), 32)
            self.weight_dtype = "mxfp4"  # which that loader reads
        width = Columns(moe.tp_rank * size, size, moe.tp_size * size)
        self.arrangement = Arrangement(
            moe.hidden_dim, width, moe.experts_per_token, activation, float(limit), moe.is_act_and_mul, is_gpt_oss
        )
        parallel, lora = moe.moe_parallel_config, self.config.lora_config
        self.gathers = moe.dp_size > 1 or parallel.use_all2all_kernels
        is_all_to_all = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
        is_own_kind = type(layer).__name__ not in _PLAIN_EXPERTS and not is_gpt_oss
        refusals = {
            "experts that the model loads in a way of its own": is_own_kind or moe.tp_shard_with_padding,
            "experts that are padded or shared": moe.intermediate_pad
            or layer.expert_map_manager.num_fused_shared_experts,
            "several weighted inputs to experts": layer.apply_router_weight_on_input and moe.experts_per_token > 1,
            "experts with act-order": scheme.act_order,
            "experts that --lora-target-modules lists": moe.is_lora_enabled and lora.target_modules is not None,
            "experts with LoRA before vLLM 0.36": moe.is_lora_enabled and not releases.can_keep_experts_from_lora(),
            "experts that move between ranks (EPLB)": parallel.enable_eplb,
            f"experts behind {parallel.all2all_backend}": is_all_to_all or parallel.use_passthrough_all2all,
            "this number of experts": not 0 < moe.num_local_experts <= MOST_EXPERTS or moe.experts_per_token > MOST_TOP,
        }
        of_shapes = scheme.refusal([size], Columns.all(moe.hidden_dim)) or scheme.refusal([moe.hidden_dim], width)
        if reason := next((text for text, applies in refusals.items() if applies), of_shapes):
            raise Declined(reason)
        if lora:
            from fp4tune.integrations.vllm.lora import refuse_adapters_of_experts

            refuse_adapters_of_experts()
            moe.is_lora_enabled = False  # so vLLM wraps only the other layers
        # With data parallelism, the experts get the tokens of all ranks.
        self.most_tokens = bucket(self.config.scheduler_config.max_num_batched_tokens * moe.dp_size * moe.pcp_size)
        self.description: Description | None = None
        self.compute = self._compute(width)

    def maybe_roundup_sizes(self, *_: Any) -> tuple[int, int]:
        return self.arrangement.hidden, self.arrangement.width.size

    def create_weights(self, layer: Any, num_experts: int, params_dtype: torch.dtype, **attributes: Any) -> None:
        scheme, (hidden, width, *_), halves = self.scheme, self.arrangement, len(self.arrangement.roles)

        # gpt-oss's last ranks may have fewer blocks than the others, and zeros in the place of the rest.
        filled = min(max(self.moe.intermediate_size - width.first, 0), width.size)
        is_padded = self.arrangement.interleaved and filled < width.size

        def stage(name: str, data: Tensor, staged: Staged, dummy: float | None = None, **more: Any) -> None:
            parameter = nn.Parameter(data, requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": attributes["weight_loader"], **more})
            self._stage(layer, name, parameter, staged, dummy)

        for stack, n, columns in (("w13", halves * width.size, Columns.all(hidden)), ("w2", hidden, width)):
            rows = (slice(None), slice(halves * filled)) if is_padded and stack == "w13" else ()
            for part in scheme.parts:
                data = torch.empty(num_experts, *scheme.shape(part, n, columns), dtype=part.dtype)
                used = (..., slice(filled // part.columns)) if is_padded and stack == "w2" else rows
                # The loader divides "group" scales along k, and gives every rank the whole of "channel" ones.
                more: dict[str, Any] = {"quant_method": "group" if part.columns else "channel"}
                more["is_transposed"] = bool(part.row_axis)
                if scheme.method == "modelopt" and part == scheme.storage.scales:
                    more["weight_loader"] = MethodType(load_expert_scales, layer)
                staged = Staged(part == scheme.storage.codes, used=used)
                stage(f"{stack}_{part.name}", data, staged, self._dummy(part), **more)
            if name := scheme.storage.global_scale:
                data = torch.empty((num_experts, halves) if stack == "w13" else (num_experts,), dtype=torch.float32)
                stage(f"{stack}_{name}", data, Staged(), 1, quant_method="tensor")
            if self.moe.has_bias:
                stage(f"{stack}_bias", torch.empty(num_experts, n, dtype=params_dtype), Staged(used=rows))
            add_placeholders(layer, (f"{stack}_{name}" for name in scheme.unused), load_nothing)

    def process_weights_after_loading(self, layer: Any) -> None:
        with self._packing(layer) as tensors:
            self.description, packed = pack_experts(
                *(self.scheme, self.prefix, tensors, self.arrangement),
                dtype=self.dtype,
                before=self.description,
                wide=self.wide,
                compute=self.compute,
            )
        device, self.text = packed["w2"].device, str(self.description)
        if layer.expert_map is not None:
            packed["local_ids"] = local_ids(layer.expert_map).to(device)
        codes = self.scheme.storage.codes.name
        self.names = {role: f"{role}_{codes}" if role in ("w13", "w2") else role for role in packed}
        self._replace(layer, {self.names[role]: tensor for role, tensor in packed.items()})
        # A reload packs the layer once this rank's experts are in, and vLLM then still looks these up for the others'.
        add_placeholders(layer, self.staging.staged, layer.weight_loader)
        options = (self.arrangement.top, self.arrangement.activation, self.arrangement.gated)
        self._compile([LayerLaunch("moe", {"": self.description.up}, device, *options)])

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = weigh_input(x, topk_weights)
        if self.gathers:
            own = (each.contiguous() for each in (x, topk_weights, topk_ids))
            x, topk_weights, topk_ids = get_ep_group().dispatch(*own, self.moe.is_sequence_parallel)
        y = self.product(layer, x, topk_ids, topk_weights)
        return get_ep_group().combine(y, self.moe.is_sequence_parallel) if self.gathers else y

    def product(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor, shared: tuple[Tensor, ...] = ()) -> Tensor:
        packed = {role: layer._parameters[name] for role, name in self.names.items()}
        return experts_product(x, ids, weights, packed, self.text, self.arrangement.limit, self.most_tokens, shared)
