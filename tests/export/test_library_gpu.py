"""A library on a card: its self-checks pass, they can fail, and its bits are the dispatcher's."""

import os
import subprocess
import sys

import fakes
import own_kernels
import pytest
from exports import run
from libraries import cmake, export_library, needs_cmake
from pages import ROOT

from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime.choice import store_path
from fp4tune.runtime.devices import local_target
from fp4tune.user_kernels.kernel import read_kernel

pytestmark = [pytest.mark.gpu, needs_cmake]
JOBS = os.cpu_count()
LAYERS = [
    "linear 1x130x2056 weights=int4 zero_points=yes dtype=fp16 group_size=32",
    "swiglu 1x72x288 weights=mxfp4",
    "moe 1x96x160x5x2 weights=nvfp4 activation=gpt_oss",
    "moe 1x64x128x4x2 weights=int4 activation=relu2 gated=no",
]


def test_the_self_checks_pass_and_find_a_wrong_kernel(tmp_path):
    problem, config = (
        get_family("nvfp4-gemv").problem("128x2048"),
        own_kernels.config_of(read_kernel(own_kernels.EXAMPLE)),
    )
    with Store(store_path()) as store:
        store.put_winner(fakes.winner(problem, config, target=local_target()))
    others = ["nvfp4-gemv 128x2048", "nvfp4-gemv 130x256x2", "int4-gemv 128x256", "nvfp4-dual-gemm 32x128x256"]
    others += ["moe-shared 1x128x256x5x2", "linear8 16x40x256"]
    export_library(source := tmp_path / "kernels", "--tokens", "1,16,100", shapes=[*LAYERS, *others])
    build = cmake(source, tmp_path / "build", jobs=JOBS)
    assert "100% tests passed" in run(["ctest", "--test-dir", build, "--output-on-failure", "-j", str(JOBS)]).stdout
    assert run([build / "fp4_example"]).stdout == "out[0] has the bits 0x3c00\n"  # (2 - 1) * 1, as float16

    launcher = source / "src/fp4_swiglu_72x288/launch.cpp"
    launcher.write_text(own_kernels.edited(launcher.read_text(), "(x) + 576 * done", "(x)"))
    run(["cmake", "--build", build, "--target", "check_fp4_swiglu_72x288"])
    done = subprocess.run([build / "check_fp4_swiglu_72x288"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout.count("FAILED") == 1 and "FAILED" in done.stdout.partition("129 tok")[2]


def test_the_bits_are_the_dispatchers():
    options = ["--no-timing", "--jobs", str(JOBS), "--exported", "1,16,100,2048"]
    printed = run([sys.executable, ROOT / "benchmarks/library.py", *LAYERS, *options], env=fakes.environment()).stdout
    assert printed.count("| equal |") == 4 * len(LAYERS)


def test_a_library_with_fp8_has_the_dispatchers_bits_and_passes_its_self_checks(tmp_path):
    if not local_target().has("wgmma"):
        pytest.skip("needs FP8 wgmma")
    layers = [
        "linear 1x4096x2048 compute=fp8",
        "swiglu 1x4096x4096 compute=fp8 weights=int4 zero_points=yes",
        "moe 1x256x512x4x2 compute=fp8 weights=mxfp4",
    ]
    options = ["--no-timing", "--exported", "16,2048", "--tokens", "16", "2000", "--folder", tmp_path]
    printed = run([sys.executable, ROOT / "benchmarks/library.py", *layers, *options], env=fakes.environment()).stdout
    assert printed.count("| equal |") == 2 * len(layers)
    assert (tmp_path / "manifest.json").read_text().count('"kernel": "fp8"') == len(layers)
    run(["cmake", "--build", build := tmp_path / "build", "-j", str(JOBS)])
    assert "100% tests passed" in run(["ctest", "--test-dir", build, "--output-on-failure", "-j", "2"]).stdout
