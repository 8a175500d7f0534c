"""What vLLM finds under the name fp4tune. Nothing more is imported until a user asks for that name."""

from typing import Any

from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

from fp4tune.integrations.vllm import releases

NAME = "fp4tune"


@register_quantization_config(NAME)
class Fp4tuneConfig(QuantizationConfig):
    """It has no instances: `from_config` gives a subclass of the config that vLLM itself has for the checkpoint."""

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: Any, *_: Any, **__: Any) -> str | None:
        """vLLM asks this about every quantized model."""
        if user_quant != NAME:
            return None
        releases.require_recent()
        return NAME

    @staticmethod
    def get_config_filenames() -> list[str]:
        """vLLM would refuse a model that has none of these, and no quantization_config. With no names it calls us."""
        return []

    def __new__(cls) -> Any:
        with releases.importing():
            from fp4tune.integrations.vllm.floats import Floats
        return Floats()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        with releases.importing():
            from fp4tune.integrations.vllm.configs import config_for
        return config_for(config)
