"""Passing the flag on to the drafter of speculative decoding. vLLM does so only for one in the same checkpoint."""

from typing import Any

# The endings of vLLM's names for the checkpoints that may have 4-bit layers.
_OF_4_BITS = ("compressed-tensors", "gptq", "awq", "inc", "quark", "torchao", "fp4", "modelopt_mixed")


def pass_flag_to_drafter(config: Any) -> None:
    """A worker makes the drafter after the model. One that has been given a `quantization` of its own keeps it."""
    speculation = config.speculative_config
    draft = speculation and speculation.quantization is None and speculation.draft_model_config
    if draft and str(draft.quantization).endswith(_OF_4_BITS):
        draft.quantization = config.model_config.quantization
