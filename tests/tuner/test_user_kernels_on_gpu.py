"""Users' kernels on a card: what passes, what is caught, and how a winner serves."""

import shutil
import subprocess

import exports
import fakes
import pytest
import torch
import toy
from own_kernels import ADD, DUAL, EXAMPLE, HALF_SCALES, INT4, config_of, kernel_of

import fp4tune
from fp4tune import extend
from fp4tune.codegen.compile import entry_names
from fp4tune.db.store import Store, merge_files
from fp4tune.errors import Fp4tuneError
from fp4tune.families import get_family
from fp4tune.runtime import choice, devices
from fp4tune.runtime.building import build
from fp4tune.runtime.devices import checked, local_target
from fp4tune.runtime.resources import resources
from fp4tune.tuner import api
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.measure.live import GpuMeasurer
from fp4tune.tuner.measure.measurer import Rejected
from fp4tune.tuner.search.settings import Settings
from fp4tune.user_kernels.kernel import read_kernel

pytestmark = pytest.mark.gpu
GEMV = get_family("nvfp4-gemv")
RIGHT = [
    (EXAMPLE, GEMV.problem("64x2048x2")),
    (INT4, get_family("int4-gemv").problem("101x16384", dtype="bfloat16")),
    (DUAL, get_family("nvfp4-dual-gemm").problem("5x100x256x2")),
]
# A table in shared memory that every launch fills alike, so that a read before the write finds the right value.
TABLE = """\
  __shared__ float factor[WARPS];
  if (threadIdx.x % 32 == 0) factor[threadIdx.x / 32] = 16384;
  __syncthreads();
  const float table = factor[(threadIdx.x / 32 + 1) % WARPS];
  float sums[ROWS] = {};
"""
WITH_TABLE = ("  float sums[ROWS] = {};\n", TABLE, "sum * 16384", "sum * table")
REUSE = """\
  __shared__ float echo[THREADS];
  for (int turn = 0; turn < 2; ++turn) {
    echo[threadIdx.x] = sums[0];
    __syncthreads();
    sums[0] = echo[threadIdx.x ^ 32];
    __syncthreads();  // before the next turn's write
  }
  __shared__ float warp_sums"""
WITH_REUSE = ("  __shared__ float warp_sums", REUSE)
FAULTS = {
    "no barrier": (("__syncthreads();", ""), "it has a race"),
    "no barrier after a table": ((*WITH_TABLE, "__syncthreads();\n  const float t", "const float t"), "it has a race"),
    "no barrier before reuse": ((*WITH_REUSE, "__syncthreads();  // before", "//"), "it has a race"),
    "a row left out": (("threadIdx.x < ROWS", "threadIdx.x < ROWS && blockIdx.x != 7"), r"\[7, 0, 0\] is nan"),
    "alpha_device ignored": (("(alpha_device ? *alpha_device : 1)", "1"), "with alpha_device not null"),
    "scales multiplied in a half": (HALF_SCALES, "on quantize_nvfp4's output"),
    "a write past the end": (("    float sum = 0;", "out[m] = 0; float sum = 0;"), "outside its output"),
}


@pytest.fixture(scope="module")
def measurer():
    with GpuMeasurer() as one:
        yield one


def measure(measurer, problem, config):
    measurer.begin(problem)
    return measurer.measure(measurer.build(config).result(), None)


def store_winner(problem, config):
    with Store(choice.store_path()) as store:
        store.put_winner(fakes.winner(problem, config, target=local_target()))
    choice.look_again()


@pytest.mark.parametrize(("path", "problem"), RIGHT, ids=lambda each: getattr(each, "name", ""))
def test_right_kernels_pass_for_each_operation(measurer, path, problem):
    (run,) = run_campaign([problem], [measurer], Settings(trials=6, kernel=read_kernel(path)))
    assert run.error is None and set(run.outcomes) == {"timed"}, [each.detail for each in run.trials.values()]
    assert {config["kernel"] for config, _ in run.final.times} > {read_kernel(path).name}


@pytest.mark.parametrize("changes", [WITH_TABLE, WITH_REUSE], ids=["table", "reuse"])
def test_sound_barriers_pass(measurer, tmp_path, changes):
    kernel = kernel_of(tmp_path, EXAMPLE.read_text(), *changes)
    assert measure(measurer, GEMV.problem("64x2048"), config_of(kernel)).us > 0


@pytest.mark.parametrize("shape", ["8x2048", "2048x4096"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_caught(measurer, tmp_path, fault, shape):
    changes, cause = FAULTS[fault]
    kernel = kernel_of(tmp_path, EXAMPLE.read_text(), *changes)
    with pytest.raises(Rejected) as caught:
        measure(measurer, GEMV.problem(shape), config_of(kernel))
    assert caught.value.outcome == "wrong" and caught.match(cause)
    assert ("race" in caught.value.detail) == ("race" in cause)


def test_a_racy_kernel_never_wins_even_in_configs_that_pass(measurer, tmp_path):
    """With one warp in a block, the missing barrier changes no result."""
    kernel = kernel_of(tmp_path, EXAMPLE.read_text(), "__syncthreads();", "", "WARPS = 4", "WARPS = 1")
    (run,) = run_campaign([GEMV.problem("64x2048")], [measurer], Settings(kernel=kernel))
    assert "it has a race" in str(run.error) and run.winner is None


def test_sums_in_any_order_are_wrong_but_no_race(measurer, tmp_path):
    summed = """\
  __shared__ float sum;
  sum = 0;
  __syncthreads();
  atomicAdd(&sum, 1.0f / (3 + threadIdx.x));
  __syncthreads();
  if (i < n) out[i] = x[i] + y[i] + sum / 1024;"""
    kernel = kernel_of(tmp_path, ADD, "  if (i < n) out[i] = x[i] + y[i];", summed)
    with toy.registered() as family, pytest.raises(Rejected, match="two runs gave different bits"):
        measure(measurer, family.problem("100000"), config_of(kernel, threads=128))


def test_a_workspace_is_not_zero(measurer, tmp_path):
    changes = ("// fp4tune launch", "// fp4tune workspace: 4 * n\n// fp4tune launch", "out, n)", "out, n, workspace)")
    kernel = kernel_of(tmp_path, ADD, *changes, "int n)", "int n, float* zeros)", "+ y[i]", "+ y[i] + zeros[i]")
    with toy.registered() as family, pytest.raises(Rejected, match="is nan"):
        measure(measurer, family.problem("1000"), config_of(kernel))


def test_a_winner_for_a_family_of_ones_own_serves_after_its_file_is_gone(measurer, tmp_path):
    crashing = ("  if (i < n)", "  if (threads == 32) __trap();\n  if (i < n)")
    kernel = kernel_of(tmp_path, ADD, *crashing)
    with toy.registered() as family:
        (run,) = run_campaign([family.problem("100000")], [measurer], Settings(kernel=kernel))
        assert run.outcomes == {"timed": 2, "crashed": 1} and run.winner.config["kernel"] == kernel.name
        (tmp_path / "mine.cu").unlink()
        assert fp4tune.explain("toy", "100000").config == run.winner.config
        x, y = torch.randn(2, 100000, device="cuda")
        assert torch.equal(extend.call("toy", x, y), x + y)
        ((_, again),) = api.verify(measurer)
        assert again.winner.config == run.winner.config


@pytest.mark.parametrize(("changes", "status"), [((), "ok"), (HALF_SCALES, "failed")], ids=["sound", "half scales"])
def test_a_merged_kernel_gets_the_whole_check(measurer, tmp_path, changes, status):
    problem, config = GEMV.problem("64x2048"), config_of(kernel_of(tmp_path, EXAMPLE.read_text(), *changes))
    with Store(tmp_path / "theirs.db") as store:
        store.put_winner(fakes.winner(problem, config, target=local_target()))
    merge_files(choice.store_path(), [tmp_path / "theirs.db"])
    assert choice.choose(problem, local_target()).source == "default"
    api.verify(measurer)
    with Store(choice.store_path()) as store:
        assert [each.status for each in store.winners()] == [status]


def test_nothing_is_stored_as_a_winner_if_every_config_is_wrong(measurer, tmp_path):
    kernel = kernel_of(tmp_path, ADD, "x[i] + y[i]", "x[i] - y[i]")
    with toy.registered() as family:
        (run,) = run_campaign([family.problem("1000")], [measurer], Settings(kernel=kernel))
    assert isinstance(run.error, Fp4tuneError) and "elements are wrong" in str(run.error) and run.winner is None


def test_a_winner_serves_only_calls_like_those_that_it_was_checked_on(tmp_path):
    """This winner is stored as if it had passed, and negates its result, which tells who served a call."""
    problem = GEMV.problem("72x1024x2")
    store_winner(problem, config_of(kernel_of(tmp_path, EXAMPLE.read_text(), "sum * 16384", "sum * -16384")))
    call = GEMV.example(problem, torch.Generator("cuda").manual_seed(0))
    (a, b, sfa, sfb, _), expected = call.inputs, GEMV.expected(call)

    def run(sfa=sfa, alpha=call.factors[0], **more):
        return fp4tune.nvfp4_gemv(a, b, sfa, sfb, alpha=alpha, **more)

    assert expected.mismatch(-run()) is None
    assert expected.mismatch(-run(alpha=torch.tensor(call.factors[0], device="cuda"))) is None
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    graph.replay()
    assert expected.mismatch(-captured) is None
    assert expected.mismatch(run(out=torch.empty(72, 1, 2, dtype=torch.float16, device="cuda"))) is None
    shifted = torch.empty(sfa.numel() + 2, dtype=sfa.dtype, device="cuda")[2:].as_strided(sfa.shape, sfa.stride())
    assert expected.mismatch(run(sfa=shifted.copy_(sfa))) is None
    assert fp4tune.explain(GEMV.name, "80x1024x2").source == "default"


def test_resources_are_those_that_the_driver_reports(tmp_path):
    target, driver = local_target(), devices.driver()
    torch.zeros(1, device="cuda")
    spilling = kernel_of(tmp_path, EXAMPLE.read_text(), "__launch_bounds__(THREADS)", "__launch_bounds__(THREADS, 4)")
    cases = [(RIGHT[0][1], config_of(spilling, ROWS=8, BLOCKS=2, WARPS=16))]
    cases += [(problem, config_of(read_kernel(path))) for path, problem in RIGHT]
    for name, shape in (("linear", "256x4096x4096"), ("linear", "16x4096x4096"), ("nvfp4-gemv", "7168x16384")):
        problem = get_family(name).problem(shape)
        cases.append((problem, get_family(name).default(problem, target)))
    for problem, config in cases:
        cubin = build(problem, target, config)
        schedule = get_family(problem.family).kernel(config).schedule(problem, target, config)
        module, names = checked(driver.cuModuleLoadData(cubin)), entry_names(cubin)
        for place, (launch, used) in enumerate(zip(schedule.launches, resources(cubin, schedule, target), strict=True)):
            function = checked(
                driver.cuModuleGetFunction(module, (names[place] if names else launch.function).encode())
            )
            kinds = driver.CUfunction_attribute
            driver.cuFuncSetAttribute(
                function, kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes
            )
            theirs = [
                checked(driver.cuFuncGetAttribute(getattr(kinds, f"CU_FUNC_ATTRIBUTE_{name}"), function))
                for name in ("NUM_REGS", "LOCAL_SIZE_BYTES", "SHARED_SIZE_BYTES")
            ]
            blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, launch.threads, launch.shared_bytes)
            ours = [used.registers, used.spill_bytes, used.shared_bytes - launch.shared_bytes, used.blocks_per_sm]
            assert ours == [*theirs, checked(blocks)], (problem, used)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(("path", "problem"), RIGHT, ids=lambda each: getattr(each, "name", ""))
def test_an_exported_winner_passes_its_self_check(tmp_path, path, problem):
    program = exports.build(tmp_path / "export", problem, local_target(), config_of(read_kernel(path)))
    assert "PASSED" in subprocess.run([program], capture_output=True, text=True, check=True).stdout
