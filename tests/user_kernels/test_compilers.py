"""What nvcc compiles is taken, and what was taken builds as an export."""

import re
import sys

import pytest
import toy
from exports import needs_nvcc, run
from own_kernels import ADD, AWQ, CUTE, SM120, config_of, kernel_of

from fp4tune.codegen.compile import entry_names
from fp4tune.codegen.target import Target
from fp4tune.errors import CompileError
from fp4tune.export.single_file import export
from fp4tune.families import get_family
from fp4tune.runtime.building import build, compiler_input
from fp4tune.runtime.listings import ptx
from fp4tune.tuner.user_kernels import compile_first
from fp4tune.user_kernels import compiling, headers
from fp4tune.user_kernels.kernel import read_kernel

H100 = Target("H100", "sm_90a", 132)
GEMV = get_family("nvfp4-gemv").problem("64x2048")
SUM = "x[i] + y[i]"


@pytest.fixture
def problem():
    with toy.registered() as family:
        yield family.problem("1000")


def test_nvrtc_takes_flags_cpp20_std_min_and_a_tensor_map(tmp_path, problem, monkeypatch, caplog):
    monkeypatch.setattr(compiling, "find_nvcc", lambda: None)
    code = """// fp4tune flags: "-O3", -std=c++20 -D TWO=2, "-DHALF(a)=(a) / TWO"
//   --use_fast_math -Xptxas -dlcm=cg;
// fp4tune require: threads == 32 * TWO
#include <algorithm>
#include <cuda.h>
#include "launcher.h"
template <class T> concept Small = sizeof(T) < sizeof(CUtensorMap);
__device__ float least(Small auto a, float b) { return std::min(a, HALF(b)); }
"""
    kernel = kernel_of(tmp_path, code + ADD, SUM, "least(x[i] / y[i], y[i])")
    (config,) = kernel.space(problem, H100)
    assert "div.approx.ftz" in ptx(problem, H100, config) and "launcher.h was not found" in caplog.text
    with pytest.raises(
        CompileError, match=r"(?s)add the line `// fp4tune flags: -std=c\+\+20`.*install the CUDA toolkit"
    ):
        compile_first(kernel_of(tmp_path, code + ADD, "-std=c++20", ""), problem, H100)


@needs_nvcc
def test_nvcc_compiles_what_nvrtc_cannot(tmp_path, problem):
    code = """#include <torch/extension.h>
#include <ratio>
#define ZERO zero()
auto zero() { return 0.0f; }
using Float = decltype(ZERO);
#ifndef __CUDACC_RTC__
torch::Tensor cached;
#endif
void run(torch::Tensor t) { zero(); }
template <int N> static
"""
    kernel = kernel_of(
        tmp_path,
        ADD,
        "__global__",
        f"{code}__global__",
        "add<<<",
        "add<2><<<",
        SUM,
        "Float(std::ratio<4, N>::num) * x[i]",
    )
    assert compile_first(kernel, problem, H100).resources[0].registers
    assert entry_names(build(problem, H100, config_of(kernel))) == ["_Z3addILi2EEvPKfS1_Pfi"]
    assert compiler_input(problem, H100, config_of(kernel))[1].nvcc.startswith("nvcc 1")


@needs_nvcc
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ((SUM, "f()"), "7: error: .*f has no __device__"),
        (("add<<<", "add<3><<<"), "4: add<3> is not one __global__ function"),
    ],
)
def test_nvccs_errors_are_at_the_users_line(tmp_path, problem, changes, message):
    kernel = kernel_of(tmp_path, f"#include <ratio>\nfloat f(); std::milli unit;\n{ADD}", *changes)
    with pytest.raises(CompileError, match=rf"(?s)nvcc .*/mine\.cu:{message}"):
        compile_first(kernel, problem, H100)


# None of this builds, or means the same, inside a namespace or after our own code.
AWKWARD = """#define __CUDA_NO_HALF_OPERATORS__
#include <cuda_fp16.h>
#define launch(x) x
#define stream 3
#pragma pack(1)
namespace std { template <class T> struct Mine {}; }
__device__ __half operator+(__half a, __half b) { return __hadd(a, b); }
constexpr int twice(int a) { return 2 * a; }
__device__ __half fmaxf(__half a, __half b, __half c) { return a + b + c; }
__device__ float check(float a) { return fmaxf(a, FLT_MIN) + uint8_t(a); }
struct Operands { __device__ int f(); };
__device__ int Operands::f() { return threadIdx.x; }
extern "C"
"""


@needs_nvcc
def test_an_export_is_the_users_own_text_and_links_with_another_of_it(tmp_path, problem):
    kernel = kernel_of(tmp_path, ADD, "__global__", f"{AWKWARD}__global__", SUM, "::check(x[i]) + twice(i)")
    for name in ("one", "two"):
        text = export(problem, H100, config_of(kernel), provenance="a test", name=name)
        assert "CUBIN" not in text and "\n#define stream 3\n" in text
        (tmp_path / f"{name}.cu").write_text(text)
    run(["nvcc", "-shared", "-Xcompiler=-fPIC", "-cudart=none", "one.cu", "two.cu"], cwd=tmp_path)


@needs_nvcc
def test_what_only_nvrtc_compiles_is_exported_as_its_cubin(tmp_path, problem, caplog):
    code = "struct Half { float of(float a) { return a / 2; } };\n"
    config = config_of(kernel_of(tmp_path, code + ADD, SUM, "Half().of(x[i])"))
    (tmp_path / "out.cu").write_text(text := export(problem, H100, config, provenance="a test"))
    assert "calling a __host__ function" in caplog.text and f"// {code}" in text
    assert bytes(map(int, re.findall(r"\d+", re.search(r"(?s)CUBIN\[\] = (.*?);", text)[1]))) == build(
        problem, H100, config
    )
    run(["nvcc", "-c", "out.cu"], cwd=tmp_path)


def test_the_examples_compile():
    linear = get_family("linear").problem("1x64x256", weights="int4", zero_points="yes", dtype="float16")
    assert len(compile_first(read_kernel(AWQ), linear, H100).resources) == 3
    assert "kind::mxf4nvf4" in ptx(GEMV, Target.for_arch("120"), config_of(read_kernel(SM120)))


@needs_nvcc
@pytest.mark.skipif(not headers.cutlass_folder(None), reason="needs CuTe's headers")
def test_the_example_on_cute_compiles():
    assert compile_first(read_kernel(CUTE), GEMV, H100).resources[0].shared_bytes > 8192


def test_cutlass_is_not_stored_but_its_folder_is_and_its_absence_is_named(tmp_path, problem, monkeypatch):
    monkeypatch.setattr(compiling, "find_nvcc", lambda: None)
    monkeypatch.setattr(headers, "find_spec", lambda _: None)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.delenv("CUTLASS_PATH", raising=False)
    for name in ("cute", "cutlass"):
        (tmp_path / "my cutlass" / name).mkdir(parents=True)
    (tmp_path / "my cutlass/cute/tensor.hpp").write_text("#define CUTE_DEVICE __device__\n")
    code = '#include "cute/tensor.hpp"\nCUTE_DEVICE float same(float a) { return a; }\n'
    with pytest.raises(CompileError, match="CuTe's headers were not found: `pip install --no-deps nvidia-cutlass`"):
        compile_first(kernel_of(tmp_path, code + ADD, SUM, "same(x[i])"), problem, H100)
    kernel = read_kernel(tmp_path / "mine.cu", [tmp_path / "my cutlass"])
    assert "#define CUTE_DEVICE" not in kernel.text and compile_first(kernel, problem, H100)
