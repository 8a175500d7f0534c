"""The C interface of an exported operation, from its family's signature and export template."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fp4tune.codegen.jinja import TEMPLATES, environment
from fp4tune.codegen.kernel import Config, Schedule, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.export.text import WRITERS, rendered
from fp4tune.families import get_family
from fp4tune.families.packed import PackedFamily, format_of, layout_of
from fp4tune.formats.layout import Layout
from fp4tune.user_kernels.kernel import alignment_of, user_kernel

WORKSPACE_ALIGNMENT = 256  # what cudaMalloc gives
_BASE_TEMPLATE = "export/standalone.cu.j2"


class Packer(NamedTuple):
    """A function that packs one kind of matrix of a layer."""

    name: str
    bytes_name: str  # of the function that gives the size of the packed weight or stack
    operands: tuple[str, ...]  # that it serves
    layout: Layout
    parameters: list[str]


def schedule_of(problem: Problem, target: Target, config: Config) -> Schedule:
    kernel = get_family(problem.family).kernel(config)
    if not isinstance(kernel, TemplateKernel):
        raise ValueError(f"{kernel.name} is a library call and has no source")
    return kernel.schedule(problem, target, config)


class Interface:
    """The launcher called `name` and its companions, in a single file or in the library that has `prefix`."""

    def __init__(
        self, name: str, problem: Problem, target: Target, config: Config, schedule: Schedule, prefix: str | None = None
    ) -> None:
        family = get_family(problem.family)
        self.name, self.signature = name, family.signature(problem)
        self.pointers = (*self.signature.inputs, self.signature.output)
        self._values = {
            **family.template_values(problem),
            "name": name,
            "prefix": prefix,
            "family": family,
            "problem": problem,
            "variant": dict(problem.variant),
            "target": target,
            "config": config,
            "signature": self.signature,
            "schedule": schedule,
            "WORKSPACE_ALIGNMENT": WORKSPACE_ALIGNMENT,
        }
        own = f"{family.export_folder}/{family.name}.cu.j2"
        template = environment().get_template(own if (TEMPLATES / own).is_file() else _BASE_TEMPLATE)
        declared: Any = template.make_module(WRITERS | self._values)
        self.own_blocks = set(template.blocks) if template.name == own else set()
        self.blocks: Mapping[str, str] = declared.block_texts
        self.arguments_of = declared.arguments_of  # the block `arguments`, for a launch
        self.varied: str | None = getattr(declared, "varied", None)
        self.counts = tuple(getattr(declared, "counts", ()))  # the signature's integers that are parameters
        self.used_factors = tuple(getattr(declared, "factors", ()))
        self.layouts = {each.name: each.doc for each in self.pointers} | getattr(declared, "layouts", {})
        self.alignments = {each.name: each.alignment for each in self.pointers} | getattr(declared, "alignments", {})
        if user_kernel(config):
            self.alignments |= {each.name: alignment_of(each) for each in self.pointers}
        is_packed = isinstance(family, PackedFamily)
        # An engine calls a library's layers through the manifest's pointers, so all variants of a family have one type.
        self.factors = self.signature.factors if prefix and is_packed else self.used_factors
        self.plain_members = _plain_members(problem) if is_packed else {}
        self.packers = self._packers(layout_of(problem), prefix) if is_packed else []

    @property
    def parameters(self) -> list[str]:
        return [
            *(f"const void* {operand.name}" for operand in self.signature.inputs),
            f"void* {self.signature.output.name}",
            *(f"int64_t {count}" for count in self.counts),
            *(f"float {factor}" for factor in self.factors),
            "void* workspace",
            "cudaStream_t stream",
        ]

    def render(self, template: str, **values: Any) -> str:
        """A template that sees this as `interface`, and all that the family's own template sees."""
        return rendered(template, **{**self._values, "interface": self, **values})

    def _packers(self, layout: Layout, prefix: str | None) -> list[Packer]:
        separate = [f"{kind} {member}" for member, kind in self.plain_members.items()]
        name, plain = self.name, [f"const {prefix}_plain_matrix* plain"] if prefix else separate
        if isinstance(down := self._values.get("down_layout"), Layout):
            parameters = [*plain, "int64_t expert", "void* stack"]
            return [
                Packer(f"{name}_pack_up", f"{name}_up_bytes", ("up", "gate"), layout, parameters),
                Packer(f"{name}_pack_down", f"{name}_down_bytes", ("down",), down, parameters),
            ]
        weights = tuple(each.name for each in self.signature.inputs if each.cold)
        return [Packer(f"{name}_pack", f"{name}_packed_bytes", weights, layout, [*plain, "void* packed"])]


def _plain_members(problem: Problem) -> dict[str, str]:
    """The C type of each part of a plain weight."""
    tensors = ["codes", "scales", *["zero_points"] * layout_of(problem).zero_points]
    return dict.fromkeys(tensors, "const void*") | dict.fromkeys(format_of(problem).numbers, "float")
