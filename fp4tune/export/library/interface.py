"""A function's C parameters, from its family's signature and export template."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2

from fp4tune.codegen.jinja import environment, read_template
from fp4tune.codegen.operands import Operand
from fp4tune.codegen.problem import Problem
from fp4tune.export.library.functions import Function
from fp4tune.export.library.outline import marked
from fp4tune.export.single_file import FRAME, WORKSPACE_ALIGNMENT, comment, shape_text, template_name
from fp4tune.families import get_family
from fp4tune.families.packed import PackedFamily
from fp4tune.user_kernels.kernel import alignment_of

# These blocks of a family's template hold code that needs the kernel in the same file.
_SINGLE_FILE_BLOCKS = ("declarations", "host", "arguments")


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Operand, ...]
    output: Operand
    counts: tuple[str, ...]  # the signature's integers that are parameters
    factors: tuple[str, ...]  # its factors that are parameters
    used_factors: tuple[str, ...]  # those of them that this variant reads
    alignments: Mapping[str, int]
    layouts: Mapping[str, str]  # in words

    @property
    def parameters(self) -> list[str]:
        return [
            *(f"const void* {operand.name}" for operand in self.inputs),
            f"void* {self.output.name}",
            *(f"int64_t {count}" for count in self.counts),
            *(f"float {factor}" for factor in self.factors),
            "void* workspace",
            "cudaStream_t stream",
        ]


@cache
def library_environment(*, with_marks: bool = False) -> jinja2.Environment:
    """In it, a family's export template fills the blocks of the template named `frame`, not those of a single file.

    With marks, what is rendered is for `outline`.
    """

    def load(name: str) -> str:
        if name == FRAME:
            return "%% extends frame\n"
        return marked(read_template(name)) if with_marks else read_template(name)

    return environment().overlay(loader=jinja2.FunctionLoader(load))


def framed(problem: Problem, frame: str | jinja2.Template, *, with_marks: bool = False, **values: Any) -> Any:
    """A family's export template in a frame. It turns into its text, and has the variables that the template sets."""
    family = get_family(problem.family)
    template = library_environment(with_marks=with_marks).get_template(template_name(family, "cu"))
    own = [name for name in _SINGLE_FILE_BLOCKS if name in template.blocks]
    if own and not isinstance(family, PackedFamily):
        raise ValueError(
            f"{family.name} cannot be part of a library, because its export template has the block {own[0]}: "
            "export it as cu"
        )
    context = {
        **family.template_values(problem),
        "family": family,
        "problem": problem,
        "variant": dict(problem.variant),
        "signature": family.signature(problem),
        "comment": comment,
        "shape_text": shape_text,
        "WORKSPACE_ALIGNMENT": WORKSPACE_ALIGNMENT,
    }
    return template.make_module(context | values | {"frame": frame})


def interface_of(function: Function, **values: Any) -> Interface:
    family, problem = function.family, function.problem
    signature, declared = family.signature(problem), framed(problem, library_environment().from_string(""), **values)
    operands, factors = (*signature.inputs, signature.output), tuple(getattr(declared, "factors", ()))
    return Interface(
        signature.inputs,
        signature.output,
        tuple(getattr(declared, "counts", ())),
        # An engine calls these families through the manifest's pointers, so all their variants have one type.
        signature.factors if isinstance(family, PackedFamily) else factors,
        factors,
        {each.name: each.alignment for each in operands}
        | getattr(declared, "alignments", {})
        | {each.name: alignment_of(each) for each in operands if function.is_users},
        {each.name: each.doc for each in operands} | getattr(declared, "layouts", {}),
    )
