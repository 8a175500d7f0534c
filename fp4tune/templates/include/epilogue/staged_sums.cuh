// The end of a tile in the mma.sync main loop. A thread's accumulators belong to neighbouring tokens, so they pass
// through shared memory, and neighbouring threads store neighbouring columns.
#pragma once

#include "numbers.cuh"

namespace fp4tune {

// One token's sums for four neighbouring columns of the result, from each matrix.
template <int MATRIX_COUNT> struct alignas(16) FourSums {
  float sums[MATRIX_COUNT][4];

  // `from` has the matrices' sums `stride` floats apart. The `first` to be added replace what was here.
  INLINE void add(const float* from, int stride, bool first) {
#pragma unroll
    for (int h = 0; h < MATRIX_COUNT; ++h) {
      const Bytes<16> four = *reinterpret_cast<const Bytes<16>*>(from + h * stride);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float value = __uint_as_float(four.word[e]);
        sums[h][e] = first ? value : sums[h][e] + value;
      }
    }
  }
};

// Turns the sums of a thread's four columns into results, and stores them.
template <class Product, class Tile, class Epilogue> struct FourResults {
  using T = typename Product::Element;
  const Epilogue& epilogue;
  typename Epilogue::Column loaded[4];
  const typename Epilogue::template FourColumns<Tile> out;

  INLINE FourResults(const Tile& tile, const Epilogue& epilogue, int column)
      : epilogue(epilogue),
        loaded{epilogue.load_column(column), epilogue.load_column(column + 1), epilogue.load_column(column + 2),
               epilogue.load_column(column + 3)},
        out(tile, column, Product::N % 4 ? Product::N - column : 4) {}

  INLINE void store(int i, const FourSums<Product::MATRICES>& four) const {
    float results[4];
#pragma unroll
    for (int e = 0; e < 4; ++e)
      results[e] = epilogue.result(out.tile.row(i).token, out.column + e, four.sums[0][e],
                                   four.sums[Product::MATRICES - 1][e], loaded[e]);
    out.store(i, {{round2<T>(results[0], results[1]), round2<T>(results[2], results[3])}});
  }
};

// Stages PASS tokens at a time in ROOM bytes. The warps along k are added on the way, in a fixed order.
template <class Scheduler, int ROOM> struct alignas(16) StagedSums {
  using Product = typename Scheduler::Product;
  static constexpr int TOKENS = Scheduler::TOKENS, WARP_TILES = Scheduler::WARP_TILES, K_WARPS = Scheduler::K_WARPS;
  static constexpr int MATRICES = Product::MATRICES, COLUMNS = Scheduler::COLUMNS;
  static constexpr int PITCH = Scheduler::ROWS + 4;  // padded against bank conflicts
  static constexpr int PASS = TOKENS % 32 == 0 && 32 * 4 * K_WARPS * PITCH <= ROOM ? 32 : 16;
  static constexpr int ACROSS = COLUMNS / 4;                // threads along the columns
  static constexpr int DOWN = Scheduler::THREADS / ACROSS;  // and along the tokens
  float sums[K_WARPS][PASS][PITCH];                         // a row holds the matrices one after another

  // acc[i][j][2h + e] belongs to token 8j + 2t + e, and to row g of strip h of the warp's tile i.
  template <class Epilogue>
  INLINE void write(const Scheduler& work, const Epilogue& epilogue, const float (&acc)[WARP_TILES][TOKENS / 8][4],
                    int row_warp, int k_warp) {
    constexpr int TILE_COLUMNS = 16 / MATRICES, STRIP_STRIDE = MATRICES > 1 ? COLUMNS : 8;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int line = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * 4;
    const bool stores = line < DOWN && work.tile.column + column < Product::N;
    FourSums<MATRICES>* const partial_sums = work.partial_sums();
    const FourResults<Product, typename Scheduler::Tile, Epilogue> results(work.tile, epilogue,
                                                                           work.tile.column + column);
#pragma unroll
    for (int first = 0; first < TOKENS; first += PASS) {
      if (first >= work.tokens) break;
      __syncthreads();  // the stages, or the last pass, have been read
#pragma unroll
      for (int at = 0; at < WARP_TILES * PASS / 2; ++at) {
        const int i = at / (PASS / 2), j = at % (PASS / 2) / 4, h = at % 4 / 2, e = at % 2;
        const int row = (row_warp * WARP_TILES + i) * TILE_COLUMNS + h * STRIP_STRIDE + g;
        sums[k_warp][8 * j + 2 * t + e][row] = acc[i][first / 8 + j][at % 4];
      }
      __syncthreads();
      const int lines = stores ? minimum(PASS, work.tokens - first) : 0;
#pragma unroll 4
      for (int token = line; token < lines; token += DOWN) {
        FourSums<MATRICES> four;
#pragma unroll
        for (int w = 0; w < K_WARPS; ++w) four.add(&sums[w][token][column], COLUMNS, w == 0);
        if (partial_sums) partial_sums[(first + token) * ACROSS + column / 4] = four;
        else results.store(first + token, four);
      }
    }
  }
};

}  // namespace fp4tune
