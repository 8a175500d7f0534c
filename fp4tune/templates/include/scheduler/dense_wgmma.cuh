// The dense scheduler of the wgmma main loop.
#pragma once

#include "mainloop/packed_chunk.cuh"
#include "mainloop/x_block.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tensor_map.cuh"
#include "scheduler/dense.cuh"
#include "scheduler/wgmma_tiling.cuh"

namespace fp4tune {

// All of it but the activations.
template <class Tiling, bool PDL> struct DenseTiles : Tiling {
  using Product = typename Tiling::Product;
  using Tile = typename Product::Tile;
  template <class Decoder>
  using Chunk = PackedChunk<Decoder, Product, Tiling::ROWS / 8, Tiling::CHUNK_TILES, Tiling::WHOLE_TILES>;
  static constexpr int TOKENS = Tiling::TOKENS;
  const typename Product::Operands& op;

  INLINE explicit DenseTiles(const typename Product::Operands& op) : op(op) {}
  INLINE u32 batches() const { return 1; }
  INLINE u32 token_tiles() const {
    return Product::M <= TOKENS ? 1 : (u32(Product::token_count(op)) + TOKENS - 1) / TOKENS;
  }
  INLINE Tile locate(int, int token, int column) const { return {op, token, column}; }

  template <class Weights> INLINE static void prefetch(const Tile& tile, int chunk, int warp, int lane) {
    const int strip = 2 * warp + lane / 16, line = lane % 16, lines = 4 * Weights::k_tiles_in(chunk);
    Weights::prefetch(Weights::strips_of(tile, chunk), strip, line, lines);
  }

  INLINE static void after_pdl_wait() {
    if (PDL) pdl_launch_dependents();
  }
};

// 16-bit activations come through a TMA descriptor.
template <class Tiling, bool PDL> struct DenseWgmma : DenseTiles<Tiling, PDL> {
  using Tile = typename Tiling::Product::Tile;
  static constexpr int TOKENS = Tiling::TOKENS, MULTICAST = Tiling::MULTICAST;
  const TensorMap& x;

  INLINE DenseWgmma(const typename Tiling::Product::Operands& op, const TensorMap& x)
      : DenseTiles<Tiling, PDL>(op), x(x) {}

  // Each block of a multicast pair loads half of the tokens for both.
  struct XLoader {
    const TensorMap& x;
    int token, lane;

    INLINE XLoader(const DenseWgmma& tiles, const Tile& tile, int lane)
        : x(tiles.x), token(tile.first_token), lane(lane) {}
    INLINE void load(int k_block, XBlock<TOKENS>& to, Mbarrier& full) const {
      if (lane > 0) return;
      const int first = blockIdx.x % MULTICAST * (TOKENS / MULTICAST);
      mbarrier_arrive_expect_tx(full, sizeof to);
      tma_load_2d<MULTICAST>(to.line[first], x, token + first, 64 * k_block, full);
    }
  };
};

}  // namespace fp4tune
