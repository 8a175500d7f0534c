// Few tokens times a row-major weight, in 16 bits or in FP8.
#pragma once

#include "formats/e4m3.cuh"
#include "memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "step/row.cuh"

namespace fp4tune {

// Two FP8 numbers take the place of one of 16 bits, and count as one in K.
struct e4m3x2 { u16 bits; };

// Multiplies 8 bytes of a row of weights by those of two tokens. FP8 is widened to f16, which is exact.
template <class T> INLINE void multiply_8_bytes(float (&acc)[4], const u32* low, const u32* high, const u32* w) {
  if constexpr (Same<T, e4m3x2>::value) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      mma<f16>(acc, e4m3x2_to_f16x2(low[i]), e4m3x2_to_f16x2(high[i]), e4m3x2_to_f16x2(low[i] >> 16),
               e4m3x2_to_f16x2(high[i] >> 16), e4m3x2_to_f16x2(w[i]), e4m3x2_to_f16x2(w[i] >> 16));
  } else {
    mma<T>(acc, low[0], high[0], low[1], high[1], w[0], w[1]);
  }
}

// K_WARPS warps multiply up to 16 TOKENS by STRIPS strips of 8 rows of an [N][K] weight, and leave their sums in this
// struct, which lies in shared memory. A strip is the mma's right operand, and goes straight to registers. The order of
// k does not matter if both operands agree, so a lane takes 16 adjacent bytes of each.
template <class T, int N, int K, int TOKENS, int STRIPS, int K_WARPS, int UNROLL> struct StripSums {
  static constexpr int ROWS = 8 * STRIPS, ROUND = 32 * UNROLL * K_WARPS;  // the k that the warps load at once
  float sums[K_WARPS][TOKENS][ROWS];

  // x has `tokens` rows, STRIDE apart, in the memory that XMemory reads. Rows past the weight's last repeat it.
  // meanwhile(k) is called in each round, once its weights are on their way and before it reads x.
  template <class XMemory, int STRIDE, class Meanwhile>
  INLINE void multiply(const T* weight, int first_row, const T* x_rows, int tokens, Meanwhile meanwhile) {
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
      meanwhile(round);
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
        multiply_8_bytes<T>(acc[strip], x[u][0].word + j, x[u][1].word + j, w[u][strip].word + j);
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

// The bias is of the type Out. With FP8, the product is scaled for its token and for its row. EARLY is for a constant
// weight, whose first round is loaded ahead of the PDL wait.
template <class T, class Out, int M, int N, int K, int STRIPS, int K_WARPS, int UNROLL, int WARM, bool EARLY = false>
struct PlainLinear {
  static constexpr int TOKENS = minimum(M, 16);  // of a block
  using Sums = StripSums<T, N, K, TOKENS, STRIPS, K_WARPS, UNROLL>;
  static constexpr int THREADS = 32 * K_WARPS, BLOCKS_ON_SM = 1, SHARED_BYTES = sizeof(Sums);
  static constexpr int ROWS = Sums::ROWS, TOKEN_BLOCKS = ceil_div(M, TOKENS), TOKEN_STEP = THREADS / ROWS;
  static constexpr int OWN_TOKENS = ceil_div(TOKENS, TOKEN_STEP);  // whose results a thread stores
  static constexpr bool SCALED = Same<T, e4m3x2>::value;

  template <class Operands> INLINE static void run(const Operands& op) {
    Sums& sums = dynamic_shared<Sums>();
    const int first_token = blockIdx.x % TOKEN_BLOCKS * TOKENS, first_row = blockIdx.x / TOKEN_BLOCKS * ROWS;
    const int tokens = minimum<i64>(op.tokens - first_token, TOKENS), row = threadIdx.x % ROWS;
    const T* weight = reinterpret_cast<const T*>(op.weight);
    if (tokens <= 0) return;
    if constexpr (WARM > 0) {
      const int own = minimum(first_row + int(threadIdx.x) / (THREADS / ROWS), N - 1);
      warm<THREADS / ROWS>(weight + i64(own) * K, 2 * minimum(K, WARM * Sums::ROUND));
    }
    const int column = minimum(first_row + row, N - 1), own_token = threadIdx.x / ROWS;
    u32 bias = 0, row_scale = 0, token_scales[OWN_TOKENS] = {};
    const auto wait = [&] {
      pdl_wait();
      bias = load_optional(op.bias, column);
      if constexpr (SCALED) {
        row_scale = load_optional(op.weight_scale, column * op.weight_scale_stride);
#pragma unroll
        for (int i = 0; i < OWN_TOKENS; ++i) {
          const int token = first_token + minimum(own_token + i * TOKEN_STEP, tokens - 1);
          token_scales[i] = load_optional(op.x_scale, token * op.x_scale_stride);
        }
      }
    };
    if (!EARLY) wait();
    const T* x = reinterpret_cast<const T*>(op.x) + i64(first_token) * K;
    sums.template multiply<FromGlobal<true>, K>(weight, first_row, x, tokens, [&](int round) {
      if (EARLY && round == 0) wait();
      // No sooner, so that the next kernel's blocks take the places of these and do not crowd onto a few SMs.
      if (round + Sums::ROUND >= K) pdl_launch_dependents();
    });
    __syncthreads();
    if (first_row + row >= N) return;
#pragma unroll
    for (int i = 0; i < OWN_TOKENS; ++i) {
      const int token = own_token + i * TOKEN_STEP;
      if (token >= tokens) break;
      float result = sums.total(token, row);
      if constexpr (SCALED) result = __uint_as_float(token_scales[i]) * (__uint_as_float(row_scale) * result);
      if constexpr (!Same<Out, float>::value) result += half_of<Out>(bias, 0);
      op.out[i64(first_token + token) * N + column] = round_to<Out>(result);
    }
  }
};

}  // namespace fp4tune
