"""The config for a model whose config.json has no quantization_config."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from fp4tune.integrations.vllm.configs import config_for
from fp4tune.integrations.vllm.options import FORMATS
from fp4tune.integrations.vllm.taking import TakesLayers

_SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


class Floats(TakesLayers, QuantizationConfig):
    """A 16-bit model, which is rounded as it loads."""

    rounds_to = FORMATS[0]

    def __init__(self) -> None:
        super().__init__()
        self.start({"quant_method": ""})

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """vLLM names the model only now. If that has its settings in a file of their own, this becomes their config."""
        found = {name: each for name in _SIDE_FILES if (each := get_hf_file_to_dict(name, model_name, revision))}
        if len(found) > 1:
            raise ValueError(f"{model_name} has {' and '.join(found)}: remove whichever is out of date")
        for settings in found.values():
            made = config_for(settings)
            self.__class__, self.__dict__ = type(made), vars(made)
            self.maybe_update_config(model_name, hf_config=hf_config, revision=revision)

    def scheme_of(self, layer: Any, prefix: str) -> None:
        return None

    def leave_to_vllm(self, layer: nn.Module, *_: Any) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def get_name(self) -> Any:
        return "fp4tune"

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls()
