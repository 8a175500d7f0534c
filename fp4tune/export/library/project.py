"""The files of a library: its header, its sources, its self-checks, an example and the CMake project."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import fp4tune
from fp4tune.codegen import headers
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import Source, render
from fp4tune.codegen.target import TABLE, Target
from fp4tune.export.interface import WORKSPACE_ALIGNMENT, Interface, schedule_of
from fp4tune.export.library.folder import Content
from fp4tune.export.library.functions import Function, layer_of
from fp4tune.export.library.manifest import Call, Layer, manifest
from fp4tune.export.single_file import export
from fp4tune.export.text import rendered
from fp4tune.families.packed import format_of
from fp4tune.formats import FORMATS
from fp4tune.formats.layout import FEW_TOKENS

_LEAST_CUDA = (12, 8)  # for cudaLibraryLoadData
# These blocks of a family's template hold code that needs the kernel in the same file.
_SINGLE_FILE_BLOCKS = ("declarations", "host", "arguments")


def library_files(
    functions: Sequence[Function], layers: Sequence[Layer], target: Target, prefix: str, calls: Sequence[Call] = ()
) -> dict[str, Content]:
    """The content of each file, by its path in the library's folder. The operands of `calls` go into one too."""
    project = _Project(functions, layers, target, prefix)
    weights = project.weight_files(calls) if any(call.operands for call in calls) else {}
    return {**project.files(), **weights}


class _Project:
    def __init__(self, functions: Sequence[Function], layers: Sequence[Layer], target: Target, prefix: str) -> None:
        self.functions, self.layers, self.target, self.prefix = functions, layers, target, prefix
        self.package = f"{prefix}_kernels"
        self.interfaces = {each.name: self._interface(each, each.problem) for each in functions}
        self.headers: dict[str, str] = {}  # of the kernels so far
        self.weight_values: dict[str, Any] = {"tensors": ()}  # what the templates see of the file of weights

    def weight_files(self, calls: Sequence[Call]) -> dict[str, Content]:
        from fp4tune.export.library import weights  # late, as it needs torch

        tensors = weights.stored_tensors(calls)
        self.weight_values = {"weights": weights, "tensors": tensors}
        data_at, data_bytes = weights.extent(tensors)
        return {
            weights.NAME: weights.file_parts(tensors),
            "src/weights.cpp": self._render("weights.cpp", data_at=data_at, data_bytes=data_bytes),
            "call_layers.c": self._render("call_layers.c"),
        }

    def files(self) -> dict[str, str]:
        sources = {name: self._render(name) for name in ("runtime.h", "runtime.cpp", "manifest.cpp")}
        checks: dict[str, str] = {}
        for function in self.functions:
            sources |= self._sources(function)
            checks |= self._checks(function)
        cuda = max(_LEAST_CUDA, TABLE[self.target.arch].cuda if self.target.arch in TABLE else _LEAST_CUDA)
        build = {
            "cuda": "{}.{}".format(*cuda),
            "headers": sorted(self.headers),
            "checks": list(checks),
        }
        plain_layouts = (
            each.render("export/library/plain_matrix.h.j2") for each in self.interfaces.values() if each.packers
        )
        numbers = dict.fromkeys(name for format in FORMATS.values() for name in format.numbers)
        return {
            "CMakeLists.txt": self._render("CMakeLists.txt", **build),
            f"cmake/{self.package}-config.cmake": self._render("config.cmake", **build),
            f"include/{self.package}.h": self._render(
                "header.h", formats=dict.fromkeys(plain_layouts), numbers=numbers
            ),
            "manifest.json": manifest(self.functions, self.layers, self.target),
            "example.c": self._example(),
            **{f"src/{path}": text for path, text in sources.items()},
            **{f"src/common/{name}": text for name, text in self.headers.items()},
            **{f"tests/{name}.cpp": text for name, text in checks.items()},
        }

    def _interface(self, function: Function, problem: Problem) -> Interface:
        """A family's template sees the config and the schedule of the largest bucket."""
        chosen = function.kernels[-1]
        schedule = schedule_of(chosen.problem, self.target, chosen.config)
        in_fp8 = bool(function.fp8_buckets)
        interface = Interface(function.name, problem, self.target, chosen.config, schedule, self.prefix, in_fp8)
        if block := next((each for each in _SINGLE_FILE_BLOCKS if each in interface.own_blocks), None):
            raise ValueError(
                f"{problem.family} cannot be part of a library, because its export template has the block {block}: "
                "export it as cu"
            )
        return interface

    def _render(self, name: str, **values: Any) -> str:
        return rendered(
            f"export/library/{name}.j2",
            prefix=self.prefix,
            package=self.package,
            version=fp4tune.__version__,
            target=self.target,
            functions=self.functions,
            interfaces=self.interfaces,
            layers=self.layers,
            WORKSPACE_ALIGNMENT=WORKSPACE_ALIGNMENT,
            **self.weight_values,
            **values,
        )

    def _sources(self, function: Function) -> dict[str, str]:
        """By their paths under src. A kernel's file has only device code, which nvcc compiles several times faster."""
        name, interface = function.name, self.interfaces[function.name]
        if function.is_users:  # its single file has the launcher that the header declares
            (own,) = function.kernels
            return {f"{name}.cu": export(own.problem, own.target, own.config, provenance=own.reason, name=name)}
        files, schedules = {}, {}
        for stem, each in zip(function.stems, function.kernels, strict=True):
            source = render(each.problem, each.target, each.config)
            self._add_headers(source)
            files[f"{name}/{stem}.cu"] = interface.render(
                "export/library/kernel.cu.j2",
                source=source,
                problem=each.problem,
                config=each.config,
                reason=each.reason,
            )
            schedules[stem] = schedule_of(each.problem, each.target, each.config)
        launcher = interface.render(
            "export/library/launch.cpp.j2", function=function, schedules=schedules, token_bytes=_token_bytes(function)
        )
        return files | {f"{name}/launch.cpp": launcher}

    def _add_headers(self, source: Source) -> None:
        """A header from outside the package goes by its file's name, also where another includes it."""
        for name, text in source.headers.items():
            text = headers.INCLUDE.sub(lambda line: f'#include "{headers.short_name(line[1])}"\n', text)
            if self.headers.setdefault(name, text) != text:
                raise ValueError(f"two different headers are called {name}, and a library has one folder for them")
            if not re.fullmatch(r"\w[\w./-]*", name):
                raise ValueError(f"the header {name!r} needs a name of letters, digits, dots, dashes and underscores")

    def _checks(self, function: Function) -> dict[str, str]:
        """The self-check programs, by name. A family from another package need not have any."""
        programs, groups = {}, _checked_counts(function)
        for problem, counts in groups.items():
            interface = self._interface(function, problem)
            name = function.name + (f"_up_to_{counts[-1]}" if len(groups) > 1 else "")
            if interface.blocks["check"].strip():
                programs[name] = interface.render("export/library/check.cpp.j2", package=self.package, checked=counts)
        return programs

    def _example(self) -> str:
        """It calls the simplest kind of layer that the library has."""
        function = min(
            self.functions, key=lambda each: (not each.takes_tokens, len(self.interfaces[each.name].pointers))
        )
        interface = self._interface(function, layer_of(function.problem))
        return interface.render("export/library/example.c.j2", package=self.package)


def _token_bytes(function: Function) -> dict[str, int]:
    """The size of a token's row, in each operand that has one."""
    if not function.takes_tokens:
        return {}
    one, two = (function.family.signature(function.problem.with_size("m", m)) for m in (1, 2))
    pairs = zip((*one.inputs, one.output), (*two.inputs, two.output), strict=True)
    return {first.name: second.nbytes - first.nbytes for first, second in pairs if second.nbytes > first.nbytes}


def _checked_counts(function: Function) -> dict[Problem, list[int]]:
    """The token counts to check, by the problem of their reference: each bucket's ends, and a call cut in two."""
    if not function.takes_tokens:
        return {function.problem: []}
    computes, ends = [each.problem.compute for each in function.kernels], [0, *function.buckets]
    counts = [(compute, {before + 1, last}) for compute, (before, last) in zip(computes, pairwise(ends), strict=True)]
    # The second round of that call is the smallest that rounds as the first does.
    counts.append((computes[-1], {ends[-1] + ends[computes.index(computes[-1])] + 1}))
    groups: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for compute, own in counts:
        rounds = compute == "exact" and format_of(function.problem).rounds_scaled_weights and max(own) > FEW_TOKENS
        groups[compute, rounds] += sorted(own)
    return {function.problem.with_size("m", own[-1]).with_compute(compute): own for (compute, _), own in groups.items()}
