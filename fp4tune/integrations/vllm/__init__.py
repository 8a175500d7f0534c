"""The plug-in behind `vllm serve MODEL --quantization fp4tune`.

It holds vLLM's configs and its quantization methods. The work on tensors is in `fp4tune.layers`.
"""

import logging


def register() -> None:
    """The entry point. Every process of every vLLM calls it, asked for or not, so it loads little and never raises."""
    try:
        from fp4tune.integrations.vllm import plugin  # noqa: F401 (importing it registers the name, once)
    except Exception as error:
        logging.getLogger("fp4tune").warning(
            "fp4tune: --quantization fp4tune is not available, because this version of vLLM is not supported (%r).",
            error,
        )
