// nvfp4-dual-gemm's scheduler for the wgmma main loop, and the launch before it, which expands a to f16.
//
// The workspace holds the whole k-blocks of a, as [L][k-block][M] lines. A last, partial one is expanded by the GEMM's
// producer, so that the workspace needs no padding.
#pragma once

#include "dual_gemm/chunk.cuh"
#include "mainloop/x_block.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"
#include "scheduler/wgmma_tiling.cuh"

namespace fp4tune {

template <class Product>
INLINE Bytes<16>* expanded(const typename Product::Operands& op, i64 batch, int k_block, int row) {
  return reinterpret_cast<Bytes<16>*>(op.workspace) + ((batch * (Product::K / 64) + k_block) * Product::M + row) * 8;
}

// A block takes 4 k-blocks of 32 rows.
template <class Product> struct ExpandA {
  static constexpr int THREADS = 256, BLOCKS_ON_SM = 0, SHARED_BYTES = 0;
  static constexpr int M = Product::M, L = Product::L, WHOLE_K_BLOCKS = Product::K / 64;

  INLINE static void run(const typename Product::Operands& op) {
    constexpr u32 ACROSS = ceil_div(WHOLE_K_BLOCKS, 4), DOWN = ceil_div(M, 32);
    pdl_launch_dependents();
    const int piece = threadIdx.x % 8, k_block = blockIdx.x % ACROSS * 4 + threadIdx.x / 8 % 4;
    const int batch = L > 1 ? blockIdx.x / ACROSS / DOWN : 0;
    const int row = blockIdx.x / ACROSS % DOWN * 32 + threadIdx.x / 32;
    if (k_block >= WHOLE_K_BLOCKS) return;
    Piece<Product> pieces[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (M % 32 == 0 || row + 8 * i < M) pieces[i].fetch(op, batch, row + 8 * i, k_block, piece);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (M % 32 == 0 || row + 8 * i < M)
        pieces[i].store(expanded<Product>(op, batch, k_block, row + 8 * i), row, piece);
  }
};

template <class Tiling, int VECTOR> struct DualScheduler : Tiling {
  using Product = typename Tiling::Product;
  using Operands = typename Product::Operands;
  template <class Decoder> using Chunk = PlainChunk<Decoder, Tiling, VECTOR>;
  static constexpr int M = Product::M, K = Product::K, TOKENS = Tiling::TOKENS, MULTICAST = Tiling::MULTICAST;
  const Operands& op;

  struct Tile {
    static constexpr bool ALIGNED = false;
    const Operands& op;
    int batch, token, column;

    INLINE int expert() const { return 0; }
    INLINE int tokens() const { return M - token; }
    INLINE typename Product::Row row(int i) const { return {op, batch, token + i}; }
    INLINE i64 token_stride() const { return op.out_stride_m; }
    INLINE i64 column_stride() const { return op.out_stride_n; }
  };

  INLINE explicit DualScheduler(const Operands& op) : op(op) {}
  INLINE u32 batches() const { return Product::L; }
  INLINE u32 token_tiles() const { return ceil_div(M, TOKENS); }
  INLINE Tile locate(int batch, int token, int column) const { return {op, Product::L > 1 ? batch : 0, token, column}; }
  template <class> INLINE static void prefetch(const Tile&, int, int, int) {}
  INLINE static void after_pdl_wait() {}

  // Lines past the last token keep what they held. That reaches only accumulators that are never stored.
  struct XLoader {
    const Operands& op;
    Tile tile;
    int lane;

    INLINE XLoader(const DualScheduler&, const Tile& tile, int lane) : op(tile.op), tile(tile), lane(lane) {}
    INLINE void load(int k_block, XBlock<TOKENS>& to, Mbarrier& full) const {
      const int tokens = minimum(TOKENS, M - tile.token);
      if (K % 64 && k_block == K / 64) {
#pragma unroll 4
        for (int row = lane / 8; row < tokens; row += 4) {
          Piece<Product> piece;
          piece.fetch(op, tile.batch, tile.token + row, k_block, lane % 8);
          piece.store(to.line[row], row, lane % 8);
        }
        fence_proxy_async();
        __syncwarp();
        if (lane == 0) mbarrier_arrive(full);
      } else if (lane == 0) {
        const Bytes<16>* from = expanded<Product>(op, tile.batch, k_block, tile.token);
        const int vectors = 8 * tokens / MULTICAST, first = blockIdx.x % MULTICAST * vectors;
        mbarrier_arrive_expect_tx(full, 128 * tokens);
        if constexpr (MULTICAST == 1) tma_load_1d(&to, from, 128 * tokens, full);
        else tma_load_1d_multicast<MULTICAST>(to.line[0] + first, from + first, 16 * vectors, full);
      }
      __syncwarp();
    }
  };
};

}  // namespace fp4tune
