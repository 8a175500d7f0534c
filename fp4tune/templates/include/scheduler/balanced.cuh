// A dense scheduler that deals tiles of 64 rows to the clusters as evenly as they go.
//
// k is divided only within a cluster. At 64 tokens, stream-K through global memory has 3 to 5 us more of fixed costs,
// with flags or with a second launch. On layers of 8 to 85 MB it is at best 5% faster than plain tiles, and mostly
// slower.
#pragma once

#include "ptx/pdl.cuh"
#include "scheduler/dense.cuh"

namespace fp4tune {

// A cluster takes up to ROW_GROUPS of its tiles in one pass, with a consumer warpgroup for each. Its BLOCKS blocks, and
// GROUPS_ALONG_K warpgroups in each of them, divide k into parts.
template <class Gemm, int TILE_TOKENS, int CLUSTERS, int BLOCKS, int ROW_GROUPS, int GROUPS_ALONG_K, bool PDL>
struct BalancedScheduler {
  using Product = Gemm;
  static constexpr int TOKENS = TILE_TOKENS, SPLIT = BLOCKS, GROUPS = ROW_GROUPS, K_GROUPS = GROUPS_ALONG_K;
  static constexpr int K_TILES = Product::Layout::K_TILES, PARTS = SPLIT * K_GROUPS;
  static constexpr int COLUMNS = 64 / Product::MATRICES;  // of the result, in a tile
  static constexpr int ROW_TILES = ceil_div(Product::N, COLUMNS), TOKEN_TILES = ceil_div(Product::M, TOKENS);
  static constexpr int ROW_CLUSTERS = CLUSTERS / TOKEN_TILES;  // that share the rows
  static constexpr int PASSES = ceil_div(ceil_div(ROW_TILES, ROW_CLUSTERS), GROUPS);
  static_assert(PARTS <= K_TILES && ROW_CLUSTERS <= ROW_TILES);
  static_assert(K_GROUPS == 1 || (GROUPS == 1 && SPLIT > 1),
                "st.async to a block's own shared memory is an illegal instruction in a launch without clusters");

  INLINE static int part_of(int k_group) { return blockIdx.x % SPLIT * K_GROUPS + k_group; }
  INLINE static int first_k_tile(u32 part) { return part * K_TILES / PARTS; }
  INLINE static int k_tiles_in(u32 part) { return first_k_tile(part + 1) - first_k_tile(part); }
  INLINE static int first_token() { return blockIdx.x / SPLIT % TOKEN_TILES * TOKENS; }

  struct Pass {
    int number, row_tile;
    int height;  // row tiles, which never grow from one pass to the next
    bool again;  // whether this warpgroup has another pass
  };

  // Calls work(pass) for each of the cluster's passes in which `row_group` has a tile.
  template <class Work> INLINE static void for_each_pass(int row_group, Work work) {
    const u32 cluster = blockIdx.x / SPLIT / TOKEN_TILES, first = cluster * u64(ROW_TILES) / ROW_CLUSTERS;
    const u32 count = (cluster + 1) * u64(ROW_TILES) / ROW_CLUSTERS - first;
    const u32 least = count / PASSES, taller = count % PASSES;
#pragma unroll 1
    for (u32 number = 0; number < PASSES; ++number) {
      const int height = least + (number < taller);
      const int next_height = number + 1 < PASSES ? least + (number + 1 < taller) : 0;
      if (row_group >= height) break;
      work(Pass{int(number), int(first + number * least + minimum(number, taller)), height, row_group < next_height});
    }
  }

  INLINE static void after_pdl_wait() {
    if (PDL) pdl_launch_dependents();
  }
};

}  // namespace fp4tune
