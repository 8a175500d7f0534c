"""What these families share: m tokens of k 16-bit elements, and weights that are ordinary tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import MappingProxyType

from fp4tune.checks import dtype_name, output_strides, require_contiguous, require_dtype, require_shape
from fp4tune.codegen.family import Family, Option
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.operands import ELEMENTS, Binding, Operand
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.packed import DTYPE, bucket
from fp4tune.formats.nibbles import random_normal
from fp4tune.lazy_torch import Tensor, torch

VECTOR = 8  # the elements of one load
LONGEST_ROW = 1 << 15  # that a block holds in its registers
THREADS = Knob("threads", (32, 128, 256, 512), "in the block that takes one token")


class StepFamily(Family):
    dimensions: MappingProxyType[str, int | None] = MappingProxyType({"m": None, "k": None})
    options: tuple[Option, ...] = (DTYPE,)
    serves_neighbours = False
    longest_row: float = LONGEST_ROW
    vector = VECTOR

    def validate(self, problem: Problem) -> Problem:
        if problem["k"] % self.vector:
            raise ValueError(f"k must be a multiple of {self.vector}, not {problem['k']}")
        if problem["k"] > self.longest_row:
            raise ValueError(f"k of {self.name} must be at most {self.longest_row}, not {problem['k']}")
        return problem.with_size("m", bucket(problem["m"]))

    def template_values(self, problem: Problem) -> dict[str, object]:
        return {"element": element_of(problem)}

    def _binding(
        self,
        x: Tensor,
        out: Tensor | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        sizes: dict,
        integers: tuple[int, ...] = (),
        /,
        **variant: object,
    ) -> Binding:
        """For a dense result. `sizes` are the dimensions besides m and k, and `integers` follow the token count."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if out is not None:
            output_strides(out, shape, strides, dtype_name(dtype))
            require_contiguous("out", out)
        tokens = math.prod(x.shape[:-1])
        if not isinstance(tokens, int) or not tokens:  # under torch.compile the count may be symbolic
            return Binding(None, (), tuple(shape), strides, dtype)
        problem = self.problem({"m": tokens, "k": x.shape[-1], **sizes}, **{"dtype": x.dtype} | variant)
        return Binding(problem, (tokens, *integers), tuple(shape), strides, dtype)


class BlockPerToken(TemplateKernel):
    """A block holds one token's row in its registers."""

    name = "row"
    knobs = (THREADS,)

    def __init__(self, function: str) -> None:
        self.function, self.template = function, f"step/{function}.cu.j2"

    def illegal(self, problem: Problem, target: Target, config: Config) -> str | None:
        return "a thread would hold too much of the row" if problem["k"] > 8 * VECTOR * config["threads"] else None

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        return Schedule((Launch(self.function, (problem["m"], 1, 1), config["threads"], overlap=target.has("pdl")),))

    @classmethod
    def default(cls, problem: Problem) -> Config:
        """Two loads for each thread."""
        enough = (threads for threads in THREADS.values if 2 * VECTOR * threads >= problem["k"])
        return {"kernel": cls.name, "threads": next(enough, THREADS.values[-1])}


def element_of(problem: Problem) -> str:
    return ELEMENTS[problem.option("dtype")][0]


def rows(problem: Problem, name: str, doc: str = "[tokens][K]", *, optional: bool = False) -> Operand:
    """An operand with a row of k for each token."""
    return Operand(name, element_of(problem), doc, 2 * problem["m"] * problem["k"], 16, optional, copied=True)


def unused(name: str, element: str) -> Operand:
    return Operand(name, element, "null", 0, 16, optional=True)


def require_rows(name: str, x: Tensor, dtypes: Sequence[str] = DTYPE.values) -> None:
    require_dtype(name, x, *dtypes)
    if not x.dim():
        raise ValueError(f"{name} must have shape [..., k], not []")
    require_contiguous(name, x)


def require_like(name: str, tensor: Tensor | None, shape: Sequence[int], *dtypes: torch.dtype) -> None:
    """An operand, if it is given, has this shape and one of these dtypes, and is dense."""
    if tensor is not None:
        require_dtype(name, tensor, *map(dtype_name, dtypes))
        require_shape(name, tensor, shape, "to match the other operands")
        require_contiguous(name, tensor)


def require_matrix(name: str, weight: Tensor, x: Tensor, dtypes: Sequence[str] = DTYPE.values) -> int:
    """The rows of a weight that x can be multiplied by."""
    require_rows("x", x, dtypes)
    require_dtype(name, weight, dtype_name(x.dtype))
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"{name} must have shape [n, k] with k = {x.shape[-1]}, as x has, not {list(weight.shape)}")
    require_contiguous(name, weight)
    return weight.shape[0]


def random_operand(problem: Problem, generator: torch.Generator, *shape: int, size: float = 1) -> Tensor:
    return random_normal(generator, *shape).mul_(size).to(getattr(torch, problem.option("dtype")))
