"""An expert layer in Humming, to time beside ours.

It is Humming's indexed GEMM twice, padded as vLLM pads it, with the kernels that its own heuristics pick. Two small
Triton kernels add the activation and the weighted sum. Sorting the tokens by expert is left out of its time, which
flatters it by a launch or more.
"""

import importlib.util
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp4tune.bench.baselines import HUMMING_FORMATS, require_close
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families.moe import reference
from fp4tune.families.moe.shapes import Description, layouts_of
from fp4tune.formats.layout import Layout
from fp4tune.formats.weight import QuantizedWeight

NOTE = "without sorting the tokens"
_INDEXED = json.dumps({"gemm_type": "indexed"})
_CHECKED_TOKENS = slice(-2, None)


def refusal(problem: Problem) -> str | None:
    """Why Humming cannot run this layer here, or None if it can."""
    up, _ = layouts_of(problem)
    if up.zero_points or not up.group_size or up.n % up.group_size or up.k % up.group_size:
        return "fp4tune gives it only whole groups of weights, without zero points"
    if problem["top"] > problem["experts"]:
        return "it needs an expert for each choice"
    return None if importlib.util.find_spec("humming") else "not installed: pip install humming-kernels"


def sorted_choices(ids: Tensor, experts: int, block: int) -> dict[str, Tensor]:
    """Humming's index: the choices of each expert, padded to whole blocks with a choice past the end."""
    ids = ids.flatten().long()
    owners, order = ids.sort(stable=True)
    counts = ids.bincount(minlength=experts)
    padding = -counts % block
    choices = ids.new_full((len(ids) + int(padding.sum()),), len(ids))
    choices[torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[owners]] = order
    return {
        "sorted_ids": choices.int(),
        "expert_ids": torch.repeat_interleave((counts + padding) // block).int(),
        "num_tokens_padded": torch.tensor(len(choices), dtype=torch.int32, device=ids.device),
    }


class HummingExperts:
    """The stacks and biases of a call, in Humming's layout."""

    def __init__(self, arguments: Arguments) -> None:
        x, up, gate, down, _, _, gate_bias, up_bias, down_bias = arguments.inputs
        self._layer = layer = Description.parse(str(arguments.layout))
        states = [QuantizedWeight(stack, layer.up).state_dict() for stack in (gate, up) if stack is not None]
        if gate is not None and layer.up.format == "nvfp4":
            # Its gate and up are one matrix, with one global scale. So that is the layer which it is checked against.
            states[1]["global_scale"] = states[0]["global_scale"]
            up = QuantizedWeight.from_state_dict(states[1])._data
        self._up = up
        biases = [bias for bias in (gate_bias, up_bias) if bias is not None]
        self._products = (
            _product(layer.up, states, biases, x.dtype),
            _product(layer.down, [QuantizedWeight(down, layer.down).state_dict()], [down_bias] * bool(biases), x.dtype),
        )

    def _configs(self, choices: int) -> list[dict[str, Any]]:
        from humming.tune import get_heuristics_config

        return [get_heuristics_config(each.humming_config, choices, gemm_type="indexed") for each in self._products]

    def compilations(self, choices: int) -> dict[str, Callable[[], object]]:
        """What compiles the kernels for tokens x top choices, by a key for each. Threads can run these side by side."""
        from humming.kernel.humming import HummingKernel

        jobs = [
            (product.humming_config.to_str(), _INDEXED, json.dumps(config), torch.cuda.current_device())
            for product, config in zip(self._products, self._configs(choices), strict=True)
        ]
        return {str(job): partial(HummingKernel.prepare_kernels, *job) for job in jobs}

    def checked_call(self, calls: Sequence[Arguments]) -> Callable[[int], Tensor]:
        """A function that runs one of some calls, which differ only in their tokens and routings."""
        from fp4tune.bench import triton_kernels

        (first, second), (tokens, top) = self._products, calls[0].inputs[4].shape
        configs, empty = self._configs(tokens * top), calls[0].inputs[0].new_empty
        wide, inner, results = (empty(tokens * top, size) for size in (first.shape_n, second.shape_k, second.shape_n))
        out = empty(tokens, second.shape_n)

        def keywords(ids: Tensor, config: dict[str, Any]) -> dict[str, Any]:
            fixed = {"compute_config": _INDEXED, "tuning_config": json.dumps(config), "valid_shape_m": tokens * top}
            return {**sorted_choices(ids, first.num_experts, config["block_shape"][0]), **fixed}

        prepared = [[keywords(each.inputs[4], config) for config in configs] for each in calls]

        def call(i: int) -> Tensor:
            first(calls[i].inputs[0], outputs=wide, top_k=top, **prepared[i][0])
            triton_kernels.activate(wide, inner, self._layer.activation, calls[i].factors[0])
            second(inner, outputs=results, top_k=1, **prepared[i][1])
            triton_kernels.weighted_sum(results, calls[i].inputs[5], out)
            return out

        x, _, *rest = calls[-1].inputs
        exact = reference.expected(calls[-1]._replace(inputs=(x, self._up, *rest)), _CHECKED_TOKENS).exact
        require_close("Humming", call(len(calls) - 1)[_CHECKED_TOKENS], exact)
        return call


def _product(layout: Layout, states: list[dict[str, Tensor]], biases: list[Tensor], dtype: torch.dtype) -> Any:
    """One HummingLayer of some stacks, with the rows of each below those of the one before."""
    from humming.layer import HummingLayer

    def joined(name: str) -> Tensor:
        return torch.cat([state[name].view(torch.uint8) for state in states], 1)

    with torch.device(states[0]["codes"].device):
        layer = HummingLayer(
            shape_n=len(states) * layout.n,
            shape_k=layout.k,
            weight_config={**HUMMING_FORMATS[layout.format], "group_size": layout.group_size},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=layout.experts,
            has_bias=bool(biases),
            torch_dtype=dtype,
        )
    scales = joined("scales").view(states[0]["scales"].dtype if layout.format == "int4" else layer.weight_scale.dtype)
    tensors = {"weight": joined("codes").view(torch.int32), "weight_scale": scales}
    if layout.format == "nvfp4":
        tensors["weight_scale_2"] = states[0]["global_scale"].flatten()
    if biases:
        tensors["bias"] = torch.cat(biases, 1)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer
