// How k is divided among the blocks that share an output tile (split-K), and among the warps of a block.
//
// A Split is NoSplit, a ClusterSplit or a WorkspaceSplit. It says which tile and which part of k a block has.
#pragma once

#include "types.cuh"

namespace fp4tune {

struct NoSplit {
  static constexpr int PARTS = 1;
  static constexpr bool IN_CLUSTER = false, SECOND_LAUNCH = false;

  INLINE static u32 tile() { return blockIdx.x; }
  INLINE static u32 part() { return 0; }
  CONSTANT static int shared_bytes(int) { return 0; }
};

// A block's part of the K_TILES is dealt to up to MOST_SLICES k-slices, each of one warp or of a few. A slice takes
// UNROLL neighbouring k-tiles in each of its iterations.
template <class Split, int K_TILES, int MOST_SLICES, int UNROLL> struct KDivision {
  static constexpr int LOADS = ceil_div(K_TILES, Split::PARTS * UNROLL);  // by all the slices of one block
  static constexpr int ITERS = ceil_div(LOADS, MOST_SLICES);
  static constexpr int SLICES = ceil_div(LOADS, ITERS);  // the fewest that need no more iterations
  static constexpr int STRIDE = SLICES * UNROLL;         // k-tiles from one iteration to the next
  static constexpr int PADDED_K_TILES = Split::PARTS * ITERS * STRIDE;  // with those past the end of the row

  INLINE static int first_k_tile(int slice, int k_iter) {
    return ((Split::part() * ITERS + k_iter) * SLICES + slice) * UNROLL;
  }
  INLINE static bool inside(int k_tile) { return PADDED_K_TILES == K_TILES || k_tile < K_TILES; }
};

}  // namespace fp4tune
