"""The expert layer as two grouped GEMMs on FP8 tensor cores."""

import math

from fp4tune.codegen.kernel import Config, Schedule
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families import fp8, wgmma
from fp4tune.families.moe import launches
from fp4tune.families.moe.launches import Product
from fp4tune.families.moe.wgmma import MoeWgmma


class MoeFp8(MoeWgmma):
    name = "fp8"
    template = "moe/fp8.cu.j2"
    compute = "fp8"
    knobs = (fp8.TOKENS, launches.WIDTHS, *launches.for_both(wgmma.GROUPS), *fp8.PIPELINE)
    usual_unroll = 2
    default_tiles = ((40, 64, 4), (80, 128, 4), (320, 192, 4), (math.inf, 256, 4))

    def shared_bytes(self, product: Product, knobs: Config) -> int:
        return fp8.shared_bytes(knobs, product.layout, gated=product.gated)

    def launch_illegal(self, problem: Problem, target: Target, product: Product, knobs: Config) -> str | None:
        return fp8.illegal(knobs) or super().launch_illegal(problem, target, product, knobs)

    def default(self, problem: Problem, target: Target) -> Config:
        """Three warpgroups are short of registers, and an expert's tile seldom fills them."""
        return {**super().default(problem, target), "groups": 2, "down_groups": 2, "stages": 5}

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        plain, pairs = super().schedule(problem, target, config), launches.pairs(problem)
        sort, _, up, down, combine = plain.launches
        permute = fp8.quantize_launch("permute", problem["m"], problem["k"])
        quantize = fp8.quantize_launch("quantize", pairs, problem["n"])
        inputs = fp8.matrix_bytes(pairs, max(problem["n"], problem["k"]))
        return Schedule((sort, permute, up, quantize, down, combine), plain.workspace_bytes + inputs)
