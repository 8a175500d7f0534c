"""The quantization method for vLLM's dense layers."""

import hashlib
import weakref
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from vllm.model_executor import parameter as parameters
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.utils import set_weight_attrs

from fp4tune.checkpoints.storage import StoredTensor
from fp4tune.integrations.vllm import releases
from fp4tune.integrations.vllm.loaders import load_head
from fp4tune.integrations.vllm.methods import Declined, PackedMethod, add_placeholders, load_nothing
from fp4tune.integrations.vllm.options import CACHE_KEY, read_options
from fp4tune.layers.dense import Handle, pack_dense
from fp4tune.layers.scheme import Scheme
from fp4tune.layers.shard import Columns
from fp4tune.layers.staging import Staged, blank, gaps_of

# vLLM's own models that compute down_proj(act_fn(gate_up_proj(x))), and use those modules in no other way.
_PLAIN_MLPS = ("LlamaMLP.forward", "MistralMLP.forward", "Qwen3MLP.forward", "Qwen3MoeMLP.forward")


@register_weight_loader_v2_supported_method
class Fp4tuneLinearMethod(PackedMethod, LinearMethodBase):
    def __init__(self, scheme: Scheme, layer: Any, prefix: str, quant_config: Any) -> None:
        self._start(scheme, prefix, quant_config)
        _require_reordered_alike(scheme, prefix, self.config.model_config)
        if getattr(layer, "params_dtype", None) == torch.float32:
            raise Declined("layers that compute in float32")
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
            self.state.watch(register_module_module_registration_hook, note_parent)
        if layer.has_bias:
            self.state.watch(register_module_parameter_registration_hook, blank_bias)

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
        loader = MethodType(load_head, layer) if isinstance(layer, ParallelLMHead) else loader
        self.sizes, self.columns = list(output_partition_sizes), Columns(0, input_size_per_partition, input_size)
        if self.columns.size < input_size:
            self.columns = self.columns._replace(first=layer.tp_rank * input_size_per_partition)
        self.compute = self._compute(self.columns)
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
        add_placeholders(layer, scheme.unused, load_nothing)

    def process_weights_after_loading(self, layer: Any) -> None:
        before = self.handle
        with self._packing(layer) as tensors:
            if layer.bias is not None and gaps_of(layer.bias.data).any():
                raise ValueError(f"{self.prefix} is incomplete: the checkpoint lacks its bias")
            if self.is_dummy and not before:
                _tell_parts_apart(self.scheme, tensors)
            # LoRA adds to gate and up before the activation.
            silu = _silu_of(self.parent()) if layer.bias is None and self.config.lora_config is None else None
            dense, data, order = pack_dense(
                *(self.scheme, self.prefix, tensors, self.sizes, self.columns),
                most_tokens=self.most_tokens,
                dtype=self.dtype,
                swiglu=silu is not None,
                before=before.dense if before else None,
                wide=self.wide,
                compute=self.compute,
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
            self._compile(dense.launches(data.device))

    def runs_of(self, layer: Any) -> list[Tensor]:
        """The packed bytes of each of its launches' weights."""
        assert self.handle is not None
        return [getattr(layer, self.codes)[step.data] for step in self.handle.dense.steps]

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        self.begin_loading()
        raise ValueError(f"the config says that {self.prefix} is 4-bit, and also that it is tied to the embeddings")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self.handle is not None, "the model's loader has not let fp4tune pack its weights"
        return self.handle.product(x, getattr(layer, self.codes), layer.column_order, bias)


def _require_reordered_alike(scheme: Scheme, prefix: str, model: Any) -> None:
    """vLLM reorders the rows of Llama 4's q and k as it loads them, but knows only some tensors, by their names."""
    is_reordered = model.hf_text_config.model_type == "llama4_text" and not model.using_transformers_backend()
    if is_reordered and prefix.endswith("qkv_proj") and "vision" not in prefix:
        known = ("weight", "weight_packed", "weight_scale")
        if odd := next((part.name for part in scheme.parts if part.row_axis or part.name not in known), None):
            raise ValueError(f"vLLM would load the {odd} of {prefix} in a wrong order: save it with fp4tune.load_model")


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
