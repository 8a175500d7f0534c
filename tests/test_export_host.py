"""An export's launcher and self-check, run on the CPU: g++ builds them against a mock of the CUDA runtime."""

import math
import os
import re
import subprocess
from functools import cache
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from backends import target_for
from cases import CASES, example
from emulation import COMPILER, HERE
from exports import FAMILIES, Launcher, run, schedule_of

from fp4tune.codegen import families
from fp4tune.codegen.export import export
from fp4tune.codegen.families import get_family
from fp4tune.codegen.family import Family
from fp4tune.codegen.kernel import Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.operands import ELEMENTS, Arguments, Operand, Signature
from fp4tune.codegen.render import TEMPLATES, render
from fp4tune.tuner import timing

MOCK = Path(__file__).parent / "mock_cuda"
DTYPES = {element: getattr(torch, name) for name, (element, _) in ELEMENTS.items()}

# Given an argument, the program writes the self-check's data, results and tolerances into files instead.
DUMPING_MAIN = """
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
  for (int64_t i = 0; i < check::OUTPUTS; ++i) {
    const int64_t row = i / Case::COLUMNS;
    const auto expected = data.expected(row / Case::ROWS, row %% Case::ROWS, i %% Case::COLUMNS);
    exact.push_back(expected.exact), tolerance.push_back(expected.tolerance());
  }
  dump("exact", exact), dump("tolerance", tolerance);
  %s
}
"""


def elaborateness(case):
    """First the dimensions and launches that it uses, then how quickly it is emulated."""
    launches = schedule_of(case.problem, target_for(case.arch), case.config).launches
    return (
        sum(size > 1 for _, size in case.problem.dims),
        len(launches),
        -math.prod(launches[0].grid) * launches[0].threads,
    )


def chosen_cases(family):
    """One for each pair of a template and an output type."""
    best = {}
    for case in sorted((case for case in CASES if case.problem.family == family), key=elaborateness):
        best[case.config["kernel"], get_family(family).signature(case.problem).output.element] = case
    return list(best.values())


CHOSEN = [case for family in FAMILIES for case in chosen_cases(family)]
ONE_EACH = [max(chosen_cases(family), key=elaborateness) for family in FAMILIES]


@pytest.fixture(scope="module")
def host_build(tmp_path_factory):
    """Builds an export as a program or, with `library`, as a shared library."""
    common = tmp_path_factory.mktemp("mock")
    compiler = [*COMPILER, f"-I{MOCK}", "-fPIC"]
    run([*compiler, "-O1", "-c", MOCK / "runtime.cpp", HERE / "arithmetic.cpp"], cwd=common)

    @cache
    def built(text, *flags):
        folder = tmp_path_factory.mktemp("export")
        (folder / "export.cpp").write_text(text)
        run([*compiler, *flags, "export.cpp", *common.glob("*.o"), "-o", "export"], cwd=folder)
        return folder / "export"

    def build(problem, arch, config, library=False):
        target = target_for(arch)
        source = render(problem, target, config)
        on_host = f'{source.constants}\n#include "{TEMPLATES}/lib/types.cuh"\n#include "ptx.h"\n{source.code}\n'
        clusters = ", ".join(str(launch.cluster) for launch in schedule_of(problem, target, config).launches)
        text = export(problem, target, config, provenance="a test").replace(source.text, on_host)
        text += f"const std::vector<unsigned> mock::CLUSTERS = {{{clusters}}};\n"
        capability = f"-D__CUDA_ARCH__={target.capability}0"
        if library:
            return built(text, capability, "-shared")
        inputs = get_family(problem.family).signature(problem).inputs
        text += DUMPING_MAIN % "".join(f'dump("{operand.name}", data.{operand.name});' for operand in inputs)
        sanitizer = "-fsanitize=address", "--param=asan-stack=0"
        return built(text, capability, "-DFP4TUNE_MAIN", "-Dmain=check_main", *sanitizer)

    return build


def self_check(program, *arguments, fault=""):
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "MOCK_FAULT": fault}
    command = [program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment, cwd=program.parent)


@pytest.mark.parametrize("case", CHOSEN, ids=str)
def test_the_self_check_passes_a_right_kernel_and_times_it(case, host_build):
    done = self_check(host_build(*case))
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"PASSED: all \d+ outputs are within the bound", done.stdout)
    launches = schedule_of(case.problem, target_for(case.arch), case.config).launches
    described = [f"{each.grid} {each.threads} {each.shared_bytes} {each.overlap:d}" for each in launches]
    assert re.findall("^launch (.*)", done.stderr, re.M) == described
    cold = [operand.cold for operand in get_family(case.problem.family).signature(case.problem).inputs]
    calls, copies = map(int, re.search(r"graph of (\d+) launches on (\d+) copies", done.stderr).groups())
    assert (calls, copies) == (timing.MOST_COPIES * len(launches), timing.MOST_COPIES if cold[0] else 1)
    assert f"\n{5 * len(launches)}.000 us" in done.stdout


def test_the_self_check_times_with_the_tuners_constants():
    text = export(ONE_EACH[0].problem, target_for(ONE_EACH[0].arch), ONE_EACH[0].config, provenance="")
    assert f"ROTATED_BYTES = {timing.ROTATED_BYTES >> 20} << 20," in text
    for name in ("MOST_COPIES", "LEAST_LAUNCHES", "REPLAYS"):
        assert re.search(f"{name} = {getattr(timing, name)}[,;]", text)


@pytest.mark.parametrize("case", ONE_EACH, ids=str)
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [("idle", 1, "output 0 is unwritten"), ("drop", 1, r"output \d+ is \S+, not"), ("launch", 2, "launch failure")],
)
def test_the_self_check_can_fail(case, fault, status, message, host_build):
    done = self_check(host_build(*case), fault=fault)
    assert done.returncode == status
    assert re.search(message, done.stdout + done.stderr)
    assert "PASSED" not in done.stdout and " us" not in done.stdout


@pytest.mark.parametrize("case", CHOSEN, ids=str)
def test_the_self_checks_reference_and_bound_are_the_familys(case, host_build):
    program, family, given = host_build(*case), get_family(case.problem.family), example(case.problem)
    assert self_check(program, "dump").returncode == 0

    def dumped(name, dtype):
        return torch.from_numpy(np.fromfile(program.parent / name, np.uint8)).view(dtype)

    inputs = []
    for operand, like in zip(family.signature(case.problem).inputs, given.inputs, strict=True):
        tensor = dumped(operand.name, DTYPES[operand.element] if like is None else like.dtype)
        assert tensor.nbytes == operand.nbytes
        inputs.append(tensor if like is None else tensor.as_strided(like.shape, like.stride()))
        if tensor.dtype in (torch.uint8, torch.int32):
            assert len((tensor.view(torch.uint8) & 15).unique()) == 16
    arguments = Arguments(tuple(inputs), (1.0,) * len(given.factors), given.layout)
    expected, binding = family.expected(arguments), family.bind(arguments, None)
    assert expected.finite_in(binding.out_dtype)
    for name, right in ("exact", expected.exact), ("tolerance", expected.tolerance(binding.out_dtype)):
        found = dumped(name, torch.float64).as_strided(binding.out_shape, binding.out_strides)
        torch.testing.assert_close(found, right, rtol=1e-7, atol=1e-13)


@pytest.mark.parametrize("case", ONE_EACH, ids=str)
def test_the_launcher_refuses_bad_pointers_and_takes_good_ones(case, host_build):
    launcher = Launcher(host_build(*case, library=True), case.problem, target_for(case.arch), "cpu")
    operands = [*launcher.signature.inputs, launcher.signature.output]
    assert launcher.pointers[-1], "the case should have a workspace"
    for i, operand in enumerate([*operands, Operand("workspace", "u8", "", 0, 256)]):
        bad = [] if operand.optional else [0]
        if operand.alignment > 1:
            bad.append((launcher.pointers[i] or launcher.pointers[0]) + operand.alignment // 2)
        for pointer in bad:
            assert launcher([*launcher.pointers[:i], pointer, *launcher.pointers[i + 1 :]]) == 1, operand.name
    assert launcher.out.isnan().all()
    assert launcher() == 0
    assert launcher.mismatch() is None
    assert (
        launcher(
            [0 if o.optional else p for o, p in zip(operands, launcher.pointers, strict=False)] + launcher.pointers[-1:]
        )
        == 0
    )


OUTER_KERNEL = """
extern "C" __global__ void outer(const Operands op, const float two) {
  const int m = blockIdx.x, n = threadIdx.x;
  if (FAULT == Fault::hole && m == 20 && n == 30) return;
  const bool wrong = (FAULT == Fault::row && m == 20) || (FAULT == Fault::column && n == 30);
  op.out[m * N + n] = two * op.x[m] * op.x[n] + wrong;
}
"""
OUTER_EXPORT = """%% extends "export/standalone.cu.j2"
%% block host
float make_two() { return 2; }
%% endblock
%% block prepare
  const float two = make_two();
%% endblock
<% block arguments %>op${ ", two" if launch.function == "outer" else "" }<% endblock %>
%% block check
struct Case {
  static constexpr int64_t ROWS = M, COLUMNS = N;
  std::vector<float> x = std::vector<float>(N, 0.5f);
  Expected expected(int64_t, int64_t m, int64_t n) const { return {2 * x[m] * x[n], 0}; }
};
%% endblock
"""


class OuterKernel(TemplateKernel):
    name = "outer"
    knobs = (Knob("fault", ("none", "hole", "row", "column"), "what it gets wrong"),)

    def illegal(self, problem, target, config):
        return None

    def schedule(self, problem, target, config):
        return Schedule((Launch("outer", (problem["m"], 1, 1), problem["n"], shared_bytes=64 << 10),))


class Outer(Family):
    """From outside the package, with a second kernel parameter, and said to be so large that the check must sample."""

    name = summary = "outer"
    dimensions = MappingProxyType({"m": None, "n": None})
    kernels = (OuterKernel(),)
    default = bind = example = expected = None

    def validate(self, problem):
        return problem

    def signature(self, problem):
        out = Operand("out", "float", "[M][N]", 4 * problem["m"] * problem["n"], 4)
        return Signature((Operand("x", "float", "[N]", 4 * problem["n"], 4),), out, {})

    def flops(self, problem):
        return 10**12


@pytest.fixture
def outer(tmp_path, monkeypatch):
    family = Outer()
    family.export_folder, family.kernels[0].template = str(tmp_path), str(tmp_path / "kernel.cu.j2")
    (tmp_path / "kernel.cu.j2").write_text(OUTER_KERNEL)
    monkeypatch.setitem(families._FAMILIES, family.name, family)
    return family.problem("40x64")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("none", r"PASSED: all 2560 outputs were written, and a sample of 2\d\d, from every row and column"),
        ("hole", "output 1310 is unwritten.*\nFAILED: 1 of 2560"),
        ("row", "output 1280 is 1.5, not 0.5"),
        ("column", "output 30 is 1.5, not 0.5"),
    ],
)
def test_a_sample_finds_a_hole_or_a_wrong_row_or_column(fault, message, outer, host_build, tmp_path):
    (tmp_path / "outer.cu.j2").write_text(OUTER_EXPORT)
    done = self_check(host_build(outer, "sm_90a", {"kernel": "outer", "fault": fault}))
    assert re.search(message, done.stdout), done.stdout + done.stderr
    assert done.returncode == (fault != "none")


def test_a_family_with_no_template_of_its_own_gets_a_launcher_and_no_self_check(outer):
    text = export(outer, target_for("sm_80"), {"kernel": "outer", "fault": "none"}, provenance="", filename="o.cu")
    assert "code=sm_80 -c o.cu\n" in text and 'extern "C" cudaError_t outer_40x64_sm80(' in text
    assert '#error "this family has no self-check"' in text and "int main" not in text
