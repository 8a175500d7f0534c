// The dense scheduler of the wgmma main loop in FP8. The activations come from the launch before, by bulk copies.
#pragma once

#include "prologue/quantize.cuh"
#include "scheduler/dense_wgmma.cuh"

namespace fp4tune {

template <class Tiling, bool PDL> struct DenseFp8 : DenseTiles<Tiling, PDL> {
  using Product = typename Tiling::Product;
  using Tile = typename Product::Tile;
  static constexpr int TOKENS = Tiling::TOKENS, MULTICAST = Tiling::MULTICAST;
  using Matrix = Fp8Matrix<TOKENS * ceil_div(Product::M, TOKENS), Product::K>;
  using DenseTiles<Tiling, PDL>::DenseTiles;

  INLINE static const float* token_scales(const Tile& tile) {
    return Matrix{tile.op.workspace}.scales() + tile.first_token;
  }

  // Lines past the last token keep what they held, which reaches only accumulators that are never stored. Each block
  // of a multicast pair loads half of the lines for both.
  struct XLoader {
    Matrix x;
    int token, vectors, lane;

    INLINE XLoader(const DenseFp8&, const Tile& tile, int lane)
        : x{tile.op.workspace}, token(tile.first_token), vectors(8 * minimum(TOKENS, tile.tokens())), lane(lane) {}
    INLINE void load(int k_tile, XBlock<TOKENS>& to, Mbarrier& full) const {
      if (lane > 0) return;
      const int own = vectors / MULTICAST, first = blockIdx.x % MULTICAST * own;
      const Bytes<16>* from = x.line(k_tile, token) + first;
      mbarrier_arrive_expect_tx(full, 16 * vectors);
      if constexpr (MULTICAST == 1) tma_load_1d(&to, from, 16 * own, full);
      else tma_load_1d_multicast<MULTICAST>(reinterpret_cast<Bytes<16>*>(&to) + first, from, 16 * own, full);
    }
  };
};

}  // namespace fp4tune
