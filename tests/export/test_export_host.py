"""An export's launcher and self-check, run on the CPU: g++ builds them against a mock of the CUDA runtime."""

import math
import os
import re
import subprocess
from dataclasses import replace
from types import MappingProxyType

import host_exports
import numpy as np
import pytest
import torch
from backends import target_for
from cases import CASES, Case, example
from exports import FAMILIES, Launcher, default_of, launcher_factors, schedule_of

from fp4tune.codegen import registry as families
from fp4tune.codegen.family import Family
from fp4tune.codegen.kernel import Launch, Schedule, TemplateKernel, TmaDescriptor
from fp4tune.codegen.operands import ELEMENTS, Arguments, Operand, Signature
from fp4tune.export.single_file import export
from fp4tune.families import STEP, get_family
from fp4tune.families.packed import format_of
from fp4tune.formats.layout import FEW_TOKENS
from fp4tune.tuner.measure import timing

DTYPES = {element: getattr(torch, name) for name, (element, _) in ELEMENTS.items()}


def launches_of(case):
    return schedule_of(case.problem, target_for(case.arch), case.config).launches


def signature_of(case):
    return get_family(case.problem.family).signature(case.problem)


def features(case):
    """What a case shows of the launcher and the self-check."""
    problem, launches = case.problem, launches_of(case)
    found = {(problem.family, case.config["kernel"]), *problem.variant}
    found |= {(problem.family, each.function) for each in launches}
    found |= {(problem.family, name) for name, size in problem.dims if size > 1}
    found |= {("cluster", each.cluster > 1, bool(each.boxes)) for each in launches}
    found |= {("boxes shared", each.boxes.box_rows < case.config["tokens"]) for each in launches if each.boxes}
    if "weights" in dict(problem.variant) and format_of(problem).rounds_scaled_weights:
        # On each side of where the bound changes.
        found.add(("rounded", (problem["m"] > FEW_TOKENS) - (problem["m"] < FEW_TOKENS)))
    if problem.compute == "fp8":  # each format has a reference of its own, and so have INT4's short groups
        found.add(("fp8", problem.option("weights"), problem.option("group_size") in ("32", "64")))
    return found


def cost(case):
    """Roughly the seconds that it takes: to build, to start the emulated threads, to multiply, and to copy weights."""
    threads = sum(math.prod(each.grid) * each.threads for each in launches_of(case))
    family = get_family(case.problem.family)
    return 1 + threads / 2e4 + family.flops(case.problem) / 5e7 + family.operand_bytes(case.problem) / 5e5


def chosen_cases():
    """A cheap set with every feature."""
    chosen, missing = [], set().union(*map(features, CASES))
    while missing:
        chosen.append(max(CASES, key=lambda case: len(features(case) & missing) / cost(case)))
        missing -= features(chosen[-1])
    return chosen


def best_of(cases):
    """One with a workspace and several rows, if there is any."""
    return min(cases, key=lambda case: (-len(launches_of(case)), case.problem["m"] < 4, cost(case)))


CHOSEN = chosen_cases()
ONE_EACH = [best_of(case for case in CHOSEN if case.problem.family == family) for family in FAMILIES]
BOXED = max((case for case in CHOSEN if launches_of(case)[0].boxes), key=lambda case: case.problem["m"] / cost(case))


def self_check(case, *arguments, fault=""):
    program = host_exports.program(case)
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "MOCK_FAULT": fault}
    command = [program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment, cwd=program.parent)


def launcher_of(case):
    return Launcher(host_exports.library(case), case.problem, target_for(case.arch), "cpu")


@pytest.mark.parametrize("case", CHOSEN, ids=str)
def test_the_self_check_passes_a_right_kernel_and_times_it(case):
    done = self_check(case)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"PASSED: all \d+ outputs are within the bound", done.stdout)
    launches = launches_of(case)
    described = [f"{each.grid} {each.threads} {each.shared_bytes} {each.overlap:d}" for each in launches]
    assert re.findall("^launch (.*)", done.stderr, re.M) == described
    calls, copies = map(int, re.search(r"graph of (\d+) launches on (\d+) copies", done.stderr).groups())
    cold_bytes = sum(operand.nbytes for operand in signature_of(case).inputs if operand.cold)
    assert calls == timing.MOST_COPIES * len(launches)
    assert copies == (min(timing.MOST_COPIES, math.ceil(timing.ROTATED_BYTES / cold_bytes)) if cold_bytes else 1)
    assert f"\n{5 * len(launches)}.000 us" in done.stdout


def test_a_librarys_self_check_judges_each_token_count():
    case = next(case for case in ONE_EACH if case.problem.family == "linear")
    counts, n = [1, case.problem["m"]], case.problem["n"]
    program = host_exports.program_for_counts(case, counts)
    right, wrong = (
        subprocess.run([program], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"} | fault)
        for fault in ({}, {"MOCK_FAULT": "drop"})
    )
    assert right.returncode == 0 and right.stdout.partition("\n")[2] == "".join(
        f"{count} tokens\nPASSED: all {count * n} outputs are within the bound\n" for count in counts
    )
    assert wrong.returncode == 1 and wrong.stdout.count("FAILED") == 2


def test_the_self_check_takes_a_quarter_of_the_free_memory_on_a_gpu_that_others_use():
    problem = get_family("int4-gemv").problem("512x4096")  # 1088 KiB, so 512 copies would be wanted
    case = Case(problem, "sm_90a", default_of(problem, target_for("sm_90a")))
    done = self_check(case, fault="crowded")
    assert done.returncode == 0 and f"on {300 * 1024 // 1088} copies" in done.stderr


def test_the_self_check_times_with_the_tuners_constants():
    text = export(ONE_EACH[0].problem, target_for(ONE_EACH[0].arch), ONE_EACH[0].config, provenance="")
    assert f"ROTATED_BYTES = {timing.ROTATED_BYTES >> 20} << 20;" in text
    for name in ("ROTATED_L2S", "GRAPH_FLOPS", "MOST_COPIES", "LEAST_LAUNCHES", "REPLAYS"):
        assert re.search(f"{name} = {getattr(timing, name)}[,;]", text)


@pytest.mark.parametrize(
    ("case", "fault", "status", "message"),
    [
        (BOXED, "idle", 1, "output 0 is unwritten"),
        *((case, "drop", 1, r"output \d+ is \S+, not") for case in ONE_EACH),
        (BOXED, "launch", 2, "launch failure"),
        (ONE_EACH[0], "launch", 2, "launch failure"),  # the first of two
        (BOXED, "driver", 2, "symbol not found"),
    ],
    ids=str,
)
def test_the_self_check_can_fail(case, fault, status, message):
    done = self_check(case, fault=fault)
    assert done.returncode == status
    assert re.search(message, done.stdout + done.stderr)
    assert "PASSED" not in done.stdout and " us" not in done.stdout


def test_the_self_check_notices_a_wrong_write_to_a_cache():
    case = next(case for case in ONE_EACH if case.problem.family == "rope")
    program = host_exports.program(case, lambda text: text.replace("is_rotated ? op.key_cache", "true ? op.key_cache"))
    done = subprocess.run([program], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert done.returncode == 1 and done.stdout.endswith("FAILED: key_cache or value_cache is wrong\n")


@pytest.mark.parametrize("case", [case for case in CHOSEN if case.problem.family != "route"], ids=str)
def test_the_self_checks_reference_and_bound_are_the_familys(case):
    program, family, given = host_exports.program(case), get_family(case.problem.family), example(case.problem)
    assert self_check(case, "dump").returncode == 0

    def dumped(name, dtype):
        return torch.from_numpy(np.fromfile(program.parent / name, np.uint8)).view(dtype)

    inputs = []
    for operand, like in zip(family.signature(case.problem).inputs, given.inputs, strict=True):
        assert (program.parent / operand.name).stat().st_size == operand.nbytes
        if not operand.nbytes:
            inputs.append(None)
            continue
        tensor = dumped(
            operand.name, DTYPES.get(operand.element, given.inputs[0].dtype) if like is None else like.dtype
        )
        if operand.name.endswith("_bias"):
            tensor = tensor.view(case.problem["experts"], -1)
        inputs.append(tensor if like is None else tensor.as_strided(like.shape, like.stride()))
        if tensor.dtype in (torch.uint8, torch.int32) and operand.name != "topk_ids":
            assert len((tensor.view(torch.uint8) & 15).unique()) == 16
    arguments = Arguments(tuple(inputs), launcher_factors(case.problem, given), given.layout)
    expected, binding = family.expected(arguments), family.bind(arguments, None)
    assert expected.finite_in(binding.out_dtype)
    for name, right in ("exact", expected.exact), ("tolerance", expected.tolerance(binding.out_dtype)):
        found = dumped(name, torch.float64).as_strided(binding.out_shape, binding.out_strides)
        torch.testing.assert_close(found, right, rtol=1e-7, atol=1e-13)


@pytest.mark.parametrize("case", ONE_EACH, ids=str)
def test_the_launcher_refuses_bad_pointers_and_takes_good_ones(case):
    launcher = launcher_of(case)
    operands = [*launcher.signature.inputs, launcher.signature.output]
    workspace = [] if launcher.family in STEP else [Operand("workspace", "u8", "", 0, 256)]
    assert launcher.pointers[-1] or not workspace, "the case should have a workspace"
    for i, operand in enumerate([*operands, *workspace]):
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


@pytest.mark.parametrize(
    "case", [BOXED, *(case for case in ONE_EACH if "tokens" in signature_of(case).integers)], ids=str
)
def test_the_launcher_takes_fewer_tokens_and_refuses_more(case):
    launcher, most = launcher_of(case), case.problem["m"]
    assert [launcher(tokens=tokens) for tokens in (-1, most + 1, (1 << 32) + 1)] == [1, 1, 1]
    assert launcher([0] * len(launcher.pointers), tokens=0) == 0
    assert launcher.out.isnan().all()
    for tokens in (1, most // 2 + 1):
        assert launcher(tokens=tokens) == 0
        assert launcher.mismatch(tokens) is None


OUTER_KERNEL = """
extern "C" __global__ void outer(const Operands op, const float two) {
  const int m = blockIdx.x, n = threadIdx.x;
  const auto fault = [](const char* name) { return !strcmp(getenv("MOCK_FAULT"), name); };
  if (fault("hole") && m == 20 && n == 30) return;
  const bool wrong = (fault("row") && m == 20) || (fault("column") && n == 30);
  if (fault("overrun") && m == 20 && n == 30) op.out[M * N + n] = 0;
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
        ("overrun", "output 2590 is past the end"),
        ("row", "output 1280 is 1.5, not 0.5"),
        ("column", "output 30 is 1.5, not 0.5"),
    ],
)
def test_a_sample_finds_a_hole_an_overrun_or_a_wrong_row_or_column(fault, message, outer, tmp_path):
    (tmp_path / "outer.cu.j2").write_text(OUTER_EXPORT)
    done = self_check((outer, "sm_90a", {"kernel": "outer"}), fault=fault)
    assert re.search(message, done.stdout), done.stdout + done.stderr
    assert done.returncode == (fault != "none")


def test_a_kernel_and_host_code_may_use_the_names_of_the_headers(outer, tmp_path, monkeypatch):
    own = "constexpr int minimum = 2;\n" + OUTER_KERNEL.replace("void outer(", "void silu(")
    (tmp_path / "kernel.cu.j2").write_text(own)
    (tmp_path / "outer.cu.j2").write_text(
        OUTER_EXPORT.replace("return 2", "return minimum").replace('"outer"', '"silu"')
    )
    monkeypatch.setattr(OuterKernel, "schedule", lambda *_: Schedule((Launch("silu", (40, 1, 1), 64),)))
    assert self_check((outer, "sm_90a", {"kernel": "outer"}), fault="none").returncode == 0


@pytest.mark.parametrize(
    ("code", "needs"),
    [("// wgmma_fence();", None), ("wgmma_fence();", "wgmma"), ("cp_async_commit();", "sm_80 or later")],
)
def test_the_guard_of_a_template_that_has_every_header_goes_by_what_it_calls(code, needs, outer, tmp_path):
    (tmp_path / "kernel.cu.j2").write_text(f'extern "C" __global__ void outer(Operands) {{\n{code}\n}}\n')
    text = export(outer, target_for("sm_90a"), {"kernel": "outer"}, provenance="")
    assert re.findall('#error "This kernel needs (.*):', text) == [needs] * bool(needs)


def test_launches_with_different_tma_descriptors_each_get_their_own(outer, monkeypatch):
    launches = tuple(Launch("outer", (1, 1, 1), 32, boxes=TmaDescriptor("x", "rows", 64, rows)) for rows in (8, 8, 16))
    monkeypatch.setattr(OuterKernel, "schedule", lambda *_: Schedule(launches))
    text = export(outer, target_for("sm_90a"), {"kernel": "outer"}, provenance="")
    steps = re.findall(r"encode_boxes\(boxes, .* (\d+)\)\)|launch\(outer", text)
    assert steps == ["8", "", "", "16", ""]


def test_a_submission_refuses_a_tma_descriptor_and_two_variants_of_a_shape(outer, monkeypatch, tmp_path):
    (tmp_path / "outer.gpumode.py.j2").write_text("")
    arguments = outer, target_for("sm_90a"), {"kernel": "outer"}
    other = replace(outer, variant=(("dtype", "float16"),))
    with pytest.raises(ValueError, match="finds a kernel by its shape"):
        export(*arguments, format="gpumode", provenance="", others=[(other, {"kernel": "outer"}, "")])
    launch = Launch("outer", (1, 1, 1), 32, boxes=TmaDescriptor("x", "rows", 64, 8))
    monkeypatch.setattr(OuterKernel, "schedule", lambda *_: Schedule((launch,)))
    with pytest.raises(ValueError, match="takes a TMA descriptor"):
        export(*arguments, format="gpumode", provenance="")


@pytest.mark.parametrize("case", [case for case in ONE_EACH if case.problem.family.startswith("nvfp4")], ids=str)
def test_the_nvfp4_self_checks_have_scales_whose_product_overflows_float16(case):
    assert self_check(case, "dump").returncode == 0
    folder = host_exports.program(case).parent
    a, b = (
        torch.from_numpy(np.fromfile(path, np.uint8)).view(torch.float8_e4m3fn).half()[: case.problem["k"] // 16]
        for path in sorted(folder.glob("sf*"))[:2]
    )
    assert (a * b).isinf().any()


def test_a_family_with_no_template_of_its_own_gets_a_launcher_and_no_self_check(outer):
    text = export(outer, target_for("sm_80"), {"kernel": "outer"}, provenance="", filename="o.cu")
    assert "code=sm_80 -c o.cu\n" in text and 'extern "C" cudaError_t outer_40x64_sm80(' in text
    assert '#error "this family has no self-check"' in text and "int main" not in text
