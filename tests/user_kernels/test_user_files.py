"""Reading and compiling a user's CUDA file, and what its mistakes are called."""

import codecs
import pickle
import random
import re
import subprocess

import exports
import pytest
import toy
from own_kernels import ADD, DUAL, EXAMPLE, INT4, config_of, edited, kernel_of

from fp4tune.codegen.target import Target
from fp4tune.errors import CompileError
from fp4tune.export.single_file import export
from fp4tune.families import get_family
from fp4tune.runtime.building import build
from fp4tune.runtime.resources import cannot_launch
from fp4tune.tuner.user_kernels import compile_first
from fp4tune.user_kernels import compiling, expressions, headers, reading
from fp4tune.user_kernels.kernel import parsed, read_kernel, user_kernel

H100 = Target("H100", "sm_90a", 132)
GEMV = get_family("nvfp4-gemv").problem("7168x16384")
SPLIT = get_family("int4-gemv").problem("100x256", dtype="bfloat16")


@pytest.fixture
def problem():
    with toy.registered() as family:
        yield family.problem("1000")


@pytest.fixture(autouse=True)
def in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_nvcc(monkeypatch):
    monkeypatch.setattr(compiling, "find_nvcc", lambda: None)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_the_example_has_a_hundred_configs_and_starts_from_its_own():
    kernel = read_kernel(EXAMPLE)
    space = kernel.space(GEMV, H100)
    assert len(space) == 100 and space[0] == {"kernel": kernel.name, "ROWS": 1, "WARPS": 4, "BLOCKS": 1, "UNROLL": 1}
    (launch,) = kernel.schedule(GEMV, H100, space[0] | {"ROWS": 4, "WARPS": 2}).launches
    assert (launch.grid, launch.block) == ((1792, 1, 1), (64, 1, 1))
    assert launch.arguments == ("a", "b", "sfa", "sfb", "out", 7168, "alpha", "alpha_device")
    assert user_kernel(pickle.loads(pickle.dumps(space[0]))).text == kernel.text


def test_templates_workspaces_and_launches_that_are_left_out():
    kernel = read_kernel(INT4)
    two, one = (kernel.schedule(SPLIT, H100, config_of(kernel, PARTS=parts, WARPS=2)) for parts in (3, 1))
    assert [(each.function, each.grid, each.block, each.shared_bytes) for each in two.launches] == [
        ("mine::partial<2>", (50, 3, 1), (32, 2, 1), 1024),
        ("combine", (1, 1, 1), (128, 1, 1), 0),
    ]
    assert two.workspace_bytes == 1200 and two.launches[0].arguments[-1] == 32 and len(one.launches) == 1


CASES = [(EXAMPLE, GEMV), (INT4, SPLIT), (DUAL, get_family("nvfp4-dual-gemm").problem("8x100x256"))]


@pytest.mark.parametrize(("path", "problem"), CASES)
def test_each_operations_kernel_compiles_plain_and_shaken(path, problem):
    config = compile_first(read_kernel(path), problem, H100).config
    assert build(problem, H100, config, shaken=True) != build(problem, H100, config)


@exports.needs_nvcc
def test_nvcc_compiles_the_example_as_it_is(tmp_path):
    subprocess.run(["nvcc", "-ptx", "-Werror=all-warnings", EXAMPLE, "-o", tmp_path / "plain.ptx"], check=True)


def test_an_export_holds_the_config_and_the_includes_and_no_host_code():
    config = config_of(read_kernel(INT4), PARTS=3)
    text = export(SPLIT, H100, config, provenance="a test")
    assert all(part in text for part in ("#define PARTS 3", "#define M 100", "T = __nv_bfloat16;", "warp_sum(float"))
    assert "nothing(3)" not in text and "reduce.cuh" not in text and "aligned to 32" in text


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.rstrip().encode(),
        lambda text: (text + "\n \n").encode(),
    ],
)
def test_the_way_a_file_is_saved_does_not_make_another_kernel(tmp_path, save):
    text = f"// Größe in µs\n{ADD}"
    (tmp_path / "mine.cu").write_bytes(text.encode())
    clean = read_kernel("mine.cu")
    (tmp_path / "mine.cu").write_bytes(save(text))
    assert read_kernel("mine.cu").name == clean.name


KNOB = ADD.splitlines()[0]


@pytest.mark.parametrize(
    "knob",
    [
        "#define\tthreads\t64\t//\tfp4tune\tvalues:\t128,64,32",
        "#  define threads (64) /* fp4tune values: {32, 128} */",
        "/// FP4TUNE Values: [32, 64, 128,]\n\nstatic constexpr unsigned threads=64u;",
        "const int threads = 0x40;  // in a block; fp4tune values: 32 64 128  // more did not help",
        "constexpr int threads = 64;  //fp4tune: values 32, 64, 128",
        f'// constexpr int old = 1;  // fp4tune values: 1, 2\n{KNOB}\n#define TEXT "// fp4tune set: x"',
        f"// fp4tune search --kernel mine.cu\n// fp4tune requires nothing of this, and fp4tune sets it.\n{KNOB}",
    ],
)
def test_the_ways_to_write_a_knob(tmp_path, problem, knob):
    kernel = kernel_of(tmp_path, ADD, KNOB, knob)
    assert [config["threads"] for config in kernel.space(problem, H100)] == [64, 32, 128]


LINE = "constexpr int threads = 64;"


@pytest.mark.parametrize(
    "knob",
    [
        f"{LINE}  // fp4tune values: 32, 64,\n             // 128",
        f"{LINE}  // fp4tune values: 32,  // too few\n// 64,\n\n// 128\n// The threads of a block.",
        f"// fp4tune values: 32, 64\n// 128\n{LINE}",
        f"// fp4tune values: 32\n//   , 64\n//   , 128\n{LINE}",
        f"// fp4tune values: 32 \\\n   64 128\n{LINE}",
        f"/* fp4tune values: [32, 64,\n *   128] */\n{LINE}",
        f"{KNOB}\n\n// 256 threads did not help.",
        f"{KNOB}\n// Write `fp4tune require: n > 9999` to rule out small shapes.\n// // fp4tune require: 0",
        f"{LINE}  // see fp4tune docs. fp4tune values: 32, 128",
        *(
            f"{LINE}  // fp4tune values: 16, 32, 128, 256{rule}"
            for rule in (
                "; fp4tune require: threads > 16 && threads < 256",
                "  // fp4tune require: threads > 16 && threads < 256",
                "\n// fp4tune require: threads > 16\n//   && threads < 256\n// ------",
                "\n// fp4tune require: threads > 16\n//\n//   && threads <\n//   256",
                "\n// fp4tune require: threads > 16 && 256 %\n// (threads + 1) != 256\n// Small blocks are slow.",
                "\n// fp4tune require: threads > 16 && threads\n//   * 2\n//   < 512",
                "\n/* fp4tune require: threads > 16\n *   ? threads < 256\n *   : 0 */",
            )
        ),
    ],
)
def test_a_declaration_keeps_all_its_lines_and_no_others(tmp_path, problem, knob):
    kernel = kernel_of(tmp_path, ADD, KNOB, knob)
    assert [config["threads"] for config in kernel.space(problem, H100)] == [64, 32, 128]


def test_words_and_sizes_wrap_too(tmp_path, problem):
    lines = "using V = float;  // fp4tune values: float2,\n// float4\n// fp4tune workspace: 4 * n\n//   + 16\n"
    kernel = kernel_of(tmp_path, lines + ADD)
    assert kernel.knobs[0].values == ("float2", "float4", "float")
    assert kernel.schedule(problem, H100, config_of(kernel)).workspace_bytes == 4016


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("// Rows in a block. fp4tune values: 1, 2\n#define R 1", ":1: `fp4tune values` comes after other words"),
        ("#define R 1  // rows, fp4tune values 1, 2", ":1: `fp4tune values` comes after other words"),
        ("// Whole blocks only // fp4tune require: n % 2 == 0", ":1: `fp4tune require` comes after other words"),
        ("// Whole blocks (see above) // fp4tune require: n > 1", ":1: `fp4tune require` comes after other words"),
        ("// fp4tune require: n > 1; // fp4tune require: n > 2", ":1: `fp4tune require` comes after other words"),
        ("#define R 1  // fp4tune values: 1" + "\n// 2" * 300, ":1: `fp4tune values` runs over 200 lines"),
        ("/* @fp4tune workspace: 4 */", ":1: `fp4tune workspace` comes after other words"),
        ("// Whole blocks only: fp4tune\n// require: n % 2 == 0", ":2: put `fp4tune` and `require: n % 2 == 0` on"),
        ("// fp4tune require: n > 1\n// n < 9", ":2: `n < 9` may be meant to go on from `fp4tune require`"),
        ("// fp4tune require: n > 1\n// and n < 9", ":2: `and n < 9` may be meant"),
        ("// fp4tune require: n > 1\n// && n is even", ":2: `&& n is even` may be meant"),
        ("// fp4tune require: n > 1\n// require: n < 9", ":2: `require: n < 9` may be meant"),
        ("#define R 1  // fp4tune values: 1, 2\n// 4, 8 (both spill)", ":2: `4, 8 (both spill)` may be meant"),
        ("#define R 1  // fp4tune values: 1, 2,\n// and 4", ":2: `and 4` may be meant"),
        ("using V = int;  // fp4tune values: int, int2\n// int4", ":2: `int4` may be meant"),
    ],
)
def test_a_comment_that_may_be_a_declaration_is_refused_in_a_file_but_not_in_a_store(tmp_path, problem, lines, message):
    with pytest.raises(ValueError, match=re.escape(f"mine.cu{message}")):
        kernel_of(tmp_path, f"{lines}\n{ADD}")
    assert parsed("mine.cu", f"{lines}\n{ADD}").space(problem, H100)


def test_knobs_that_are_types_and_truth_values(tmp_path, problem):
    knobs = "using V = float;  // fp4tune values: float2, float4\nconstexpr bool ON = true;  // fp4tune values: false\n"
    rule = "#define BYTES (threads * sizeof(V))\n// fp4tune require: BYTES == 512 && (V != float2 || !ON)\n"
    space = kernel_of(tmp_path, knobs + ADD + rule).space(problem, H100)
    assert {(each["V"], each["ON"], each["threads"]) for each in space} == {
        *(("float", on, 128) for on in (0, 1)),
        *(("float4", on, 32) for on in (0, 1)),
        ("float2", 0, 64),
    }
    assert build(problem, H100, space[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (("values:", "value:"), "mine.cu:1: `fp4tune value` is no declaration: write values"),
        (("values: 32, 64, 128", "values:"), "mine.cu:1: `fp4tune values` has nothing after it"),
        (("32, 64", "32, 1.5"), "mine.cu:1: `1.5` is not a whole number"),
        (("32, 64", "32,, 64"), "mine.cu:1: `` is not a whole number"),
        (("32, 64", "1..99999999999"), "1024 values at most"),
        (("32, 64", "few, 64"), "mix numbers and words"),
        (("= 64;", "= 2 * 32;"), "mine.cu:1: the value of threads, `2 * 32` is not a whole number"),
        (("= 64;", "= 64, other = 2;"), "mine.cu:1: `fp4tune values` belongs on or above a line that defines one"),
        ((KNOB, f"{KNOB}\n{KNOB}"), "mine.cu:2: threads is declared at mine.cu:1 already"),
        ((KNOB, f"{KNOB} fp4tune values: 16"), "mine.cu:1: threads is declared at mine.cu:1 already"),
        ((KNOB, f"// fp4tune set: 32\n{KNOB}"), "mine.cu:2: threads is declared at mine.cu:1 already"),
        ((KNOB, "// fp4tune workspace: 4\n" * 2 + KNOB), "mine.cu:2: the workspace is declared at mine.cu:1 already"),
        (("launch:", "grid:"), "mine.cu:2: `grid` is part of `fp4tune launch`"),
        (("// fp4tune launch", "// the launch"), "launch: my_kernel<<<grid, block>>>(x, y, out, n)"),
        ((">>>(x", ">>(x"), "mine.cu:2: cannot read the launch"),
        (("add<<<", "sum<<<"), "mine.cu:2: no function sum is defined. The __global__ ones are: add"),
        ((", threads>>>", ">>>"), "mine.cu:2: a launch has a grid, a block"),
        (("ceil_div", "cdiv"), "cdiv is not one of the functions ceil_div"),
        ((", threads>>>", ", thread>>>"), "mine.cu:2: thread is not known. Did you mean threads?"),
        ((", threads>>>", ", x>>>"), "x is known only at the time of a call"),
        ((KNOB, f"{KNOB}\n// fp4tune require: n > 1 and n < 9"), "mine.cu:2: cannot read `n > 1 and n < 9`: write &&"),
        ((KNOB, f"{KNOB}\n// fp4tune require: 1 < n < 9"), "comparisons do not chain"),
        ((KNOB, f"{KNOB}\n// fp4tune require: {'(' * 399}"), "cannot read"),
        ((KNOB, f"{KNOB}\n#define A B\n#define B A\n// fp4tune require: A"), "A is defined through itself"),
        ((KNOB, f"{KNOB}\n// fp4tune require: n % threads == 0"), "mine.cu:2: `n % threads == 0` is false (3 of 3)"),
        (("ceil_div(n, threads)", "n / (threads - threads)"), "it divides by zero"),
        (("ceil_div(n, threads)", "n / 2000"), "mine.cu:2: the grid has no blocks"),
        ((", threads>>>", ", 2048>>>"), "a block would have 2048 threads"),
        ((", threads>>>", ", threads, 1 << 20>>>"), "more than sm_90a has"),
        (("32, 64, 128", "1..999\n#define B 1 // fp4tune values: 1..999"), "998001 combinations"),
        (("out, n)", "out)"), "mine.cu:2: the launch passes 3 arguments (x, y, out), but add has 4 parameters"),
        (("(x, y, out", "(x, out, y"), "mine.cu:2: the launch passes out where add takes y"),
        (("(x, y, out", "(x, x, out"), "mine.cu:2: no launch passes y."),
        (("(x, y, out", "(x, workspace, out"), "give the size of the workspace"),
        ((KNOB, f"#include HEADER\n{KNOB}"), "mine.cu:1: write the name of the file here"),
    ],
)
def test_a_bad_declaration_is_named(tmp_path, problem, changes, message):
    (tmp_path / "mine.cu").write_text(edited(ADD, *changes))
    with pytest.raises(ValueError, match=re.escape(message)):
        read_kernel("mine.cu").space(problem, H100)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (("const float* x", "float* x"), "mine.cu:2: parameter 1 of add gets x, so it must be a pointer to const"),
        (("float* out", "double* out"), "mine.cu:2: parameter 3 of add gets out, so it must point to float"),
        (("int n)", "float n)"), "parameter 4 of add gets n, so it must be an integer"),
        (("out, n)", "out, n << 30)"), "must be wide enough for 1073741824000"),
        (("int n)", "int n MORE)", KNOB, f"#define MORE , int i2\n{KNOB}"), "add does not take the 4 arguments"),
        (("add<<<", "add<3><<<"), "mine.cu:2: add<3> is not one __global__ function"),
        (("__global__ ", ""), "mine.cu:2: add is not one __global__ function"),
        ((KNOB, f"float f() {{ return 1; }}\n{KNOB}", "x[i] +", "f() +"), "f has no __device__"),
        (("  if (i < n)", '  asm("no.such;");\n  if (i < n)'), "\nmine.cu:5: error: Unknown modifier '.such'"),
        (("x[i] +", "z[i] +"), 'mine.cu:5: error: identifier "z" is undefined'),
        ((KNOB, f'#include "gone.cuh"\n{KNOB}'), "If gone.cuh is in another folder, name that with --include"),
        ((KNOB, f"#include <mine.cuh>\n{KNOB}", "x[i] +", "f(x[i]) +"), "left out as host code: mine.cuh"),
        ((KNOB, f"#include <vector>\nstd::vector<int> v;\n{KNOB}"), "between #ifndef __CUDACC_RTC__ and #endif"),
        (("void add", "void __launch_bounds__(32) add"), "has 64 threads, and its __launch_bounds__ allow 32"),
    ],
)
def test_what_the_compiler_finds_is_named_at_the_users_line(tmp_path, problem, changes, message, without_nvcc):
    (tmp_path / "mine.cu").write_text(edited(ADD, *changes))
    with pytest.raises(CompileError, match=re.escape(message)) as caught:
        compile_first(read_kernel("mine.cu"), problem, H100)
    assert "fp4tune_check" not in str(caught.value)


def test_static_and_dynamic_shared_memory_count_together(tmp_path, problem):
    staged = "__shared__ float s[9000]; s[i] = x[i]; __syncthreads(); if (i < n) out[i] = s[n]"
    kernel = kernel_of(tmp_path, ADD, "threads>>>", "threads, 200000>>>", "if (i < n) out[i] = x[i]", staged)
    config = config_of(kernel)
    reason = cannot_launch(build(problem, H100, config), kernel.schedule(problem, H100, config), H100)
    assert "needs 236000 bytes of shared memory" in reason


def test_missing_cuda_headers_are_named(monkeypatch, without_nvcc):
    monkeypatch.setattr(headers, "toolkit_folders", lambda: ())
    with pytest.raises(CompileError, match=r"header cuda_fp16\.h was not found: install"):
        compile_first(read_kernel(EXAMPLE), GEMV, H100)


def test_an_operation_on_several_packed_weights_is_refused():
    with pytest.raises(ValueError, match=r"swiglu .* takes no kernel of yours"):
        read_kernel(EXAMPLE).space(get_family("swiglu").problem("1x256x256"), H100)


INCLUDES = {
    "src/mine.cu": '#if 0\n#include "../lib/once.cuh"\n#endif\n#include <guarded.cuh> /* two\nlines */\n'
    '#include "..\\lib\\once.cuh"\n#include "../lib/once.cuh"\n' + edited(ADD, "x[i] + y[i]", "plus(x[i], y[i])"),
    "lib/once.cuh": '#pragma once\n#include "guarded.cuh"\n__device__ float plus(float a, float b) { return a + b; }\n',
    "lib/guarded.cuh": '#ifndef GUARDED\n#define GUARDED\n#include "once.cuh"\nstruct Unique {};\n#endif\n',
}


def test_includes_are_pasted_once_and_compile_after_the_files_are_gone(tmp_path, problem):
    write(tmp_path, INCLUDES)
    kernel = read_kernel("src/mine.cu", ["lib"])
    for name in INCLUDES:
        (tmp_path / name).unlink()
    assert compile_first(kernel, problem, H100).configs == 3 and str(tmp_path) not in kernel.text


@pytest.mark.parametrize(
    ("name", "old", "place"),
    [("src/mine.cu", "plus(x", "src/mine.cu:12"), ("lib/once.cuh", "a + b", "lib/once.cuh:3")],
)
def test_lines_are_right_in_and_after_includes(tmp_path, problem, name, old, place):
    write(tmp_path, INCLUDES | {name: edited(INCLUDES[name], old, f"oops + {old}")})
    with pytest.raises(CompileError, match=f'\n{place}: error: identifier "oops"'):
        compile_first(read_kernel("src/mine.cu", ["lib"]), problem, H100)


def test_a_file_in_the_working_folder_is_not_compiled_unstored(tmp_path, problem):
    write(tmp_path, {"src/mine.cu": f'#include "here.cuh"\n{ADD}', "here.cuh": ""})
    with pytest.raises(CompileError, match=r"src/mine\.cu:1: .*here\.cuh"):
        compile_first(read_kernel("src/mine.cu"), problem, H100)


def test_host_code_is_left_out_and_device_code_is_not(tmp_path, problem):
    code = """
#include <torch/extension.h>
#include <type_traits>
#define DEVICE __device__
#define INLINE DEVICE inline
#define TYPE(name) struct name { float v; };
TYPE(Boxed)
INLINE Boxed operator+(Boxed a, Boxed b) { return {a.v + b.v}; }
struct __align__(8) Pair { int a, b; __device__ int f() { return a; } };
constexpr int twice(int a) { return 2 * a; }
__constant__ float TABLE[twice(1)] = {1, INFINITY};
static_assert(std::is_same_v<std::uint8_t, unsigned char>, "}");
extern "C" { void declared(cudaStream_t stream); }
namespace a::b { template <int N = 3> static void run(torch::Tensor t = {}) {
#define KEPT 1
  add<<<1, 1>>>(t); } }
PYBIND11_MODULE(name, m) { m.def("run", [] { return '{'; }); }
"""
    use = "(Boxed{x[i]} + Boxed{y[i]}).v * TABLE[KEPT - 1] + Pair{}.f()"
    assert compile_first(kernel_of(tmp_path, code + ADD, "x[i] + y[i]", use), problem, H100)


def test_what_is_no_source_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "mine.cubin").write_bytes(b"\x7fELF\0\0\0" * 9)
    write(tmp_path, {"big.cu": '#include "part.cuh"\n' * 3, "part.cuh": "int a;" * 100})
    monkeypatch.setattr(reading, "MOST_BYTES", 1500)
    write(tmp_path, {"submission.py": f'SOURCE = """{ADD}"""'})
    with pytest.raises(ValueError, match=r"submission\.py is Python, .* `fp4tune bench --against`"):
        read_kernel("submission.py")
    for name, cause in (("gone.cu", "no file"), (".", "a folder"), ("mine.cubin", "not text"), ("big.cu", "larger")):
        with pytest.raises(ValueError, match=cause):
            read_kernel(name)


def test_expressions_have_the_values_that_a_compiler_gives_them(tmp_path):
    chance = random.Random(0)

    def make(depth):
        if not depth:
            return chance.choice(["", "", "-", "!", "~"]) + chance.choice(["1", "2", "7", "010", "0x1F", "1'000"])
        symbol = chance.choice(["+", "-", "*", "/", "%", "&", "|", "^", "&&", "||", "==", "!=", "<", ">=", "?"])
        text = f"{make(depth - 1)} {f'? {make(0)} :' if symbol == '?' else symbol} {make(depth - 1)}"
        return f"({text})" if chance.random() < 0.3 else text

    assertions = []
    for text in (make(2) for _ in range(400)):
        try:
            value = expressions.parse(text).value(int)
        except ValueError as error:
            assert re.search("divides by zero|do not chain", str(error))
        else:
            wide = re.sub(r"\b\d[\w']*", r"\g<0>LL", text)
            assertions.append(f'static_assert(({wide}) == {value}LL, "{text}");\n')
    (tmp_path / "values.cpp").write_text("".join(assertions))
    assert len(assertions) > 300
    subprocess.run(["g++", "-fsyntax-only", "-w", "values.cpp"], check=True)
