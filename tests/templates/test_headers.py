"""The device code is headers that compile alone, and a source holds only those that its kernel includes."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from backends import target_for
from cases import CASES
from exports import needs_nvcc

from fp4tune.codegen import headers
from fp4tune.codegen.compile import Extras, compile_source
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.families import get_family
from fp4tune.layers.normed import with_norm

NAMES = sorted(path.relative_to(headers.FOLDER).as_posix() for path in headers.FOLDER.rglob("*.cuh"))
HOPPER = Target.for_arch("sm_90a")


def compile_beside_headers(main):
    """NVRTC follows the #include lines itself, so this does not rest on how fp4tune gathers them."""
    files = tuple((name, (headers.FOLDER / name).read_text()) for name in NAMES)
    return compile_source(main, "compute_90a", Extras(headers=files))


def test_each_header_compiles_alone():
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(compile_beside_headers, (f'#include "{name}"\n' for name in NAMES)))


def test_no_header_is_left_unused():
    used = {name for problem, arch, config in CASES for name in render(problem, target_for(arch), config).headers}
    in_fp8 = next(case for case in CASES if case.problem.family == "linear" and case.config["kernel"] == "fp8")
    used |= set(with_norm(in_fp8.problem, HOPPER, in_fp8.config, "plain")[0].headers)
    assert set(NAMES) - used == {"library.cuh"}


def default_source(family, shape, **options):
    problem = get_family(family).problem(shape, **options)
    return render(problem, HOPPER, get_family(family).default(problem, HOPPER))


def test_a_source_holds_only_what_its_kernel_includes():
    few = default_source("linear", "1x4096x4096", weights="int4").text
    assert all(word not in few for word in ("wgmma.", "cp.async.bulk", "E2m1", "KBlock", "ex2.approx", "StackLayout<"))
    many = default_source("swiglu", "2048x4096x4096", weights="nvfp4").text
    assert "wgmma." in many and all(word not in many for word in ("mma.sync.aligned", "Int4", "LaneWeights", "AddBias"))


@needs_nvcc
def test_nvcc_builds_a_main_part_beside_the_headers(tmp_path):
    source = default_source("moe", "16x768x2048x128x8")
    assert len(source.main.splitlines()) < 120
    (tmp_path / "kernel.cu").write_text(source.main)
    command = ["nvcc", "-std=c++17", "-arch=compute_90a", "-ptx", f"-I{headers.FOLDER}", "kernel.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert ".entry experts_down(" in (tmp_path / "kernel.ptx").read_text()


@pytest.mark.parametrize("name", ["linear", "moe"])
def test_dense_and_expert_kernels_share_their_loops(name):
    sources = (render(problem, target_for(arch), config) for problem, arch, config in CASES if problem.family == name)
    used = {header for source in sources for header in source.headers}
    assert {f"mainloop/{loop}.cuh" for loop in ("registers", "ring", "wgmma", "gemm")} <= used
