"""Random expert layers, with routings like those of a trained router, to check and time kernels with."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families.moe.activations import LIMITS
from fp4tune.families.moe.shapes import Description
from fp4tune.families.packed import random_weight
from fp4tune.formats.layout import Layout
from fp4tune.formats.nibbles import random_normal
from fp4tune.integers import ceil_div
from fp4tune.lazy_torch import Tensor, torch

_LIMIT = 2.5  # low enough that many of the examples' values are clamped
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


def random_layer(problem: Problem, generator: torch.Generator) -> Arguments:
    """It has biases if its activation is that of gpt-oss, whose experts do."""
    layer, dtype = Description.of(problem), getattr(torch, problem.option("dtype"))
    x = random_normal(generator, problem["m"], problem["k"]).to(dtype)
    stacks = [layout and _random_stack(layout, generator) for layout in (layer.up, layer.gate, layer.down)]
    routing = random_routing(problem["m"], problem["experts"], problem["top"], generator)
    biases = [
        random_normal(generator, layout.experts, layout.n).to(dtype) if layer.activation == "gpt_oss" else None
        for layout in (layer.up, layer.up, layer.down)
    ]
    return Arguments((x, *stacks, *routing, *biases), (_LIMIT if layer.activation in LIMITS else 0.0,), str(layer))


def with_routing(arguments: Arguments, routing: Routing) -> Arguments:
    return arguments._replace(inputs=(*arguments.inputs[:4], *routing, *arguments.inputs[6:]))


def with_new_tokens(arguments: Arguments, tokens: int, top: int, generator: torch.Generator) -> Arguments:
    """The same stacks and biases, with another number of tokens."""
    up, (x, *rest) = Description.parse(str(arguments.layout)).up, arguments.inputs
    arguments = arguments._replace(inputs=(random_normal(generator, tokens, up.k).to(x.dtype), *rest))
    return with_routing(arguments, random_routing(tokens, up.experts, top, generator))


def _random_stack(layout: Layout, generator: torch.Generator) -> Tensor:
    """Packing takes far longer than copying, so a large stack repeats a few experts.

    Their number is a prime, so that an index which loses a bit or is off by a power of two still finds other weights.
    """
    distinct = 5 if layout.n * layout.k > 1 << 22 else 17
    if layout.experts <= distinct:
        return random_weight(layout, generator)
    few = random_weight(replace(layout, experts=distinct), generator).view(distinct, -1)
    stack = few.new_empty(layout.experts, layout.expert_bytes)
    for first, expert in enumerate(few):
        stack[first::distinct] = expert
    if stack.is_cuda:
        torch.cuda.current_stream(stack.device).synchronize()  # with PDL, a kernel reads weights without waiting
    return stack.flatten()
