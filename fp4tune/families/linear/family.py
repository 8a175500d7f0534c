"""16-bit activations times constant, packed 4-bit weights: one matrix, or a gate and an up matrix."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from fp4tune.checks import dtype_name, output_strides, require_contiguous, require_dtype, require_shape
from fp4tune.codegen.family import Family, Option
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.operands import ELEMENTS, Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.linear import extremes as linear_extremes
from fp4tune.families.linear.kernels import MmaKernel, RingKernel, WgmmaKernel, layout_of
from fp4tune.formats.layout import FEW_TOKENS, SCALE_SIZES, Layout

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fp4tune.codegen.accuracy import Expected

DTYPE = Option("dtype", ("bfloat16", "float16"), "of the activations and the result")
# What each format allows, its default first.
_FORMATS: dict[str, dict[str, tuple[str, ...]]] = {
    "nvfp4": {"group_size": ("16",), "zero_points": ("no",), "scale_dtype": ("float8_e4m3fn",)},
    "int4": {"group_size": ("128", "64", "32", "row"), "zero_points": ("no", "yes")},
}


def bucket(tokens: int) -> int:
    """The token count that is compiled and tuned for: powers of two, and from 192 to 1536 the points between."""
    power = 1 << (tokens - 1).bit_length()
    return power // 4 * 3 if 256 <= power <= 2048 and tokens <= power // 4 * 3 else power


class PackedFamily(Family):
    dimensions = MappingProxyType({"m": None, "n": None, "k": None})
    options = (
        Option("weights", ("nvfp4", "int4"), "their format"),
        Option("group_size", ("auto", "16", "32", "64", "128", "row"), "auto is 16 for NVFP4 and 128 for INT4"),
        Option("zero_points", ("no", "yes"), "whether INT4 groups have them"),
        Option("scale_dtype", ("auto", *SCALE_SIZES), "auto is float8_e4m3fn for NVFP4, and dtype for INT4"),
        DTYPE,
    )
    matrices: tuple[str, ...]

    def __init__(self) -> None:
        gated = len(self.matrices) == 2
        self._mma, self._ring, self._wgmma = MmaKernel(gated=gated), RingKernel(gated=gated), WgmmaKernel(gated=gated)
        self.kernels = (self._mma, self._ring, self._wgmma)

    @abstractmethod
    def _combine(self, products: list[Expected], arguments: Arguments) -> Expected: ...

    def validate(self, problem: Problem) -> Problem:
        variant = dict(problem.variant)
        name = variant["weights"]
        floats = (variant["dtype"], *(each for each in ELEMENTS if each != variant["dtype"]))
        for option, allowed in ({"scale_dtype": floats} | _FORMATS[name]).items():
            if variant[option] == "auto":
                variant[option] = allowed[0]
            if variant[option] not in allowed:
                raise ValueError(f"{option} of {name} weights must be {' or '.join(allowed)}, not {variant[option]}")
        if problem["k"] % (unit := 16 if name == "nvfp4" else 8):
            raise ValueError(f"k must be a multiple of {unit} for {name} weights, not {problem['k']}")
        return replace(problem, dims=(("m", bucket(problem["m"])), *problem.dims[1:]), variant=tuple(variant.items()))

    def signature(self, problem: Problem) -> Signature:
        m, n, k, (element, _) = problem["m"], problem["n"], problem["k"], ELEMENTS[problem.option("dtype")]
        nbytes = layout_of(problem).nbytes
        weights = (Operand(name, "u8", "[N][K], packed", nbytes, 16, cold=True) for name in self.matrices)
        return Signature(
            (Operand("x", element, "[tokens][K], with at most M tokens", 2 * m * k, 16), *weights),
            Operand("out", element, "[tokens][N]", 2 * m * n, 2),
            {"tokens": m, "out_stride_m": n, "out_stride_n": 1},
        )

    def default(self, problem: Problem, target: Target) -> Config:
        if target.has("wgmma") and (config := linear_extremes.default(self._mma, self._ring, problem, target)):
            return config
        tokens, steps, share = problem["m"], layout_of(problem).k_tiles, self._mma.share(problem, target)
        # wgmma does badly on a few long rows, which give each SM one group of warps, and well on many short ones.
        long = share.split > 8 or (self._mma.tiles(problem) <= 2 * target.sms and steps >= 28 * share.split)
        short = steps <= 8 and share.tiles > 16
        if target.has("wgmma") and tokens > (32 if long else 8 if short else 16):
            return self._wgmma.default(problem, target, overlap=1)
        return (self._ring if tokens > 4 and share.tiles > 1 and steps > 4 else self._mma).default(problem, target)

    def template_values(self, problem: Problem) -> dict[str, object]:
        return {"FEW_TOKENS": FEW_TOKENS}

    def flops(self, problem: Problem) -> int:
        return 2 * len(self.matrices) * problem["m"] * problem["n"] * problem["k"]

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        import torch

        x, layout = arguments.inputs[0], Layout.parse(str(arguments.layout))
        require_dtype("x", x, *DTYPE.values)
        if not x.dim() or x.shape[-1] != layout.k:
            raise ValueError(f"x must have shape [..., k] with k = {layout.k}, as the weight has, not {list(x.shape)}")
        require_contiguous("x", x)
        shape = (*x.shape[:-1], layout.n)
        dense = torch.empty(shape, device="meta").stride()
        strides = output_strides(out, shape, dense, dtype_name(x.dtype))
        tokens = math.prod(shape[:-1])
        if not isinstance(tokens, int) or not tokens:  # torch.compile may be asking, of a token count yet unknown
            return Binding(None, (), shape, strides, x.dtype)
        problem = self.problem((tokens, layout.n, layout.k), dtype=x.dtype, **layout.variant)
        return Binding(problem, (tokens, _token_stride(shape, strides), strides[-1]), shape, strides, x.dtype)

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        import torch

        from fp4tune.formats.nibbles import random_normal

        layout, dtype = layout_of(problem), getattr(torch, problem.option("dtype"))
        x = random_normal(generator, problem["m"], problem["k"]).to(dtype)
        return Arguments((x, *(_random_weight(layout, generator) for _ in self.matrices)), (), str(layout))

    def expected(self, arguments: Arguments, *, with_slack: bool = True) -> Expected:
        from functools import partial

        import torch

        from fp4tune.codegen.accuracy import ACCUMULATION, product
        from fp4tune.formats.packing import values

        x, layout = arguments.inputs[0], Layout.parse(str(arguments.layout))
        rows = x.reshape(-1, layout.k).double()
        rounded = layout.format == "int4" and len(rows) > FEW_TOKENS  # the scale, and then the scaled weight
        error = ACCUMULATION + rounded * torch.finfo(x.dtype).eps if with_slack else 0
        weights = arguments.inputs[1 : 1 + len(self.matrices)]
        products = [product(rows, layout.n, partial(values, data, layout), error) for data in weights]
        return self._combine(products, arguments).map(lambda tensor: tensor.view(*x.shape[:-1], layout.n))

    def reference(self, arguments: Arguments) -> Tensor:
        return self.expected(arguments, with_slack=False).exact


class Linear(PackedFamily):
    name = "linear"
    summary = "out = x weight^T + bias, for 16-bit x and a packed NVFP4 or INT4 weight"
    matrices = ("weight",)

    def signature(self, problem: Problem) -> Signature:
        plain = super().signature(problem)
        bias = Operand(
            "bias", "void", "[N], of bias_bytes each: float, or the type of x; or null", 2 * problem["n"], 2, True
        )
        return replace(plain, inputs=(*plain.inputs, bias), integers={**plain.integers, "bias_bytes": 2})

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        binding, (x, _, bias) = super().bind(arguments, out), arguments.inputs
        if bias is not None:
            require_dtype("bias", bias, dtype_name(x.dtype), "float32")
            require_shape("bias", bias, binding.out_shape[-1:], "to match the weight")
            require_contiguous("bias", bias)
        return replace(binding, integers=(*binding.integers, 0 if bias is None else bias.element_size()))

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        from fp4tune.formats.nibbles import random_normal

        plain = super().example(problem, generator)
        return plain._replace(inputs=(*plain.inputs, random_normal(generator, problem["n"]).to(plain.inputs[0].dtype)))

    def _combine(self, products: list[Expected], arguments: Arguments) -> Expected:
        bias = arguments.inputs[2]
        return products[0] if bias is None else replace(products[0], exact=products[0].exact + bias)


class Swiglu(PackedFamily):
    name = "swiglu"
    summary = "out = silu(x gate^T) * (x up^T), for 16-bit x and packed NVFP4 or INT4 weights"
    matrices = ("gate", "up")

    def _combine(self, products: list[Expected], arguments: Arguments) -> Expected:
        from fp4tune.codegen.accuracy import gated

        return gated(*products)


def _token_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The one stride that walks all the leading dimensions of the result."""
    leading = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in zip(leading, leading[1:], strict=False)):  # noqa: RUF007
        raise ValueError(f"out has strides {strides}, so its leading dimensions cannot be viewed as one")
    return leading[-1][1] if leading else 0


def _random_weight(layout: Layout, generator: torch.Generator) -> Tensor:
    """All codes, with scales of both signs, sized so that a product with normal values has a deviation of a few."""
    import torch

    from fp4tune.formats.nibbles import random_bytes, random_uniform
    from fp4tune.formats.weight import QuantizedWeight

    scales = random_uniform(generator, layout.n, layout.groups)
    state: dict[str, object] = {"codes": random_bytes(generator, layout.n, layout.k // 2)}
    if layout.format == "nvfp4":
        factor = (1.5 + random_uniform(generator, 1)) / (448 * layout.k**0.5)
        state |= {"scales": (448 * scales**3).to(torch.float8_e4m3fn), "global_scale": factor}
    else:
        state["scales"] = (scales / layout.k**0.5).to(getattr(torch, layout.scale_dtype))
        state["group_size"] = layout.group_size or -1
        state["zero_points"] = random_bytes(generator, *scales.shape) & 15 if layout.zero_points else None
    return QuantizedWeight.from_state_dict(state)._data
