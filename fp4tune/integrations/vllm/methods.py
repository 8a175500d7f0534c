"""vLLM's quantization methods for dense layers and for experts.

A layer begins with the parameters of its checkpoint, which vLLM's own loaders fill and divide among the ranks. After
loading, packed parameters replace them. Nothing else lives on the device, so vLLM can reload, offload and unmap it all.
The packed bytes take the name of the checkpoint's codes, because vLLM offloads only the names that it saw at first.
"""

import hashlib
import os
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter as parameters
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.utils import set_weight_attrs
from vllm.platforms import current_platform

from fp4tune.checkpoints.storage import StoredTensor
from fp4tune.checkpoints.swizzled import may_be_swizzled, require_plain_scales
from fp4tune.checks import dtype_name
from fp4tune.families.moe.activations import LIMITS
from fp4tune.families.moe.shapes import MOST_EXPERTS, MOST_TOP, Description
from fp4tune.families.packed import bucket
from fp4tune.formats import get_format
from fp4tune.integers import ceil_div, round_up
from fp4tune.integrations.vllm import releases
from fp4tune.integrations.vllm.options import CACHE_KEY, read_options
from fp4tune.layers.dense import Handle, pack_dense
from fp4tune.layers.experts import Arrangement, experts_product, local_ids, pack_experts
from fp4tune.layers.scheme import Scheme
from fp4tune.layers.shard import Columns
from fp4tune.layers.slabs import Slabs
from fp4tune.layers.staging import Staged, Staging, blank, gaps_of
from fp4tune.layers.workload import LayerLaunch, compile_for

# vLLM's own models that compute down_proj(act_fn(gate_up_proj(x))), and use those modules in no other way.
_PLAIN_MLPS = ("LlamaMLP.forward", "MistralMLP.forward", "Qwen3MLP.forward", "Qwen3MoeMLP.forward")
_PLAIN_EXPERTS = ("RoutedExperts", "TransformersRoutedExperts")  # the second only knows more names of tensors
_SAMPLED_LAYERS, _SAMPLED_ROWS = 15, 512
_ACTIVATIONS = {
    "silu": "silu",
    "gelu_tanh": "gelu_tanh",
    "relu2": "relu2",
    "swigluoai": "gpt_oss",
    "silu_no_mul": "silu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}


class Declined(Exception):
    """A layer stays with vLLM's own method. The text says why."""


@dataclass
class ModelState:
    """What the layers of one model share."""

    slabs: Slabs = field(default_factory=Slabs)
    hooks: list[Any] = field(default_factory=list)  # torch's global ones, which last until loading begins
    reload_refusal: str = ""
    scales: dict[str, Tensor] | None = None  # some of a few layers', by their names, if they may be swizzled


class _Method:
    """What the two methods share."""

    def _start(self, scheme: Scheme, prefix: str, quant_config: Any) -> None:
        if not current_platform.is_cuda() and not current_platform.is_cpu():
            raise ValueError(f"--quantization fp4tune needs an NVIDIA GPU, not {current_platform.device_name}")
        if envs.VLLM_BATCH_INVARIANT:  # the order of the sums depends on the token count
            raise Declined("layers that must be batch-invariant")
        self.scheme, self.prefix, self.config = scheme, prefix, get_current_vllm_config()
        self.state: ModelState = quant_config.state
        self.begin_loading: Callable[[], None] = quant_config.begin_loading
        self.staging = Staging(prefix, partial(_sample_scales, self.state.scales, prefix))
        # Real weights may follow dummy ones, so those get the kernels that serve any checkpoint of their config.
        self.is_dummy = self.config.load_config.load_format == "dummy"
        self.dtype = self.config.model_config.dtype
        self.wide = self.is_dummy and self.dtype == torch.float16 and get_format(scheme.format).has_wide_scales
        # Offloading a weight would not free its part of a slab.
        offload = self.config.offload_config
        self.is_prefetched = bool(offload.prefetch.offload_group_size)
        self.slabs = None if offload.uva.cpu_offload_gb or self.is_prefetched else self.state.slabs

    def _stage(self, layer: nn.Module, name: str, parameter: Any, staged: Staged, dummy: float | None = None) -> None:
        """`dummy` is for `--load-format dummy`, whose own random values the readers would refuse."""
        if dummy is not None:
            parameter.dummy_weight_value = dummy
        if not self.staging.staged:
            _reload_layerwise()
            if self.slabs:
                self.slabs.expect_layer()
        self.staging.add(layer, name, parameter, staged)

    def _dummy(self, part: StoredTensor) -> float | None:
        if part.dtype == torch.int32:
            return 0x77777777 if part.name == "qzeros" and self.scheme.symmetric else 0
        if not part.dtype.is_floating_point:
            return None
        # Scales are packed in the narrowest type that holds them, which must hold the real ones too.
        likely = {self.dtype, getattr(self.config.model_config.hf_config, "dtype", None) or self.dtype}
        likely |= {torch.float16} if self.scheme.method in ("gptq", "awq") else set()
        return float(torch.tensor(0.003, dtype=self.dtype if len(likely) == 1 else torch.float32, device="cpu"))

    @contextmanager
    def _packing(self, layer: nn.Module) -> Iterator[dict[str, Tensor]]:
        """Gives the loaded tensors. vLLM does not undo a reload that fails, and would mix its tensors into the next."""
        self.begin_loading()
        self.staging.reload_refusal = "after a reload that failed"
        tensors = self.staging.take(layer)
        if self.state.scales and self.prefix in self.state.scales:
            require_plain_scales(self.state.scales.values(), "the model")
        yield tensors
        prefetching = "while the prefetch offloader holds the weights" if self.is_prefetched else ""
        self.staging.reload_refusal = prefetching or self.state.reload_refusal

    def _replace(self, layer: nn.Module, packed: Mapping[str, Tensor | None]) -> None:
        for name in self.staging.staged:
            delattr(layer, name)
        for name, tensor in packed.items():
            layer.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))
        weights = [each for each in layer.parameters(recurse=False) if each.dtype == torch.uint8]
        if self.slabs:
            self.slabs.add_layer(weights)
            self.slabs = None  # vLLM copies reloaded weights to the places of these
        if weights[0].is_cuda:  # with PDL, a kernel reads its weights before the work ahead of it has ended
            torch.cuda.current_stream(weights[0].device).synchronize()


def _sample_scales(samples: dict[str, Tensor] | None, prefix: str, name: str, loaded: Tensor) -> None:
    """Swizzling shows only in whole rows, so this looks at a checkpoint's tensor before the ranks divide it."""
    if samples is None or not name.endswith("weight_scale") or not may_be_swizzled(loaded.shape):
        return
    if prefix in samples or len(samples) < _SAMPLED_LAYERS:
        samples[prefix] = loaded[:_SAMPLED_ROWS].to("cpu", copy=True).view(torch.float8_e4m3fn)


def _reload_layerwise() -> None:
    """vLLM's direct reloading writes a checkpoint's tensors to their old places, which packing has freed.

    vLLM makes the same choice for its own methods that repack, but it knows those by their classes.
    """
    if os.environ.get("VLLM_RELOAD_MODE") == "direct":
        raise ValueError("--quantization fp4tune reloads weights layer by layer: do not set VLLM_RELOAD_MODE=direct")
    envs.VLLM_RELOAD_MODE = "layerwise"


def _placeholders(layer: nn.Module, names: Iterable[str], loader: Callable[..., Any]) -> None:
    """Parameters for tensors that are not needed. Packing leaves them, since those may come after it."""
    for name in names:
        if not hasattr(layer, name):
            dtype = torch.int64 if name.endswith("shape") else torch.float32  # vLLM warns of a narrowing cast
            # The prefetch offloader cannot pin an empty tensor, and a reload must not wait for the one element.
            data = torch.zeros(1, dtype=dtype, device=next(layer.parameters()).device)
            layer.register_parameter(name, nn.Parameter(data, requires_grad=False))
        set_weight_attrs(getattr(layer, name), {"weight_loader": loader, "weight_loader_numel": 0})


def _load_nothing(param: Tensor, loaded_weight: Tensor, *_: Any, **__: Any) -> bool:
    return True


_load_nothing.supports_moe_loading = True  # type: ignore[attr-defined]


@register_weight_loader_v2_supported_method
class Fp4tuneLinearMethod(_Method, LinearMethodBase):
    def __init__(self, scheme: Scheme, layer: Any, prefix: str, quant_config: Any) -> None:
        self._start(scheme, prefix, quant_config)
        k = getattr(layer, "input_size_per_partition", layer.input_size)
        sizes = getattr(layer, "output_partition_sizes", [layer.output_size])
        if reason := scheme.refusal(sizes, Columns(0, k, layer.input_size)):
            raise Declined(reason)
        self.handle: Handle | None = None
        self.parent: Callable[[], Any] = lambda: None
        self._watch(layer)

    def _watch(self, layer: Any) -> None:
        """vLLM does not tell a method of its layer's parent, nor of the bias that is added later. torch's hooks do."""

        def note_parent(parent: nn.Module, _: str, child: nn.Module) -> None:
            if child is layer:
                self.parent = weakref.ref(parent)

        def blank_bias(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if module is layer and name == "bias":
                blank(parameter.data)

        # Only the code of the tested releases is known to do nothing between gate_up_proj and the SiLU.
        may_activate = read_options(self.config.additional_config).swiglu and releases.is_of_tested_series()
        if may_activate and self.prefix.endswith(".gate_up_proj"):
            self.state.hooks.append(nn.modules.module.register_module_module_registration_hook(note_parent))
        if layer.has_bias:
            self.state.hooks.append(nn.modules.module.register_module_parameter_registration_hook(blank_bias))

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        scheme, storage, loader = self.scheme, self.scheme.storage, attributes["weight_loader"]
        self.sizes, self.columns = list(output_partition_sizes), Columns(0, input_size_per_partition, input_size)
        if self.columns.size < input_size:
            self.columns = self.columns._replace(first=layer.tp_rank * input_size_per_partition)
        layer.input_size_per_partition = input_size_per_partition  # vLLM reads it where it expands a weight
        parts, edges = len(self.sizes), list(accumulate(self.sizes))
        for part in scheme.parts:
            data = torch.empty(scheme.shape(part, edges[-1], self.columns), dtype=part.dtype)
            staged = Staged(part == storage.codes, part.row_axis, partial(_part_with_row, edges, part.rows))
            self._stage(layer, part.name, _dense_parameter(part, data, loader), staged, self._dummy(part))
        used = () if all(self.sizes) else ([part for part, size in enumerate(self.sizes) if size],)
        by_part = Staged(place=partial(_part_with_row, range(1, parts + 1), 1), used=used)
        if storage.global_scale:
            data = torch.empty(parts, dtype=torch.float32)
            scale = parameters.PerTensorScaleParameter(data=data, weight_loader=loader)
            self._stage(layer, storage.global_scale, scale, by_part, 1)
        if scheme.act_order:
            g_idx = nn.Parameter(torch.empty(parts, input_size, dtype=torch.int32), requires_grad=False)
            set_weight_attrs(g_idx, {"weight_loader": MethodType(_load_g_idx, layer)})
            self._stage(layer, storage.g_idx, g_idx, by_part, 0)
        _placeholders(layer, storage.unused, _load_nothing)

    def process_weights_after_loading(self, layer: Any) -> None:
        most_tokens, before = bucket(self.config.scheduler_config.max_num_batched_tokens), self.handle
        with self._packing(layer) as tensors:
            if layer.bias is not None and gaps_of(layer.bias.data).any():
                raise ValueError(f"{self.prefix} is incomplete: the checkpoint lacks its bias")
            if self.is_dummy and not before:
                _tell_parts_apart(self.scheme, tensors)
            # LoRA adds to gate and up before the activation.
            silu = _silu_of(self.parent()) if layer.bias is None and self.config.lora_config is None else None
            dense, data, order = pack_dense(
                *(self.scheme, self.prefix, tensors, self.sizes, self.columns),
                most_tokens=most_tokens,
                dtype=self.dtype,
                swiglu=silu is not None,
                before=before.dense if before else None,
                wide=self.wide,
            )
        self.codes = self.scheme.storage.codes.name
        self._replace(layer, {self.codes: data, "column_order": order})
        if not before:
            self.handle = Handle(dense, data.device)
            if dense.swiglu and silu:
                setattr(*silu, nn.Identity())
            # Weights that need other graphs get another key in the compile cache, wherever that key includes this.
            if isinstance(settings := self.config.additional_config, dict):
                text = f"{settings.get(CACHE_KEY)} {self.prefix} {dense}"
                settings[CACHE_KEY] = hashlib.sha256(text.encode()).hexdigest()
            compile_for(dense.launches(data.device), most_tokens, dtype_name(self.dtype))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self.handle is not None, "the model's loader has not let fp4tune pack its weights"
        return self.handle.product(x, getattr(layer, self.codes), layer.column_order, bias)


def _part_with_row(edges: Sequence[int], rows: int, index: int) -> str:
    return f"part {bisect_right(edges, index * rows) + 1} of {len(edges)}"


def _tell_parts_apart(scheme: Scheme, tensors: Mapping[str, Tensor]) -> None:
    """Give each part of a dummy layer a global scale and an order of its own, as real weights may."""
    if (scales := tensors.get(scheme.storage.global_scale)) is not None:
        scales += torch.arange(len(scales), device=scales.device) / 64
    for part, g_idx in enumerate(tensors.get(scheme.storage.g_idx, ())):
        order = torch.randperm(len(g_idx), generator=torch.Generator().manual_seed(part), device="cpu")
        g_idx.copy_(order // (len(g_idx) if scheme.group_size == -1 else scheme.group_size))


def _silu_of(mlp: Any) -> tuple[nn.Module, str] | None:
    """Where a module keeps the SiLU that is known to be all that it applies to the result of its gate_up_proj."""
    activation: Any = getattr(mlp, "act_fn", None)
    if type(activation).__name__ == "ActAndMulQuant":  # vLLM has found the pattern in the code of transformers' model
        return (activation, "act") if type(activation.act) is SiluAndMul else None
    is_known = type(activation) is SiluAndMul and type(mlp).forward.__qualname__ in _PLAIN_MLPS
    return (mlp, "act_fn") if is_known else None


def _dense_parameter(part: StoredTensor, data: Tensor, loader: Callable[..., None]) -> Any:
    """vLLM's loaders divide a parameter along k if its class has an `input_dim`."""
    common = {"data": data, "weight_loader": loader, "output_dim": part.row_axis}
    packing = {"packed_dim": part.row_axis, "packed_factor": part.rows}
    if part.columns:
        return parameters.PackedvLLMParameter(input_dim=part.column_axis, **common, **packing)
    return parameters.PackedColumnParameter(**common, **packing)


def _load_g_idx(layer: Any, param: Tensor, loaded_weight: Tensor, shard_id: Any = None) -> None:
    """Each part of a fused layer has a g_idx of its own, and every rank needs the whole of it."""
    shards = shard_id if isinstance(shard_id, tuple) else (shard_id,)
    for part in range(len(param)) if shard_id is None else map(layer.shard_ids.index, shards):
        param.data[part].copy_(loaded_weight)


class Fp4tuneMoEMethod(_Method, FusedMoEMethodBase):
    """vLLM routes, adds the shared experts and sums over the ranks. Its loader reads meaning into this class's name."""

    def __init__(self, scheme: Scheme, layer: Any, prefix: str, quant_config: Any) -> None:
        super().__init__(layer.moe_config)
        self._start(scheme, prefix, quant_config)
        moe, is_gpt_oss = self.moe, scheme.method == "mxfp4"
        activation = _ACTIVATIONS.get(moe.activation.value, "")
        if activation == "silu" and moe.is_act_and_mul and layer.swiglu_limit:
            activation = "clamped_silu"
        limit = float(layer.swiglu_limit or LIMITS.get(activation, 0))
        size = moe.intermediate_size_per_partition
        if is_gpt_oss:  # its loader gives each rank whole blocks, and the last one fewer
            size = round_up(ceil_div(moe.intermediate_size, moe.tp_size), 32)
            self.weight_dtype = "mxfp4"  # which that loader reads
        width = Columns(moe.tp_rank * size, size, moe.tp_size * size)
        self.arrangement = Arrangement(
            moe.hidden_dim, width, moe.experts_per_token, activation, limit, moe.is_act_and_mul, is_gpt_oss
        )
        is_unusual = layer.swiglu_alpha not in (None, 1) or layer.swiglu_beta or (limit and activation not in LIMITS)
        is_own_kind = type(layer).__name__ not in _PLAIN_EXPERTS and not is_gpt_oss
        refusals = {
            f"experts with this form of {moe.activation.value}": not activation or is_unusual or moe.qat_activation_key,
            "experts that the model loads in a way of its own": is_own_kind or moe.tp_shard_with_padding,
            "experts that are padded or shared": moe.intermediate_pad
            or layer.expert_map_manager.num_fused_shared_experts,
            "experts whose input is weighted": layer.apply_router_weight_on_input,
            "experts with act-order": scheme.act_order,
            "experts with LoRA": moe.is_lora_enabled,
            "experts that move between ranks (EPLB)": moe.moe_parallel_config.enable_eplb,
            "experts behind an all-to-all backend": moe.moe_parallel_config.use_all2all_kernels,
            "this number of experts": not 0 < moe.num_local_experts <= MOST_EXPERTS or moe.experts_per_token > MOST_TOP,
        }
        reason = next((text for text, applies in refusals.items() if applies), None)
        reason = (
            reason or scheme.refusal([size], Columns.all(moe.hidden_dim)) or scheme.refusal([moe.hidden_dim], width)
        )
        if reason:
            raise Declined(reason)
        # With data parallelism, the experts get the tokens of all ranks.
        self.most_tokens = bucket(self.config.scheduler_config.max_num_batched_tokens * moe.dp_size * moe.pcp_size)
        self.description: Description | None = None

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
                more = {"is_transposed": bool(part.row_axis), "quant_method": "group" if part.columns else "channel"}
                staged = Staged(part == scheme.storage.codes, used=used)
                stage(f"{stack}_{part.name}", data, staged, self._dummy(part), **more)
            if name := scheme.storage.global_scale:
                data = torch.empty((num_experts, halves) if stack == "w13" else (num_experts,), dtype=torch.float32)
                stage(f"{stack}_{name}", data, Staged(), 1, quant_method="tensor")
            if self.moe.has_bias:
                stage(f"{stack}_bias", torch.empty(num_experts, n, dtype=params_dtype), Staged(used=rows))
            _placeholders(layer, (f"{stack}_{name}" for name in scheme.storage.unused), _load_nothing)

    def process_weights_after_loading(self, layer: Any) -> None:
        with self._packing(layer) as tensors:
            self.description, packed = pack_experts(
                *(self.scheme, self.prefix, tensors, self.arrangement),
                dtype=self.dtype,
                before=self.description,
                wide=self.wide,
            )
        device, self.text = packed["w2"].device, str(self.description)
        if layer.expert_map is not None:
            packed["local_ids"] = local_ids(layer.expert_map).to(device)
        codes = self.scheme.storage.codes.name
        self.names = {role: f"{role}_{codes}" if role in ("w13", "w2") else role for role in packed}
        self._replace(layer, {self.names[role]: tensor for role, tensor in packed.items()})
        # A reload packs the layer once this rank's experts are in, and vLLM then still looks these up for the others'.
        _placeholders(layer, self.staging.staged, layer.weight_loader)
        options = (self.arrangement.top, self.arrangement.activation, self.arrangement.gated)
        self.launch = LayerLaunch("moe", {"": self.description.up}, device, *options)
        compile_for([self.launch], self.most_tokens, dtype_name(self.dtype))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        packed = {role: layer._parameters[name] for role, name in self.names.items()}
        return experts_product(x, topk_ids, topk_weights, packed, self.text, self.arrangement.limit, self.most_tokens)
