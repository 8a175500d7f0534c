"""What the families that take packed weights share. All that they know of formats comes from the registry."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from fp4tune.accuracy import ACCUMULATION
from fp4tune.codegen.family import Family, Option
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.formats import FORMATS, WeightFormat, get_format
from fp4tune.formats.layout import COMPUTES, FEW_TOKENS, Layout
from fp4tune.lazy_torch import Tensor, torch

DTYPE = Option("dtype", ("bfloat16", "float16"), "the type of the activations and the result")
MOST_EXACT_TOKENS = 32  # up to here memory sets the time, and FP8 would only add its pass
_LAYOUT_OPTIONS = ("weights", "group_size", "zero_points", "scale_dtype", "scale_range")


class PackedFamily(Family):
    """A family with the dimensions m (tokens), n and k, whose variants are the formats' and the activations' dtype."""

    packed_weights = True
    own_options: tuple[Option, ...] = ()  # which follow the shared ones

    @property
    def options(self) -> tuple[Option, ...]:  # type: ignore[override]
        return (*_options(tuple(FORMATS.values())), *self.own_options)

    def validate(self, problem: Problem) -> Problem:
        """Settle the options that are "auto", check them and k against the format, and round m up to its bucket."""
        variant, format = dict(problem.variant), format_of(problem)
        for option, allowed in _allowed(format, variant["dtype"]).items():
            if variant[option] == "auto":
                variant[option] = allowed[0]
            if variant[option] not in allowed:
                raise ValueError(
                    f"{option} of {format.name} weights must be {' or '.join(allowed)}, not {variant[option]}"
                )
        if variant["dtype"] != "float16":  # bfloat16 has the range for any weight
            variant["scale_range"] = "narrow"
        if problem["m"] <= MOST_EXACT_TOKENS or variant["scale_range"] == "wide" or not format.has_fp8:
            variant["compute"] = "exact"
        format.require_whole_blocks(problem["k"])
        return replace(problem.with_size("m", bucket(problem["m"])), variant=tuple(variant.items()))

    def default(self, problem: Problem, target: Target) -> Config:
        require_fp8(problem, target)
        return super().default(problem, target)

    def fp8_is_faster(self, problem: Problem, target: Target) -> bool:
        """Whether the default of a problem that allows FP8 should beat that of the exact one."""
        fp8, exact = (next(self.ranked(each, target), (math.inf,))[0] for each in (problem, problem.exact))
        # A gain within the model's error does not justify rounding, and it rates long FP8 launches too well.
        return fp8 < (0.93 if problem["m"] <= 512 else 0.87) * exact

    def template_values(self, problem: Problem) -> dict[str, object]:
        format = format_of(problem)
        return {"FEW_TOKENS": FEW_TOKENS, "format": format, "layout": layout_of(problem), "decoder": format.decoder}


def require_fp8(problem: Problem, target: Target) -> None:
    if problem.compute == "fp8" and not target.has("wgmma"):
        raise ValueError(f"{target.arch} has no FP8 wgmma, so compute=fp8 runs the exact kernels there: leave it out")


def bucket(tokens: int) -> int:
    """The token count that is compiled and tuned for: powers of two, and from 192 to 1536 the points between."""
    power = 1 << (tokens - 1).bit_length()
    return power // 4 * 3 if 256 <= power <= 2048 and tokens <= power // 4 * 3 else power


def format_of(problem: Problem) -> WeightFormat:
    return get_format(problem.option("weights"))


@lru_cache(1024)
def scales_late(problem: Problem) -> bool:
    """Whether each group is summed on its own and then scaled, so that no scaled weight is rounded."""
    return format_of(problem).rounds_scaled_weights and problem["m"] <= FEW_TOKENS


@lru_cache(1024)
def layout_of(problem: Problem) -> Layout:
    """The layout of the problem's [n, k] weight, which is a stack if the problem has a dimension `experts`."""
    options, experts = (problem.option(name) for name in _LAYOUT_OPTIONS), dict(problem.dims).get("experts", 0)
    return Layout.of(problem["n"], problem["k"], *options, experts=experts, compute=problem.compute)


def shared_variant(layouts: Mapping[str, Layout]) -> dict[str, str]:
    """The options of a call in which weights meet, given by name. One wide weight makes the call wide."""
    wide = any(layout.scale_range == "wide" for layout in layouts.values())
    (first_name, first), *others = layouts.items()
    for name, layout in others:
        for option, value in layout.variant.items():
            if option != "scale_range" and value != first.variant[option]:
                raise ValueError(
                    f"{first_name} and {name} must agree in format, but {first_name} has "
                    f"{option}={first.variant[option]} and {name} has {option}={value}"
                )
    return first.variant | {"scale_range": "wide" if wide else "narrow"}


def token_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The one stride that walks all the leading dimensions of the result."""
    leading = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in zip(leading, leading[1:], strict=False)):  # noqa: RUF007
        raise ValueError(f"out has strides {strides}, so its leading dimensions cannot be viewed as one")
    return leading[-1][1] if leading else 0


def product_error(layout: Layout, tokens: int, dtype: torch.dtype) -> float:
    """The error that a kernel may add to a dot product, over the sum of its terms' magnitudes."""
    rounded = get_format(layout.format).rounds_scaled_weights and tokens > FEW_TOKENS
    return ACCUMULATION + rounded * torch.finfo(dtype).eps  # half for the scale, and half for the scaled weight


def random_weight(layout: Layout, generator: torch.Generator) -> Tensor:
    """The packed bytes of a random weight or stack, on the generator's device."""
    from fp4tune.formats.weight import QuantizedWeight

    format = get_format(layout.format)
    if not layout.experts:
        return QuantizedWeight._from_state(format.random_state(layout, generator), format.name)._data
    states = (format.random_state(layout, generator) for _ in range(layout.experts))
    return QuantizedWeight._from_experts(states, layout.experts, format.name)._data


def _allowed(format: WeightFormat, dtype: str) -> dict[str, tuple[str, ...]]:
    """The values that a format allows for each option, with its default first."""
    return {
        "group_size": tuple(str(size or "row") for size in format.group_sizes),
        "zero_points": ("no", "yes") if format.has_zero_points else ("no",),
        "scale_dtype": tuple(sorted(format.scale_dtypes, key=lambda each: each != dtype)),
        "scale_range": ("narrow", "wide") if format.has_wide_scales else ("narrow",),
    }


@lru_cache(1)
def _options(formats: tuple[WeightFormat, ...]) -> tuple[Option, ...]:
    def automatic(option: str) -> str:
        """What "auto" means for each format, in words."""
        defaults = ({_allowed(each, dtype)[option][0] for dtype in DTYPE.values} for each in formats)
        words = (values.pop() if len(values) == 1 else "dtype" for values in defaults)
        return "auto is " + ", ".join(f"{word} for {each.label}" for word, each in zip(words, formats, strict=True))

    sizes = sorted({size for each in formats for size in each.group_sizes}, key=lambda size: (not size, size))
    groups = [str(size or "row") for size in sizes]
    scale_dtypes = sorted({dtype for each in formats for dtype in each.scale_dtypes})
    return (
        Option("weights", tuple(each.name for each in formats), "the format of the weights"),
        Option("group_size", ("auto", *groups), "the weights that share a scale; " + automatic("group_size")),
        Option("zero_points", ("no", "yes"), "whether each group has a zero point"),
        Option("scale_dtype", ("auto", *scale_dtypes), "the type of the scales; " + automatic("scale_dtype")),
        DTYPE,
        Option(
            "scale_range",
            ("narrow", "wide"),
            "the range of the scales; wide, which is slower, if float16 cannot hold the decoded weights",
            older="narrow",
        ),
        Option("compute", COMPUTES, "the arithmetic; fp8 rounds the activations to E4M3, on Hopper", older="exact"),
    )
