"""The text of an export, and that nvcc builds it."""

import ast
import itertools
import re
import shlex
import subprocess
import sys

import pytest
from export_cases import ragged_cases, ragged_of
from exports import (
    CONTESTS,
    FAMILIES,
    VARIANTS,
    build,
    default_of,
    elaborate_configs,
    needs_nvcc,
    problem_of,
    run,
    schedule_of,
    templates_of,
)
from own_kernels import EXAMPLE, config_of
from typer.testing import CliRunner

from fp4tune import cli
from fp4tune.codegen.kernel import LibraryKernel
from fp4tune.codegen.render import render
from fp4tune.codegen.target import ARCHITECTURES, Target
from fp4tune.export.single_file import export, launcher_name
from fp4tune.export.text import heading
from fp4tune.families import get_family
from fp4tune.families.packed import PackedFamily
from fp4tune.user_kernels.kernel import read_kernel

HOPPER = Target("NVIDIA H100 80GB HBM3", "sm_90a", 132)
SIZES = {"m": 40, "n": 264, "k": 16384, "l": 2}
PROBLEM = problem_of("nvfp4-gemv", **SIZES)
CONFIG = default_of(PROBLEM, HOPPER)
AWKWARD_TEXTS = [
    "two\nlines\r\nor\rthree\x0cor\u2028more\x85",
    "ends in a backslash\\",
    "backslash and blanks\\ \t",
    "a trigraph??/",
    "\\ " * 200,
    "\\" * 200,
    "\"\"\" ''' */ /* ${ name } <% x %>\n%% if",
    "coding: utf-16",
    "nul\0 escape\x1b[0m surrogate\udc80 reversed\u202e",
    "",
]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_banner_describes_the_kernel_that_follows_unchanged(family):
    problem = problem_of(family, **SIZES)
    config, signature = default_of(problem, HOPPER), get_family(family).signature(problem)
    text = export(problem, HOPPER, config, provenance="tuned, 12.3 us")
    assert render(problem, HOPPER, config).text in text
    banner = text.partition("\n\n")[0]
    assert all(line.startswith("//") for line in banner.splitlines())
    words = " ".join(banner.replace("//", "").split())
    layouts = [operand.doc for operand in (*signature.inputs, signature.output) if operand.element != "void"]
    k = f"K = {problem['k']}"
    for fact in (get_family(family).summary, k, HOPPER.name, "tuned, 12.3 us", "code=sm_90a", *layouts):
        assert fact in words


def exports_of(family):
    """Of each of a family's templates, in its most elaborate config, and of the default."""
    problem = problem_of(family, **SIZES)
    for config in (default_of(problem, HOPPER), *elaborate_configs(problem, HOPPER)):
        yield export(problem, HOPPER, config, provenance="")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_banner_says_how_the_kernel_works(family):
    for text in exports_of(family):
        lines = re.search(r"^// How it works:\n((?://.*\n)+?)//\n// The operands", text, re.M)[1].splitlines()
        assert 4 <= len(lines) <= 20 and text.count(lines[0].removeprefix("// ")) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_no_line_but_the_nvcc_command_is_over_120_columns(family):
    lines = {line for text in exports_of(family) for line in text.splitlines()}
    assert not [line for line in lines if len(line) > 120 and not line.startswith("//   nvcc ")]


def test_an_export_holds_only_the_main_loop_the_format_and_the_epilogue_that_it_uses():
    text = guarded("linear", "16x64x256", "90", kernel="wgmma", tokens=32)
    held = set(re.findall(r"(?m)^// =+ (\S+)\.cuh", text))
    assert {"mainloop/wgmma", "formats/nvfp4", "epilogue/bias"} <= held
    assert not [name for name in held if re.search("int4|mxfp4|few_tokens|experts/|grouped|swiglu|/mma$", name)]
    assert not re.search(r"\b(zero_points|packed_scale|expert_bytes|FP8)\b", text.partition(heading("Packing"))[2])


@pytest.mark.parametrize("family", ["nvfp4-gemv", "int4-gemv", "linear"])
def test_an_export_without_a_gate_has_no_gating(family):
    """The headers that `linear` shares with `swiglu` can take a second matrix."""
    for text in exports_of(family):
        own = text.partition(heading("Kernel"))[0] + text.partition(heading("This kernel"))[2]
        assert not re.findall(r"(?i)\bsilu\b", text) and not re.findall(r"(?i)\bgated?\b", own)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sections_come_in_order_and_the_host_code_calls_every_function_that_it_defines(family):
    packs = ["Packing"] * isinstance(get_family(family), PackedFamily)
    for text in exports_of(family):
        places = [
            text.index(heading(title))
            for title in ("Interface", "Kernel", "This kernel", *packs, "Launcher", "Self-check")
        ]
        assert places == sorted(places)
        host = re.sub("//.*", "", text[places[3] :])
        defined = set(re.findall(r"(?m)^(?!extern)\w[^=(\n]* (\w+)\(", host)) - {"main"}
        assert {"launch", "is_right"} <= defined
        assert not [name for name in defined if len(re.findall(rf"\b{name}\b", host)) < 2]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_config_has_the_same_launcher(family):
    problem = problem_of(family, **SIZES)
    configs = [default_of(problem, HOPPER), *elaborate_configs(problem, HOPPER)]
    if len(templates_of(family)) == 1:
        configs.append(get_family(family).space(problem, HOPPER)[-1])
    texts = {export(problem, HOPPER, config, provenance="") for config in configs}
    assert len(texts) > 1
    assert len({re.search(r'extern "C" cudaError_t .*?;', text, re.S)[0] for text in texts}) == 1


def test_the_launchers_name_is_kept():
    assert launcher_name(PROBLEM, HOPPER) == "nvfp4_gemv_40x16384x2_sm90a"
    problem = get_family("int4-gemv").problem("8x64", dtype="bf16")
    assert launcher_name(problem, Target.for_arch("80")) == "int4_gemv_8x64_bfloat16_sm80"


def test_exports_that_are_nearly_alike_have_private_names_of_their_own():
    portable = CONFIG | {"overlap": 0}
    texts = [export(PROBLEM, Target.for_arch(arch), portable, provenance="") for arch in ARCHITECTURES]
    texts.append(export(PROBLEM, HOPPER, elaborate_configs(PROBLEM, HOPPER)[0], provenance=""))
    for pattern in (r"namespace (fp4tune_\w+) \{", r"#define nvfp4_gemv (\w+)"):
        assert len({re.search(pattern, text)[1] for text in texts}) == len(texts)


def code_of(text, format):
    text = text.encode()
    if format == "gpumode":
        return ast.dump(ast.parse(text))
    banner = text.partition(b"#include <")[0].decode()
    return run(["g++", "-E", "-P", "-trigraphs", "-xc++", "-"], input=banner.rstrip() + "\nint kept;").stdout.split()


@pytest.mark.parametrize("format", ["cu", "gpumode"])
@pytest.mark.parametrize("text", AWKWARD_TEXTS, ids=range(len(AWKWARD_TEXTS)))
def test_text_from_a_store_stays_text(text, format):
    plain = export(PROBLEM, HOPPER, CONFIG, format=format, provenance="plain")
    awkward = export(PROBLEM, Target(text, "sm_90a", 132), CONFIG, format=format, provenance=text, filename=text)
    assert code_of(awkward, format) == code_of(plain, format)
    assert not re.search(r"(\\|\?\?/)\s*$", awkward.partition("\n\n")[0], re.M)
    assert awkward.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("filename", "ending"),
    [
        ("out/it's $HOME.cu", ["-DFP4TUNE_MAIN", "it's $HOME.cu", "-o", "it's $HOME_check"]),
        ("-k.cu", ["./-k.cu", "-o", "./-k_check"]),
        ("gemv", ["-x", "cu", "-DFP4TUNE_MAIN", "gemv", "-o", "gemv_check"]),
    ],
)
def test_the_nvcc_line_names_the_file(filename, ending):
    text = export(PROBLEM, HOPPER, CONFIG, provenance="", filename=filename)
    assert shlex.split(re.search("nvcc .*", text)[0])[-len(ending) :] == ending


class Borrowed(LibraryKernel):
    name = "borrowed"

    def run(self, problem, arguments, out):
        raise AssertionError


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "ptx"}, "unknown format 'ptx': choose from cu, gpumode"),
        ({"config": {"kernel": "borrowed"}}, "borrowed is a library call"),
        ({"config": {"kernel": "borrowed"}, "format": "gpumode"}, "borrowed is a library call"),
        ({"config": {**CONFIG, "rows": "1; int x"}}, "rows must be one of"),
        ({"others": [(PROBLEM, CONFIG, "")]}, "holds one shape"),
        ({"others": [(problem_of("int4-gemv", **SIZES), CONFIG, "")], "format": "gpumode"}, "cannot hold both"),
    ],
)
def test_what_cannot_be_exported_is_refused(change, message, monkeypatch):
    family = get_family(PROBLEM.family)
    monkeypatch.setattr(family, "kernels", (*family.kernels, Borrowed()))
    with pytest.raises(ValueError, match=message):
        export(PROBLEM, HOPPER, **{"config": CONFIG, "provenance": ""} | change)


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - set(CONTESTS)))
def test_a_family_without_a_contest_has_no_submission(family):
    problem = problem_of(family, **SIZES)
    with pytest.raises(ValueError, match=f"{family} has no gpumode format"):
        export(problem, HOPPER, default_of(problem, HOPPER), format="gpumode", provenance="")


def test_the_command_names_its_output_in_the_nvcc_line_and_takes_several_shapes(tmp_path):
    def exported(arguments, name):
        done = CliRunner().invoke(cli.app, ["export", "--arch", "90", *arguments.split(), "-o", str(tmp_path / name)])
        assert done.exit_code == 0, done.output
        return (tmp_path / name).read_text()

    assert "-DFP4TUNE_MAIN mlp.cu -o mlp_check\n" in exported("--family swiglu --shape 4x64x256", "mlp.cu")
    text = exported("--shape 8x64 --shape 16x32x2 --format gpumode", "submission.py")
    assert re.findall(r"^KERNELS\[(.*)\] =", text, re.M) == ["8, 64, 1", "16, 32, 2"]


def test_the_command_overwrites_an_export_but_neither_the_shapes_nor_a_kernel_of_your_own(tmp_path, capsys):
    (shapes := tmp_path / "shapes.txt").write_text("8x64")
    (own := tmp_path / "gemv.cu").write_text(EXAMPLE.read_text(), encoding="utf-16")
    line = ["export", "--arch", "90", "--shapes", str(shapes), "-o"]
    for path, cause in ((shapes, "is the file of shapes"), (own, "is a kernel of your own")):
        before = path.read_bytes()
        assert cli.run([*line, str(path)]) == 2 and cause in capsys.readouterr().err
        assert path.read_bytes() == before
    own.write_text(
        export(problem_of("nvfp4-gemv", m=128, k=2048, l=1), HOPPER, config_of(read_kernel(EXAMPLE)), provenance="")
    )
    assert cli.run([*line, str(own)]) == 0 and "M = 8," in own.read_text()


@needs_nvcc
@pytest.mark.parametrize("constant", ["M", "ROWS"])
def test_an_edited_size_or_knob_stops_the_build(constant, tmp_path):
    text = export(PROBLEM, HOPPER, CONFIG, provenance="")
    (tmp_path / "k.cu").write_text(re.sub(rf"(?m)^constexpr int {constant} = ", r"\g<0>2 * ", text))
    command = ["nvcc", "-std=c++17", "-arch=sm_90", "-ptx", "-fdevice-syntax-only", "k.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "to change one, export again" in done.stdout + done.stderr


def guarded(family, shape, arch, **knobs):
    family, target = get_family(family), Target.for_arch(arch)
    problem = family.problem(shape)
    config = {knob.name: knob.values[0] for knob in family.kernel(knobs).knobs} | knobs
    return export(problem, target, config, provenance="")


@needs_nvcc
@pytest.mark.parametrize(
    ("case", "knobs", "flag", "needs"),
    [
        (("linear", "16x64x256", "90"), {"kernel": "wgmma"}, "-arch=sm_90", "wgmma"),
        (("linear", "16x64x256", "90"), {"kernel": "wgmma"}, "-arch=sm_100a", "wgmma"),
        (("linear", "1x64x256", "90"), {"kernel": "mma", "overlap": 1}, "-arch=sm_89", "programmatic dependent launch"),
        (("nvfp4-gemv", "8x4096", "90"), {"kernel": "dot", "split": 2}, "-arch=sm_80", "clusters"),
        (("nvfp4-gemv", "8x64", "120"), {"kernel": "dot", "decode": "hardware"}, "-arch=sm_120", "the E2M1 conversion"),
        (("int4-gemv", "8x64", "80"), {"kernel": "mma"}, "-arch=sm_75", "sm_80 or later"),
    ],
)
def test_a_build_for_the_wrong_architecture_gives_one_error_with_the_right_flag(case, knobs, flag, needs, tmp_path):
    (tmp_path / "k.cu").write_text(text := guarded(*case, **knobs))
    done = subprocess.run(["nvcc", "-std=c++17", flag, "-cubin", "k.cu"], cwd=tmp_path, capture_output=True, text=True)
    (error,) = re.findall(r"error:.*", done.stdout + done.stderr)
    right = re.search(r"nvcc .* (-gencode\S+)", text)[1]
    assert done.returncode and f"needs {needs}: build it with {right}" in error


@needs_nvcc
def test_a_build_for_another_architecture_that_has_what_the_kernel_needs_works(tmp_path):
    (tmp_path / "k.cu").write_text(guarded("nvfp4-gemv", "8x4096", "120", kernel="dot", decode="hardware", split=2))
    run(["nvcc", "-std=c++17", "-gencode=arch=compute_100a,code=sm_100a", "-cubin", "k.cu"], cwd=tmp_path)


def test_exporting_does_not_import_torch():
    run([sys.executable, "-c", "import sys, fp4tune.export.single_file; sys.exit('torch' in sys.modules)"])


@needs_nvcc
def test_exports_of_every_family_and_architecture_build_and_link_into_one_c_program(tmp_path):
    """Each takes another family, and the next test has Hopper. test_compiles.py has the kernels of all pairs."""
    objects, names = [], []
    archs = ("sm_80", "sm_89", "sm_100a", "sm_120a", "sm_87", "sm_103a", "sm_121a", "sm_110a", "sm_86")
    for i, (family, target) in enumerate(zip(FAMILIES, itertools.cycle(map(Target.for_arch, archs)))):
        problem = problem_of(family, **SIZES)
        config = elaborate_configs(problem, target)[0]
        objects.append(build(tmp_path / family, problem, target, config, "-c").rename(tmp_path / f"{i}.o"))
        names.append(f"{launcher_name(problem, target)}_workspace_bytes")

    symbols = re.findall(r" [TDB] (\w+)", run(["nm", "--extern-only", *objects]).stdout)
    assert len(symbols) == len(set(symbols)) > 2 * len(objects)
    declarations, calls = "".join(f"unsigned long {name}(void);" for name in names), "(), ".join(names)
    (tmp_path / "main.c").write_text(f"{declarations} int main(void) {{ return {calls}(), 0; }}")
    run(["nvcc", "main.c", *objects, "-o", "program"], cwd=tmp_path)
    run([tmp_path / "program"])


@needs_nvcc
@pytest.mark.parametrize("family", FAMILIES)
def test_the_banners_line_builds_the_self_check_with_no_warning(family, tmp_path):
    problem = problem_of(family, VARIANTS.get(family, ()), **SIZES)
    configs = elaborate_configs(problem, HOPPER)  # the test above has the kernels without clusters
    config = max(configs, key=lambda config: schedule_of(problem, HOPPER, config).launches[-1].cluster)
    program = build(tmp_path / "export", problem, HOPPER, config)
    assert " T main\n" in run(["nm", program]).stdout


@needs_nvcc
@pytest.mark.parametrize("family", FAMILIES)
def test_no_template_gets_a_warning_from_nvccs_front_end(family, tmp_path):
    for tokens, config in ragged_cases(family, HOPPER):
        build(
            tmp_path / config["kernel"],
            ragged_of(family, tokens, config["kernel"]),
            HOPPER,
            config,
            "-ptx",
            "-fdevice-syntax-only",
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_exports_that_run_on_a_card_have_a_legal_case_of_every_template(family):
    hopper = Target.for_arch("sm_90a")
    cases = ragged_cases(family, hopper)
    assert [config["kernel"] for _, config in cases] == templates_of(family)
    for tokens, config in cases:
        assert not get_family(family).illegal(ragged_of(family, tokens, config["kernel"]), hopper, config)
