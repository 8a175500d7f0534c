"""Rendering a kernel's source: its constants, the library definitions that it uses, and its template."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.codegen.target import Target

TEMPLATES = Path(__file__).parent.parent / "templates"
# In the order that they are pasted. A definition may use those before it.
_TYPES = ("types.cuh",)
_PTX = ("ptx.cuh", "ptx_hopper.cuh", "ptx_wgmma.cuh.j2")
_HELPERS = ("numbers.cuh", "pipeline.cuh", "cluster.cuh", "aliases.cuh")
_DEFINED = re.compile(
    r"^(?:template <.*> )?(?:(?:INLINE|CONSTANT) [^(]*?(\w+)\(|(?:struct(?: alignas\(.*?\))?|using|#define) (\w+))",
    re.M,
)


@dataclass(frozen=True)
class Source:
    """A kernel's source, in the parts that let tests put host functions in the place of the PTX wrappers."""

    constants: str
    types: str
    ptx: str
    code: str

    @property
    def text(self) -> str:
        return "\n\n".join(part for part in (self.constants, self.types, self.ptx, self.code) if part) + "\n"

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]


def _load(name: str) -> str:
    return (TEMPLATES / name).read_text(encoding="utf-8")  # an absolute name stands for itself


@cache
def environment() -> jinja2.Environment:
    """`${ value }` and lines that start with `%%`: Jinja's own delimiters occur in C++ and PTX."""
    return jinja2.Environment(
        loader=jinja2.FunctionLoader(_load),
        variable_start_string="${",
        variable_end_string="}",
        block_start_string="<%",
        block_end_string="%>",
        comment_start_string="<#",
        comment_end_string="#>",
        line_statement_prefix="%%",
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )


def _identifiers(code: str) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Za-z_]\w*", re.sub(r'//.*|"(?:[^"\\\n]|\\.)*"', "", code)))


@cache
def _definitions(text: str) -> list[tuple[str, frozenset[str], frozenset[str]]]:
    """A library file's paragraphs, each with the names that it defines and those that it mentions."""
    paragraphs = re.split(r"\n\n(?=\S)", text.strip())
    return [(p, frozenset(a or b for a, b in _DEFINED.findall(p)), _identifiers(p)) for p in paragraphs]


@cache
def _library(name: str) -> str:
    return environment().get_template(f"lib/{name}").render() if name.endswith(".j2") else _load(f"lib/{name}")


def link(constants: str, code: str) -> Source:
    """Join rendered code with the library definitions that it needs, and no others."""
    needed = set(_identifiers(code))

    def used(files: tuple[str, ...]) -> list[str]:
        kept: list[str] = []
        for name in reversed(files):
            for paragraph, defines, mentions in reversed(_definitions(_library(name))):
                if defines & needed:
                    kept.insert(0, paragraph)
                    needed.update(mentions)
        return kept

    helpers, ptx, types = used(_HELPERS), used(_PTX), used(_TYPES)
    return Source(constants.strip(), "\n".join(types), "\n\n".join(ptx), "\n\n".join([*helpers, code.strip()]))


def render(problem: Problem, target: Target, config: Config) -> Source:
    """The source of a legal config of a template."""
    family = get_family(problem.family)
    if reason := family.illegal(problem, target, config):
        raise ValueError(f"this config cannot run {problem} on {target.arch}: {reason}")
    kernel = family.kernel(config)
    if not isinstance(kernel, TemplateKernel):
        raise ValueError(f"{kernel.name} is a library call and has no source")
    schedule = kernel.schedule(problem, target, config)
    context = {
        **family.template_values(problem),
        "problem": problem,
        "variant": dict(problem.variant),
        "signature": family.signature(problem),
        "knobs": kernel.knobs,
        "config": config,
        "schedule": schedule,
        "clustered": any(launch.cluster > 1 for launch in schedule.launches),
    }
    constants, operands, body = (
        environment().get_template(name).render(context)
        for name in ("constants.cu.j2", "operands.cu.j2", kernel.template)
    )
    return link(constants, f"{operands}\n{body}")
