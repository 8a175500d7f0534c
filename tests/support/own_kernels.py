"""CUDA files as users write them for `search --kernel`."""

from pathlib import Path

from fp4tune.user_kernels.kernel import read_kernel

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "gemv.cu"
AWQ, CUTE, SM120 = (ROOT / "examples" / f"{name}.cu" for name in ("awq_linear", "cute_tma_gemv", "sm120_gemv"))
INT4 = ROOT / "tests" / "data" / "kernels" / "int4" / "split.cu"
DUAL = ROOT / "tests" / "data" / "kernels" / "dual_gemm.cu"

# For the toy family. The scripted GPU goes by the knobs `threads` and `conduct`.
ADD = """\
constexpr int threads = 64;  // fp4tune values: 32, 64, 128
// fp4tune launch: add<<<ceil_div(n, threads), threads>>>(x, y, out, n)
__global__ void add(const float* x, const float* y, float* out, int n) {
  const int i = blockIdx.x * threads + threadIdx.x;
  if (i < n) out[i] = x[i] + y[i];
}
"""
# Changes to the example that are right only while the scales and alpha are near 1.
HALF_SCALES = (
    "float(a_scales.scale[block]) * float(b_scales.scale[block])",
    "__hmul(__half(a_scales.scale[block]), __half(b_scales.scale[block]))",
)
HALF_ALPHA = ("16384 * alpha", "16384 * float(__float2half(alpha))")
# And one that makes it take no alpha, as the contest's kernels do.
NO_ALPHA = (
    *(", alpha, alpha_device)", ")"),
    *(", float alpha, const float* alpha_device)", ")"),
    *(" * alpha * (alpha_device ? *alpha_device : 1)", ""),
)
# The sm_120 example for any card. The layouts are those that CUTLASS gives for SM120_16x8x64_TN_VS.
MMA_IN_SOFTWARE = (
    *(" && arch / 10 == 12", ""),
    *("#include <cuda_fp16.h>", "#include <cuda_fp16.h>\n#include <cuda_fp8.h>"),
    *("    mma(d,", "    in_software(d,"),
    *("__device__ void mma(", "#if 0\n__device__ void mma("),
    "// A word of swizzled",
    """#endif
__device__ float value(uint32_t codes, uint32_t scales, int word, int place) {
  const float magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  __nv_fp8_e4m3 scale;
  scale.__x = scales >> 8 * (word / 2) & 127;  // the instruction reads no sign
  return (codes >> 4 * place & 8 ? -1 : 1) * magnitudes[codes >> 4 * place & 7] * float(scale);
}
__device__ void in_software(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], uint32_t sfa, uint32_t sfb) {
  for (int i = 0; i < 4; i += 2) {
    const int row = threadIdx.x % 32 / 4 * 4, column = threadIdx.x % 4 * 8;  // the first of the lanes that hold them
    const uint32_t a_scales = __shfl_sync(~0u, sfa, row + i / 2), b_scales = __shfl_sync(~0u, sfb, column);
#pragma unroll 1
    for (int word = 0; word < 8; ++word) {
      const uint32_t x = __shfl_sync(~0u, a[i / 2 + word / 4 * 2], row + word % 4);
      const uint32_t y = __shfl_sync(~0u, b[word / 4], column + word % 4);
#pragma unroll 1
      for (int place = 0; place < 8; ++place) d[i] += value(x, a_scales, word, place) * value(y, b_scales, word, place);
    }
  }
}
// A word of swizzled""",
)


def edited(text, *changes):
    """`changes` are old and new texts in turns."""
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    return text


def kernel_of(folder, text, *changes, name="mine.cu"):
    (folder / name).write_text(edited(text, *changes))
    return read_kernel(folder / name)


def config_of(kernel, **knobs):
    return {"kernel": kernel.name, **kernel.declared.as_written, **knobs}
