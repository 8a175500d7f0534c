// A `linear` for a few tokens in the style of AWQ's GEMV, on INT4 weights with zero points that it packs itself.
//
//   fp4tune search --family linear --weights int4 --zero-points --dtype fp16 --shape 1x4096x4096 \
//     --kernel examples/awq_linear.cu
//
// A warp takes ROWS rows, and its lanes take turns along k, with 32 codes each.
#include <cstdint>
#include <cuda_fp16.h>

constexpr int ROWS = 2;     // fp4tune values: 1, 2, 4
constexpr int WARPS = 4;    // fp4tune values: 2, 4, 8
constexpr int UNROLL = 2;   // fp4tune values: 1, 2, 4
constexpr int TOKENS = 1;   // fp4tune set: m
constexpr int K = 4096;     // fp4tune set: k
constexpr int GROUP = 128;  // fp4tune set: group_size
constexpr int VECTORS = K / 32, GROUPS = K / GROUP;  // in a row

// fp4tune require: dtype == float16 && scale_dtype == float16 && m <= 8
// fp4tune require: n % (ROWS * WARPS) == 0 && K % GROUP == 0 && GROUP % 32 == 0

// fp4tune packed: qweight = n * k / 2
// fp4tune packed: qgroups = n * (K / GROUP) * sizeof(half2)

// AWQ's order: the even codes of a word go to its low half and the odd ones to its high half. One mask then picks a
// pair of neighbours, as a half2 holds them.
// fp4tune pack: interleave<<<ceil_div(n * k / 8, 256), 256>>>(codes, qweight, n * k / 8)
__global__ void interleave(const uint32_t* codes, uint32_t* qweight, int64_t words) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= words) return;
  uint32_t word = 0;
  for (int code = 0; code < 8; ++code) word |= (codes[i] >> (4 * code) & 15) << (4 * (code / 2) + 16 * (code % 2));
  qweight[i] = word;
}

// A group's scale beside 1024 plus its zero point, so that one load gets both.
// fp4tune pack: pair_up<<<ceil_div(n * (K / GROUP), 256), 256>>>(scales, zero_points, qgroups, n * (K / GROUP))
__global__ void pair_up(const __half* scales, const uint8_t* zero_points, __half2* qgroups, int64_t groups) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < groups) qgroups[i] = __halves2half2(scales[i], __float2half(1024 + zero_points[i]));
}

// Codes 2 * pair and 2 * pair + 1 of a word, less the zero point. A half with the bits 0x6400 | c is 1024 + c.
__device__ float2 decode(uint32_t word, int pair, __half2 offset) {
  const uint32_t bits = (word >> (4 * pair) & 0x000f000f) | 0x64006400;
  return __half22float2(__hsub2(reinterpret_cast<const __half2&>(bits), offset));
}

struct alignas(16) Codes { uint32_t word[4]; };
struct alignas(16) Activations { __half2 pair[4]; };  // those of one word of codes

// fp4tune launch: gemv<<<n / (ROWS * WARPS), 32 * WARPS, 0, pdl>>>(x, qweight, qgroups, bias, out, n)
__global__ void __launch_bounds__(32 * WARPS) gemv(const Activations* x, const Codes* __restrict__ qweight,
                                                   const __half2* __restrict__ qgroups, const __half* bias,
                                                   __half* out, int n) {
  const int lane = threadIdx.x % 32;
  const int64_t first_row = (blockIdx.x * WARPS + threadIdx.x / 32) * ROWS;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");  // x and bias may be the results of the kernel ahead
#endif

  float sums[TOKENS][ROWS] = {};
#pragma unroll UNROLL
  for (int i = lane; i < VECTORS; i += 32) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const Codes codes = qweight[(first_row + row) * VECTORS + i];
      const __half2 group = qgroups[(first_row + row) * GROUPS + 32 * i / GROUP];
#pragma unroll
      for (int token = 0; token < TOKENS; ++token) {
        float sum = 0;
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const Activations activations = x[(token * VECTORS + i) * 4 + word];
#pragma unroll
          for (int pair = 0; pair < 4; ++pair) {
            const float2 w = decode(codes.word[word], pair, __high2half2(group));
            const float2 a = __half22float2(activations.pair[pair]);
            sum += w.x * a.x + w.y * a.y;
          }
        }
        sums[token][row] += sum * __low2float(group);
      }
    }
  }

#pragma unroll
  for (int token = 0; token < TOKENS; ++token) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float sum = sums[token][row];
      for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
      if (bias) sum += __half2float(bias[first_row + row]);
      if (lane == 0) out[int64_t(token) * n + first_row + row] = __float2half(sum);
    }
  }
}
