"""One token's expert layer, with the shared expert as one more choice in the same two launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from fp4tune.accuracy import ACCUMULATION, Expected
from fp4tune.checks import require_count
from fp4tune.codegen.kernel import Config, Schedule
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.moe.direct import MoeDirect
from fp4tune.families.moe.family import BIASES, STACKS, Moe
from fp4tune.families.moe.launches import Product
from fp4tune.families.moe.shapes import Description, is_gated, layouts_of
from fp4tune.families.packed import random_weight
from fp4tune.families.step.common import random_operand, require_like
from fp4tune.formats.layout import Layout
from fp4tune.formats.packing import require_fit
from fp4tune.lazy_torch import Tensor, torch

_ROUTED = ("x", *STACKS, "topk_ids", "topk_weights", *BIASES)
_SHARED = tuple(f"shared_{name}" for name in STACKS)


def _refusal(n: int, k: int, top: int, activation: str, *, gated: bool) -> str | None:
    """Why a shared expert of the others' shape and format cannot join their launches."""
    if n % 128 or k % 128:  # only then is a dense weight packed as an expert of a stack is
        return f"n and k must be multiples of 128, not {n} and {k}"
    if top > 31:  # a down block has a warp for each choice
        return f"top must be at most 31, not {top}"
    return None if gated and activation == "silu" else "the experts must have a gate, and the activation silu"


def can_join(description: str, shared: tuple[str, ...], top: int) -> bool:
    """Whether a layer's launches can take a shared expert whose up, gate and down have these layouts."""
    return _can_join(description, shared, top)


@lru_cache(1024)
def _can_join(description: str, shared: tuple[str, ...], top: int) -> bool:
    layer = Description.parse(description)
    if _refusal(layer.up.n, layer.up.k, top, layer.activation, gated=layer.gate is not None):
        return False
    # The bytes depend neither on `compute` nor on the range of the scales, but a wide weight needs a wide call.
    is_wide = layer.checked_variant()["scale_range"] == "wide"
    return all(
        replace(own, compute=like.compute, scale_range=like.scale_range) == like
        and (is_wide or own.scale_range == "narrow")
        for own, like in zip(map(Layout.parse, shared), _dense_layouts(layer.up, layer.down), strict=True)
    )


def _dense_layouts(up: Layout, down: Layout) -> tuple[Layout, Layout, Layout]:
    """Those of the shared expert's matrices, in the order of the operands."""
    return replace(up, experts=0), replace(up, experts=0), replace(down, experts=0)


def _with_shared_choice(problem: Problem) -> Problem:
    return problem.with_size("top", problem["top"] + 1)


class _DirectWithShared(MoeDirect):
    def launch_illegal(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        return super().launch_illegal(_with_shared_choice(problem), target, product, knobs)

    def launch_wasteful(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        return super().launch_wasteful(_with_shared_choice(problem), target, product, knobs)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        return super().schedule(_with_shared_choice(problem), target, config)

    def default(self, problem: Problem, target: Target) -> Config:
        return super().default(_with_shared_choice(problem), target)


class MoeShared(Moe):
    name = "moe-shared"
    summary = "out = moe(x) + sigmoid(x shared_router) * the shared expert's result, for one token"
    kernels = (_DirectWithShared(),)

    def validate(self, problem: Problem) -> Problem:
        (m, n, k, _, top), problem = problem.sizes, super().validate(problem)
        if m > 1:
            raise ValueError(f"m of {self.name} must be 1, not {m}: more tokens take moe and shared-expert")
        if reason := _refusal(n, k, top, problem.option("activation"), gated=is_gated(problem)):
            raise ValueError(f"for {self.name}, {reason}")
        return problem

    def signature(self, problem: Problem) -> Signature:
        routed, layouts = super().signature(problem), _dense_layouts(*layouts_of(problem))
        matrices = (
            Operand(name, "u8", f"{shape}, packed", layout.nbytes, 16, cold=True)
            for name, shape, layout in zip(_SHARED, ("[N][K]", "[N][K]", "[K][N]"), layouts, strict=True)
        )
        doc = "[K]; or null, for a shared expert that has the weight 1"
        router = Operand("shared_router", routed.output.element, doc, 2 * problem["k"], 16, True, copied=True)
        return replace(routed, inputs=(*routed.inputs, *matrices, router))

    def default(self, problem: Problem, target: Target) -> Config:
        return self.kernels[0].default(problem, target)

    def template_values(self, problem: Problem) -> dict[str, object]:
        return super().template_values(problem) | {"has_shared_expert": True}

    def flops(self, problem: Problem) -> int:
        return super().flops(problem) + 6 * problem["n"] * problem["k"]

    def read_bytes(self, problem: Problem) -> int:
        return super().read_bytes(problem) + _shared_bytes(problem)

    def bytes_read(self, problem: Problem, calls: Sequence[Arguments]) -> int:
        return super().bytes_read(problem, calls) + _shared_bytes(problem)

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        require_count(self.name, "inputs", arguments.inputs, (*_ROUTED, *_SHARED, "shared_router"))
        binding, layer = super().bind(_routed(arguments), out), Description.parse(str(arguments.layout))
        x, (*matrices, router) = arguments.inputs[0], arguments.inputs[len(_ROUTED) :]
        for name, data, layout in zip(_SHARED, matrices, _dense_layouts(layer.up, layer.down), strict=True):
            require_fit(name, data, layout)
        leading = (1,) if router is not None and router.dim() == 2 else ()
        require_like("shared_router", router, (*leading, layer.up.k), x.dtype)
        return binding

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        routed, k = super().example(problem, generator), problem["k"]
        matrices = [random_weight(layout, generator) for layout in _dense_layouts(*layouts_of(problem))]
        return routed._replace(inputs=(*routed.inputs, *matrices, random_operand(problem, generator, k, size=k**-0.5)))

    def expected(self, arguments: Arguments) -> Expected:
        routed, shared = super().expected(_routed(arguments)), super().expected(_shared(arguments))
        x, router = arguments.inputs[0].double(), arguments.inputs[-1]
        # Relative to its value, a sigmoid changes by no more than its argument does.
        of_logit = 0 if router is None else ACCUMULATION * (1 + (x * router.flatten()).abs().sum())
        return Expected(routed.exact + shared.exact, routed.slack + shared.slack + of_logit * shared.exact.abs())

    def reference(self, arguments: Arguments) -> Tensor:
        return super().reference(_routed(arguments)) + super().reference(_shared(arguments))


def _shared_bytes(problem: Problem) -> int:
    return sum(layout.nbytes for layout in _dense_layouts(*layouts_of(problem)))


def _routed(arguments: Arguments) -> Arguments:
    return arguments._replace(inputs=arguments.inputs[: len(_ROUTED)])


def _shared(arguments: Arguments) -> Arguments:
    """The shared expert as a layer of one expert."""
    x, (*matrices, router) = arguments.inputs[0], arguments.inputs[len(_ROUTED) :]
    layer = Description.parse(str(arguments.layout))
    up, down = replace(layer.up, experts=1), replace(layer.down, experts=1)
    pairs = zip(matrices, (up, up, down), strict=True)
    stacks = (torch.nn.functional.pad(data, (0, layout.nbytes - len(data))) for data, layout in pairs)
    ids = torch.zeros_like(x[..., :1], dtype=torch.int32)
    weights = ids + 1.0 if router is None else (x.double() @ router.double().view(-1, 1)).sigmoid()
    text = str(Description(up, up, down, layer.activation))
    return Arguments((x, *stacks, ids, weights, None, None, None), arguments.factors, text)
