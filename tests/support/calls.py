"""Each public op with example tensors, for the tests that every op must pass."""

from dataclasses import dataclass, replace

import formulas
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
FORMULAS = {
    "nvfp4-gemv": lambda a: formulas.nvfp4_gemv(*a.inputs[:4], *a.factors),
    "int4-gemv": lambda a: formulas.int4_gemv(*a.inputs),
    "nvfp4-dual-gemm": lambda a: formulas.nvfp4_dual_gemm(*a.inputs[:6], *a.factors),
    "linear": lambda a: formulas.linear(a.inputs[0], weight(a, 1), a.inputs[2]),
    "swiglu": lambda a: formulas.swiglu(a.inputs[0], weight(a, 1), weight(a, 2)),
}
# Between them, these take a workspace, a second launch, a cluster and a TMA descriptor.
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
SMALL = {
    "nvfp4-gemv": "16x256",
    "int4-gemv": "16x256",
    "nvfp4-dual-gemm": "3x16x64",
    "linear": "4x16x64",
    "swiglu": "4x16x64",
}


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

    def by_formula(self):
        return torch.from_numpy(FORMULAS[self.family](self.arguments))

    def check(self, result):
        """On the CPU the result is the family's reference, so only the tolerance may come from the family."""
        if result.is_cuda:
            torch.cuda.synchronize()
        expected = get_family(self.family).expected(self.arguments)
        assert replace(expected, exact=self.by_formula().to(expected.exact.device)).mismatch(result) is None
