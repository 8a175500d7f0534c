"""With PDL, a kernel's first weights are on their way before it waits. ptxas moves some loads behind the wait."""

import re

import pytest
from sass import disassemble

from fp4tune.codegen.compile import compile_source
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.families import get_family

HOPPER = Target.for_arch("sm_90a")
EVEN = {"kernel": "even", "strips": 4, "row_warps": 1, "k_warps": 16, "unroll": 1, "blocks": 1, "equal": 1}
MMA = {
    "kernel": "mma",
    "tokens": 8,
    "tiles": 2,
    "k_warps": 16,
    "unroll": 1,
    "vector": 16,
    "cache": "wide",
    "prefetch": 1,
}
RING = {"kernel": "ring", "tokens": 16, "tiles": 2, "row_warps": 1, "k_warps": 8, "stages": 3}


def code_loads_before_the_wait(source):
    before, wait, _ = disassemble(compile_source(source, HOPPER.arch)).partition("ACQBULK")
    assert wait
    return len(re.findall(r"LDG(?:STS)?\.E\S*\.128", before))


@pytest.mark.parametrize(
    ("name", "shape", "weights", "config", "loads"),
    [
        ("linear", "1x4096x4096", "int4", EVEN, 4),
        ("swiglu", "16x2048x4096", "nvfp4", EVEN, 4),
        ("linear", "1x4096x4096", "int4", MMA, 4),
        ("swiglu", "8x2048x4096", "nvfp4", MMA | {"k_warps": 8, "unroll": 2, "prefetch": 0}, 8),
        ("linear", "16x4096x4096", "nvfp4", RING, 8),
    ],
)
def test_weights_are_fetched_before_the_wait(name, shape, weights, config, loads):
    problem = get_family(name).problem(shape, weights=weights)
    assert code_loads_before_the_wait(render(problem, HOPPER, config | {"split": 1, "overlap": 1}).text) >= loads
