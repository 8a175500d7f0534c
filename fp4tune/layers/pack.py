"""Packing the matrices of one layer for one kernel, the first time and again when its weights are replaced."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp4tune.formats.format import State
from fp4tune.formats.layout import Layout
from fp4tune.formats.state import layout_of
from fp4tune.formats.variants import common_variant, in_variant
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime.ops import in_fp8


def in_one_variant(states: Sequence[State], before: Layout | None) -> list[State]:
    """With float32 scales in the narrowest type that is exact.

    `before` is the layout of the weights that these are to replace, whose variant is kept where it is exact too.
    """
    earlier = [before] if before else []
    layouts = common_variant([*map(layout_of, states), *earlier])
    if layouts[0].scale_dtype == "float32":
        names, scales = [*(e.scale_dtype for e in earlier), "bfloat16", "float16"], [s["scales"] for s in states]
        exact = (name for name in names if all(torch.equal(t.to(getattr(torch, name)).float(), t) for t in scales))
        narrowest = next(exact, "float32")
        layouts = [replace(layout, scale_dtype=narrowest) for layout in layouts]
    return list(map(in_variant, states, layouts))


def packed(states: Iterable[State], wide: bool, compute: str) -> tuple[list[Tensor], list[Layout]]:
    """The bytes and the layouts, which allow FP8 if `compute` does and all the matrices fit it.

    `wide` asks for the kernels that take any range of scales.
    """
    weights = [QuantizedWeight.from_state_dict(state) for state in states]
    compute = "fp8" if in_fp8(compute, *weights) else "exact"
    layouts = (
        replace(w._layout, scale_range="wide" if wide else w._layout.scale_range, compute=compute) for w in weights
    )
    return [each._data for each in weights], common_variant(layouts)


def require_same_kernels(name: str, before: list[Layout], now: list[Layout], dtype: torch.dtype) -> None:
    """Compiled and captured graphs hold a layer's kernels and addresses, so reloaded weights must fit those."""

    def fits(old: Layout, new: Layout) -> bool:
        # Only float16 has kernels of its own for wide scales, and they serve narrow ones too.
        serves_both = old.scale_range == "wide" or dtype != torch.float16
        return old == (replace(new, scale_range=old.scale_range) if serves_both else new)

    if before[0].compute != now[0].compute:
        raise ValueError(
            f"the new weights of {name} have scales that span more than FP8 can hold, and the running kernels use "
            'FP8: start the server anew with them. With fp4tune_compute set to "exact", any weights can be reloaded'
        )
    if len(before) != len(now) or not all(map(fits, before, now)):
        raise ValueError(
            f"the new weights of {name} ({', '.join(map(str, now))}) need other kernels than the running ones "
            f"({', '.join(map(str, before))}): start the server anew with them"
        )
