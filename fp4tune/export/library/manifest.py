"""Which function serves each layer of a model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import fp4tune
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.export.library.functions import Function, layer_of

VERSION = 1  # of manifest.json


class Call(NamedTuple):
    """One call in a forward pass, with the rows of each of the layers that it computes, by name."""

    problem: Problem  # with compute=fp8 if the call allows it and its weights fit, however few its tokens
    layers: Mapping[str, int]
    act_order: bool
    operands: Mapping[str, Any] = {}  # its packed weights and other constant tensors, if they are to be written


class Layer(NamedTuple):
    name: str
    function: str
    call: int  # layers that are computed together have the same number
    operand: str  # the function's argument that holds its weight, or "experts" for all three stacks
    first_row: int
    rows: int
    act_order: bool  # whether the caller must permute x's columns


def layers_of(calls: Iterable[Call], functions: Mapping[Problem, Function]) -> list[Layer]:
    layers = []
    for number, call in enumerate(calls):
        function, first_row = functions[layer_of(call.problem)], 0
        for place, (name, rows) in enumerate(call.layers.items()):
            if "\0" in name:
                raise ValueError(f"the layer {name!r} has a null character in its name, which a C string cannot hold")
            operand = {"linear": "weight", "swiglu": "up" if place else "gate"}.get(call.problem.family, "experts")
            layers.append(Layer(name, function.name, number, operand, first_row, rows, call.act_order))
            first_row += rows if operand == "weight" else 0
    return layers


def manifest(functions: Iterable[Function], layers: Sequence[Layer], target: Target) -> str:
    described = {
        function.name: {
            "family": function.problem.family,
            "shape": function.dims,
            "variant": dict(function.problem.shown_variant),
            "kernels": [
                ({"tokens": each.problem["m"]} if function.takes_tokens else {})
                | {"config": dict(each.config), "source": each.source, "us": each.us}
                for each in function.kernels
            ],
        }
        for function in functions
    }
    whole = {
        "version": VERSION,
        "fp4tune": fp4tune.__version__,
        "gpu": target.name,
        "arch": target.arch,
        "sms": target.sms,
        "layers": {layer.name: {key: v for key, v in layer._asdict().items() if key != "name"} for layer in layers},
        "functions": described,
    }
    return json.dumps(whole, indent=2) + "\n"
