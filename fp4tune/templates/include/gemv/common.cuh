// What the GEMVs share. Their matrix is an ordinary tensor that the previous kernel may still write, so with PDL they
// load nothing before the wait. They let the next kernel start only after their main loop: its blocks go to whichever
// SMs have room, and if an SM could hold more than its share of a single wave, an early start costs up to 30%.
#pragma once

#include "numbers.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/split_k.cuh"

namespace fp4tune {

// The main loop: calls multiply(fetch(k_iter)) for each iteration along k. With PREFETCH it is double-buffered in
// registers. The __syncwarp() separates an iteration's loads from the arithmetic, so that they are issued together.
template <int K_ITERS, bool PREFETCH, class Fetch, class Multiply>
INLINE void for_each_k_iter(Fetch fetch, Multiply multiply) {
  if constexpr (PREFETCH) {
    auto next = fetch(0);
#pragma unroll 2
    for (int k_iter = 1; k_iter < K_ITERS; ++k_iter) {
      const auto current = next;
      next = fetch(k_iter);
      __syncwarp();
      multiply(current);
    }
    multiply(next);
  } else {
#pragma unroll 1
    for (int k_iter = 0; k_iter < K_ITERS; ++k_iter) {
      const auto current = fetch(k_iter);
      __syncwarp();
      multiply(current);
    }
  }
}

// The output, of ROWS results for each of BATCHES matrices. With 0, there is one matrix and no stride between them.
template <class T, class Op, int ROWS, int BATCHES> struct GemvResults {
  using Element = T;
  using Operands = Op;
  static constexpr int M = ROWS, L = maximum(BATCHES, 1), TERMS = 1;
  const Operands& op;

  INLINE void store_row(i64 batch, int row, float result) const {
    if constexpr (BATCHES > 0) op.out[batch * op.out_stride_l + row * op.out_stride_m] = round_to<T>(result);
    else op.out[row * op.out_stride] = round_to<T>(result);
  }
  INLINE bool has(i64 output) const { return output < i64(L) * M; }
  INLINE void store(i64 output, const float (&totals)[2]) const { store_row(output / M, output % M, totals[0]); }

  // Takes sum i of a block's BLOCK_ROWS, which belongs to `row`. It is not `wanted` if that row is another block's.
  template <class Split, int BLOCK_ROWS> INLINE void finish(int i, bool wanted, i64 batch, int row, float sum) const {
    if constexpr (Split::SECOND_LAUNCH) {
      pdl_launch_dependents();
      if (wanted) *Split::sums(op.workspace, Split::part(), batch * M + row) = sum;
    } else if constexpr (Split::IN_CLUSTER) {
      if (Split::template sums<BLOCK_ROWS>().template add<1>(i, &sum) && wanted) store_row(batch, row, sum);
    } else if (wanted) {
      store_row(batch, row, sum);
    }
  }
};

}  // namespace fp4tune
