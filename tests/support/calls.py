"""Each public op with example tensors, for the tests that every op must pass."""

from dataclasses import dataclass

import torch
from cases import example

import fp4tune
from fp4tune.codegen.operands import Arguments
from fp4tune.families import get_family
from fp4tune.formats.layout import Layout
from fp4tune.formats.weight import QuantizedWeight


def weight(arguments, index):
    return QuantizedWeight(arguments.inputs[index], Layout.parse.__wrapped__(arguments.layout))


OPS = {
    "nvfp4-gemv": lambda a, out: fp4tune.nvfp4_gemv(*a.inputs[:4], alpha=a.factors[0], out=out),
    "int4-gemv": lambda a, out: fp4tune.int4_gemv(*a.inputs, out=out),
    "nvfp4-dual-gemm": lambda a, out: fp4tune.nvfp4_dual_gemm(
        *a.inputs[:6], alpha1=a.factors[0], alpha2=a.factors[1], out=out
    ),
    "linear": lambda a, out: fp4tune.linear(a.inputs[0], weight(a, 1), a.inputs[2], out=out),
    "swiglu": lambda a, out: fp4tune.swiglu(a.inputs[0], weight(a, 1), weight(a, 2), out=out),
}
# Between them, these take a workspace, a second launch, a cluster and a tensor map.
SHAPES = [
    ("nvfp4-gemv", "130x576x2"),
    ("nvfp4-gemv", "3x131072"),
    ("int4-gemv", "130x576"),
    ("int4-gemv", "3x131072"),
    ("nvfp4-dual-gemm", "77x232x576x2"),
    ("linear", "128x130x576"),
    ("linear", "2x9x16384"),
    ("linear", "2x9x65536"),
    ("swiglu", "32x130x576"),
]


@dataclass
class Call:
    family: str
    arguments: Arguments

    @classmethod
    def of(cls, family, shape, device, seed=0, **options):
        return cls(family, example(get_family(family).problem(shape, **options), seed, device))

    def __call__(self, out=None):
        return OPS[self.family](self.arguments, out)

    def replacing(self, index, change):
        inputs = list(self.arguments.inputs)
        inputs[index] = change(inputs[index])
        return Call(self.family, self.arguments._replace(inputs=tuple(inputs)))

    def check(self, result):
        if result.is_cuda:
            torch.cuda.synchronize()
        assert get_family(self.family).expected(self.arguments).mismatch(result) is None
