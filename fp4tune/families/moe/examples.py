"""Random expert layers, to check and time kernels with."""

from __future__ import annotations

from dataclasses import replace

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families.moe.activations import LIMITS
from fp4tune.families.moe.routing import Routing, random_routing
from fp4tune.families.moe.shapes import Description
from fp4tune.families.packed import random_weight
from fp4tune.formats.layout import Layout
from fp4tune.formats.nibbles import random_normal
from fp4tune.lazy_torch import Tensor, torch

_LIMIT = 2.5  # low enough that many of the examples' values are clamped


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
