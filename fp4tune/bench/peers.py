"""Calls into cuBLAS and Humming (humming-kernels 0.1.21.post1), and the check of another library's result."""

import json
from collections.abc import Callable

import torch

from fp4tune.accuracy import product
from fp4tune.bench.matmuls import Matmul

Call = Callable[[int], torch.Tensor]  # runs on one of the copies of the weights, and returns the result
TOLERANCE = 1e-2  # of the result's norm: other libraries round weights, and some of them sums, to 16 bits
HUMMING_FORMATS: dict[str, dict[str, str]] = {  # what Humming calls our weight formats
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "int4": {"dtype": "uint4"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
}


def require_close(name: str, result: torch.Tensor, exact: torch.Tensor) -> None:
    if not (error := float((result - exact).norm() / exact.norm())) < TOLERANCE:
        raise RuntimeError(f"{name}'s result is off by {error:.2g} of its norm")


def exact_product(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return product(x.double(), len(values), lambda rows: values[rows].double(), 0).exact


def cublas_call(x: torch.Tensor, weight: torch.Tensor, copies: int) -> Call:
    """x times the transpose of a matrix, or a batch of those."""
    weights, multiply = [weight.clone() for _ in range(copies)], torch.mm if x.dim() == 2 else torch.bmm
    out = x.new_empty(*x.shape[:-1], weight.shape[-2])
    return lambda i: multiply(x, weights[i].mT, out=out)


def humming_call(matmul: Matmul, copies: int) -> Call:
    """The kernel that Humming's own heuristics pick, on copies of the weight in its layout."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    assert matmul.state
    x, state, (n, k), layers = matmul.x.to(matmul.dtype), matmul.state, matmul.values.shape, []
    for _ in range(copies):
        config = {**HUMMING_FORMATS[matmul.format], "group_size": matmul.group_size}
        layer = HummingLayer(shape_n=n, shape_k=k, torch_dtype=x.dtype, weight_config=config).cuda()
        scales, dtype = state["scales"], layer.weight_scale.dtype
        tensors = {
            "weight": state["codes"].view(torch.int32),
            "weight_scale": scales.view(dtype) if scales.element_size() == 1 else scales.to(dtype),
        }
        if "global_scale" in state:
            tensors["weight_scale_2"] = state["global_scale"].reshape(1)
        layer.load_from_tensors({name: tensor.clone() for name, tensor in tensors.items()})
        layer.transform()
        layers.append(layer)
    ranges = get_heuristics_config(layers[0].humming_config)
    tuning = json.dumps(next(each for low, high, each in ranges if low < len(x) <= high))
    out = x.new_empty(len(x), n)

    def call(i: int) -> torch.Tensor:
        layers[i](x, outputs=out, tuning_config=tuning)
        return out

    return call
