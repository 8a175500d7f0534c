"""How a part of a model is recognised, and what must then be compiled before the first request."""

from typing import Any

from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.layers.workload import buckets


def class_of(module: object) -> str:
    """The full name of its class. Code is known only by that, since a subclass may change anything."""
    return f"{type(module).__module__}.{type(module).__name__}"


def problems_of(family: str, sizes: dict[str, int], config: Any, few: int = 0, **variant: object) -> list[Problem]:
    """One for each bucket of token counts, up to `few` if that is given. Empty if the family refuses them."""
    counts, dtype = buckets(few or config.scheduler_config.max_num_batched_tokens), config.model_config.dtype
    try:
        return [get_family(family).problem({"m": tokens, **sizes}, dtype=dtype, **variant) for tokens in counts]
    except ValueError:
        return []
