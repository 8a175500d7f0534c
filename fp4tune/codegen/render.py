"""Rendering a kernel's source: its constants, the library definitions that it uses, and its template."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from fp4tune.codegen import library
from fp4tune.codegen.jinja import TEMPLATES, environment
from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.codegen.target import Target

__all__ = ["TEMPLATES", "Source", "environment", "link", "render"]


@dataclass(frozen=True)
class Source:
    """A kernel's source, in the parts that let tests put host functions in the place of the PTX wrappers."""

    constants: str
    types: str
    ptx: str
    code: str
    description: str = ""  # how the kernel works, as lines for an export's banner; it is not part of `text`

    @property
    def text(self) -> str:
        return "\n\n".join(part for part in (self.constants, self.types, self.ptx, self.code) if part) + "\n"

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]


def link(constants: str, code: str, *, outside: bool = False) -> Source:
    """Join rendered code with the library definitions that it needs. Code from `outside` keeps its own names."""
    renamed = library.names_to_avoid(f"{constants}\n{code}") if outside else {}
    types, ptx, helpers = library.needed_by(code, renamed)
    return Source(constants.strip(), "\n".join(types), "\n\n".join(ptx), "\n\n".join([*helpers, code.strip()]))


def _split_description(body: str) -> tuple[str, str]:
    """A built-in template's leading comment, without its slashes, and the rest of the template."""
    body = body.lstrip("\n")
    end = next(re.finditer(r"^(?!//)", body, re.M)).start()
    return re.sub(r"(?m)^// ?", "", body[:end]).rstrip(), body[end:].lstrip("\n")


def render(problem: Problem, target: Target, config: Config) -> Source:
    """The source of a legal config of a kernel that is no library call."""
    family = get_family(problem.family)
    if reason := family.illegal(problem, target, config):
        raise ValueError(f"this config cannot run {problem} on {target.arch}: {reason}")
    kernel = family.kernel(config)
    if not isinstance(kernel, TemplateKernel):
        raise ValueError(f"{kernel.name} is a library call and has no source")
    if (whole := kernel.whole_source(problem, target, config)) is not None:
        return Source("", "", "", whole)
    context = template_context(kernel, problem, target, config)
    constants, operands, body = (
        environment().get_template(name).render(context)
        for name in ("constants.cu.j2", "operands.cu.j2", kernel.template)
    )
    if Path(kernel.template).is_absolute():
        return link(constants, f"{operands}\n{body}", outside=True)
    description, body = _split_description(body)
    return replace(link(constants, f"{operands}\n{body}"), description=description)


def template_context(kernel: TemplateKernel, problem: Problem, target: Target, config: Config) -> dict[str, object]:
    """The values that a kernel's templates see."""
    family, schedule = get_family(problem.family), kernel.schedule(problem, target, config)
    return {
        **family.template_values(problem),
        "problem": problem,
        "variant": dict(problem.variant),
        "signature": family.signature(problem),
        "knobs": kernel.knobs,
        "config": config,
        "schedule": schedule,
        "clustered": any(launch.cluster > 1 for launch in schedule.launches),
    }
