"""Calls into cuBLAS and Humming and the check of their results, which `baselines` and the benchmarks share."""

import json
from collections.abc import Callable
from typing import Any

import torch

from fp4tune.codegen.accuracy import product
from fp4tune.codegen.problem import Problem
from fp4tune.formats.weight import QuantizedWeight

HUMMING_FORMATS: dict[str, dict[str, Any]] = {
    "int4": {"dtype": "uint4", "group_size": 128},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}
Call = Callable[[int], torch.Tensor]  # runs on one of the copies of the weights, and returns the result
TOLERANCE = 1e-2  # of the result's norm: these kernels round weights, and some of them sums, to 16 bits


def exact_product(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return product(x.double(), len(values), lambda rows: values[rows].double(), 0).exact


def require_close(name: str, result: torch.Tensor, exact: torch.Tensor) -> None:
    if not (error := float((result - exact).norm() / exact.norm())) < TOLERANCE:
        raise RuntimeError(f"{name}'s result is off by {error:.2g} of its norm")


def cublas_call(x: torch.Tensor, weight: torch.Tensor, copies: int) -> Call:
    """x times the transpose of a matrix, or a batch of those."""
    weights, multiply = [weight.clone() for _ in range(copies)], torch.mm if x.dim() == 2 else torch.bmm
    out = x.new_empty(*x.shape[:-1], weight.shape[-2])
    return lambda i: multiply(x, weights[i].mT, out=out)


class Humming:
    """Copies of one weight in Humming's layout (humming-kernels 0.1.21.post1)."""

    def __init__(self, problem: Problem, weight: QuantizedWeight, copies: int) -> None:
        from humming.layer import HummingLayer

        state, dtype = weight.state_dict(), getattr(torch, problem.option("dtype"))
        tensors = {"weight": state["codes"].view(torch.int32), "weight_scale": state["scales"]}
        if weight.format == "nvfp4":
            tensors["weight_scale_2"] = state["global_scale"].reshape(1)
        self.rows, self.layers = problem["n"], []
        for _ in range(copies):
            config = dict(HUMMING_FORMATS[weight.format])
            layer = HummingLayer(shape_n=problem["n"], shape_k=problem["k"], torch_dtype=dtype, weight_config=config)
            layer.cuda().load_from_tensors({name: tensor.clone() for name, tensor in tensors.items()})
            layer.transform()
            self.layers.append(layer)

    def call(self, x: torch.Tensor) -> Call:
        """The kernel that Humming's own heuristics pick for x."""
        from humming.tune import get_heuristics_config

        ranges = get_heuristics_config(self.layers[0].humming_config)
        config = json.dumps(next(config for low, high, config in ranges if low < len(x) <= high))
        out = x.new_empty(len(x), self.rows)

        def call(i: int) -> torch.Tensor:
            self.layers[i](x, outputs=out, tuning_config=config)
            return out

        return call
