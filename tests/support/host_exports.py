"""Building exports with g++, against a mock of the CUDA runtime in which kernels are emulated."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from backends import target_for
from emulation import COMPILER, HERE, host_text
from exports import run, schedule_of

from fp4tune.codegen.render import render
from fp4tune.export.interface import Interface
from fp4tune.export.single_file import export, launcher_name
from fp4tune.families import get_family

MOCK = Path(__file__).parent / "mock_cuda"
_COMPILER = [*COMPILER, f"-I{MOCK}", "-fPIC"]
_SANITIZER = ["-fsanitize=address", "--param=asan-stack=0"]
_HEADERS = ("algorithm", "cmath", "cstdio", "cstdlib", "math.h", "vector")  # precompiled for the self-checks

# Given an argument, the program writes the self-check's data, results and tolerances into files instead.
_DUMPING_MAIN = """
#undef main
template <class T> void dump(const char* name, const std::vector<T>& values) {
  FILE* file = fopen(name, "wb");
  fwrite(values.data(), sizeof(T), values.size(), file), fclose(file);
}
int main(int argc, char**) {
  if (argc == 1) return check_main();
  using check::Case;
  const Case data{};
  std::vector<double> exact, tolerance;
  for (int64_t row = 0; row < check::OUTPUTS / Case::COLUMNS; ++row)
    for (int64_t column = 0; column < Case::COLUMNS; ++column) {
      const auto expected = data.expected(row / Case::ROWS, row %% Case::ROWS, column);
      exact.push_back(expected.exact), tolerance.push_back(expected.tolerance());
    }
  dump("exact", exact), dump("tolerance", tolerance);
  %s
}
"""


@cache
def _common():
    folder = Path(tempfile.mkdtemp(prefix="fp4tune-exports-"))
    atexit.register(shutil.rmtree, folder)
    run([*_COMPILER, "-O1", "-c", MOCK / "runtime.cpp", HERE / "arithmetic.cpp"], cwd=folder)
    (folder / "headers.h").write_text("".join(f"#include <{name}>\n" for name in _HEADERS))
    run([*_COMPILER, *_SANITIZER, "-xc++-header", "headers.h"], cwd=folder)
    return folder


@cache
def _built(text, *flags):
    folder = Path(tempfile.mkdtemp(dir=_common()))
    (folder / "export.cpp").write_text(text)
    run([*_COMPILER, *flags, "export.cpp", *_common().glob("*.o"), "-o", "export"], cwd=folder)
    return folder / "export"


def _on_host(problem, arch, config):
    """An export, with host versions in the place of its PTX wrappers."""
    target = target_for(arch)
    source = render(problem, target, config)
    return export(problem, target, config, provenance="a test").replace(source.text, host_text(source))


def _macros(target):
    """What nvcc defines in its pass for a target."""
    specific = [f"-D__CUDA_ARCH_FEAT_SM{target.capability}_ALL"] if target.arch.endswith("a") else []
    return [f"-D__CUDA_ARCH__={target.capability}0", *specific]


def _build(text, case, *flags):
    problem, arch, config = case
    clusters = ", ".join(str(launch.cluster) for launch in schedule_of(problem, target_for(arch), config).launches)
    text += f"const unsigned mock::CLUSTERS[] = {{{clusters}, 0}};\n"
    return _built(text, *_macros(target_for(arch)), *flags)


def library(*cases):
    """A shared library of exports. Only the first can be launched."""
    text = "".join(_on_host(*case) for case in cases)
    if len(cases) > 1:  # in one translation unit, their names must stay apart
        text = text.replace("inline namespace", "namespace")
    return _build(text, cases[0], "-shared", "-Wl,--no-undefined")


def program_for_counts(case, counts):
    """The self-check as a library has it, at several token counts, on the launcher of a single file."""
    problem, arch, config = case
    target = target_for(arch)
    interface = Interface(launcher_name(problem, target), problem, target, config, schedule_of(problem, target, config))
    check = interface.render("export/check.cu.j2", checked=counts, timed=False)
    text = _on_host(*case) + check.replace("workspace_bytes(tokens)", "workspace_bytes()")
    return _build(text, case, "-include", _common() / "headers.h", *_SANITIZER)


def program(case, edit=str):
    """The self-check, under AddressSanitizer."""
    inputs = get_family(case[0].family).signature(case[0]).inputs
    main = _DUMPING_MAIN % "".join(f'dump("{each.name}", data.{each.name});' for each in inputs)
    if case[0].family == "route":  # it has no bound for each element
        main = "#undef main\nint main() { return check_main(); }\n"
    text = edit(_on_host(*case)) + main
    return _build(text, case, "-include", _common() / "headers.h", "-DFP4TUNE_MAIN", "-Dmain=check_main", *_SANITIZER)
