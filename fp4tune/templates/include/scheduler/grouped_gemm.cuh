// The grouped scheduler of the mma.sync main loop. A block takes one segment by some rows of weights, and the up GEMM
// gathers its tokens itself. The rows of hidden are in the sorted order, and those of the results in that of the pairs.
#pragma once

#include "epilogue/staged_sums.cuh"
#include "experts/layer.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/gemm_tiling.cuh"

namespace fp4tune {

template <class Tiling, class Lists> struct GroupedGemm : Tiling {
  using Product = typename Tiling::Product;
  using Layer = typename Product::Layer;
  using Operands = typename Product::Operands;
  static constexpr bool IS_DOWN = Product::IS_DOWN, GATHERS = !IS_DOWN;
  static constexpr int first_k_tile = 0, k_tiles = Product::Layout::K_TILES;

  struct Tile {
    static constexpr bool ALIGNED = true;
    const Operands& op;
    Segment segment;
    int column;

    INLINE int expert() const { return segment.expert; }
    INLINE auto weights() const { return Product::weights(op, segment.expert); }
    INLINE int pair(int i) const { return Lists::of(op).pair(segment.first + i); }
    INLINE auto row(int i) const { return Product::row(op, IS_DOWN ? pair(i) : segment.first + i); }
  };
  const Tile tile;
  const int tokens;

  // Neighbouring blocks take the same segment, and then the same expert, so they share their operands in L2. The sort
  // had ended before the up launch let the down launch start, so that one reads its lists ahead of the PDL wait.
  template <class Work> INLINE static void for_block(const Operands& op, Work work) {
    if (!IS_DOWN) pdl_wait();
    const Lists& sorted = Lists::of(op);
    const int index = blockIdx.x / Tiling::COLUMN_TILES;
    const Segment segment = sorted.segment(index);  // read beside the count, so that their latencies overlap
    if (index >= sorted.count()) return;
    work(GroupedGemm{{}, {op, segment, int(blockIdx.x % Tiling::COLUMN_TILES * Tiling::COLUMNS)}, segment.count});
  }

  INLINE const typename Product::Element* input() const {
    return IS_DOWN ? Layer::hidden(tile.op) + tile.segment.first * i64(Product::K) : tile.op.x;
  }
  INLINE u32 input_row(int token) const { return u32(tile.pair(token)) / Layer::TOP; }
  INLINE FourSums<Product::MATRICES>* partial_sums() const { return nullptr; }
  INLINE static void before_activations() {
    if (IS_DOWN) pdl_wait();
    pdl_launch_dependents();
  }
};

}  // namespace fp4tune
