"""Kernels with TMA, PDL, flags or operands of their own on a card: search, export, self-check and serving."""

import subprocess

import exports
import fakes
import pytest
import torch
from own_kernels import AWQ, CUTE, EXAMPLE, MMA_IN_SOFTWARE, NO_ALPHA, SM120, config_of, kernel_of

import fp4tune
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime import choice
from fp4tune.runtime.devices import local_target
from fp4tune.tuner.campaign import run_campaign
from fp4tune.tuner.measure.live import GpuMeasurer
from fp4tune.tuner.measure.measurer import Rejected
from fp4tune.tuner.search.settings import Settings
from fp4tune.user_kernels import headers
from fp4tune.user_kernels.kernel import user_kernel

pytestmark = [pytest.mark.gpu, exports.needs_nvcc]
GEMV = get_family("nvfp4-gemv").problem("144x4096x2")
LINEAR = get_family("linear").problem("2x256x4096", weights="int4", zero_points="yes", dtype="float16")
WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
# The example, with the vector's scales brought in by a plain CUtensorMap.
WITH_TENSOR_MAP = (
    *(
        "#include <cstdint>",
        "#include <cuda.h>\n// fp4tune tma: map = uint8_t sfb[l][k / 16], box [1][256]\n#include <cstdint>",
    ),
    *("(a, b, sfa, sfb,", "(a, b, sfa, map,"),
    *("const Scales* __restrict__ sfb", "const __grid_constant__ CUtensorMap map"),
    "  sfb += blockIdx.y * LOADS;",
    """  __shared__ alignas(128) Scales sfb[LOADS];
  __shared__ uint64_t full;
  const uint32_t barrier = __cvta_generic_to_shared(&full), to = __cvta_generic_to_shared(sfb);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 256;" ::"r"(barrier) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {0, %2}], [%3];" ::"r"(to), "l"(&map), "r"(blockIdx.y), "r"(barrier) : "memory");
  }
  __syncthreads();
  asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra W; }"
               ::"r"(barrier) : "memory");""",
)
ONLY_FOR_NVCC = (
    *(
        "#include <cstdint>",
        "// fp4tune flags: -std=c++20 -DFOUR=4 --use_fast_math\n#include <bit>\n#include <cstdint>",
    ),
    *("(4 * i)", "(std::bit_ceil(FOUR - 1u) * i)"),
)
ONLY_FOR_NVRTC = (
    "struct alignas(BLOCKS) Scales {",
    "struct alignas(BLOCKS) Scales { int one() const { return 1; }",
    "  float sum = 0;",
    "  float sum = Scales().one() - 1;",
)
CASES = {
    "cute": (CUTE, GEMV, ()),
    "awq": (AWQ, LINEAR, ()),
    "swizzled": (SM120, GEMV, MMA_IN_SOFTWARE),
    "native": (SM120, GEMV, ()),
    "no_alpha": (EXAMPLE, GEMV, NO_ALPHA),
    "tensor_map": (EXAMPLE, GEMV, WITH_TENSOR_MAP),
    "nvcc": (EXAMPLE, GEMV, ONLY_FOR_NVCC),
    "cubin": (EXAMPLE, GEMV, ONLY_FOR_NVRTC),
}


@pytest.fixture(scope="module")
def measurer():
    with GpuMeasurer() as one:
        yield one


@pytest.mark.parametrize("case", CASES)
def test_search_export_and_self_check(measurer, tmp_path, case):
    (path, problem, changes), target = CASES[case], local_target()
    if case == "cute" and not headers.cutlass_folder(None):
        pytest.skip("needs CuTe's headers")
    if (case in ("cute", "tensor_map") and not target.has("tma")) or (
        case == "native" and target.capability // 10 != 12
    ):
        pytest.skip("needs another card")
    kernel = kernel_of(tmp_path, path.read_text(), *changes)
    (run,) = run_campaign([problem], [measurer], Settings(trials=3, kernel=kernel))
    assert run.error is None and set(run.outcomes) == {"timed"}, [run.error, *(t.detail for t in run.trials.values())]
    assert not (kernel.unserved(problem, target) and user_kernel(run.winner.config))
    program = exports.build(tmp_path / "export", problem, target, config_of(kernel))
    assert ("CUBIN" in (program.parent / "my kernel.cu").read_text()) == (case == "cubin")
    done = subprocess.run([program], capture_output=True, text=True)
    assert done.returncode == 0 and "PASSED" in done.stdout, done.stdout + done.stderr


def test_pdl_without_the_wait_is_a_race(measurer, tmp_path):
    if not local_target().has("pdl"):
        pytest.skip("needs PDL")
    measurer.begin(LINEAR)
    candidate = measurer.build(config_of(kernel_of(tmp_path, AWQ.read_text(), WAIT, ""))).result()
    with pytest.raises(Rejected, match="it has a race"):
        measurer.measure(candidate, None)


def test_a_winner_without_alpha_serves_only_calls_without_one(tmp_path):
    """This winner is stored as if it had passed, and negates its result, which tells who served a call."""
    family = get_family(GEMV.family)
    kernel = kernel_of(tmp_path, EXAMPLE.read_text(), *NO_ALPHA, *ONLY_FOR_NVCC, "sum * 16384", "sum * -16384")
    with Store(choice.store_path()) as store:
        store.put_winner(fakes.winner(GEMV, config_of(kernel), target=local_target()))
    choice.look_again()
    call = family.example(GEMV, torch.Generator("cuda").manual_seed(0))
    for alpha, sign in ((1.0, -1), (0.5, 1), (torch.tensor(0.5, device="cuda"), 1), (1.0, -1)):
        result = sign * fp4tune.nvfp4_gemv(*call.inputs[:4], alpha=alpha)
        assert family.expected(call._replace(factors=(float(alpha),))).mismatch(result) is None
