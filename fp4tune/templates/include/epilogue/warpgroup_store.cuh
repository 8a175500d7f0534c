// The end of a tile in the wgmma loops. A thread's accumulators belong to neighbouring tokens, so the results pass
// through shared memory, and neighbouring threads store neighbouring columns.
#pragma once

#include "numbers.cuh"
#include "ptx/wgmma.cuh"

namespace fp4tune {

// Each warpgroup has COLUMNS columns of the result, and stages PASS tokens at a time. This is made at the start of a
// tile, so that loading the columns' operands costs no time at its end.
template <class Product, class Epilogue, int COLUMNS, int PASS> struct WarpgroupStore {
  using T = typename Product::Element;
  using Staged = T[PASS][COLUMNS + 8];         // padded against bank conflicts
  static constexpr int ACROSS = COLUMNS / 32;  // a thread's columns, which are 8 apart
  const Epilogue epilogue;
  typename Epilogue::Column loaded[ACROSS];

  template <class Tile> INLINE static int own_column(const Tile& tile) {
    return tile.column + threadIdx.x / 32 * (COLUMNS / 4) + threadIdx.x % 32 / 4;
  }

  template <class Tile> INLINE explicit WarpgroupStore(const Tile& tile) : epilogue(tile.op, tile.expert()) {
    const int column = own_column(tile);
#pragma unroll
    for (int h = 0; h < ACROSS; ++h) loaded[h] = epilogue.load_column(column + 8 * h);
  }

  // Stores WIDTH tokens from the tile's `first` on. acc[4j + 2h + i] belongs to token 8j + 2t + i and to the warp's
  // row 8h + g. REUSED says whether other threads may still be reading what was staged before.
  template <int WIDTH, bool REUSED, class Tile>
  INLINE void store(const Tile& tile, int first, Staged* staged_of_group, const float* acc) const {
    constexpr int LENGTH = minimum(WIDTH, PASS);
    const int group = threadIdx.x / 128, thread = threadIdx.x % 128;
    Staged& staged = staged_of_group[group];
    const int in_group = 4 * thread % COLUMNS;  // the first of the four columns that this thread stores
    const int first_column = tile.column + group * COLUMNS;
    const typename Epilogue::template FourColumns<Tile> four_columns(tile, first_column + in_group,
                                                                     Product::N - first_column - in_group);
    const auto result = [&](int j, int i, int h) {
      const int in_tile = minimum(first + 8 * j + 2 * (thread % 4) + i, tile.tokens() - 1);
      const float* sums = acc + 4 * j + i;
      return epilogue.result(tile.row(in_tile).token, own_column(tile) + 8 * h, sums[2 * h], sums[2], loaded[h]);
    };

    // A warp stages matrices of 8 tokens by 8 columns, COUNT at a time.
    constexpr int MATRIX_COUNT = LENGTH / 8 * ACROSS, COUNT = gcd(MATRIX_COUNT, 4);
    const int own = thread % 32 / 8 % COUNT;
    if (REUSED) named_barrier_sync(1 + group, 128);
#pragma unroll
    for (int at = 0; at < MATRIX_COUNT; at += COUNT) {
      u32 pairs[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        pairs[i] = round2<T>(result((at + i) / ACROSS, 0, i % ACROSS), result((at + i) / ACROSS, 1, i % ACROSS));
      const int token = 8 * (at / ACROSS + own / ACROSS) + thread % 8;
      stmatrix_transposed(&staged[token][8 * (thread / 32 * ACROSS + own % ACROSS)], pairs);
    }
    named_barrier_sync(1 + group, 128);

    const int line = 4 * thread / COLUMNS, lines = minimum(LENGTH, tile.tokens() - first) - line;
    four_columns.template store_rows<LENGTH, 512 / COLUMNS>(first + line, lines,
                                                            [&](int i) { return &staged[line + i][in_group]; });
    if constexpr (WIDTH > LENGTH) store<WIDTH - LENGTH, true>(tile, first + LENGTH, staged_of_group, acc + LENGTH / 2);
  }
};

}  // namespace fp4tune
