"""Routing: the residual add and the norm if they are wanted, the router's product, and the top-k."""

from __future__ import annotations

import math
from types import MappingProxyType

from fp4tune.codegen.family import Option
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.packed import DTYPE
from fp4tune.families.step.common import (
    StepFamily,
    element_of,
    random_operand,
    require_like,
    require_matrix,
    rows,
    unused,
)
from fp4tune.families.step.linear16 import Linear16Mma, product_launch
from fp4tune.families.step.norm import NORM, bind_norm, norm_weight, random_norm_weight
from fp4tune.families.step.routing import ExpectedRouting, Router, Rule
from fp4tune.integers import ceil_div, round_up
from fp4tune.lazy_torch import Tensor, torch

MOST = {"experts": 512, "top": 32, "groups": 32}
BLOCKS = Knob("blocks", (2, 4, 8), "in a cluster, which share the experts")
TOKENS = Knob("tokens", (1, 2, 4, 8), "that a cluster routes")
_WARPS = 16
_MOST_NORMALIZED = 1 << 15  # elements in one block


class RouteCluster(TemplateKernel):
    name = "cluster"
    template = "step/route.cu.j2"
    knobs = (BLOCKS, TOKENS)

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        if not target.has("clusters"):
            return f"{target.arch} has no clusters"
        if problem.option("norm") != "none" and config["tokens"] * problem["k"] > _MOST_NORMALIZED:
            return "a thread would hold too much of the rows"
        return None

    def wasteful(self, problem: Problem, target: Target, config: Config) -> str | None:
        idle = config["tokens"] > problem["m"] or 8 * config["blocks"] >= 2 * max(16, problem["experts"])
        return "there are too few tokens or experts" if idle else None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        blocks, tokens = config["blocks"], config["tokens"]
        sums, logits = 4 * _WARPS * 32, 8 * problem["experts"]  # at most, for each token
        row = 0 if problem.option("norm") == "none" else 2 * problem["k"] + 64
        grid, shared = (ceil_div(problem["m"], tokens) * blocks, 1, 1), tokens * (sums + logits + row) + logits + 64
        return Schedule((Launch("route", grid, 32 * _WARPS, shared, blocks, overlap=target.has("pdl")),))


class RouteApart(Linear16Mma):
    name = "apart"
    template = "step/route_apart.cu.j2"

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        m, experts, pdl = problem["m"], problem["experts"], target.has("pdl")
        norm = [] if problem.option("norm") == "none" else [Launch("route_norm", (m, 1, 1), 512, overlap=pdl)]
        choice = Launch("route_choice", (m, 1, 1), round_up(experts, 32), overlap=pdl)
        return Schedule((*norm, product_launch("route_product", m, experts, target, config), choice), 4 * m * experts)


class Route(StepFamily):
    name = "route"
    summary = "each token's experts and their weights, from the top-k of the scores of x router^T"
    dimensions = MappingProxyType({"m": None, "k": None, "experts": None, "top": None, "groups": 1, "top_groups": 1})
    options = (
        DTYPE,
        Option("scoring", ("softmax", "sigmoid"), "what makes scores of the logits"),
        Option("renormalize", ("yes", "no"), "whether a token's weights are divided by their sum"),
        Option("float32_logits", ("no", "yes"), "whether the logits are left unrounded"),
        Option("norm", ("none", *NORM.values), "the residual add and RMSNorm that come first, as in rms-norm"),
    )
    kernels = (RouteCluster(), RouteApart())

    def validate(self, problem: Problem) -> Problem:
        _, _, experts, top, groups, top_groups = problem.sizes
        for name, most in MOST.items():
            if problem[name] > most:
                raise ValueError(f"{name} of {self.name} must be at most {most}, not {problem[name]}")
        if experts % groups or top_groups > groups:
            raise ValueError(f"{experts} experts cannot form {groups} equal groups, of which {top_groups} are chosen")
        if top > (offered := experts // groups * top_groups):
            raise ValueError(f"top is {top}, but there are only {offered} experts to choose from")
        return super().validate(problem)

    def signature(self, problem: Problem) -> Signature:
        (m, k, experts, top, *_), element = problem.sizes, element_of(problem)
        adds = problem.option("norm") != "none"
        inputs = (
            rows(problem, "x"),
            Operand("router", element, "[EXPERTS][K]", 2 * experts * k, 16, cold=True, copied=True),
            Operand("bias", element, "[EXPERTS], added to the logits; or null", 2 * experts, 2, True),
            Operand(
                "correction", "float", "[EXPERTS], added to the scores to choose by; or null", 4 * experts, 4, True
            ),
            Operand("padding", "u8", "[tokens], not 0 where a token gets the ids -1; or null", m, 1, True),
            rows(problem, "residual") if adds else unused("residual", element),
            norm_weight(problem, "norm_weight") if adds else unused("norm_weight", element),
        )
        doc = f"the norm and the sum, each {element} [tokens][K]; " * adds
        doc += "the weights, [tokens][TOP]; the ids, int32 [tokens][TOP]"
        out = Operand("out", "float", doc, 4 * m * (adds * k + 2 * top), 16)
        return Signature(inputs, out, {"tokens": m}, ("scale", "eps"))

    def flops(self, problem: Problem) -> int:
        return 2 * math.prod(problem.sizes[:3])

    def default(self, problem: Problem, target: Target) -> Config:
        """On an H100, one cluster is the faster up to a router of 512 KB, or of 1 MB with a norm or several tokens."""
        (m, k, experts, *_), normalizes = problem.sizes, problem.option("norm") != "none"
        if experts * k > (1 << 19 if m > 4 or normalizes else 1 << 18) or m > 64 or not target.has("clusters"):
            many = m > 64 and experts > 128
            strips, k_warps, unroll, warm = (1, 16, 8, 4) if m <= 16 else (4, 8, 4, 1) if many else (2, 16, 4, 4)
            warm *= target.has("pdl")
            return {"kernel": "apart", "strips": strips, "k_warps": k_warps, "unroll": unroll, "warm": warm}
        wanted = min(max(2, m // 8), _MOST_NORMALIZED // 2 // k) if normalizes else max(4, m // 8)
        blocks = BLOCKS.at_most(experts / 8 * 2 - 1)
        return {"kernel": "cluster", "blocks": blocks, "tokens": TOKENS.at_most(min(m, wanted))}

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        x, router, bias, correction, padding, residual, weight = arguments.inputs
        rule, experts = Rule.parse(arguments.layout), require_matrix("router", router, x)
        require_like("bias", bias, (experts,), x.dtype)
        require_like("correction", correction, (experts,), torch.float32)
        require_like("padding", padding, x.shape[:-1], torch.bool)
        if (residual is None) != (weight is None):
            raise ValueError("residual and norm_weight go together: pass both or neither")
        norm = "none" if weight is None else bind_norm(x, residual, "norm_weight", weight, gemma=rule.gemma)
        words = math.prod(x.shape[:-1]) * (2 * rule.top + (0 if weight is None else x.shape[-1]))
        sizes = {"experts": experts, "top": rule.top, "groups": rule.groups, "top_groups": rule.top_groups}
        variant = {"scoring": rule.scoring, "renormalize": rule.renormalize, "float32_logits": rule.float32_logits}
        return self._binding(x, out, (words,), torch.float32, sizes, norm=norm, **variant)

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        """As in real models, a sigmoid comes with a correction, and a softmax may have a bias."""
        (m, k, experts, top, groups, top_groups), variant = problem.sizes, dict(problem.variant)
        x, residual = (random_operand(problem, generator, m, k) for _ in range(2))
        router, bias = (random_operand(problem, generator, experts, *row, size=k**-0.5) for row in ((k,), ()))
        biases = (bias, None) if variant["scoring"] == "softmax" else (None, bias.float())
        norm = (None, None) if variant["norm"] == "none" else (residual, random_norm_weight(problem, generator))
        switches = (variant["renormalize"] == "yes", variant["float32_logits"] == "yes", variant["norm"] == "gemma")
        rule = Rule(top, groups, top_groups, variant["scoring"], *switches)
        return Arguments((x, router, *biases, None, *norm), (2.5, 0.125), str(rule))

    def expected(self, arguments: Arguments) -> ExpectedRouting:
        exact = self.reference(arguments).double()
        return ExpectedRouting(exact, torch.zeros_like(exact), Router(arguments))

    def reference(self, arguments: Arguments) -> Tensor:
        return Router(arguments).result()
