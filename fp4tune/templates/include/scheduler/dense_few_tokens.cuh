// The dense scheduler of the few-token loops: a block has one output tile, or one part of its k.
#pragma once

#include "scheduler/dense_slices.cuh"

namespace fp4tune {

// Each warp of a k-slice takes WARP_TILES tiles of 16 rows. Slices is a DenseSlices.
template <class Slices, int WARP_TILES> struct DenseFewTokens : Slices {
  using Product = typename Slices::Product;
  using Operands = typename Product::Operands;
  using Division = typename Slices::Division;
  using Tile = typename Product::Tile;
  static constexpr int TILES = WARP_TILES, TOKENS = Slices::TOKENS, ROW_WARPS = Slices::ROW_WARPS;
  static constexpr int TOKEN_BLOCKS = ceil_div(Product::M, TOKENS);
  static constexpr int TILE_COLUMNS = 16 / Product::MATRICES;       // of the result
  static constexpr int COLUMNS = TILE_COLUMNS * TILES * ROW_WARPS;  // in a block
  static constexpr int UNROLL_STRIDE = 1;                           // from one k-tile of an iteration to the next
  static constexpr int BLOCKS_ON_SM = 1;
  static constexpr bool WHOLE_BLOCKS = Product::N % COLUMNS == 0;
  static constexpr bool PERSISTENT = false;
  using Strips = StripPointers<typename Product::Layout, Product::MATRICES, WHOLE_BLOCKS>;
  using Accumulators = float[TILES][Slices::TOKEN_TILES][4];

  const Operands& op;
  const WarpCoordinate at;
  const int block_tile, first_token;

  INLINE explicit DenseFewTokens(const Operands& op, bool uniform = true)
      : op(op),
        at(ROW_WARPS, uniform),
        block_tile(Slices::Split::tile() / TOKEN_BLOCKS * TILES * ROW_WARPS),
        first_token(Slices::Split::tile() % TOKEN_BLOCKS * TOKENS) {}

  // The grid is that of M tokens. In a call with fewer, some blocks have nothing to do.
  INLINE bool idle() const { return TOKEN_BLOCKS > 1 && first_token >= Product::token_count(op); }
  INLINE int k_tile(int k_iter, int u = 0) const { return Division::first_k_tile(at.slice, k_iter) + u; }
  INLINE bool inside_k(int k_iter, int u = 0) const { return Division::inside(k_tile(k_iter, u)); }
  INLINE static bool has_tile(int) { return true; }
  INLINE Tile tile(int) const { return {op, first_token, block_tile * TILE_COLUMNS}; }

  INLINE auto weights(int) const { return Product::weights(op); }
  INLINE int first_tile(int) const { return block_tile + at.row_warp * TILES; }

  // What the ring loads next.
  struct Loads {
    typename Slices::template XLoader<32 * ROW_WARPS, false> x;

    INLINE Loads(const DenseFewTokens& work, typename Slices::XTile& first_stage)
        : x(work.op, first_stage, work.first_token, work.k_tile(0), work.at.in_slice) {}
    INLINE static bool has(int i) { return i < Slices::K_ITERS; }
    INLINE static bool ended() { return false; }
    INLINE static int k_iter(int i) { return i; }
    INLINE void copy_x(u32 offset) {
      x.copy(0, offset);
      x.advance(Slices::K_STRIDE);
    }
  };

  template <class Epilogue> using Reduction = BlockReduction<DenseFewTokens, Epilogue>;

  // Adds the accumulators of all the k-slices, and stores the results. sums_of(slice) is shared memory for its sums.
  template <class Reducer, class Where>
  INLINE void finish(const Reducer& reduction, const Accumulators& acc, Where sums_of) const {
    constexpr int TOKEN_TILES = Slices::TOKEN_TILES, STRIP_STRIDE = Product::MATRICES > 1 ? COLUMNS : 8;
#pragma unroll
    for (int e = 0; e < TILES * TOKEN_TILES * 4; ++e) {
      const int tile = e / 4 / TOKEN_TILES, j = e / 4 % TOKEN_TILES, strip = e % 4 / 2;
      const int token = 8 * j + threadIdx.x % 4 * 2 + e % 2;
      const int first_row = (at.row_warp * TILES + tile) * TILE_COLUMNS + strip * STRIP_STRIDE;
      if (token < TOKENS) sums_of(at.slice)[token][first_row + threadIdx.x % 32 / 4] = acc[tile][j][e % 4];
    }
    reduction.finish(Product::N, sums_of);
  }
};

}  // namespace fp4tune
