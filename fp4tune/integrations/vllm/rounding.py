"""The quantization methods for layers that are 16-bit in the checkpoint, and are rounded as they load.

Their floats begin on the meta device. vLLM holds a layer's tensors back until it has them all, and only then allocates
the floats, fills them and has them packed. So the GPU holds one layer's floats at a time.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from fp4tune.integrations.vllm.linear import Fp4tuneLinearMethod
from fp4tune.integrations.vllm.methods import Declined, PackedMethod, load_nothing
from fp4tune.integrations.vllm.moe import Fp4tuneMoEMethod
from fp4tune.layers.rounding import Rounding
from fp4tune.layers.shard import Columns
from fp4tune.layers.staging import Staged

_PACKED = "_already_called_process_weights_after_loading"  # a mark that vLLM deletes for a reload
_SLAB_BYTES = 1 << 27  # moving weights into a slab must not be the peak of loading


class RoundingMethod(PackedMethod):
    """Comes before the method for 4-bit checkpoints, and hands it the rounded tensors as if they had been loaded."""

    uses_meta_device = True
    scheme: Rounding

    def _start(self, *arguments: Any) -> None:
        super()._start(*arguments)
        if self.is_prefetched:
            raise ValueError(
                f"--offload-group-size cannot offload {self.prefix}, which is rounded as it loads: "
                "round the model with fp4tune.quantize_model, save it, and serve that"
            )
        self.staging.begins_as_zeros = not self.is_dummy
        self.is_dummy = False  # real weights that follow are rounded in the same way, and need no other kernels
        self.state.slabs.size = _SLAB_BYTES
        self.wholes: dict[tuple[int, int], list[Tensor]] = defaultdict(list)  # by the parameter's id and the expert

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        with torch.device("meta"):
            super().create_weights(layer, *sizes, **attributes)  # type: ignore[misc]
        initialize_online_processing(layer)

    def finish(self, layer: Any) -> None:
        """A layer gets more after `create_weights`: a bias, which is awaited too, and whatever its class adds."""
        if not hasattr(layer, _PACKED):
            initialize_online_processing(layer)
        if hasattr(layer, "_use_min_latency_gemm"):  # DeepSeek's kernel for floats, chosen by the weight's type
            layer._use_min_latency_gemm = False

    def _stage(self, layer: nn.Module, name: str, parameter: Any, staged: Staged, dummy: float | None = None) -> None:
        if staged.is_codes:
            parameter.weight_loader = MethodType(self._keeping_wholes(parameter.weight_loader.__func__), layer)
        if staged.is_codes or name.endswith("bias"):  # the checkpoint has no scales
            super()._stage(layer, name, parameter, staged._replace(is_codes=False))

    def _keeping_wholes(self, loader: Callable[..., Any]) -> Callable[..., Any]:
        """A loader gets the checkpoint's whole tensor, so ranks can agree on their scales without an exchange."""
        signature = inspect.signature(loader)

        @wraps(loader)
        def load(layer: Any, param: Tensor, loaded_weight: Tensor, *arguments: Any, **options: Any) -> Any:
            if not param.is_meta and getattr(layer, "moe_config", layer).tp_size > 1:
                given = signature.bind(layer, param, loaded_weight, *arguments, **options).arguments
                matrices = loaded_weight if loaded_weight.dim() == 3 else [loaded_weight]
                for expert, matrix in enumerate(matrices, given.get("expert_id", 0)):
                    self.wholes[id(param), expert].append(matrix)
            return loader(layer, param, loaded_weight, *arguments, **options)

        return load

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this again after the last layer."""
        if not hasattr(layer, _PACKED):
            super().process_weights_after_loading(layer)  # type: ignore[misc]
            setattr(layer, _PACKED, True)

    @contextmanager
    def _packing(self, layer: nn.Module) -> Iterator[dict[str, Tensor]]:
        with super()._packing(layer) as tensors:
            try:
                tensors |= self._rounded(layer)
            except ValueError as error:
                raise ValueError(f"cannot round {self.prefix}: {error}") from None
            finally:
                self.wholes.clear()
            for name in self.staging.staged:  # vLLM still holds the parameters, but packing has no use for the floats
                getattr(layer, name).data = tensors[name].new_empty(0)
            yield tensors

    def _rounded(self, layer: Any) -> dict[str, Tensor]:
        raise NotImplementedError


@register_weight_loader_v2_supported_method
class Fp4tuneRoundedLinearMethod(RoundingMethod, Fp4tuneLinearMethod):
    def _rounded(self, layer: Any) -> dict[str, Tensor]:
        """The parts share a global scale, and so are one launch."""
        tensors = self.scheme.round(layer.weight.data, self.wholes[id(layer.weight), 0], self.columns)
        return {name: each if each.dim() else each.expand(len(self.sizes)) for name, each in tensors.items()}


class Fp4tuneRoundedMoEMethod(RoundingMethod, Fp4tuneMoEMethod):
    def __init__(self, scheme: Rounding, layer: Any, prefix: str, quant_config: Any) -> None:
        if type(layer).__name__ == "GptOssRoutedExperts":  # its floats are written past their loaders
            raise Declined("gpt-oss's experts in 16 bits")
        super().__init__(scheme, layer, prefix, quant_config)

    def _rounded(self, layer: Any) -> dict[str, Tensor]:
        stacks: dict[str, Tensor] = {}
        for stack, columns in (("w13", Columns.all(self.arrangement.hidden)), ("w2", self.arrangement.width)):
            floats = getattr(layer, f"{stack}_weight")
            for expert, matrix in enumerate(floats.data):
                for name, tensor in self.scheme.round(matrix, self.wholes[id(floats), expert], columns).items():
                    if not expert:
                        stacks[f"{stack}_{name}"] = tensor.new_empty(len(floats), *tensor.shape)
                    stacks[f"{stack}_{name}"][expert] = tensor
        if "w13_global_scale" in stacks:  # an expert's gate and up share theirs
            stacks["w13_global_scale"] = stacks["w13_global_scale"][:, None].expand(-1, len(self.arrangement.roles))
        return stacks


class Fp4tuneRoundedHeadMethod(Fp4tuneRoundedLinearMethod):
    """It takes over a head that is already made, because many models give theirs no quantization config."""

    def take_over(self, head: Any) -> None:
        def stay_apart(module: nn.Module, name: str, parameter: Any) -> Any:
            """Models tie a head by giving it the embedding's parameter."""
            owner = getattr(getattr(parameter, "weight_loader", None), "__self__", head)
            if module is head and owner is not head and isinstance(owner, VocabParallelEmbedding):
                parameter.weight_loader = MethodType(_also_loading(head, parameter.weight_loader.__func__), owner)
                return head.weight
            return None

        floats, head.quant_method = head.weight, self
        del head.weight
        vars(head).pop("process_weights_after_loading", None)  # which prepares floats for the CPU
        sizes = (head.input_size, head.output_partition_sizes, head.input_size, head.output_size, floats.dtype)
        self.create_weights(head, *sizes, weight_loader=head.weight_loader)
        stay_apart(head, "weight", floats)
        self.state.watch(register_module_parameter_registration_hook, stay_apart)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        layer.weight = embed_tokens.weight  # which `stay_apart` sees
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        layer.weight.weight_loader = load_nothing  # a tied head may be in the checkpoint as well


def _also_loading(head: Any, loader: Callable[..., None]) -> Callable[..., None]:
    """The embedding's loader, changed so that a tied head gets a copy of its own, in a reload too."""

    @wraps(loader)
    def load(embedding: nn.Module, param: Tensor, loaded_weight: Tensor) -> None:
        loader(embedding, param, loaded_weight)
        if not param.is_meta:
            head.weight.weight_loader(head.weight, loaded_weight)

    return load
