// The dense scheduler of the mma.sync main loop. A block takes one tile.
#pragma once

#include "epilogue/staged_sums.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/dense.cuh"
#include "scheduler/gemm_tiling.cuh"

namespace fp4tune {

template <class Tiling, bool PDL> struct DenseGemm : Tiling {
  using Product = typename Tiling::Product;
  using Operands = typename Product::Operands;
  using Tile = typename Product::Tile;
  static constexpr int TOKENS = Tiling::TOKENS, COLUMN_TILES = Tiling::COLUMN_TILES;
  static constexpr bool GATHERS = false;
  static constexpr u32 BAND = 1024 / TOKENS;
  Tile tile;
  int tokens, first_k_tile = 0, k_tiles = Product::Layout::K_TILES;

  INLINE static u32 token_tiles(const Operands& op) {
    return Product::M <= TOKENS ? 1 : (u32(Product::token_count(op)) + TOKENS - 1) / TOKENS;
  }

  // Tiles are numbered column by column through bands of about 1024 tokens, so the blocks that run together share both
  // operands in L2.
  INLINE DenseGemm(const Operands& op, u32 index) : tile{op} {
    const u32 band = index / (BAND * COLUMN_TILES), in_band = index % (BAND * COLUMN_TILES);
    const u32 height = minimum(BAND, token_tiles(op) - band * BAND);
    tile.first_token = (band * BAND + in_band % height) * TOKENS;
    tokens = minimum(tile.tokens(), TOKENS);
    tile.column = in_band / height * Tiling::COLUMNS;
  }

  // The grid is that of M tokens. In a call with fewer, its last blocks have nothing to do.
  template <class Work> INLINE static void for_block(const Operands& op, Work work) {
    if (blockIdx.x < token_tiles(op) * COLUMN_TILES) work(DenseGemm(op, blockIdx.x));
  }

  INLINE const typename Product::Element* input() const { return tile.op.x + tile.first_token * i64(Product::K); }
  INLINE FourSums<Product::MATRICES>* partial_sums() const { return nullptr; }
  INLINE static void before_activations() {
    if (PDL) pdl_wait();
    if (PDL) pdl_launch_dependents();
  }
};

}  // namespace fp4tune
