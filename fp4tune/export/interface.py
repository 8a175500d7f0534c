"""The C interface of an exported operation, from its family's signature and export template."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fp4tune.codegen.jinja import TEMPLATES, environment
from fp4tune.codegen.kernel import Config, Schedule, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.export.text import WRITERS, rendered
from fp4tune.families import BUILT_IN, get_family
from fp4tune.families.fp8 import TRUNCATION
from fp4tune.families.packed import PackedFamily, format_of, layout_of
from fp4tune.formats.layout import Layout
from fp4tune.user_kernels.contract import SWIZZLED, Contract, signed_scales
from fp4tune.user_kernels.kernel import alignment_of, user_kernel

WORKSPACE_ALIGNMENT = 256  # what cudaMalloc gives
_USERS_LINEAR = "export/user/linear.cu.j2"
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
    """The launcher called `name` and its companions, in a single file or in the library that has `prefix`.

    With `fp8_range` its weights must fit FP8 even if the problem is exact, since FP8 kernels read them too.
    """

    def __init__(
        self,
        name: str,
        problem: Problem,
        target: Target,
        config: Config,
        schedule: Schedule,
        prefix: str | None = None,
        fp8_range: bool = False,
    ) -> None:
        family = get_family(problem.family)
        self.name, self.signature, self.contract = name, family.signature(problem), None
        if kernel := user_kernel(config):
            self.contract = kernel.contract(problem, target)
            sizes = dict(zip(self.contract.packed, kernel.schedule(problem, target, config).packed_bytes, strict=True))
            inputs = (
                replace(each, nbytes=sizes.get(each.name, each.nbytes)) for each in self.contract.signature.inputs
            )
            self.signature = replace(self.contract.signature, inputs=tuple(inputs))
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
            "fp8_range": fp8_range or problem.compute == "fp8",
            "FP8_TRUNCATION": TRUNCATION,
            "WORKSPACE_ALIGNMENT": WORKSPACE_ALIGNMENT,
        }
        own = _USERS_LINEAR if kernel and family.packed_weights else f"{family.export_folder}/{family.name}.cu.j2"
        template = environment().get_template(own if (TEMPLATES / own).is_file() else _BASE_TEMPLATE)
        declared: Any = template.make_module(WRITERS | self._values)
        self.own_blocks = set(template.blocks) if template.name == own else set()
        self.blocks: Mapping[str, str] = declared.block_texts
        self.arguments_of = declared.arguments_of  # the block `arguments`, for a launch
        self.varied: str | None = getattr(declared, "varied", None)
        self.judges: bool = getattr(declared, "judges", False)  # its check defines `is_right` itself
        self.counts = tuple(getattr(declared, "counts", ()))  # the signature's integers that are parameters
        self.integers = (*self.counts, *getattr(declared, "sizes", ()))  # with those that have no upper limit
        self.used_factors = tuple(getattr(declared, "factors", ()))
        self.layouts = {each.name: each.doc for each in self.pointers} | getattr(declared, "layouts", {})
        self.alignments = {each.name: each.alignment for each in self.pointers} | getattr(declared, "alignments", {})
        if self.contract:
            self._restrict(self.contract, problem)
        is_packed = isinstance(family, PackedFamily) and not kernel
        # An engine calls a library's layers through the manifest's pointers, so all variants of a family have one type.
        self.factors = self.signature.factors if prefix and is_packed else self.used_factors
        self.plain_members = _plain_members(problem) if is_packed else {}
        self.packers = self._packers(layout_of(problem), prefix) if is_packed else []

    @property
    def parameters(self) -> list[str]:
        return [
            *(f"{each.qualifier}void* {each.name}" for each in self.signature.inputs),
            f"void* {self.signature.output.name}",
            *(f"int64_t {integer}" for integer in self.integers),
            *(f"float {factor}" for factor in self.factors),
            "void* workspace",
            "cudaStream_t stream",
        ]

    @property
    def packing_parameters(self) -> list[str]:
        """Of the function that runs a user's own packing kernels."""
        assert self.contract
        sources = (f"const void* {each.name}" for each in self.contract.sources)
        return [*sources, *(f"void* {name}" for name in self.contract.packed), "cudaStream_t stream"]

    def _restrict(self, contract: Contract, problem: Problem) -> None:
        """Fit the parameters, their descriptions and the self-check to what a user's kernel takes."""
        pointers, absent = (*self.pointers, *contract.sources), contract.absent
        self.alignments |= {each.name: alignment_of(each) for each in pointers}
        self.layouts |= dict.fromkeys(absent, "must be null")
        for each in self.pointers:
            if each.name.removesuffix(SWIZZLED) in contract.unsigned:
                self.layouts[each.name] += "; none may be negative"
        # A factor that the kernel takes only as a number becomes a parameter.
        numbers = [name for name in self.signature.factors if name not in absent and f"{name}_device" in absent]
        self.used_factors = tuple(dict.fromkeys([*self.used_factors, *numbers]))
        if not absent and not contract.unserved:
            return
        is_ours = get_family(problem.family) in BUILT_IN  # the self-check of another family knows of no limits
        check = is_ours and self.render(
            "export/user/case.cu.j2",
            usual=self.blocks["check"],
            contract=contract,
            numbers=numbers,
            lost=[name for name in self.signature.factors if {name, f"{name}_device"} <= {*absent}],
            scales=signed_scales(problem),
            swizzled=list(dict.fromkeys(each.name for each in pointers if each.name.endswith(SWIZZLED))),
        )
        self.blocks = {**self.blocks, "check": check or ""}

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
