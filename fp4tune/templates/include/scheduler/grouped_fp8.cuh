// The grouped scheduler of the wgmma main loop in FP8. Both GEMMs write plain rows, in the sorted order.
#pragma once

#include "experts/quantize.cuh"
#include "scheduler/grouped_wgmma.cuh"

namespace fp4tune {

template <class Tiling, class Lists> struct GroupedFp8 : GroupedWgmma<Tiling, Lists, /*PLAIN_ROWS=*/true> {
  using Product = typename Tiling::Product;
  using Tile = typename GroupedFp8::GroupedWgmma::Tile;
  using GroupedWgmma<Tiling, Lists, true>::GroupedWgmma;

  INLINE static const float* token_scales(const Tile& tile) {
    return fp8_input<Product>(tile.op).scales() + tile.segment.first;
  }

  // Lines past the segment's last keep what they held, which reaches only accumulators that are never stored.
  struct XLoader {
    const Tile& tile;
    int lane;

    INLINE XLoader(const GroupedFp8&, const Tile& tile, int lane) : tile(tile), lane(lane) {}
    INLINE void load(int k_tile, XBlock<Tiling::TOKENS>& to, Mbarrier& full) const {
      if (lane > 0) return;
      mbarrier_arrive_expect_tx(full, 128 * tile.tokens());
      tma_load_1d(&to, fp8_input<Product>(tile.op).line(k_tile, tile.segment.first), 128 * tile.tokens(), full);
    }
  };
};

}  // namespace fp4tune
