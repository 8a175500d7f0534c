"""What all the kernels of `linear` and `swiglu` share."""

from fp4tune.codegen.kernel import Knob
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.packed import format_of

OVERLAP = Knob("overlap", (0, 1), "programmatic dependent launch (PDL): fetch weights while the previous kernel runs")


def decoder_of(problem: Problem) -> str:
    """The name of the cost model's amount for decoding. Weights that are scaled after the mma decode far faster."""
    return "decode_unscaled" if format_of(problem).rounds_scaled_weights else "decode_scaled"


def gemm_is_fastest(problem: Problem, target: Target) -> bool:
    """Whether `gemm` beats the kernels for few tokens, which start sooner and so win on small products."""
    products = problem["m"] * problem["n"] * problem["k"] * (2 if problem.family == "swiglu" else 1)
    return not target.has("wgmma") and problem["m"] > 32 and products >= target.sms << 24
