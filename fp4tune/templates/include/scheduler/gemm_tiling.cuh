// The tiles of the mma.sync main loop.
#pragma once

#include "types.cuh"

namespace fp4tune {

// A tile is TILE_TOKENS tokens, by TILES x 16 rows of weights for each of ROW_WARP_COUNT warps. Each warp takes all
// the tokens, so a block decodes each weight once. K_WARP_COUNT such sets of warps divide each k-tile. A tile with
// fewer tokens is multiplied at the least multiple of STEP that holds them.
template <class Gemm, int TILE_TOKENS, int TILES, int ROW_WARP_COUNT, int K_WARP_COUNT, int STEP> struct GemmTiling {
  using Product = Gemm;
  static constexpr int TOKENS = TILE_TOKENS, WIDTH_STEP = STEP;
  static constexpr int WARP_TILES = TILES, ROW_WARPS = ROW_WARP_COUNT, K_WARPS = K_WARP_COUNT;
  static constexpr int THREADS = 32 * ROW_WARPS * K_WARPS;
  static constexpr int ROWS = 16 * WARP_TILES * ROW_WARPS;
  static constexpr int COLUMNS = ROWS / Product::MATRICES;  // of the result, in a tile
  static constexpr int COLUMN_TILES = ceil_div(Product::N, COLUMNS);
};

}  // namespace fp4tune
