// Few tokens times a row-major 16-bit weight.
#pragma once

#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "step/row.cuh"

namespace fp4tune {

// K_WARPS warps multiply TOKENS tokens by STRIPS strips of 8 rows of an [N][K] weight, and leave their sums in this
// struct, which lies in shared memory. A strip is the mma's right operand, and goes straight to registers. The order of
// k does not matter if both operands agree, so a lane takes 16 adjacent bytes of each, for two mma.
template <class T, int N, int K, int TOKENS, int STRIPS, int K_WARPS, int UNROLL> struct StripSums {
  static constexpr int ROWS = 8 * STRIPS, ROUND = 32 * UNROLL * K_WARPS;  // the k that the warps load at once
  static constexpr int TILES = ceil_div(TOKENS, 16);
  float sums[K_WARPS][TOKENS][ROWS];

  // load_x(token, k) gives eight elements, and is asked only for the first `tokens`. Rows past the last repeat it.
  template <class LoadX> INLINE void multiply(const T* weight, int first_row, int tokens, LoadX load_x) {
    const int quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4, warp = threadIdx.x / 32 % K_WARPS;
    float acc[STRIPS][TILES][4] = {};
#pragma unroll 1
    for (int round = 0; round < K; round += ROUND) {
      const int first_k = round + 32 * UNROLL * warp + 8 * quad_lane;
      const auto is_inside = [&](int u) { return K % ROUND == 0 || first_k + 32 * u < K; };
      Bytes<16> w[UNROLL][STRIPS] = {}, x[UNROLL][2 * TILES] = {};
#pragma unroll
      for (int i = 0; i < UNROLL * STRIPS; ++i) {
        const int u = i % UNROLL, strip = i / UNROLL;
        const T* row = weight + i64(minimum(first_row + 8 * strip + quad, N - 1)) * K + first_k;
        if (is_inside(u)) w[u][strip] = load_ordered<16, false>(row + 32 * u);
      }
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
#pragma unroll
        for (int i = 0; 8 * i < TOKENS; ++i)
          if (is_inside(u) && 8 * i + quad < tokens) x[u][i] = load_x(8 * i + quad, first_k + 32 * u);
      }
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
#pragma unroll
        for (int i = 0; i < 2 * STRIPS * TILES; ++i) {
          const int strip = i % STRIPS, tile = i / STRIPS % TILES, j = 2 * (i / (STRIPS * TILES));
          const u32 *low = x[u][2 * tile].word + j, *high = x[u][2 * tile + 1].word + j, *b = w[u][strip].word + j;
          mma<T>(acc[strip][tile], low[0], high[0], low[1], high[1], b[0], b[1]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * STRIPS * TILES; ++i) {
      const int strip = i / 4 % STRIPS, tile = i / 4 / STRIPS, token = 16 * tile + i % 4 / 2 * 8 + quad;
      if (token < TOKENS) sums[warp][token][8 * strip + 2 * quad_lane + i % 2] = acc[strip][tile][i % 4];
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

// An element of a vector, or 0 for a null pointer.
template <class T> INLINE float load_optional(const T* vector, int i) {
  Bytes<sizeof(T)> bytes = {};
  if (vector) bytes = load_ordered<sizeof(T)>(vector + i);
  if constexpr (Same<T, float>::value) return __uint_as_float(bytes.word[0]);
  else return half_of<T>(bytes.word[0], 0);
}

template <class T, class Operands, int M, int N, int K, int TOKENS, int STRIPS, int K_WARPS, int UNROLL, int WARM>
struct Linear16 {
  using Sums = StripSums<T, N, K, TOKENS, STRIPS, K_WARPS, UNROLL>;
  static constexpr int THREADS = 32 * K_WARPS, BLOCKS_ON_SM = 1, SHARED_BYTES = sizeof(Sums);
  static constexpr int ROWS = Sums::ROWS, TOKEN_BLOCKS = ceil_div(M, TOKENS);

  INLINE static void run(const Operands& op) {
    Sums& sums = dynamic_shared<Sums>();
    const int first_token = blockIdx.x % TOKEN_BLOCKS * TOKENS, first_row = blockIdx.x / TOKEN_BLOCKS * ROWS;
    const int tokens = minimum<i64>(op.tokens - first_token, TOKENS), row = threadIdx.x % ROWS;
    if (tokens <= 0) return;
    if constexpr (WARM > 0) {
      const int own = minimum(first_row + int(threadIdx.x) / (THREADS / ROWS), N - 1);
      warm<THREADS / ROWS>(op.weight + i64(own) * K, 2 * minimum(K, WARM * Sums::ROUND));
    }
    pdl_wait();
    pdl_launch_dependents();
    const float bias = load_optional(op.bias, minimum(first_row + row, N - 1));
    const T* x = op.x + i64(first_token) * K;
    sums.multiply(op.weight, first_row, tokens, [&](int token, int k) { return load_ordered<16>(x + i64(token) * K + k); });
    __syncthreads();
    if (first_row + row >= N) return;
#pragma unroll 1
    for (int token = threadIdx.x / ROWS; token < tokens; token += THREADS / ROWS)
      op.out[i64(first_token + token) * N + first_row + row] = round_to<T>(sums.total(token, row) + bias);
  }
};

}  // namespace fp4tune
