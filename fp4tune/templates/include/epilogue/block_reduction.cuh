// The end of a dense few-token kernel: the k-slices' sums meet in shared memory, and are added in a fixed order.
#pragma once

#include "types.cuh"

namespace fp4tune {

// A thread takes one column of the block's results, or a few. It is made early, because the latency of loading the
// columns' operands would otherwise add to the kernel's.
template <class Scheduler, class Epilogue> struct BlockReduction {
  using Product = typename Scheduler::Product;
  using Split = typename Scheduler::Split;
  using Tile = typename Product::Tile;
  static constexpr int TOKENS = Scheduler::TOKENS, COLUMNS = Scheduler::COLUMNS, SLICES = Scheduler::SLICES;
  static constexpr int MATRICES = Product::MATRICES, ROWS = COLUMNS * MATRICES;
  static constexpr int ACROSS = minimum(COLUMNS, Scheduler::THREADS);  // threads along the columns
  static constexpr int DOWN = Scheduler::THREADS / ACROSS;             // and along the tokens
  static constexpr int PASSES = ceil_div(COLUMNS, ACROSS);
  static constexpr int SPLIT_BYTES = Split::shared_bytes(TOKENS * ROWS);
  // The sums of one k-slice. A row holds the matrices one after another, and is padded against bank conflicts.
  using SliceSums = float[TOKENS][ROWS + 4];

  const Epilogue& epilogue;
  const Tile& tile;
  const int tokens;
  typename Epilogue::Column loaded[PASSES];

  INLINE BlockReduction(const Tile& tile, const Epilogue& epilogue)
      : epilogue(epilogue), tile(tile), tokens(minimum(tile.tokens(), TOKENS)) {
    if constexpr (Split::IN_CLUSTER) Split::template sums<TOKENS * ROWS>().open(tokens * ROWS);
#pragma unroll
    for (int i = 0; i < PASSES; ++i)
      if (!Split::SECOND_LAUNCH && threadIdx.x < TOKENS * ACROSS)
        loaded[i] = epilogue.load_column(tile.column + i * ACROSS + threadIdx.x % ACROSS);
  }

  // sums_of(slice) gives a SliceSums. The block's results end before `end_column`.
  template <class Where> INLINE void finish(int end_column, Where sums_of) const {
    __syncthreads();
    if constexpr (Split::IN_CLUSTER) Split::wait();
#pragma unroll
    for (int i = 0; i < PASSES * ceil_div(TOKENS, DOWN); ++i) {
      const int token = i / PASSES * DOWN + threadIdx.x / ACROSS;
      const int in_block = i % PASSES * ACROSS + threadIdx.x % ACROSS;
      const int column = tile.column + in_block;
      if (threadIdx.x >= DOWN * ACROSS || token >= tokens || in_block >= COLUMNS) continue;
      float total[2] = {};
#pragma unroll
      for (int e = 0; e < SLICES * MATRICES; ++e) {
        const int h = e / SLICES;
        total[h] += sums_of(e % SLICES)[token][h * COLUMNS + in_block];
      }
      if constexpr (Split::IN_CLUSTER) {
        auto& cluster_sums = Split::template sums<TOKENS * ROWS>();
        if (!cluster_sums.template add<MATRICES>(token * ROWS + in_block * MATRICES, total)) continue;
      }
      if (!Scheduler::WHOLE_BLOCKS && column >= end_column) continue;
      if constexpr (Split::SECOND_LAUNCH) {
        float* to = Split::sums(tile.op.workspace, Split::part(), i64(tile.first_token + token) * Product::N + column);
#pragma unroll
        for (int h = 0; h < MATRICES; ++h) to[h] = total[h];
      } else {
        const float result = epilogue.result(tile.first_token + token, column, total[0], total[1], loaded[i % PASSES]);
        Epilogue::store(tile.row(token), column, result);
      }
    }
  }
};

}  // namespace fp4tune
