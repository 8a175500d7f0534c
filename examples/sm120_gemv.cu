// An NVFP4 GEMV on the block-scaled mma of sm_120, as in GPU MODE's contest: no alpha, and swizzled, unsigned scales.
// It has been compiled, and has not run on a card.
//
//   fp4tune search --family nvfp4-gemv --shape 7168x16384x1 --kernel examples/sm120_gemv.cu --arch sm_120a
//
// A thread block takes 16 rows, and its warps take turns along k. All 8 columns of the mma's B are the vector.
#include <cstdint>
#include <cuda_fp16.h>

constexpr int WARPS = 8;   // fp4tune values: 2, 4, 8, 16
constexpr int UNROLL = 4;  // fp4tune values: 1, 2, 4, 8
constexpr int K = 16384;   // fp4tune set: k
constexpr int STEPS = K / 64;

// fp4tune scales: unsigned
// fp4tune require: m % 16 == 0 && K % 64 == 0 && arch / 10 == 12

// d += a b, for 16 x 64 and 64 x 8 codes with an E4M3 scale for each 16. Lane 4g + t holds:
//   a[0], a[1]   columns 8t to 8t + 7 of rows g and g + 8;  a[2], a[3]   the same, 32 columns on
//   b[0], b[1]   those elements of column g
//   a_scales     the four of row g if t is 0, and of row g + 8 if t is 1;  b_scales   those of column g if t is 0
//   d[0], d[2]   column 2t of rows g and g + 8
__device__ void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], uint32_t a_scales,
                    uint32_t b_scales) {
  asm volatile(
      "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales));
}

// A word of swizzled scales is the four of one row and one step. A tile of 128 rows has 128 words for each step.
__device__ int64_t scale_word(int64_t tile, int row, int step) {
  return (tile * STEPS + step) * 128 + row % 32 * 4 + row % 128 / 32;
}

// fp4tune launch: gemv<<<dim3(m / 16, l), 32 * WARPS>>>(a, b, sfa_swizzled, sfb_swizzled, out, m)
__global__ void __launch_bounds__(32 * WARPS) gemv(const uint32_t* __restrict__ a, const uint32_t* __restrict__ b,
                                                   const uint32_t* __restrict__ sfa, const uint32_t* __restrict__ sfb,
                                                   __half* out, int m) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int64_t l = blockIdx.y, first_row = l * m + 16 * blockIdx.x;
  const uint32_t* upper = a + (first_row + g) * (K / 8) + t;
  const uint32_t* lower = upper + K;  // 8 rows on
  const uint32_t* vector = b + l * (K / 8) + t;
  const int scaled_row = 16 * blockIdx.x + g + 8 * (t % 2);
  const int64_t scale_tile = l * ((m + 127) / 128) + scaled_row / 128;

  float d[4] = {};
#pragma unroll UNROLL
  for (int step = warp; step < STEPS; step += WARPS) {
    const int word = 8 * step;
    mma(d, {upper[word], lower[word], upper[word + 4], lower[word + 4]}, {vector[word], vector[word + 4]},
        sfa[scale_word(scale_tile, scaled_row, step)], sfb[scale_word(l, 0, step)]);
  }

  __shared__ float sums[WARPS][16];
  if (t == 0) sums[warp][g] = d[0], sums[warp][g + 8] = d[2];
  __syncthreads();
  if (threadIdx.x < 16) {
    float sum = 0;
    for (int each = 0; each < WARPS; ++each) sum += sums[each][threadIdx.x];
    out[first_row + threadIdx.x] = __float2half(sum);
  }
}
