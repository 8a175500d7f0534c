// A stage of packed weights for the wgmma loops.
#pragma once

#include "formats/packed.cuh"
#include "mainloop/many_tokens.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/tma.cuh"

namespace fp4tune {

// K_TILES k-tiles of STRIPS strips, as they lie in memory. Each consumer warp has two of the strips.
template <class Decoder, class Product, int STRIPS, int K_TILES, bool IN_RANGE> struct PackedChunk {
  using Layout = typename Product::Layout;
  using ScaleTile = typename Decoder::ScaleTile;
  using Strips = StripPointers<Layout, Product::MATRICES, IN_RANGE>;
  CodeTile codes[STRIPS][K_TILES];
  ScaleTile scales[STRIPS][Decoder::ONE_SCALE_TILE ? 1 : K_TILES];

  INLINE static int k_tiles_in(int chunk) {
    return Layout::K_TILES % K_TILES ? minimum(K_TILES, Layout::K_TILES - chunk * K_TILES) : K_TILES;
  }

  template <class Tile> INLINE static Strips strips_of(const Tile& tile, int chunk) {
    return {tile.weights(), tile.column / (16 / Product::MATRICES), u32(chunk * K_TILES)};
  }

  // A few of the LOADERS threads share each strip. The first starts a TMA copy of its codes, and all copy its scales
  // with cp.async.
  template <int LOADERS, class Tile> INLINE void load(const Tile& tile, int chunk, int thread, Mbarrier& full) {
    constexpr int STRIP_THREADS = LOADERS / STRIPS, PIECE_BYTES = Layout::SCALE_COPY_BYTES;
    const int strip = thread / STRIP_THREADS, in_strip = thread % STRIP_THREADS, k_tiles = k_tiles_in(chunk);
    const Strips strips = strips_of(tile, chunk);
    int whole = k_tiles;
    if constexpr (Layout::TAIL_QUARTERS > 0) {
      if (chunk == ceil_div(Layout::K_TILES, K_TILES) - 1) {
        --whole;
        for (int lane = in_strip; lane < 32; lane += STRIP_THREADS)
          Layout::copy_short_k_tile(shared_address(codes[strip][whole]), strips.codes(strip, whole), lane);
      }
    }
    if (in_strip == 0 && (Layout::TAIL_QUARTERS == 0 || whole > 0)) {
      mbarrier_expect_tx(full, 512 * whole);
      tma_load_1d(codes[strip], strips.codes(strip), 512 * whole, full);
    }
#pragma unroll
    for (int first = 0; first < sizeof scales[0]; first += STRIP_THREADS * PIECE_BYTES) {
      const int byte = first + in_strip * PIECE_BYTES;
      if (byte < (Decoder::ONE_SCALE_TILE ? 1 : k_tiles) * sizeof(ScaleTile))
        cp_async<PIECE_BYTES, false, true>(shared_address(scales[strip]) + byte, strips.scales(strip) + byte);
    }
    cp_async_mbarrier_arrive(full);
  }

  // Asks L2 for one of a strip's first `lines` lines of codes, or for its scales. This needs no barrier, and so can be
  // the first thing that a kernel does.
  INLINE static void prefetch(const Strips& strips, int strip, int line, int lines) {
    if (line <= lines) prefetch_to_l2(line < lines ? strips.codes(strip) + 128 * line : strips.scales(strip));
  }

  // One k-tile of a warp's two strips.
  struct WarpStrips {
    const PackedChunk& chunk;
    int warp, k_tile;

    INLINE const CodeTile& codes(int h) const { return chunk.codes[2 * warp + h][k_tile]; }
    INLINE const ScaleTile& scales(int h) const {
      return chunk.scales[2 * warp + h][Decoder::ONE_SCALE_TILE ? 0 : k_tile];
    }
  };

  template <ScaleSharing SHARING = ScaleSharing::none> INLINE auto read(int k_block, int warp, int lane) const {
    return typename Decoder::template KBlock<SHARING>(WarpStrips{*this, warp, k_block / 2}, k_block % 2, lane);
  }
};

}  // namespace fp4tune
