"""The files of a library: its header, its sources, its self-checks, an example and the CMake project."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import fp4tune
from fp4tune.codegen.target import TABLE, Target
from fp4tune.export.library.functions import Function, with_tokens
from fp4tune.export.library.interface import framed, interface_of, library_environment
from fp4tune.export.library.kernels import kernel_files, kernel_name, schedule_of
from fp4tune.export.library.manifest import Layer, manifest
from fp4tune.export.library.outline import outline, plain_lines
from fp4tune.export.library.sharing import SharedCode
from fp4tune.export.single_file import WORKSPACE_ALIGNMENT, comment, export, gencode_flag, gpu_text, shape_text
from fp4tune.families.packed import format_of, layout_of
from fp4tune.formats import FORMATS
from fp4tune.formats.layout import FEW_TOKENS, Layout

_TEMPLATES = "export/library"
_MACROS = "// The macros of the headers go here.\n"  # a line of check.cpp.j2
_LEAST_CUDA = (12, 8)  # for cudaLibraryLoadData


class Packing(NamedTuple):
    """A function that packs one kind of matrix of a layer."""

    name: str
    bytes_name: str  # of the function that gives the size of the packed weight or stack
    operands: tuple[str, ...]  # that it serves
    layout: Layout


def library_files(
    functions: Sequence[Function], layers: Sequence[Layer], target: Target, prefix: str
) -> dict[str, str]:
    """The text of each file, by its path in the library's folder."""
    return _Project(functions, layers, target, prefix).files()


class _Project:
    def __init__(self, functions: Sequence[Function], layers: Sequence[Layer], target: Target, prefix: str) -> None:
        self.functions, self.layers, self.target, self.prefix = functions, layers, target, prefix
        self.interfaces = {each.name: interface_of(each, **self._of(each)) for each in functions}
        self.values = {
            "prefix": prefix,
            "package": f"{prefix}_kernels",
            "version": fp4tune.__version__,
            "target": target,
            "gpu": gpu_text(target),
            "functions": functions,
            "interfaces": self.interfaces,
            "layers": layers,
            "numbers": list(dict.fromkeys(name for format in FORMATS.values() for name in format.numbers)),
            "WORKSPACE_ALIGNMENT": WORKSPACE_ALIGNMENT,
            "comment": comment,
            "shape_text": shape_text,
            "c_string": c_string,
            "declaration": _declaration,
            "kernel_name": kernel_name,
            "packings_of": _packings,
            "schedule_of": schedule_of,
        }

    def files(self) -> dict[str, str]:
        package, packers, checks = f"{self.prefix}_kernels", self._packers(), self._checks()
        generated = [each for each in self.functions if not each.is_users]
        sources = {
            "runtime.h": self._render("runtime.h"),
            "runtime.cpp": self._render("runtime.cpp"),
            "manifest.cpp": self._render("manifest.cpp"),
            **{f"{name}.cpp": text for name, text in packers.values()},
            **{f"{each.name}/launch.cpp": self._launcher(each, packers) for each in generated},
            **kernel_files(generated),
            **{f"{each.name}.cu": _single_file(each) for each in self.functions if each.is_users},
        }
        cuda = max(_LEAST_CUDA, TABLE[self.target.arch].cuda if self.target.arch in TABLE else _LEAST_CUDA)
        build = {
            "cuda": "{}.{}".format(*cuda),
            "gencode": gencode_flag(self.target),
            "sources": [path for path in sources if path.endswith(".cpp") and "/" not in path],
            "headers": sorted(path for path in sources if path.endswith(".cuh")),
            "checks": [path.removesuffix(".cpp") for path in checks if path.endswith(".cpp")],
        }
        return {
            "CMakeLists.txt": self._render("CMakeLists.txt", **build),
            f"cmake/{package}-config.cmake": self._render("config.cmake", **build),
            f"include/{package}.h": self._render("header.h", formats=self._formats()),
            "manifest.json": manifest(self.functions, self.layers, self.target),
            "example.c": self._example(),
            **{f"src/{path}": text for path, text in sources.items()},
            **{f"tests/{path}": text for path, text in checks.items()},
        }

    def _render(self, name: str, **values: Any) -> str:
        return library_environment().get_template(f"{_TEMPLATES}/{name}.j2").render(self.values | values)

    def _of(self, function: Function) -> dict[str, Any]:
        """What docs/exporting.md promises to a family's template. The config is that of the largest bucket."""
        chosen = function.kernels[-1]
        return {"name": function.name, "target": self.target, "config": chosen.config, "schedule": schedule_of(chosen)}

    def _framed(self, function: Function, frame: str, tokens: int | None = None, **values: Any) -> str:
        problem = function.problem if tokens is None else with_tokens(function.problem, tokens)
        values |= self.values | self._of(function) | {"function": function, "interface": self.interfaces[function.name]}
        return str(framed(problem, f"{_TEMPLATES}/{frame}.j2", **values))

    def _packers(self) -> dict[str, tuple[str, str]]:
        """For each function that packs, the name and the text of the source that does it. Equal formats share one."""
        texts: dict[str, tuple[str, str]] = {}
        packers = {}
        for function in filter(_packings, self.functions):
            text, name = self._framed(function, "pack.cpp", packer="PACKER"), f"pack_{format_of(function.problem).name}"
            if text not in texts:
                alike = sum(each.startswith(name) for each, _ in texts.values())
                name += f"_{alike + 1}" if alike else ""
                texts[text] = name, self._framed(function, "pack.cpp", packer=name)
            packers[function.name] = texts[text]
        return packers

    def _formats(self) -> list[str]:
        """The header's account of each plain layout in the library."""
        return list(dict.fromkeys(self._framed(each, "plain_matrix.h") for each in filter(_packings, self.functions)))

    def _launcher(self, function: Function, packers: Mapping[str, tuple[str, str]]) -> str:
        packer, _ = packers.get(function.name, ("", ""))
        return self._framed(function, "launch.cpp", packer=packer, token_bytes=_token_bytes(function))

    def _checks(self) -> dict[str, str]:
        programs = {}
        for function in self.functions:
            groups = _checked_counts(function)
            for counts in groups:
                name = function.name + (f"_up_to_{counts[-1]}" if len(groups) > 1 else "")
                text = self._framed(function, "check.cpp", max(counts, default=None), checked=counts, with_marks=True)
                if any(plain_lines(parts := outline(text))):  # a family from another package need not have a self-check
                    programs[f"{name}.cpp"] = parts
        shared = SharedCode(programs, "common", ".h")
        return {
            path: text.replace(_MACROS, shared.definitions(path)) for path, text in shared.texts.items()
        } | shared.headers

    def _example(self) -> str:
        """It calls the simplest kind of layer that the library has."""
        function = min(self.functions, key=lambda each: (not each.takes_tokens, len(self.interfaces[each.name].inputs)))
        return self._framed(function, "example.c", 1 if function.takes_tokens else None)


def _single_file(function: Function) -> str:
    """A user's kernel, as `--format cu` writes it. Its launcher has the parameters that the header declares."""
    chosen, name = function.kernels[0], function.name
    return export(chosen.problem, chosen.target, chosen.config, provenance=chosen.reason, name=name)


def _packings(function: Function) -> list[Packing]:
    if not function.takes_tokens:
        return []
    name, values = function.name, function.family.template_values(function.problem)
    if isinstance(down := values.get("down_layout"), Layout):
        return [
            Packing(f"{name}_pack_up", f"{name}_up_bytes", ("up", "gate"), layout_of(function.problem)),
            Packing(f"{name}_pack_down", f"{name}_down_bytes", ("down",), down),
        ]
    weights = tuple(each.name for each in function.family.signature(function.problem).inputs if each.cold)
    return [Packing(f"{name}_pack", f"{name}_packed_bytes", weights, layout_of(function.problem))]


def _token_bytes(function: Function) -> dict[str, int]:
    """The size of a token's row, in each operand that has one."""
    if not function.takes_tokens:
        return {}
    one, two = (function.family.signature(with_tokens(function.problem, m)) for m in (1, 2))
    pairs = zip((*one.inputs, one.output), (*two.inputs, two.output), strict=True)
    return {first.name: second.nbytes - first.nbytes for first, second in pairs if second.nbytes > first.nbytes}


def _checked_counts(function: Function) -> list[list[int]]:
    """The token counts to check, in groups with one error bound: each bucket's ends, and a call that is cut in two."""
    if not function.takes_tokens:
        return [[]]
    groups: dict[bool, list[int]] = defaultdict(list)
    ends = [0, *function.buckets]
    for before, last in zip(ends, [*ends[1:], ends[-1] + 1], strict=True):
        groups[format_of(function.problem).rounds_scaled_weights and last > FEW_TOKENS] += sorted({before + 1, last})
    return list(groups.values())


def _declaration(head: str, parameters: Sequence[str], end: str = ";") -> str:
    """A C declaration, on as many lines as it needs."""
    if len(line := f"{head}({', '.join(parameters)}){end}") <= 120:
        return line
    lines = ["   "]
    for word in [*(f" {each}," for each in parameters[:-1]), f" {parameters[-1]}){end}"]:
        lines += [lines.pop() + word] if len(lines[-1] + word) <= 120 else [f"   {word}"]
    return "\n".join([f"{head}(", *lines])


def c_string(text: str) -> str:
    """A C literal of any text, in UTF-8. Octal escapes end after three digits, and `?` could start a trigraph."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], text.encode(errors="surrogatepass"))
    return f'"{escaped.decode()}"'
