"""Routings like those of a trained router, for examples and for timing."""

from __future__ import annotations

from typing import NamedTuple

from fp4tune.formats.nibbles import random_normal
from fp4tune.integers import ceil_div
from fp4tune.lazy_torch import Tensor, torch

# The deviation of the experts' popularity, as a fraction of that of a token's own preferences.
# With 8 of 128 experts, the most popular one gets about three times the mean number of tokens.
_UNEVENNESS = 0.2
_FEWEST_ROUTINGS, _MOST_ROUTINGS = 4, 16


class Routing(NamedTuple):
    ids: Tensor  # int32 [tokens, top]
    weights: Tensor  # float32 [tokens, top]


def random_routing(tokens: int, experts: int, top: int, generator: torch.Generator) -> Routing:
    """Each token's best experts by random scores, weighted by a softmax. Choices beyond the experts are -1."""
    scores = random_normal(generator, tokens, experts) + _UNEVENNESS * random_normal(generator, experts)
    best, ids = scores.topk(min(top, experts))
    spare = (0, top - ids.shape[1])
    pad = torch.nn.functional.pad
    return Routing(pad(ids.int(), spare, value=-1), pad(best.softmax(1), spare))


def chosen_experts(ids: Tensor, experts: int) -> Tensor:
    """Each expert that some token names, in ascending order."""
    return ids[(ids >= 0) & (ids < experts)].unique()


def cold_cycle(first: Routing, experts: int, generator: torch.Generator) -> list[Routing]:
    """`first` and more routings of its shape, which between them walk through the stack.

    A few tokens read so little of a stack that independent routings would find some of their experts in the L2, which
    a model never does: all its other layers run in between. So the experts of each routing are renumbered to be those
    that have waited longest, also where the cycle starts again.
    """
    tokens, top = first.ids.shape
    count = min(_MOST_ROUTINGS, max(_FEWEST_ROUTINGS, ceil_div(experts, tokens * top)))
    others = [random_routing(tokens, experts, top, generator) for _ in range(count - 1)]
    chosen = [chosen_experts(routing.ids, experts).long() for routing in (first, *others)]
    laps = ceil_div(count * max(map(len, chosen)), experts)
    rank = torch.rand(experts, generator=generator, device=generator.device)
    rank[chosen[0]] -= 1
    queue = rank.argsort().int()  # all experts in a random order, with those of the first routing in front
    cycle = [first]
    for index, (routing, its_experts) in enumerate(zip(others, chosen[1:], strict=True), 1):
        positions = torch.searchsorted(its_experts, routing.ids.long()) + index * laps * experts // count
        cycle.append(routing._replace(ids=queue[positions % experts].where(routing.ids >= 0, -1)))
    return cycle
