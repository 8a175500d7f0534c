"""A dense layer of vLLM, which may be several of the checkpoint's side by side: its packing and its operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fp4tune.formats.layout import Layout
from fp4tune.formats.state import cut_rows
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integers import round_up
from fp4tune.integrations.torch.launches import LayerLaunch
from fp4tune.integrations.vllm import schemes
from fp4tune.integrations.vllm.act_order import take_columns
from fp4tune.integrations.vllm.schemes import Columns, Scheme
from fp4tune.runtime.dispatch import dispatch

_ALIGNMENT = 256  # bytes, of each run in the layer's one buffer


class PartRun(NamedTuple):
    """Neighbouring parts of a layer that share a global scale and an order of columns, and so are one launch."""

    layout: Layout
    gathers: bool = False  # whether x's columns must be put in its order first


class _Step(NamedTuple):
    layout: str
    rows: slice  # of the result
    data: slice
    order: slice | None


@dataclass(frozen=True)
class Dense:
    """What a packed layer's tensors do not tell."""

    runs: tuple[PartRun, ...]
    swiglu: bool  # whether the two runs are gate and up, and the result is silu(gate) * up
    most_tokens: int  # that kernels were compiled for. More are taken in several launches.

    @cached_property
    def n(self) -> int:
        return sum(run.layout.n for run in self.runs) // (1 + self.swiglu)

    @cached_property
    def gathers(self) -> bool:
        return any(run.gathers for run in self.runs)

    @cached_property
    def steps(self) -> list[_Step]:
        steps, row, byte, column = [], 0, 0, 0
        for layout, gathers in self.runs:
            order = slice(column, column + layout.k) if gathers else None
            steps.append(_Step(str(layout), slice(row, row + layout.n), slice(byte, byte + layout.nbytes), order))
            row, column = row + layout.n, column + gathers * layout.k
            byte = round_up(byte + layout.nbytes, _ALIGNMENT)
        return steps

    def launches(self, device: torch.device) -> list[LayerLaunch]:
        family, runs = ("swiglu", self.runs[:1]) if self.swiglu else ("linear", self.runs)
        return [LayerLaunch(family, {"": run.layout}, device) for run in runs]


class PackedDense(NamedTuple):
    dense: Dense
    data: Tensor  # the packed bytes of every run
    order: Tensor | None  # int32: the columns of x for every run that gathers


def pack_dense(
    scheme: Scheme,
    name: str,
    tensors: Mapping[str, Tensor],
    sizes: Sequence[int],
    columns: Columns,
    *,
    most_tokens: int,
    dtype: torch.dtype,
    swiglu: bool = False,
    before: Dense | None = None,
    wide: bool = False,
) -> PackedDense:
    """Pack what vLLM has loaded: parts of `sizes` rows, each with its own global scale and its own row of g_idx.

    `swiglu` asks for gate and up in one launch, which is granted if their columns are in the same order. Weights that
    are reloaded get the description that they had `before`, or a ValueError. `wide` asks for the kernels that take
    any range of scales.
    """
    storage, parts = scheme.storage, [part for part, size in enumerate(sizes) if size]
    edges = [0, *accumulate(sizes[part] for part in parts)]
    factors = g_idx = None
    if storage.global_scale:
        factors = schemes.global_scales(scheme, name, tensors[storage.global_scale][parts])
    if scheme.act_order:
        g_idx = tensors[storage.g_idx].cpu()[parts]

    def differ(values: Tensor | None, part: int) -> bool:
        return values is not None and not torch.equal(values[part - 1], values[part])

    swiglu = before.swiglu if before else swiglu and not differ(g_idx, 1)
    kept = set(accumulate(run.layout.n for run in before.runs)) if before else set()
    cuts = [i for i in range(1, len(parts)) if swiglu or edges[i] in kept or differ(factors, i) or differ(g_idx, i)]
    states, orders = [], []
    for first, end in pairwise([0, *cuts, len(parts)]):
        rows, order = slice(edges[first], edges[end]), None
        if g_idx is None:
            unit = schemes.unit_of(scheme.group_size, columns)
            state = cut_rows(schemes.read(scheme, name, tensors, columns, unit), rows)
        else:
            whole = schemes.read_act_order(scheme, name, tensors, columns, g_idx[first])
            state, order = take_columns(cut_rows(whole, rows), columns)
        states.append(state if factors is None else state | {"global_scale": factors[first]})
        orders.append(order)
    states = schemes.in_one_format(states, before.runs[0].layout if before else None)
    weights = [QuantizedWeight.from_state_dict(state) for state in states]
    layouts = [weight._layout for weight in weights]
    if wide or any(layout.scale_range == "wide" for layout in layouts):
        layouts = [replace(layout, scale_range="wide") for layout in layouts]
    runs = tuple(PartRun(layout, order is not None) for layout, order in zip(layouts, orders, strict=True))
    if before:
        schemes.require_same_kernels(name, [run.layout for run in before.runs], layouts, dtype)
        if [run.gathers for run in runs] != [run.gathers for run in before.runs] or (swiglu and differ(g_idx, 1)):
            raise ValueError(f"the new weights of {name} differ in their use of act-order: start vLLM anew with them")
    dense = before or Dense(runs, swiglu, most_tokens)
    data = weights[0]._data
    if len(weights) > 1:
        data = data.new_zeros(dense.steps[-1].data.stop)
        for step, weight in zip(dense.steps, weights, strict=True):
            data[step.data] = weight._data
    gathered = [order for order in orders if order is not None]
    return PackedDense(dense, data, torch.cat(gathered).to(data.device, torch.int32) if gathered else None)


_described: WeakValueDictionary[int, "Handle"] = WeakValueDictionary()  # by the address of the tag


class Handle:
    """Takes a layer's description to the operator at run time, so that no compiled graph holds one.

    vLLM keeps graphs on disk, and runs them with no check on whichever weights give the same key. A graph gets `tag` as
    an input, from the running layer, and the tag's address finds the description. Nothing reads its byte. The address
    of the weights would not do, because offloading moves them, and gives several layers one buffer.
    """

    def __init__(self, dense: Dense, device: torch.device) -> None:
        self.dense, self.n, self.tag = dense, dense.n, torch.empty(1, dtype=torch.uint8, device=device)
        _described[self.tag.data_ptr()] = self

    def product(self, x: Tensor, data: Tensor, order: Tensor | None, bias: Tensor | None) -> Tensor:
        y: Tensor = _dense_product(x, data, order, bias, self.tag, self.n)
        return y


def _product(x: Tensor, data: Tensor, order: Tensor | None, bias: Tensor | None, tag: Tensor, n: int) -> Tensor:
    dense, x = _described[tag.data_ptr()].dense, x.contiguous()
    # A graph does depend on these two. The width tells whether it applies the SiLU itself.
    if n != dense.n or (order is not None) != dense.gathers:
        raise ValueError(
            "vLLM's compile cache has given this model a graph that was made for other weights: "
            "delete torch_compile_cache in VLLM_CACHE_ROOT, or set VLLM_DISABLE_COMPILE_CACHE=1"
        )
    steps, most = dense.steps, dense.most_tokens
    if len(steps) == 1 and order is None and x.numel() <= most * x.shape[-1]:
        return dispatch("linear", (x, data, bias), None, (), steps[0].layout, True)
    result = _empty_result(x, data, order, bias, tag, n)
    tokens, outs = x.view(-1, x.shape[-1]), result.view(-1, dense.n)
    for some, out in zip(tokens.split(most), outs.split(most), strict=True):
        for step in steps[:1] if dense.swiglu else steps:
            ordered = some if order is None or step.order is None else some.index_select(1, order[step.order])
            if dense.swiglu:
                dispatch("swiglu", (ordered, data[step.data], data[steps[1].data]), out, (), step.layout, True)
            else:
                inputs = (ordered, data[step.data], None if bias is None else bias[step.rows])
                dispatch("linear", inputs, out[:, step.rows], (), step.layout, True)
    return result


def _empty_result(x: Tensor, data: Tensor, order: Tensor | None, bias: Tensor | None, tag: Tensor, n: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], n)


# vLLM traces a model once, with a symbolic token count, and drops the guards. So everything that depends on that count
# happens inside an operator that the compiler cannot see into.
_library = torch.library.Library("fp4tune_vllm", "DEF")
_library.define("dense(Tensor x, Tensor data, Tensor? order, Tensor? bias, Tensor tag, int n) -> Tensor")
_library.impl("dense", _product, "CompositeExplicitAutograd")
torch.library.register_fake("fp4tune_vllm::dense", _empty_result, lib=_library)
_dense_product = torch.ops.fp4tune_vllm.dense.default
