// Few tokens times a row-major 16-bit weight.
#pragma once

#include "memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "step/row.cuh"

namespace fp4tune {

// K_WARPS warps multiply up to 16 TOKENS by STRIPS strips of 8 rows of an [N][K] weight, and leave their sums in this
// struct, which lies in shared memory. A strip is the mma's right operand, and goes straight to registers. The order of
// k does not matter if both operands agree, so a lane takes 16 adjacent bytes of each, for two mma.
template <class T, int N, int K, int TOKENS, int STRIPS, int K_WARPS, int UNROLL> struct StripSums {
  static constexpr int ROWS = 8 * STRIPS, ROUND = 32 * UNROLL * K_WARPS;  // the k that the warps load at once
  float sums[K_WARPS][TOKENS][ROWS];

  // x has `tokens` rows, STRIDE apart, in the memory that XMemory reads. Rows past the weight's last repeat it.
  template <class XMemory, int STRIDE>
  INLINE void multiply(const T* weight, int first_row, const T* x_rows, int tokens) {
    const int quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4, warp = threadIdx.x / 32 % K_WARPS;
    float acc[STRIPS][4] = {};
#pragma unroll 1
    for (int round = 0; round < K; round += ROUND) {
      const int k = round + 32 * UNROLL * warp + 8 * quad_lane;
      const auto is_inside = [&](int u) { return K % ROUND == 0 || k < K - 32 * u; };
      Bytes<16> w[UNROLL][STRIPS] = {}, x[UNROLL][2] = {};
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        const T* row = opaque(weight + i64(minimum(first_row + 8 * strip + quad, N - 1)) * K + k);
#pragma unroll
        for (int u = 0; u < UNROLL; ++u)
          if (is_inside(u)) w[u][strip] = load_ordered<16, false>(row + 32 * u);
      }
#pragma unroll
      for (int i = 0; 8 * i < TOKENS; ++i) {
        const T* row = x_rows + i64(8 * i + quad) * STRIDE + k;
        if constexpr (!Same<XMemory, FromShared>::value) row = opaque(row);
#pragma unroll
        for (int u = 0; u < UNROLL; ++u)
          if (is_inside(u) && 8 * i + quad < tokens) XMemory::read(x[u][i], row + 32 * u);
      }
#pragma unroll
      for (int i = 0; i < 2 * UNROLL * STRIPS; ++i) {
        const int strip = i % STRIPS, j = i / STRIPS % 2 * 2, u = i / STRIPS / 2;
        const u32 *low = x[u][0].word + j, *high = x[u][1].word + j, *b = w[u][strip].word + j;
        mma<T>(acc[strip], low[0], high[0], low[1], high[1], b[0], b[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * STRIPS; ++i) {
      const int strip = i / 4, token = i % 4 / 2 * 8 + quad;
      if (token < TOKENS) sums[warp][token][8 * strip + 2 * quad_lane + i % 2] = acc[strip][i % 4];
    }
  }

  // After a barrier.
  INLINE float total(int token, int row) const {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < K_WARPS; ++warp) sum += sums[warp][token][row];
    return sum;
  }
};

// The bits of an element of a vector, or 0 for a null pointer. Converting them here would wait for the load.
template <class T> INLINE u32 load_optional(const T* vector, i64 i) {
  return opaque(vector ? load_ordered<sizeof(T)>(vector + i).word[0] : 0);
}

template <class T, class Out, int M, int N, int K, int STRIPS, int K_WARPS, int UNROLL, int WARM> struct Linear16 {
  static constexpr int TOKENS = minimum(M, 16);  // of a block
  using Sums = StripSums<T, N, K, TOKENS, STRIPS, K_WARPS, UNROLL>;
  static constexpr int THREADS = 32 * K_WARPS, BLOCKS_ON_SM = 1, SHARED_BYTES = sizeof(Sums);
  static constexpr int ROWS = Sums::ROWS, TOKEN_BLOCKS = ceil_div(M, TOKENS);

  template <class Operands> INLINE static void run(const Operands& op) {
    Sums& sums = dynamic_shared<Sums>();
    const int first_token = blockIdx.x % TOKEN_BLOCKS * TOKENS, first_row = blockIdx.x / TOKEN_BLOCKS * ROWS;
    const int tokens = minimum<i64>(op.tokens - first_token, TOKENS), row = threadIdx.x % ROWS;
    if (tokens <= 0) return;
    if constexpr (WARM > 0) {
      const int own = minimum(first_row + int(threadIdx.x) / (THREADS / ROWS), N - 1);
      warm<THREADS / ROWS>(op.weight + i64(own) * K, 2 * minimum(K, WARM * Sums::ROUND));
    }
    pdl_wait();
    const u32 bias = load_optional(op.bias, minimum(first_row + row, N - 1));
    sums.template multiply<FromGlobal<true>, K>(op.weight, first_row, op.x + i64(first_token) * K, tokens);
    pdl_launch_dependents();  // so the next kernel's blocks take the places of these, and do not crowd onto a few SMs
    __syncthreads();
    if (first_row + row >= N) return;
    Out* out = op.out + i64(first_token) * N + first_row + row;
#pragma unroll 1
    for (int token = threadIdx.x / ROWS; token < tokens; token += THREADS / ROWS)
      out[i64(token) * N] = round_to<Out>(sums.total(token, row) + half_of<T>(bias, 0));
  }
};

}  // namespace fp4tune
