// The grouped scheduler of the few-token loops. A tile is one segment, times some rows of its expert's weights. Blocks
// take the tiles in turn. The rows of hidden and of the results are in the order of the pairs.
#pragma once

#include "epilogue/warp_reduction.cuh"
#include "experts/layer.cuh"
#include "mainloop/few_tokens.cuh"
#include "ptx/pdl.cuh"

namespace fp4tune {

// Routing gives the segments. K_SLICES k-slices share an expert's k, and each has WARPS_IN_SLICE warps of WARP_TILES
// tiles of 16 rows. With WITH_CHOICES there is only one token, and a block has such slices for each of its choices.
// A slice takes K_UNROLL k-tiles in an iteration.
template <class Gemm, class Routing, int WARP_TILES, int WARPS_IN_SLICE, int K_SLICES, int K_UNROLL = 1,
          bool WITH_CHOICES = false>
struct GroupedFewTokens {
  using Product = Gemm;
  using Layer = typename Product::Layer;
  using Operands = typename Product::Operands;
  using Layout = typename Product::Layout;
  static constexpr bool ADDS_CHOICES = WITH_CHOICES, PERSISTENT = true;
  static constexpr int TOKENS = Layer::SEGMENT_PAIRS, TOKEN_TILES = ceil_div(TOKENS, 8);
  static constexpr int TILES = WARP_TILES, ROW_WARPS = WARPS_IN_SLICE;
  static constexpr int SLICES = K_SLICES * (ADDS_CHOICES ? Layer::TOP : 1), WARPS = SLICES * ROW_WARPS;
  static constexpr int UNROLL = K_UNROLL, UNROLL_STRIDE = K_SLICES, K_STRIDE = UNROLL * K_SLICES;  // in k-tiles
  static constexpr int K_ITERS = ceil_div(Layout::K_TILES, K_STRIDE);
  static constexpr int LANE_COLUMNS = 2 * TILES / Product::MATRICES;  // the results that a lane has for each token
  static constexpr int COLUMNS = 8 * LANE_COLUMNS * ROW_WARPS;        // of a tile
  static constexpr int COLUMN_TILES = ceil_div(Product::N, COLUMNS);
  // Light configs are held to fewer registers, so that more warps fit on an SM.
  static constexpr int WARPS_ON_SM = TILES * TOKEN_TILES == 1 ? 32 : TILES * TOKEN_TILES == 2 ? 24 : 16;
  using Strips = StripPointers<Layout, Product::MATRICES, Product::N % COLUMNS == 0>;
  using XTile = Bytes<16>[TOKENS][16];
  using Accumulators = float[TILES][TOKEN_TILES][4];
  template <class Epilogue> using Reduction = WarpReduction<GroupedFewTokens, Epilogue>;

  const Operands& op;
  const Routing& routing;
  const WarpCoordinate at;
  const int tiles;

  INLINE GroupedFewTokens(const Operands& op, const Routing& routing)
      : op(op), routing(routing), at(ROW_WARPS, true), tiles(COLUMN_TILES * routing.count()) {}

  INLINE int k_tile(int k_iter, int u = 0) const { return (k_iter * UNROLL + u) * K_SLICES + u32(at.slice) % K_SLICES; }
  INLINE bool inside_k(int k_iter, int u = 0) const {
    return Layout::K_TILES % K_STRIDE == 0 || k_tile(k_iter, u) < Layout::K_TILES;
  }
  INLINE Segment segment_of(u32 index) const { return routing.segment(index / COLUMN_TILES); }
  INLINE static int column_of(u32 index, int row_warp) {
    return index % COLUMN_TILES * COLUMNS + 8 * LANE_COLUMNS * row_warp;
  }
  INLINE int first_tile(u32 index) const { return column_of(index, at.row_warp) / (16 / Product::MATRICES); }

  // The activations that a pair is multiplied by.
  INLINE const typename Product::Element* input_row(u32 pair) const {
    if (Product::IS_DOWN) return Layer::hidden(op) + pair * u64(Product::K);
    return op.x + (Layer::M == 1 ? 0 : pair / Layer::TOP) * u64(Product::K);
  }

  // A lane's part of a tile: its columns are `column` and every eighth after it.
  struct Tile {
    const GroupedFewTokens& work;
    const Segment segment;
    const int column;

    INLINE int expert() const { return segment.expert; }
    INLINE int tokens() const { return segment.count; }
    INLINE auto row(int i) const { return Product::row(work.op, work.routing.pair(segment.first + i)); }

    // Multiplies one k-tile by as many tiles of 8 tokens as the segment fills. Most need only the first.
    template <class T, class Decoder, class Weights, class X>
    INLINE void multiply(const Weights& weights, const X& x, Accumulators& acc) const {
      constexpr int TWO = minimum(2, TOKEN_TILES);
      const int lane = work.at.lane;
      if (TOKEN_TILES > 1 && tokens() <= 8) Decoder::template multiply_k_tile<T, 1>(weights, x, lane, acc);
      else if (TOKEN_TILES > 2 && tokens() <= 16) Decoder::template multiply_k_tile<T, TWO>(weights, x, lane, acc);
      else Decoder::template multiply_k_tile<T, TOKEN_TILES>(weights, x, lane, acc);
    }
  };
  INLINE Tile tile(u32 index, Segment segment) const {
    return {*this, segment, column_of(index, at.row_warp) + at.lane / 4};
  }
  INLINE Tile tile(u32 index) const { return tile(index, segment_of(index)); }
};

}  // namespace fp4tune
