// The tiles of the wgmma main loop, and the order in which blocks take them.
#pragma once

#include "types.cuh"

namespace fp4tune {

// A tile is TILE_TOKENS tokens, by 64 rows of weights for each consumer warpgroup. Its weights arrive in chunks of
// CHUNK_BLOCKS k-blocks, each of BLOCK_COLUMNS. The blocks of a cluster either share activations, PAIRED at a time, or
// divide k into K_PARTS. A tile with fewer tokens is multiplied at the narrowest of WIDTHS widths that holds them.
template <class Gemm, int TILE_TOKENS, int GROUPS, int CHUNK_BLOCKS, int PAIRED, int K_PARTS, bool LOOPS,
          int WIDTHS = 1, int BLOCK_COLUMNS = 64>
struct WgmmaTiling {
  using Product = Gemm;
  static constexpr int TOKENS = TILE_TOKENS, WIDTH_STEP = TOKENS / WIDTHS, WARPGROUPS = GROUPS, UNROLL = CHUNK_BLOCKS;
  static constexpr int MULTICAST = PAIRED, SPLIT = K_PARTS, CLUSTER = MULTICAST * SPLIT;
  static constexpr bool PERSISTENT = LOOPS;
  static constexpr int ROWS = 64 * WARPGROUPS;
  static constexpr int COLUMNS = ROWS / Product::MATRICES;                        // of the result, in a tile
  static constexpr int COLUMN_TILES = ceil_div(Product::N, COLUMNS * MULTICAST);  // a multicast pair counts as one
  static constexpr bool WHOLE_TILES = Product::N % (COLUMNS * MULTICAST) == 0;
  static constexpr int K_BLOCKS = ceil_div(Product::K, BLOCK_COLUMNS), CHUNK_TILES = UNROLL * BLOCK_COLUMNS / 128;
  static constexpr int CHUNKS = ceil_div(K_BLOCKS, UNROLL);
  static constexpr int WEIGHT_LOADERS = 96;  // threads
  static_assert(SPLIT <= CHUNKS && (MULTICAST == 1 || SPLIT == 1) && !(PERSISTENT && SPLIT > 1));

  // Calls work(tile, first chunk, last chunk + 1) for each of this block's tiles. Blocks that run together share their
  // weights in L2. A scheduler derives from this class, and adds batches(), token_tiles() and locate().
  template <class Scheduler, class Work> INLINE static void for_each_tile(const Scheduler& tiles, Work work) {
    const u32 down = tiles.token_tiles(), rank = blockIdx.x % CLUSTER, part = SPLIT > 1 ? rank : 0;
    for (u32 i = blockIdx.x / CLUSTER; i < down * COLUMN_TILES * tiles.batches(); i += gridDim.x / CLUSTER) {
      const u32 rest = i / down;
      const u32 column_tile = rest % COLUMN_TILES * MULTICAST + (SPLIT > 1 ? 0 : rank);
      const auto tile = tiles.locate(rest / COLUMN_TILES, i % down * TOKENS, column_tile * COLUMNS);
      work(tile, int(part * CHUNKS / SPLIT), int((part + 1) * CHUNKS / SPLIT));
      if (!PERSISTENT) break;
    }
  }
};

}  // namespace fp4tune
