"""Rendering a kernel's source: its constants, and the template that instantiates the headers."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from fp4tune.codegen import headers
from fp4tune.codegen.jinja import environment
from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.codegen.target import Target


@dataclass(frozen=True)
class Source:
    """A kernel's source: a short main part, and the headers that it includes."""

    code: str
    constants: str = ""  # the declarations of the dimensions and knobs, which are a part of `code`
    includes: tuple[str, ...] = ()  # the headers that the main part names
    headers: dict[str, str] = field(default_factory=dict, hash=False)  # the text of all, each after those that it needs
    description: str = ""  # how the kernel works, as lines for an export's banner; it is not part of `text`

    @property
    def main(self) -> str:
        """The source as one file beside its headers."""
        return "".join(f'#include "{name}"\n' for name in self.includes) + "\n" * bool(self.includes) + self.code + "\n"

    @property
    def text(self) -> str:
        """The source as one file alone."""
        if not self.headers:
            return self.main
        sections = (headers.inlined(name, text) for name, text in self.headers.items())
        parts = ("namespace fp4tune {", *sections, "}  // namespace fp4tune", headers.heading("This kernel"), self.code)
        return "\n\n".join(parts) + "\n"

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]


def with_headers(code: str, constants: str = "", *, outside: bool = False) -> Source:
    """Rendered code, with the headers that it includes. It sees the names of the namespace fp4tune.

    Code from `outside` the package gets a namespace of its own, where its names hide any that the headers may gain.
    """
    names = dict.fromkeys(headers.INCLUDE.findall(code) or ["library.cuh"])
    code = "\n\n".join(filter(None, (constants.strip(), headers.INCLUDE.sub("", code).strip())))
    if outside:
        code = f"namespace outside {{\n\n{code}\n\n}}  // namespace outside\nusing namespace outside;"
    includes = tuple(sorted(map(headers.short_name, names)))
    return Source(f"using namespace fp4tune;\n\n{code}", constants.strip(), includes, headers.gather(names))


def _split_description(body: str) -> tuple[str, str]:
    """A built-in template's leading comment, without its slashes, and the rest of the template."""
    body = body.lstrip("\n")
    end = next(re.finditer(r"^(?!//)", body, re.M)).start()
    return re.sub(r"(?m)^// ?", "", body[:end]).rstrip(), body[end:].lstrip("\n")


def render(problem: Problem, target: Target, config: Config, **values: object) -> Source:
    """The source of a legal config of a kernel that is no library call. Its templates also see `values`."""
    family = get_family(problem.family)
    if reason := family.illegal(problem, target, config):
        raise ValueError(f"this config cannot run {problem} on {target.arch}: {reason}")
    kernel = family.kernel(config)
    if not isinstance(kernel, TemplateKernel):
        raise ValueError(f"{kernel.name} is a library call and has no source")
    if (whole := kernel.whole_source(problem, target, config)) is not None:
        return Source(whole)
    context = template_context(kernel, problem, target, config) | values
    constants, operands, body = (
        environment().get_template(name).render(context)
        for name in ("constants.cu.j2", "operands.cu.j2", kernel.template)
    )
    if Path(kernel.template).is_absolute():
        return with_headers(f"{operands}\n{body}", constants, outside=True)
    description, body = _split_description(body)
    return replace(with_headers(f"{operands}\n{body}", constants), description=description)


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
    }
