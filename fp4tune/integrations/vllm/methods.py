"""What our quantization methods for vLLM's dense layers and for its experts share.

A layer begins with the parameters of its checkpoint, which vLLM's own loaders fill and divide among the ranks. After
loading, packed parameters replace them. Nothing else lives on the device, so vLLM can reload, offload and unmap it all.
The packed bytes take the name of the checkpoint's codes, because vLLM offloads only the names that it saw at first.
"""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.utils import set_weight_attrs
from vllm.platforms import current_platform

from fp4tune.checkpoints.storage import StoredTensor
from fp4tune.checkpoints.swizzled import may_be_swizzled, require_plain_scales
from fp4tune.checks import dtype_name
from fp4tune.families.packed import bucket
from fp4tune.formats import get_format
from fp4tune.formats.nvfp4 import Nvfp4
from fp4tune.integrations.vllm.options import read_options
from fp4tune.layers.scheme import Scheme
from fp4tune.layers.shard import Columns
from fp4tune.layers.slabs import Slabs
from fp4tune.layers.staging import Staged, Staging
from fp4tune.layers.workload import LayerLaunch, compile_for
from fp4tune.runtime.devices import local_target

logger = init_logger("vllm.fp4tune")  # vLLM shows only what is logged under its name
_SAMPLED_LAYERS, _SAMPLED_ROWS = 15, 512


class Declined(Exception):
    """A layer stays with vLLM's own method. The text says why."""


@dataclass
class ModelState:
    """What the layers of one model share."""

    slabs: Slabs = field(default_factory=Slabs)
    hooks: list[Any] = field(default_factory=list)  # each with its handle, until loading begins
    reload_refusal: str = ""
    scales: dict[str, Tensor] | None = None  # some of a few layers', by their names, if they may be swizzled
    layers: dict[str, nn.Module] = field(default_factory=dict)  # ours and vLLM's, until they have been logged
    parents: list[nn.Module] = field(default_factory=list)  # with fp4tune_whole_step, until the model has been loaded

    def watch(self, register: Callable[..., Any], hook: Callable[..., Any]) -> None:
        """Add one of torch's global hooks. torch holds it weakly, so a model that vLLM fails to build is freed."""
        weak = weakref.ref(hook)
        self.hooks.append((hook, register(lambda *arguments: (alive := weak()) and alive(*arguments))))

    def __deepcopy__(self, _: Any) -> "ModelState":
        """vLLM copies GPTQ's config for each layer."""
        return self


class PackedMethod:
    """Stages a layer's tensors while vLLM loads them, and then puts packed ones in their place."""

    def _start(self, scheme: Scheme, prefix: str, quant_config: Any) -> None:
        if not current_platform.is_cuda() and not current_platform.is_cpu():
            raise ValueError(f"--quantization fp4tune needs an NVIDIA GPU, not {current_platform.device_name}")
        if scheme.settings:
            scheme.require_readable(prefix)
        if envs.VLLM_BATCH_INVARIANT:  # the order of the sums depends on the token count
            raise Declined("layers that must be batch-invariant")
        self.scheme, self.prefix, self.config = scheme, prefix, get_current_vllm_config()
        self.state: ModelState = quant_config.state
        self.begin_loading: Callable[[], None] = quant_config.begin_loading
        samples = self.state.scales if scheme.method == "modelopt" else None
        self.staging = Staging(prefix, partial(_sample_scales, samples, prefix))
        # Real weights may follow dummy ones, so those get the kernels that serve any checkpoint of their config.
        self.is_dummy = self.config.load_config.load_format == "dummy"
        self.dtype = self.config.model_config.dtype
        self.most_tokens = bucket(self.config.scheduler_config.max_num_batched_tokens)
        lacks_fp8 = current_platform.is_cuda() and not local_target(torch.cuda.current_device()).has("wgmma")
        self.asked = "exact" if lacks_fp8 else read_options(self.config.additional_config).compute
        may_widen = self.dtype == torch.float16 and get_format(scheme.format).has_wide_scales
        self.wide = self.is_dummy and may_widen and self.asked != "fp8"
        # Offloading a weight would not free its part of a slab.
        offload = self.config.offload_config
        self.is_prefetched = bool(offload.prefetch.offload_group_size)
        self.slabs = None if offload.uva.cpu_offload_gb or self.is_prefetched else self.state.slabs

    def _compute(self, columns: Columns) -> str:
        """What the layer allows, if its weights turn out to fit."""
        may_not_fit = self.is_dummy and not self.scheme.always_fits_fp8(columns)
        return self.asked or ("exact" if may_not_fit else self.scheme.compute)

    def _stage(self, layer: nn.Module, name: str, parameter: Any, staged: Staged, dummy: float | None = None) -> None:
        """`dummy` is for `--load-format dummy`, whose own random values the readers would refuse."""
        if dummy is not None:
            parameter.dummy_weight_value = dummy
        if not self.staging.staged:
            self._reload_layerwise()
            if self.slabs:
                self.slabs.expect_layer()
        self.staging.add(layer, name, parameter, staged)

    def _reload_layerwise(self) -> None:
        """vLLM's direct reloading writes a checkpoint's tensors to their old places, which packing has freed.

        vLLM makes the same choice for its own methods that repack, but it knows those by their classes.
        """
        if os.environ.get("VLLM_RELOAD_MODE") == "direct":
            self.begin_loading()
            raise ValueError("fp4tune reloads weights layer by layer: do not set VLLM_RELOAD_MODE=direct")
        envs.VLLM_RELOAD_MODE = "layerwise"

    def _dummy(self, part: StoredTensor) -> float | None:
        if part.dtype in (torch.int32, torch.int8):
            return 0x77777777 if part.name == "qzeros" and self.scheme.symmetric else 0
        if not part.dtype.is_floating_point:
            return None
        if part.dtype == torch.float8_e4m3fn and self.asked == "fp8":
            return Nvfp4.least_fp8_scale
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

    def _compile(self, launches: list[LayerLaunch]) -> None:
        self.launches = launches
        compile_for(launches, self.most_tokens, dtype_name(self.dtype))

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


def add_placeholders(layer: nn.Module, names: Iterable[str], loader: Callable[..., Any]) -> None:
    """Parameters for tensors that are not needed. Packing leaves them, since those may come after it."""
    for name in names:
        if not hasattr(layer, name):
            dtype = torch.int64 if name.endswith("shape") else torch.float32  # vLLM warns of a narrowing cast
            # The prefetch offloader cannot pin an empty tensor, and a reload must not wait for the one element.
            data = torch.zeros(1, dtype=dtype, device=next(layer.parameters()).device)
            layer.register_parameter(name, nn.Parameter(data, requires_grad=False))
        set_weight_attrs(getattr(layer, name), {"weight_loader": loader, "weight_loader_numel": 0})


def load_nothing(param: Tensor, loaded_weight: Tensor, *_: Any, **__: Any) -> bool:
    return True


load_nothing.supports_moe_loading = True  # type: ignore[attr-defined]
