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
