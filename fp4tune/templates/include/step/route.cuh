// Routing in one launch.
#pragma once

#include "pipeline.cuh"
#include "ptx/cluster.cuh"
#include "step/plain_linear.cuh"
#include "step/norm.cuh"
#include "step/top_k.cuh"

namespace fp4tune {

template <class T, class Operands, class Chooser, int EXPERTS, int K, NormKind NORM, int BLOCKS, int TOKENS>
struct Route {
  static constexpr int THREADS = 512;
  static constexpr bool NORMALIZES = NORM != NormKind::none;
  static constexpr int BLOCK_STRIPS = ceil_div(EXPERTS, 8 * BLOCKS);
  static constexpr int ROW_WARPS = power_of_two(ceil_div(BLOCK_STRIPS, 4));  // so a warp has at most 4 strips
  static constexpr int K_WARPS = 16 / ROW_WARPS, STRIPS = ceil_div(BLOCK_STRIPS, ROW_WARPS);
  static constexpr int UNROLL = minimum<int>(ceil_div(K, 32 * K_WARPS), STRIPS > 2 ? 4 : 8);
  // If half of an SM's registers will do, a block can start beside the kernel ahead.
  static constexpr int BLOCKS_ON_SM = TOKENS == 1 && STRIPS * UNROLL <= 8 && K <= 8 * THREADS ? 2 : 1;
  using Sums = StripSums<T, EXPERTS, K, TOKENS, STRIPS, K_WARPS, UNROLL>;
  static constexpr int ROWS = ROW_WARPS * Sums::ROWS;  // a block's experts
  static constexpr int CHOOSERS = ceil_div(TOKENS, BLOCKS);  // token t goes to warp t / BLOCKS of block t % BLOCKS
  static constexpr int X_STRIDE = K + 32;  // so that neighbouring rows start in other banks

  struct Shared {
    alignas(16) T x[NORMALIZES ? TOKENS * X_STRIDE : 8];
    Mbarrier delivered;
    Sums sums[ROW_WARPS];
    float products[CHOOSERS][EXPERTS], scratch[CHOOSERS][EXPERTS];
    typename Chooser::Biases biases;
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // Every block needs the whole norm of its tokens, and works it out while the router is on its way. One stores it.
  INLINE static void multiply_norms(const Operands& op, Sums& sums, int first_row, i64 first_token, int tokens) {
    constexpr int ROW_THREADS = THREADS / TOKENS;
    T* x = dynamic_shared<Shared>().x;
    const int token = threadIdx.x / ROW_THREADS;
    const i64 at = (first_token + token) * K;
    auto row = load_row<ROW_THREADS, NORM, true, K>(op.x + at, op.residual + at, op.norm_weight, token < tokens);
    sums.template multiply<FromShared, X_STRIDE>(op.router, first_row, x, tokens, [&](int round) {
      if (round > 0) return;
      row.normalize(op.eps);
      row.norm.store(x + token * X_STRIDE);
      if (token < tokens && (token + 1) % BLOCKS == blockIdx.x % BLOCKS)
        row.store(reinterpret_cast<T*>(op.out), first_token + token, op.tokens);
      __syncthreads();
    });
  }

  INLINE static void run(const Operands& op) {
    Shared& shared = dynamic_shared<Shared>();
    const int rank = blockIdx.x % BLOCKS, warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_expert = rank * ROWS;
    const i64 first_token = i64(blockIdx.x / BLOCKS) * TOKENS;
    const int tokens = minimum<i64>(op.tokens - first_token, TOKENS), experts = minimum(EXPERTS - first_expert, ROWS);
    pdl_launch_dependents();  // at once, as the norm does
    if (tokens <= 0) return;
    expect_delivery(shared.delivered, 4 * EXPERTS * ((tokens - rank + BLOCKS - 1) / BLOCKS));
    cluster_arrive();
    if (first_token == 0) {
      warm<THREADS>(op.router + i64(first_expert) * K, 2 * K * experts);
      warm<THREADS>(op.bias, 2 * EXPERTS);
      warm<THREADS>(op.correction, 4 * EXPERTS);
      if constexpr (NORMALIZES) warm<THREADS>(op.norm_weight, K * sizeof(*op.norm_weight));
    }
    cluster_wait();
    pdl_wait();

    const int own_token = warp * BLOCKS + rank, own_expert = minimum<int>(threadIdx.x, EXPERTS - 1);
    const u32 bias = load_optional(op.bias, own_expert), correction = load_optional(op.correction, own_expert);
    const u32 is_padding = load_optional(op.padding, first_token + minimum(own_token, tokens - 1));
    Sums& sums = shared.sums[warp / K_WARPS];
    const int first_row = first_expert + warp / K_WARPS * Sums::ROWS;
    if constexpr (NORMALIZES) multiply_norms(op, sums, first_row, first_token, tokens);
    else sums.template multiply<FromGlobal<true>, K>(op.router, first_row, op.x + first_token * K, tokens, [](int) {});
    if (threadIdx.x < EXPERTS) {
      shared.biases.bias[own_expert] = half_of<T>(bias, 0);
      shared.biases.correction[own_expert] = __uint_as_float(correction);
    }
    __syncthreads();

#pragma unroll 1
    for (int i = threadIdx.x; i < tokens * ROWS; i += THREADS) {
      const int token = i / ROWS, row = i % ROWS;
      if (row >= experts) continue;
      const float product = shared.sums[row / Sums::ROWS].total(token, row % Sums::ROWS);
      st_async(&shared.products[token / BLOCKS][first_expert + row], product, shared.delivered, token % BLOCKS);
    }
    if (own_token >= tokens) return;
    mbarrier_wait(shared.delivered, 0);
    const i64 first = NORMALIZES ? op.tokens * K : 0, token = first_token + own_token;
    Chooser::route(op, first, token, is_padding, shared.products[warp], shared.biases, shared.scratch[warp]);
  }
};

}  // namespace fp4tune
