// The end of a tile in the experts' few-token kernels. The first k-slice adds the others' accumulators to its own, in a
// fixed order, and stores the results from its registers.
#pragma once

#include "epilogue/epilogue.cuh"
#include "epilogue/loaded_float.cuh"

namespace fp4tune {

// It is made at the start of a tile, so that the latency of what it loads costs nothing. If the scheduler ADDS_CHOICES,
// the slices are of different experts, and their results are weighted and added into the layer's output.
template <class Scheduler, class Epilogue> struct WarpReduction {
  using Product = typename Scheduler::Product;
  using Weight = LoadedFloat<typename Product::Element>;
  using Tile = typename Scheduler::Tile;
  using Accumulators = typename Scheduler::Accumulators;
  static constexpr int TOKEN_TILES = Scheduler::TOKEN_TILES, LANE_COLUMNS = Scheduler::LANE_COLUMNS;
  static constexpr int FRAGMENTS = Scheduler::TILES * TOKEN_TILES, SPLIT_BYTES = 0;
  static constexpr bool ADDS_CHOICES = Scheduler::ADDS_CHOICES;
  using WarpSums = Bytes<16>[FRAGMENTS][32];
  using SliceSums = WarpSums[Scheduler::ROW_WARPS];

  const Tile& tile;
  const Epilogue& epilogue;
  const Weight weight;
  typename Epilogue::Column loaded[LANE_COLUMNS] = {};

  INLINE WarpReduction(const Tile& tile, const Epilogue& epilogue)
      : tile(tile),
        epilogue(epilogue),
        weight(Weight::from(ADDS_CHOICES ? tile.work.op.topk_weights : nullptr, tile.segment.first,
                            tile.work.op.weight_bytes)) {
    if (epilogue.functor.has_columns() && tile.work.k_tile(0) == 0)
#pragma unroll
      for (int i = 0; i < LANE_COLUMNS; ++i) loaded[i] = epilogue.load_column(tile.column + 8 * i);
  }

  // Of the lane's i-th column, and of its even or odd token in token tile j.
  INLINE float result(const Accumulators& acc, int token, int i, int j, int odd) const {
    const float(&four)[4] = acc[i * Product::MATRICES / 2][j];
    return epilogue.result(token, tile.column + 8 * i, four[i * Product::MATRICES % 2 * 2 + odd], four[2 + odd],
                           loaded[i]);
  }

  // sums_of(slice) is a WarpSums for the warp of that slice that has the same rows, and sync() waits for those warps.
  template <class Where, class Sync> INLINE void finish(Accumulators& acc, Where sums_of, Sync sync) const {
    const auto& op = tile.work.op;
    const int lane = tile.work.at.lane, own_slice = tile.work.at.slice;
    if constexpr (ADDS_CHOICES) {
#pragma unroll
      for (int i = 0; i < LANE_COLUMNS; ++i)
        acc[i / 2][0][i % 2 * 2] =
            tile.tokens() ? weight.value(op.weight_bytes) * result(acc, tile.segment.first, i, 0, 0) : 0.f;
    }
    if constexpr (Scheduler::SLICES > 1) {
      __syncwarp();
      if (own_slice > 0)
#pragma unroll
        for (int i = 0; i < FRAGMENTS; ++i) {
          Bytes<16> four;
#pragma unroll
          for (int e = 0; e < 4; ++e) four.word[e] = __float_as_uint(acc[i / TOKEN_TILES][i % TOKEN_TILES][e]);
          sums_of(own_slice)[i][lane] = four;
        }
      sync();
      if (own_slice == 0)
#pragma unroll
        for (int slice = 1; slice < Scheduler::SLICES; ++slice)
#pragma unroll
          for (int i = 0; i < FRAGMENTS; ++i) {
            const Bytes<16> four = sums_of(slice)[i][lane];
#pragma unroll
            for (int e = 0; e < 4; ++e) acc[i / TOKEN_TILES][i % TOKEN_TILES][e] += __uint_as_float(four.word[e]);
          }
      sync();
      if (own_slice > 0) return;
    }
#pragma unroll
    for (int e = 0; e < minimum(2 * TOKEN_TILES, Scheduler::TOKENS); ++e) {
      const int in_tile = e / 2 * 8 + lane % 4 * 2 + e % 2;
      if (in_tile >= (ADDS_CHOICES ? 1 : tile.tokens())) continue;
      const auto row = tile.row(in_tile);
#pragma unroll
      for (int i = 0; i < LANE_COLUMNS; ++i) {
        const int column = tile.column + 8 * i;
        if (Product::N % Scheduler::COLUMNS && column >= Product::N) continue;
        if constexpr (ADDS_CHOICES)
          Epilogue::store(OutputRow<typename Product::Operands>{op, 0}, column, acc[i / 2][0][i % 2 * 2]);
        else Epilogue::store(row, column, result(acc, row.token, i, e / 2, e % 2));
      }
    }
  }
};

}  // namespace fp4tune
