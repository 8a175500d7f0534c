"""A server's dense layer, which may be several of the checkpoint's side by side: its packing and its operator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fp4tune.checkpoints.layer import Summary
from fp4tune.formats.format import State
from fp4tune.formats.layout import Layout
from fp4tune.formats.state import layout_of
from fp4tune.integers import round_up
from fp4tune.layers.fuse import can_activate, runs_of, side_by_side
from fp4tune.layers.pack import in_one_variant, packed, require_same_kernels
from fp4tune.layers.scheme import Scheme
from fp4tune.layers.shard import Columns, unit_of
from fp4tune.layers.workload import LayerLaunch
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
    compute: str = "exact",
) -> PackedDense:
    """Pack what a server has loaded: parts of `sizes` rows, each with its own global scale and its own row of g_idx.

    `swiglu` asks for gate and up in one launch, which is granted if their columns are in the same order. Weights that
    are reloaded get the description that they had `before`, or a ValueError. `wide` asks for the kernels that take
    any range of scales, and `compute` may allow FP8, which is granted if the whole layer fits it.
    """
    unit, edges = unit_of(scheme.group_size, columns), [0, *accumulate(sizes)]
    stored = (_part(scheme, tensors, part, edges[part], size) for part, size in enumerate(sizes) if size)
    states, orders = map(list, zip(*(scheme.read_columns(name, each, columns, unit) for each in stored), strict=True))
    states = in_one_variant(states, before.runs[0].layout if before else None)
    parts = list(map(_summary, states, orders))
    swiglu = before.swiglu if before else swiglu and can_activate(*parts)
    kept = set(accumulate(run.layout.n for run in before.runs)) if before else set()
    ends = accumulate(part.layout.n for part in parts)
    chosen = runs_of(parts, [i for i, end in enumerate(ends, 1) if swiglu or end in kept])
    states, orders = [side_by_side(states[run]) for run in chosen], [orders[run.start] for run in chosen]
    buffers, layouts = packed(states, wide, before.runs[0].layout.compute if before else compute)
    runs = tuple(PartRun(layout, order is not None) for layout, order in zip(layouts, orders, strict=True))
    if before:
        require_same_kernels(name, [run.layout for run in before.runs], layouts, dtype)
        gathers_alike = [run.gathers for run in runs] == [run.gathers for run in before.runs]
        if not gathers_alike or (swiglu and not can_activate(*parts)):
            raise ValueError(f"the new weights of {name} differ in their use of act-order: start the server anew")
    dense, data = before or Dense(runs, swiglu, most_tokens), buffers[0]
    if len(buffers) > 1:
        data = data.new_zeros(dense.steps[-1].data.stop)
        for step, buffer in zip(dense.steps, buffers, strict=True):
            data[step.data] = buffer
    gathered = [order for order in orders if order is not None]
    return PackedDense(dense, data, torch.cat(gathered).to(data.device, torch.int32) if gathered else None)


def _summary(state: State, order: Tensor | None) -> Summary:
    columns = None if order is None else order.numpy().tobytes()
    return Summary(layout_of(state), columns, float(state.get("global_scale", 1)))


def _part(scheme: Scheme, tensors: Mapping[str, Tensor], index: int, first: int, rows: int) -> dict[str, Tensor]:
    """Views of the tensors that the checkpoint has for one part."""
    own = {
        each.name: tensors[each.name].narrow(each.row_axis, first // each.rows, rows // each.rows)
        for each in scheme.parts
    }
    by_part = (scheme.storage.global_scale, scheme.storage.g_idx if scheme.act_order else "")
    return own | {name: tensors[name][index] for name in by_part if name}


_described: WeakValueDictionary[int, "Handle"] = WeakValueDictionary()  # by the address of the tag


class Handle:
    """Takes a layer's description to the operator at run time, so that no compiled graph holds one.

    A server may keep graphs on disk, and run them with no check on whichever weights give the same key. A graph gets
    `tag` as an input, from the running layer, and the tag's address finds the description. Nothing reads its byte. The
    address of the weights would not do, because offloading moves them, and gives several layers one buffer.
    """

    def __init__(self, dense: Dense, device: torch.device) -> None:
        self.dense, self.n, self.tag = dense, dense.n, torch.empty(1, dtype=torch.uint8, device=device)
        _described[self.tag.data_ptr()] = self

    def product(self, x: Tensor, data: Tensor, order: Tensor | None, bias: Tensor | None) -> Tensor:
        """An eager call skips the operator, which would take as long as the rest of the call."""
        run = _dense_product if torch.compiler.is_compiling() else product
        y: Tensor = run(x, data, order, bias, self.tag, self.n)
        return y


def described(order: Tensor | None, tag: Tensor, n: int) -> Dense:
    dense = _described[tag.data_ptr()].dense
    # A graph does depend on these two. The width tells whether it applies the SiLU itself.
    if n != dense.n or (order is not None) != dense.gathers:
        raise ValueError(
            "the compile cache has given this model a graph that was made for other weights. "
            "With vLLM, delete torch_compile_cache in VLLM_CACHE_ROOT, or set VLLM_DISABLE_COMPILE_CACHE=1"
        )
    return dense


def product(x: Tensor, data: Tensor, order: Tensor | None, bias: Tensor | None, tag: Tensor, n: int) -> Tensor:
    dense, x = described(order, tag, n), x.contiguous()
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


def opaque_operator(schema: str, run: Callable[..., Any], empty_results: Callable[..., Any]) -> Any:
    """A server traces a model once, with a symbolic token count, and drops the guards.

    So whatever depends on that count happens inside such an operator. Graphs in vLLM's cache know it by its name.
    """
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4tune_vllm::{name}", empty_results, lib=_library)
    return getattr(torch.ops.fp4tune_vllm, name).default


_library = torch.library.Library("fp4tune_vllm", "DEF")
_SCHEMA = "dense(Tensor x, Tensor data, Tensor? order, Tensor? bias, Tensor tag, int n) -> Tensor"
_dense_product = opaque_operator(_SCHEMA, product, _empty_result)
