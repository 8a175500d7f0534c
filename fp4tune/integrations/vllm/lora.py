"""LoRA beside our experts. Their one launch for gate, up and the activation has no place for an adapter."""

from functools import cache
from typing import Any

from vllm.lora.model_manager import LoRAModelManager


@cache
def refuse_adapters_of_experts() -> None:
    """vLLM loads an adapter's weights for a layer that it has not wrapped, and then passes over them in silence."""
    validate = LoRAModelManager._validate_moe_lora_format

    def checked(manager: Any, adapter: Any) -> None:
        ours = {
            name.rpartition(".")[2]
            for name, module in manager.model.named_modules()
            if getattr(getattr(module, "_quant_method", None), "refuses_adapters", False)
        }
        for name in adapter.loras:
            if found := ours.intersection(name.split(".")):
                raise ValueError(
                    f"this LoRA adapter changes {name}, and fp4tune's experts take no adapter: to leave them to vLLM, "
                    f"start it with --lora-target-modules, and list {min(found)} and the adapters' other modules"
                )
        validate(manager, adapter)

    LoRAModelManager._validate_moe_lora_format = checked
