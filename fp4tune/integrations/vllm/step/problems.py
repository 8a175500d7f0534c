"""How a part of a model is recognised, and what must then be compiled before the first request."""

from functools import cache
from typing import Any

from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.layers.workload import buckets


def class_of(module: object) -> str:
    """The full name of its class. Code is known only by that, since a subclass may change anything."""
    return f"{type(module).__module__}.{type(module).__name__}"


def problems_of(family: str, sizes: dict[str, int], config: Any, few: int = 0, **variant: object) -> list[Problem]:
    """One for each bucket of token counts, up to `few` if that is given. Empty if the family refuses them."""
    most = few or config.scheduler_config.max_num_batched_tokens
    return list(_problems(family, tuple(sizes.items()), most, dtype=config.model_config.dtype, **variant))


@cache  # most layers repeat the shapes of the first
def _problems(family: str, sizes: tuple[tuple[str, int], ...], most: int, **variant: object) -> tuple[Problem, ...]:
    try:
        return tuple(get_family(family).problem(dict(sizes, m=tokens), **variant) for tokens in buckets(most))
    except ValueError:
        return ()
