"""A user's kernel as a GPU MODE submission."""

import ctypes
from ctypes import c_int

import pytest
import torch
from exports import contest_data, default_of, load_submission
from own_kernels import DUAL, EXAMPLE, config_of, kernel_of
from test_export_gpumode import Driver, l_fastest, shifted

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.target import Target
from fp4tune.export.single_file import export
from fp4tune.families import get_family
from fp4tune.formats.swizzle import swizzle_scales
from fp4tune.runtime.building import build
from fp4tune.runtime.devices import local_target
from fp4tune.user_kernels.kernel import read_kernel

HOPPER, FAMILY = Target.for_arch("sm_90a"), get_family("nvfp4-gemv")
GEMV = FAMILY.problem("24x256x2")
# It has every other kind of argument. Its first launch copies b, a row at a time with TMA, into the workspace.
ELABORATE = r"""
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <iostream>
// fp4tune workspace: l * 128
// fp4tune require: k == 256 && m <= 32
// fp4tune tma: b_map = uint8_t b[l][k / 2], box [1][128]
// fp4tune launch: fetch<<<l, 1>>>(b_map, workspace)
// fp4tune launch: gemv<<<l, m>>>(a, workspace, sfa_swizzled, sfb, out, m)
__global__ void fetch(const __grid_constant__ CUtensorMap map, uint8_t* copy) {
  __shared__ alignas(128) uint8_t row[128];
  __shared__ uint64_t barrier;
  const uint32_t to = __cvta_generic_to_shared(row), at = __cvta_generic_to_shared(&barrier);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(at) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 128;" ::"r"(at) : "memory");
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2}], [%3];"
               ::"r"(to), "l"(&map), "r"(blockIdx.x), "r"(at) : "memory");
  asm volatile("{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra WAIT; }"
               ::"r"(at) : "memory");
  for (int i = 0; i < 128; ++i) copy[128 * blockIdx.x + i] = row[i];
}
__device__ float code(const uint8_t* codes, int i) {
  const int bits = codes[i / 2] >> i % 2 * 4;
  return (bits & 8 ? -1 : 1) * float((0xc8643210u >> (bits & 7) * 4) & 15) / 2;
}
__global__ void gemv(const uint8_t* a, uint8_t* b, const __nv_fp8_e4m3* sfa, const __nv_fp8_e4m3* sfb,
                     __half* out, int m) {
  const int l = blockIdx.x, row = threadIdx.x;
  float sum = 0;
  for (int i = 0; i < 256; ++i)
    sum += code(a + 128 * (l * m + row), i) * code(b + 128 * l, i) *
           float(sfa[2048 * l + i / 64 * 512 + 16 * row + i / 16 % 4]) * float(sfb[16 * l + i / 16]);
  out[l * m + row] = sum;
}
void on_host(cudaStream_t stream) { std::cout << "left out"; }
"""


def with_permuted_scales(data):
    a, b, sfa, sfb, _, _, c = data
    tiles = swizzle_scales(sfa.movedim(2, 0)).view(sfa.shape[2], 1, -1, 32, 4, 4)
    return a, b, sfa, sfb, tiles.permute(3, 4, 1, 5, 2, 0), None, c


def at(address, *shape, dtype=torch.uint8):
    memory = (ctypes.c_char * (torch.Size(shape).numel() * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def on_the_cpu(path, config, others=()):
    submission = load_submission(path, GEMV, HOPPER, config, others)
    submission["driver"], submission["architecture"] = Driver(), lambda device: "sm_90a"
    assert "stream" not in path.read_text().lower()
    return submission, submission["driver"]


@pytest.mark.filterwarnings("error")
def test_it_gets_dense_aligned_operands_however_the_harness_holds_them(tmp_path):
    config, other = config_of(read_kernel(EXAMPLE), ROWS=2), FAMILY.problem("8x64")
    submission, driver = on_the_cpu(tmp_path / "submission.py", config, [(other, default_of(other, HOPPER), "ours")])
    assert "ROWS = 2;" in submission["KERNELS"][24, 256, 2].source and submission["ARCHITECTURES"] == ["sm_90a"]

    def on_launch(parameter):
        *inputs, out, m, alpha, alpha_device = (parameter(i, form)[0] for i, form in enumerate("QQQQQifQ"))
        assert (m, alpha, alpha_device) == (24, 1, 0) and not any(each % 32 for each in (*inputs, out))
        shapes = [(24, 128), (1, 128), (24, 16), (1, 16)]
        a, b, sfa, sfb = (at(each, 2, *shape).permute(1, 2, 0) for each, shape in zip(inputs, shapes, strict=True))
        call = Arguments((a, b, sfa.view(torch.float8_e4m3fn), sfb.view(torch.float8_e4m3fn), None), (1.0,))
        at(out, 2, 24, 1, dtype=torch.float16).permute(1, 2, 0).copy_(FAMILY.reference(call))

    driver.on_launch = on_launch
    for rearrange in (lambda tensor: tensor, shifted, l_fastest):
        (*inputs, out), expected = contest_data(GEMV)
        out = out.contiguous() if rearrange is l_fastest else out
        assert submission["custom_kernel"]((*(t if t is None else rearrange(t) for t in inputs), out)) is out
        assert expected.mismatch(out) is None
    assert [launch[1:] for launch in driver.launches] == 3 * [((12, 2, 1), (128, 1, 1), 0)] and driver.contexts == 0
    assert submission["zlib"].decompress(bytes.fromhex(submission["KERNELS"][24, 256, 2].cubin)) == build(
        GEMV, HOPPER, config
    )


def test_it_passes_a_tensor_map_swizzled_scales_and_a_workspace(tmp_path):
    submission, driver = on_the_cpu(tmp_path / "submission.py", config_of(kernel_of(tmp_path, ELABORATE)))
    data, seen = with_permuted_scales(contest_data(GEMV)[0]), []

    wide, narrow = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)

    @ctypes.CFUNCTYPE(c_int, wide, c_int, c_int, ctypes.c_uint64, wide, wide, narrow, narrow, *[c_int] * 4)
    def encode(made, kind, rank, address, sizes, strides, box, steps, *options):
        made[0], given = address, (kind, rank, sizes[:2], strides[0], box[:2], steps[:2], options)
        is_ready = driver.contexts == 1 and ctypes.addressof(made.contents) % 64 == 0
        return not (is_ready and given == (0, 2, [128, 2], 128, [128, 1], [1, 1], (0, 0, 2, 0)))

    def on_launch(parameter):
        if not seen:
            assert torch.equal(at(parameter(0, "Q")[0], 2, 128), data[1].view(torch.uint8)[0].T)
        else:
            assert torch.equal(
                at(parameter(2, "Q")[0], 2, 2048), swizzle_scales(data[2].movedim(2, 0)).view(torch.uint8)
            )
        seen.append(parameter(1, "Q")[0])

    driver.cuGetProcAddress = lambda *_: (0, ctypes.cast(encode, ctypes.c_void_p).value, 0)
    driver.on_launch = on_launch
    submission["custom_kernel"](data)
    assert len(seen) == 2 and seen[0] == seen[1] != 0


def test_the_word_that_the_contest_rejects_is_refused_with_its_line(tmp_path):
    kernel = kernel_of(tmp_path, EXAMPLE.read_text() + "// Streaming loads would be faster.\n")
    with pytest.raises(ValueError, match=r'the word "stream", and these lines would:\n  // Streaming loads would'):
        export(GEMV, HOPPER, config_of(kernel), format="gpumode", provenance="a test")


@pytest.mark.gpu
@pytest.mark.parametrize("which", ["example", "dual", "elaborate"])
def test_on_a_card_it_is_right(which, tmp_path):
    problem = get_family("nvfp4-dual-gemm").problem("24x40x256x2") if which == "dual" else GEMV
    if which == "elaborate" and not local_target().has("tma"):
        pytest.skip("needs TMA")
    kernel = (
        kernel_of(tmp_path, ELABORATE) if which == "elaborate" else read_kernel(DUAL if which == "dual" else EXAMPLE)
    )
    submission = load_submission(tmp_path / "submission.py", problem, local_target(), config_of(kernel))
    data, expected = contest_data(problem, "cuda")
    assert (
        expected.mismatch(submission["custom_kernel"](with_permuted_scales(data) if problem == GEMV else data)) is None
    )
