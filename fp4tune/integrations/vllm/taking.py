"""What our configs for vLLM share: giving each layer to fp4tune or leaving it, and telling the user which."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import vllm
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from fp4tune.integrations.vllm import releases
from fp4tune.integrations.vllm.audit import audit
from fp4tune.integrations.vllm.drafter import pass_flag_to_drafter
from fp4tune.integrations.vllm.linear import Fp4tuneLinearMethod
from fp4tune.integrations.vllm.methods import Declined, ModelState
from fp4tune.integrations.vllm.moe import Fp4tuneMoEMethod
from fp4tune.layers.scheme import Scheme

_logger = init_logger("vllm.fp4tune")  # vLLM shows only what is logged under its name
_DENSE, _EXPERTS, _NOT_4_BIT = "dense", "experts", "not 4-bit"


class TakesLayers:
    """Comes before vLLM's config among a class's bases."""

    settings: dict[str, Any]  # the checkpoint's, to be audited
    tally: dict[str, str]  # for each layer, _DENSE or _EXPERTS, or else why it stays with vLLM
    reported: int
    state: ModelState
    tested: set[tuple[Scheme, bool]]  # by the self-test, and whether as dense layers
    packed_modules_mapping: dict[str, list[str]]

    def start(self, settings: dict[str, Any]) -> None:
        """In the place of a constructor, since vLLM's `from_config` makes the object."""
        self.settings, self.tally, self.reported, self.state, self.tested = settings, {}, 0, ModelState(), set()

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        """None for a layer that is not 4-bit. It raises Declined for one that is, but in a way that is not taken."""
        raise NotImplementedError

    def leave_to_vllm(self, layer: Any, prefix: str, scheme: Scheme | None) -> Any:
        if scheme and scheme.act_order:
            raise ValueError(f"{prefix} has act-order groups, which vLLM does not take, and {self.tally[prefix]}")
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return self.leave_to_vllm(layer, prefix, None)
        if not self.tally:
            audit(self.settings, self.state, get_current_vllm_config())
            pass_flag_to_drafter(get_current_vllm_config())
        scheme, is_dense = None, not isinstance(layer, RoutedExperts)
        try:
            if (scheme := self.scheme_of(layer, prefix)) is None:
                raise Declined(_NOT_4_BIT)
            kind = Fp4tuneLinearMethod if is_dense else Fp4tuneMoEMethod
            method = kind(scheme, layer, prefix, self)
        except Declined as reason:
            self.tally[prefix] = str(reason) if scheme is None else f"fp4tune does not take {reason}"
            return self.leave_to_vllm(layer, prefix, scheme)
        self.tally[prefix] = _DENSE if is_dense else _EXPERTS
        if not releases.is_tested() and (scheme, is_dense) not in self.tested:
            self._self_test(scheme, is_dense)
        return method

    def _self_test(self, scheme: Scheme, is_dense: bool) -> None:
        try:
            from fp4tune.integrations.vllm.self_test import self_test
        except ImportError as error:
            raise releases.refusal(str(error)) from error
        kind = Fp4tuneLinearMethod if is_dense else Fp4tuneMoEMethod
        tiny: Any = copy.copy(self)
        tiny.state, tiny.begin_loading, tiny.online_quantization_config = ModelState(), lambda: None, None
        tiny.get_quant_method = lambda layer, prefix: kind(scheme, layer, prefix, tiny)
        if refusal := self_test(tiny, scheme, is_dense):
            self.state.reload_refusal = refusal
            _logger.warning("fp4tune will refuse to reload weights %s.", refusal)
        self.tested.add((scheme, is_dense))
        layers = "dense layers" if is_dense else "experts"
        _logger.info("fp4tune's self-test of %s has passed on vLLM %s.", layers, vllm.__version__)

    def begin_loading(self) -> None:
        """Log how many layers went each way, now that all have been made."""
        while self.state.hooks:
            self.state.hooks.pop().remove()
        if self.reported == len(self.tally):
            return
        self.reported, counts = len(self.tally), Counter(self.tally.values())
        dense, experts = counts.pop(_DENSE, 0), counts.pop(_EXPERTS, 0)
        reasons = "; ".join(f"{count}: {reason}" for reason, count in counts.items())
        _logger.info(
            "fp4tune runs %d dense layers and %d layers of experts, and vLLM's own methods run %d%s.",
            *(dense, experts, counts.total(), f" ({reasons})" if reasons else ""),
        )

    def get_checkpoint_weight_mapper(self) -> Any:
        self.begin_loading()
        return WeightsMapper(weights_transforms=[_without_act_order]) | super().get_checkpoint_weight_mapper()  # type: ignore[misc]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]


def _without_act_order(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """vLLM is about to drop every g_idx, which is right only for those that leave the columns in order."""
    for name, tensor in weights:
        if name.endswith(".g_idx") and not tensor.is_meta and bool((tensor[1:] < tensor[:-1]).any()):
            raise ValueError(f"{name} reorders the columns: set desc_act, and not static_groups, in the model's config")
        yield name, tensor
