"""16-bit activations times constant, packed 4-bit weights: one matrix, or a gate and an up matrix."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from fp4tune.accuracy import Expected, gated, product
from fp4tune.checks import dtype_name, output_strides, require_contiguous, require_count, require_dtype, require_shape
from fp4tune.codegen.operands import ELEMENTS, Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.families import fp8
from fp4tune.families.linear.balanced import LinearBalanced
from fp4tune.families.linear.even import LinearEven
from fp4tune.families.linear.fp8 import LinearFp8
from fp4tune.families.linear.gemm import LinearGemm
from fp4tune.families.linear.mma import LinearMma
from fp4tune.families.linear.ring import LinearRing
from fp4tune.families.linear.wgmma import LinearWgmma
from fp4tune.families.packed import DTYPE, PackedFamily, layout_of, product_error, random_weight, token_stride
from fp4tune.formats.layout import Layout
from fp4tune.formats.nibbles import random_normal
from fp4tune.formats.packing import fp8_values, require_fit, values
from fp4tune.lazy_torch import Tensor, torch


class Epilogue(NamedTuple):
    """The functor that turns a family's products into its results. include/epilogue/epilogue.cuh says what it has."""

    functor: str  # a class template over the kernel's Product
    header: str  # under templates/include, or an absolute path


class DenseFamily(PackedFamily):
    """What `linear` and `swiglu` share, which is all but how they combine their products."""

    dimensions = MappingProxyType({"m": None, "n": None, "k": None})
    matrices: tuple[str, ...]  # the inputs after x
    vectors: tuple[str, ...] = ()  # the inputs after those
    epilogue: Epilogue

    def __init__(self) -> None:
        kinds = (LinearMma, LinearRing, LinearWgmma, LinearEven, LinearGemm, LinearBalanced, LinearFp8)
        self.kernels = tuple(kind(gated=len(self.matrices) == 2) for kind in kinds)

    @abstractmethod
    def _combine(self, products: list[Expected], arguments: Arguments) -> Expected: ...

    def template_values(self, problem: Problem) -> dict[str, object]:
        return super().template_values(problem) | {"matrices": len(self.matrices), "epilogue": self.epilogue}

    def signature(self, problem: Problem) -> Signature:
        m, n, k, (element, _) = problem["m"], problem["n"], problem["k"], ELEMENTS[problem.option("dtype")]
        nbytes = layout_of(problem).nbytes
        weights = (Operand(name, "u8", "[N][K], packed", nbytes, 16, cold=True) for name in self.matrices)
        return Signature(
            (Operand("x", element, "[tokens][K], with at most M tokens", 2 * m * k, 16, copied=True), *weights),
            Operand("out", element, "[tokens][N]", 2 * m * n, 2),
            {"tokens": m, "out_stride_m": n, "out_stride_n": 1},
        )

    def flops(self, problem: Problem) -> int:
        return 2 * len(self.matrices) * problem["m"] * problem["n"] * problem["k"]

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        require_count(self.name, "inputs", arguments.inputs, ("x", *self.matrices, *self.vectors))
        x, layout = arguments.inputs[0], Layout.parse(str(arguments.layout))
        if layout.experts:
            raise ValueError(
                f"{self.matrices[0]} is a stack of {layout.experts} experts, and {self.name} takes [n, k] weights: "
                "see fp4tune.moe"
            )
        for name, data in zip(self.matrices, arguments.inputs[1:], strict=False):
            require_fit(name, data, layout)
        require_dtype("x", x, *DTYPE.values)
        if not x.dim() or x.shape[-1] != layout.k:
            raise ValueError(f"x must have shape [..., k] with k = {layout.k}, as the weight has, not {list(x.shape)}")
        require_contiguous("x", x)
        shape = (*x.shape[:-1], layout.n)
        dense = torch.empty(shape, device="meta").stride()
        strides = output_strides(out, shape, dense, dtype_name(x.dtype))
        tokens = math.prod(shape[:-1])
        if not isinstance(tokens, int) or not tokens:  # under torch.compile the count may be symbolic
            return Binding(None, (), shape, strides, x.dtype)
        problem = self.problem((tokens, layout.n, layout.k), dtype=x.dtype, compute=layout.compute, **layout.variant)
        return Binding(problem, (tokens, token_stride(shape, strides), strides[-1]), shape, strides, x.dtype)

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        layout, dtype = layout_of(problem), getattr(torch, problem.option("dtype"))
        x = random_normal(generator, problem["m"], problem["k"]).to(dtype)
        return Arguments((x, *(random_weight(layout, generator) for _ in self.matrices)), (), str(layout))

    def expected(self, arguments: Arguments, *, with_slack: bool = True) -> Expected:
        x, layout = arguments.inputs[0], Layout.parse(str(arguments.layout))
        rows = x.reshape(-1, layout.k).double()
        error = product_error(layout, len(rows), x.dtype) if with_slack else 0
        weights = arguments.inputs[1 : 1 + len(self.matrices)]
        products = [
            fp8.product(rows, layout.n, partial(fp8_values, data, layout))
            if with_slack and layout.compute == "fp8"
            else product(rows, layout.n, partial(values, data, layout, dtype=torch.float64), error)
            for data in weights
        ]
        return self._combine(products, arguments).map(lambda tensor: tensor.view(*x.shape[:-1], layout.n))

    def reference(self, arguments: Arguments) -> Tensor:
        return self.expected(arguments, with_slack=False).exact


class Linear(DenseFamily):
    name = "linear"
    summary = "out = x weight^T + bias, for 16-bit x and a packed 4-bit weight"
    matrices = ("weight",)
    vectors = ("bias",)
    epilogue = Epilogue("AddBias", "epilogue/bias.cuh")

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
        plain = super().example(problem, generator)
        return plain._replace(inputs=(*plain.inputs, random_normal(generator, problem["n"]).to(plain.inputs[0].dtype)))

    def _combine(self, products: list[Expected], arguments: Arguments) -> Expected:
        bias = arguments.inputs[2]
        return products[0] if bias is None else replace(products[0], exact=products[0].exact + bias)


class Swiglu(DenseFamily):
    name = "swiglu"
    summary = "out = silu(x gate^T) * (x up^T), for 16-bit x and packed 4-bit weights"
    matrices = ("gate", "up")
    epilogue = Epilogue("SiluTimesUp", "epilogue/swiglu.cuh")

    def _combine(self, products: list[Expected], arguments: Arguments) -> Expected:
        return gated(*products)
