"""What our configs for vLLM share: giving each layer to fp4tune or leaving it, and telling the user which."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import vllm
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.compilation import backends
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import WeightsMapper

from fp4tune.checks import dtype_name
from fp4tune.integrations.vllm import releases
from fp4tune.integrations.vllm.audit import audit
from fp4tune.integrations.vllm.drafter import pass_flag_to_drafter
from fp4tune.integrations.vllm.linear import Fp4tuneLinearMethod
from fp4tune.integrations.vllm.methods import Declined, ModelState, logger
from fp4tune.integrations.vllm.moe import Fp4tuneMoEMethod
from fp4tune.integrations.vllm.options import read_options
from fp4tune.integrations.vllm.rounding import (
    Fp4tuneRoundedHeadMethod,
    Fp4tuneRoundedLinearMethod,
    Fp4tuneRoundedMoEMethod,
    RoundingMethod,
)
from fp4tune.integrations.vllm.summary import DENSE, EXPERTS, NOT_4_BIT, log_summary
from fp4tune.layers.rounding import ADAPTER, KEPT, TOWER, Rounding, within
from fp4tune.layers.scheme import Scheme

_FOR_FLOATS = (UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod, type(None))
_NEVER_ROUNDED = (KEPT, ADAPTER, TOWER, re.compile("score|classifier"))  # the last are the heads of pooling models


class TakesLayers:
    """Comes before vLLM's config among a class's bases."""

    settings: dict[str, Any]  # the checkpoint's, to be audited
    tally: dict[str, str]  # for each layer, DENSE or EXPERTS, or else why it stays with vLLM
    state: ModelState
    tested: set[tuple[Scheme, bool]]  # by the self-test, and whether as dense layers
    packed_modules_mapping: dict[str, list[str]]
    rounds_to = ""  # the format for 16-bit layers, unless the user names one

    def start(self, settings: dict[str, Any]) -> None:
        """In the place of a constructor, since vLLM's `from_config` makes the object."""
        self.settings, self.tally, self.state, self.tested = settings, {}, ModelState(), set()

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        """None for a layer that is not 4-bit. It raises Declined for one that is, but in a way that is not taken."""
        raise NotImplementedError

    def leave_to_vllm(self, layer: Any, prefix: str, scheme: Scheme | None) -> Any:
        if scheme and scheme.act_order:
            raise ValueError(f"{prefix} has act-order groups, which vLLM does not take, and {self.tally[prefix]}")
        try:
            return super().get_quant_method(layer, prefix)  # type: ignore[misc]
        except (ValueError, NotImplementedError) as error:
            raise ValueError(f"vLLM cannot serve {prefix} ({self.tally.get(prefix, NOT_4_BIT)}): {error}") from error

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        try:
            return self._method_for(layer, prefix)
        except Exception:
            self.begin_loading()  # which removes torch's hooks
            raise

    def _method_for(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return self.leave_to_vllm(layer, prefix, None)
        if not self.tally:
            audit(self.settings, self.state, get_current_vllm_config())
            pass_flag_to_drafter(get_current_vllm_config())
        if not self.state.layers:
            self.state.watch(register_module_module_registration_hook, self._note_layer)
        self._list(layer, prefix)
        scheme, is_dense = None, not isinstance(layer, RoutedExperts)
        kind = Fp4tuneLinearMethod if is_dense else Fp4tuneMoEMethod
        try:
            if (scheme := self.scheme_of(layer, prefix)) is None:
                self.tally[prefix] = NOT_4_BIT
                return self._unless_rounded(self.leave_to_vllm(layer, prefix, None), layer, prefix)
            method = kind(scheme, layer, prefix, self)
        except Declined as reason:
            self.tally[prefix] = str(reason) if scheme is None else f"fp4tune does not take {reason}"
            return self.leave_to_vllm(layer, prefix, scheme)
        self.tally[prefix] = DENSE if is_dense else EXPERTS
        if not releases.is_tested() and (scheme, is_dense) not in self.tested:
            self._self_test(kind, scheme, is_dense)
        return method

    def _unless_rounded(self, vllms_method: Any, layer: nn.Module, prefix: str) -> Any:
        asked = read_options(get_current_vllm_config().additional_config).quantize
        format = self.rounds_to if asked is None else asked
        is_kept = isinstance(layer, ParallelLMHead) or any(within(prefix, each) for each in _NEVER_ROUNDED)
        if not format or is_kept or not isinstance(vllms_method, _FOR_FLOATS):
            return vllms_method
        kind = Fp4tuneRoundedMoEMethod if isinstance(layer, RoutedExperts) else Fp4tuneRoundedLinearMethod
        return self._rounding(kind, format, layer, prefix) or vllms_method

    def _rounding(self, kind: Any, format: str, layer: Any, prefix: str) -> Any:
        """None for a layer that stays in floats."""
        try:
            if layer.params_dtype not in self.get_supported_act_dtypes():
                raise Declined(f"layers in {dtype_name(layer.params_dtype)}")
            method = kind(Rounding.to(format, layer.params_dtype), layer, prefix, self)
        except Declined as reason:
            self.tally[prefix] = f"fp4tune does not round {reason}"
            return None
        self.tally[prefix] = EXPERTS if isinstance(layer, RoutedExperts) else DENSE
        return method

    def _self_test(self, kind: Any, scheme: Scheme, is_dense: bool) -> None:
        with releases.importing():
            from fp4tune.integrations.vllm.self_test import self_test
        tiny: Any = copy.copy(self)
        tiny.state, tiny.begin_loading, tiny.online_quantization_config = ModelState(), lambda: None, None
        tiny.get_quant_method = lambda layer, prefix: kind(scheme, layer, prefix, tiny)
        if refusal := self_test(tiny, scheme, is_dense):
            self.state.reload_refusal = refusal
            logger.warning("fp4tune will refuse to reload weights %s.", refusal)
        self.tested.add((scheme, is_dense))
        layers = "dense layers" if is_dense else "experts"
        logger.info("fp4tune's self-test of %s has passed on vLLM %s.", layers, vllm.__version__)

    def _note_layer(self, parent: nn.Module, name: str, layer: Any) -> None:
        """torch calls this as a module joins its parent, so it also sees the layers that are given no config."""
        if isinstance(method := getattr(layer, "quant_method", None), RoundingMethod):
            method.finish(layer)
        config = get_current_vllm_config_or_none()
        if config is None or getattr(config.quant_config, "state", None) is not self.state:
            return
        if read_options(config.additional_config).whole_step:
            self.state.parents.append(parent)
        is_float_head = isinstance(layer, ParallelLMHead) and isinstance(layer.quant_method, _FOR_FLOATS)
        format = _format_of_head(config) if is_float_head else None
        if format and (method := self._rounding(Fp4tuneRoundedHeadMethod, format, layer, layer.prefix)):
            method.take_over(layer)
        if isinstance(layer, LinearBase) or (isinstance(layer, VocabParallelEmbedding) and "head" in name):
            self._list(layer, layer.prefix or name)

    def _list(self, layer: nn.Module, prefix: str) -> None:
        """vLLM calls a module's own hook once every quantization method has done its work."""
        self.state.layers[prefix] = layer
        if not hasattr(layer, "process_weights_after_loading"):
            layer.process_weights_after_loading = self._report  # type: ignore[assignment]

    def _report(self) -> None:
        self.begin_loading()
        if self.state.layers:
            log_summary(self.state.layers, self.tally)
            _warn_of_no_head(self.state.layers.values())
            self.state.layers.clear()
        if self.state.parents:
            model, self.state.parents = nn.ModuleList(dict.fromkeys(self.state.parents)), []
            _take_step(model)

    def begin_loading(self) -> None:
        """All layers have been made."""
        while self.state.hooks:
            self.state.hooks.pop()[1].remove()

    def get_checkpoint_weight_mapper(self) -> Any:
        self.begin_loading()
        return WeightsMapper(weights_transforms=[_refusing_what_is_dropped]) | super().get_checkpoint_weight_mapper()  # type: ignore[misc]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]


def _format_of_head(config: Any) -> str | None:
    """A drafter's head may have no weights of its own, and a pooling model has no use for one."""
    is_main = backends.model_tag == "backbone" and config.model_config.runner_type == "generate"
    return read_options(config.additional_config).quantize_lm_head if is_main else None


def _warn_of_no_head(layers: Iterable[nn.Module]) -> None:
    config = get_current_vllm_config_or_none()
    is_asked = config and _format_of_head(config) and get_pp_group().is_last_rank
    if is_asked and not any(isinstance(each, ParallelLMHead) for each in layers):
        logger.warning("fp4tune_quantize_lm_head has no effect: this model takes its logits from its embeddings.")


def _take_step(model: nn.Module) -> None:
    if not releases.knows_step():
        logger.info("Routing, norms and RoPE stay with vLLM %s, whose code fp4tune does not know.", vllm.__version__)
        return
    from fp4tune.integrations.vllm.step.taking import take_step  # importing it registers a norm with vLLM

    take_step(model, get_current_vllm_config())


def _refusing_what_is_dropped(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """vLLM is about to drop every g_idx, and some of its models pass over tensors that they do not know."""
    for name, tensor in weights:
        if name.endswith(".weight_chan_scale"):
            raise ValueError(f"{name} is a second scale for each row, which neither vLLM nor fp4tune reads")
        if name.endswith(".g_idx") and not tensor.is_meta and bool((tensor[1:] < tensor[:-1]).any()):
            raise ValueError(f"{name} reorders the columns: set desc_act, and not static_groups, in the model's config")
        yield name, tensor
