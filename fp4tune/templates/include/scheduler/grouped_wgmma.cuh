// The grouped scheduler of the wgmma main loop. Each segment is a batch with one tile of tokens, and persistent blocks
// loop over the tiles. The rows of hidden and of the results are in the sorted order.
#pragma once

#include "experts/permute.cuh"
#include "mainloop/packed_chunk.cuh"
#include "mainloop/x_block.cuh"
#include "scheduler/wgmma_tiling.cuh"

namespace fp4tune {

// The sort had ended before the previous kernel let these launches start, so its Lists are read ahead of the PDL wait.
// Unless it has PLAIN_ROWS, the up GEMM writes hidden as the down GEMM's input.
template <class Tiling, class Lists, bool PLAIN_ROWS = Tiling::Product::IS_DOWN> struct GroupedWgmma : Tiling {
  using Product = typename Tiling::Product;
  using Layer = typename Product::Layer;
  using Operands = typename Product::Operands;
  using T = typename Product::Element;
  template <class Decoder>
  using Chunk = PackedChunk<Decoder, Product, Tiling::ROWS / 8, Tiling::CHUNK_TILES, Tiling::WHOLE_TILES>;
  const Operands& op;
  const int segments;

  struct HiddenRow {
    T* matrix;
    int token, rank;

    INLINE T* at(int column) const { return input_element<Layer>(matrix, token, rank, column); }
  };

  struct Tile {
    static constexpr bool ALIGNED = true;
    const Operands& op;
    Segment segment;
    int column;

    INLINE int expert() const { return segment.expert; }
    INLINE auto weights() const { return Product::weights(op, segment.expert); }
    INLINE int tokens() const { return segment.count; }
    INLINE auto row(int i) const {
      if constexpr (PLAIN_ROWS) return Product::row(op, segment.first + i);
      else return HiddenRow{Layer::hidden(op), segment.first + i, i};
    }
    INLINE i64 token_stride() const { return PLAIN_ROWS ? Product::N : 64; }  // for a multiple of eight tokens
    INLINE i64 column_stride() const { return 1; }                            // within four columns
  };

  INLINE explicit GroupedWgmma(const Operands& op) : op(op), segments(Lists::of(op).count()) {}
  INLINE u32 batches() const { return segments; }
  INLINE u32 token_tiles() const { return 1; }
  // The shuffles put a tile in uniform registers, and tell ptxas that all lanes take the same width.
  INLINE Tile locate(int batch, int, int column) const {
    const Segment s = Lists::of(op).segment(batch);
    return {op, {__shfl_sync(~0u, s.expert, 0), __shfl_sync(~0u, s.first, 0), __shfl_sync(~0u, s.count, 0)}, column};
  }
  template <class> INLINE static void prefetch(const Tile&, int, int, int) {}
  INLINE static void after_pdl_wait() { pdl_launch_dependents(); }

  // Lines past the segment's last keep what they held, which reaches only accumulators that are never stored.
  struct XLoader {
    const T* from;
    int bytes, lane;

    INLINE XLoader(const GroupedWgmma&, const Tile& tile, int lane) : bytes(128 * tile.tokens()), lane(lane) {
      T* const input = Product::IS_DOWN ? Layer::hidden(tile.op) : Layer::results(tile.op);
      from = input_element<Layer>(input, tile.segment.first, 0, 0);
    }
    INLINE void load(int k_block, XBlock<Tiling::TOKENS>& to, Mbarrier& full) const {
      if (lane > 0) return;
      mbarrier_arrive_expect_tx(full, bytes);
      tma_load_1d(&to, from + k_block * (64ll * Layer::PAIRS), bytes, full);
    }
  };
};

}  // namespace fp4tune
