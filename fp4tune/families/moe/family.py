"""A whole layer of a mixture of experts, on 16-bit activations and packed stacks of 4-bit weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from fp4tune.accuracy import Expected
from fp4tune.checks import dtype_name, output_strides, require_contiguous, require_count, require_dtype, require_shape
from fp4tune.codegen.family import Option
from fp4tune.codegen.kernel import Config
from fp4tune.codegen.operands import ELEMENTS, Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import wgmma
from fp4tune.families.moe.activations import ACTIVATIONS, LIMITS, require_activation
from fp4tune.families.moe.bulk import MoeBulk
from fp4tune.families.moe.direct import MoeDirect
from fp4tune.families.moe.even import MoeEven
from fp4tune.families.moe.examples import Routing, chosen_experts, cold_cycle, random_layer, with_routing
from fp4tune.families.moe.fp8 import MoeFp8
from fp4tune.families.moe.gemm import MoeGemm
from fp4tune.families.moe.launches import mean_tokens
from fp4tune.families.moe.reference import expected, result
from fp4tune.families.moe.ring import MoeRing
from fp4tune.families.moe.shapes import (
    IN_FLOAT32,
    MOST_CHOICES,
    MOST_EXPERTS,
    MOST_TOP,
    Description,
    is_gated,
    layouts_of,
)
from fp4tune.families.moe.wgmma import MoeWgmma
from fp4tune.families.packed import DTYPE, PackedFamily, format_of, require_fp8, token_stride
from fp4tune.formats.packing import require_fit
from fp4tune.lazy_torch import Tensor, torch

STACKS = ("up", "gate", "down")
BIASES = ("gate_bias", "up_bias", "down_bias")


class Moe(PackedFamily):
    name = "moe"
    summary = "out = the weighted sum of down(activation(gate x) * up x) over each token's chosen experts"
    dimensions = MappingProxyType({"m": None, "n": None, "k": None, "experts": None, "top": None})
    own_options = (
        Option("activation", ACTIVATIONS, "the experts' activation, where clamped_silu is DeepSeek's"),
        Option("gated", ("yes", "no"), "whether the experts have a gate matrix"),
    )
    kernels: tuple[Any, ...] = (MoeDirect(), MoeBulk(), MoeRing(), MoeWgmma(), MoeGemm(), MoeFp8(), MoeEven())
    serves_neighbours = False  # with no cost model, nothing shows that another shape's winner beats the default

    def validate(self, problem: Problem) -> Problem:
        problem, format = super().validate(problem), format_of(problem)
        if problem["n"] % (unit := math.lcm(8, format.k_multiple)):
            raise ValueError(f"n must be a multiple of {unit} for {format.label} experts, not {problem['n']}")
        for name, most in (("experts", MOST_EXPERTS), ("top", MOST_TOP)):
            if problem[name] > most:
                raise ValueError(f"{name} must be at most {most}, not {problem[name]}")
        if problem["m"] * problem["top"] > MOST_CHOICES:
            raise ValueError(f"m x top must be below 2^30, not {problem['m']} (rounded up) x {problem['top']}")
        require_activation(problem.option("activation"), gated=is_gated(problem))
        return problem

    def signature(self, problem: Problem) -> Signature:
        m, n, k, experts, top = (size for _, size in problem.dims)
        (up, down), (element, _) = layouts_of(problem), ELEMENTS[problem.option("dtype")]
        gated, floats = is_gated(problem), "float, or the type of x"
        gate = "[EXPERTS][N][K], packed" if gated else "null: these experts have no gate"

        def bias(name: str, size: str, count: int) -> Operand:
            doc = f"[EXPERTS][{size}], of bias_bytes each: {floats}; or null" if count else "null"
            return Operand(name, "void", doc, 2 * experts * count, 2, optional=True)

        inputs = (
            Operand("x", element, "[tokens][K], with at most M tokens", 2 * m * k, 16, copied=True),
            Operand("up", "u8", "[EXPERTS][N][K], packed", up.nbytes, 16, cold=True),
            Operand("gate", "u8", gate, gated * up.nbytes, 16, optional=not gated, cold=True),
            Operand("down", "u8", "[EXPERTS][K][N], packed", down.nbytes, 16, cold=True),
            Operand("topk_ids", "void", "[tokens][TOP], signed integers of id_bytes each", 4 * m * top, 4),
            Operand("topk_weights", "void", f"[tokens][TOP], of weight_bytes each: {floats}", 4 * m * top, 2),
            bias("gate_bias", "N", gated * n),
            bias("up_bias", "N", n),
            bias("down_bias", "K", k),
        )
        integers = {
            "tokens": m,
            "out_stride_m": k,
            "out_stride_n": 1,
            "id_bytes": 4,
            "weight_bytes": 4,
            "bias_bytes": 2,
        }
        return Signature(inputs, Operand("out", element, "[tokens][K]", 2 * m * k, 2), integers, ("limit",))

    def default(self, problem: Problem, target: Target) -> Config:
        """There is no cost model: on measured layers one chose no better than these rules, and shortened no search."""
        direct, bulk, ring, on_wgmma, gemm, in_fp8, even = self.kernels
        if problem.compute == "fp8":
            require_fp8(problem, target)
            return in_fp8.default(problem, target)
        if problem["m"] == 1 and problem["top"] <= 32:  # a down block has a warp for each choice
            return (even if even.is_faster(problem, target) else direct).default(problem, target)
        if mean_tokens(problem) >= 8 and problem["m"] > 16 and not wgmma.unavailable(problem, target):
            return on_wgmma.default(problem, target)
        if mean_tokens(problem) >= 16 and problem["m"] > 16 and not target.has("wgmma"):
            config = gemm.default(problem, target)
            if all(launch.grid[0] < 1 << 31 for launch in gemm.schedule(problem, target, config).launches):
                return config
        return (bulk if target.has("tma") else ring).default(problem, target)

    def fp8_is_faster(self, problem: Problem, target: Target) -> bool:
        """With fewer tokens for each expert, reading and decoding the weights sets the time."""
        return mean_tokens(problem) >= 48

    def template_values(self, problem: Problem) -> dict[str, object]:
        up, down = layouts_of(problem)
        own = {"up_layout": up, "down_layout": down, "usual_limit": LIMITS.get(problem.option("activation"))}
        return super().template_values(problem) | own

    def flops(self, problem: Problem) -> int:
        return 2 * (2 + is_gated(problem)) * problem["m"] * problem["top"] * problem["n"] * problem["k"]

    def read_bytes(self, problem: Problem) -> int:
        """The bytes of as many experts as tokens choose on average, if all are equally popular."""
        unchosen = max(0.0, 1 - problem["top"] / problem["experts"]) ** problem["m"]
        return round(problem["experts"] * (1 - unchosen) * _expert_bytes(problem))

    def bytes_read(self, problem: Problem, calls: Sequence[Arguments]) -> int:
        """The bytes of the experts that these calls choose."""
        ids = torch.cat([call.inputs[4].flatten() for call in calls])
        return len(chosen_experts(ids, problem["experts"])) * _expert_bytes(problem)

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        require_count(self.name, "inputs", arguments.inputs, ("x", *STACKS, "topk_ids", "topk_weights", *BIASES))
        x, up, gate, down, ids, weights, *biases = arguments.inputs
        layer = Description.parse(str(arguments.layout))
        variant, (experts, n, k) = layer.checked_variant(), layer.up.shape
        _check_stacks(layer, (up, gate, down))
        in_float32 = str(arguments.layout).startswith(IN_FLOAT32)
        require_dtype("x", x, *DTYPE.values, *["float32"] * in_float32)
        if in_float32 and not x.is_cpu:
            raise TypeError(
                f"a float32 input works only on the CPU, but it is on {x.device}: "
                "convert the model with .to(device, torch.bfloat16)"
            )
        _check_operands(layer, x, ids, weights, biases)
        shape = tuple(x.shape)
        strides = output_strides(out, shape, torch.empty(shape, device="meta").stride(), dtype_name(x.dtype))
        tokens, top = math.prod(shape[:-1]), ids.shape[-1]
        if not isinstance(tokens * top, int) or not tokens:  # under torch.compile the counts may be symbolic
            return Binding(None, (), shape, strides, x.dtype)
        problem = self.problem(
            (tokens, n, k, experts, top), dtype=None if x.dtype == torch.float32 else x.dtype, **variant
        )
        bias_bytes = next((bias.element_size() for bias in biases if bias is not None), 2)
        sizes = (ids.element_size(), weights.element_size(), bias_bytes)
        return Binding(problem, (tokens, token_stride(shape, strides), strides[-1], *sizes), shape, strides, x.dtype)

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        return random_layer(problem, generator)

    def timed_calls(self, problem: Problem, example: Arguments, generator: torch.Generator) -> Sequence[Arguments]:
        others = cold_cycle(Routing(*example.inputs[4:6]), problem["experts"], generator)[1:]
        return [example, *(with_routing(example, routing) for routing in others)]

    def expected(self, arguments: Arguments) -> Expected:
        return expected(arguments).map(lambda tensor: tensor.view(arguments.inputs[0].shape))

    def reference(self, arguments: Arguments) -> Tensor:
        return result(arguments, torch.float32 if arguments.inputs[0].dtype == torch.float32 else torch.float64)


def _expert_bytes(problem: Problem) -> int:
    up, down = layouts_of(problem)
    return (1 + is_gated(problem)) * up.expert_bytes + down.expert_bytes


def _check_stacks(layer: Description, stacks: Sequence[Tensor]) -> None:
    for name, data, layout in zip(STACKS, stacks, (layer.up, layer.gate, layer.down), strict=True):
        if layout:
            require_fit(name, data, layout)
        elif data is not None:
            raise ValueError(f"{name} is given, but the experts are described as having none")


def _check_operands(
    layer: Description, x: Tensor, ids: Tensor, weights: Tensor, biases: Sequence[Tensor | None]
) -> None:
    """Check everything of a call but its stacks and the dtype of x."""
    if not x.dim() or x.shape[-1] != layer.up.k:
        raise ValueError(f"x must have shape [..., k] with k = {layer.up.k}, as the experts have, not {list(x.shape)}")
    require_dtype("topk_ids", ids, "int32", "int64")
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1] or not 0 < ids.shape[-1] <= MOST_TOP:
        wanted = ", ".join([*map(str, x.shape[:-1]), "top"])
        raise ValueError(
            f"topk_ids must have shape [{wanted}] to match x, with top from 1 to {MOST_TOP}, not {list(ids.shape)}"
        )
    require_dtype("topk_weights", weights, "float32", dtype_name(x.dtype))
    require_shape("topk_weights", weights, ids.shape, "to match topk_ids")
    check_biases(layer, biases)
    given = {name: bias for name, bias in zip(BIASES, biases, strict=True) if bias is not None}
    for name, bias in given.items():
        require_dtype(name, bias, dtype_name(x.dtype), "float32")
    if len({bias.dtype for bias in given.values()}) > 1:
        raise TypeError(f"{' and '.join(given)} must have one dtype")
    for name, tensor in ({"x": x, "topk_ids": ids, "topk_weights": weights} | given).items():
        require_contiguous(name, tensor)


def check_biases(layer: Description, biases: Sequence[Tensor | None]) -> None:
    for name, bias, layout in zip(BIASES, biases, (layer.gate, layer.up, layer.down), strict=True):
        if bias is not None:
            if layout is None:
                raise ValueError(f"{name} is given, but there is no gate")
            require_shape(name, bias, (layout.experts, layout.n), f"to match {name.removesuffix('_bias')}")
