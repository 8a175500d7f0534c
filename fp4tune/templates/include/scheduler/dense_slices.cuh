// What the schedulers of the dense few-token kernels share: the division of k, and the loading of x.
#pragma once

#include "epilogue/block_reduction.cuh"
#include "mainloop/few_tokens.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/dense.cuh"
#include "scheduler/split_k.cuh"

namespace fp4tune {

// A block has up to BLOCK_TOKENS tokens, and up to K_WARPS k-slices of WARPS_IN_SLICE warps each.
template <class Gemm, class BlockSplit, int BLOCK_TOKENS, int WARPS_IN_SLICE, int K_WARPS, int K_UNROLL, bool PDL>
struct DenseSlices {
  using Product = Gemm;
  using Split = BlockSplit;
  using Operands = typename Product::Operands;
  using Layout = typename Product::Layout;
  using Division = KDivision<Split, Layout::K_TILES, K_WARPS, K_UNROLL>;
  static constexpr int TOKENS = minimum(Product::M, BLOCK_TOKENS), TOKEN_TILES = ceil_div(TOKENS, 8);
  static constexpr int ROW_WARPS = WARPS_IN_SLICE, SLICES = Division::SLICES, THREADS = 32 * SLICES * ROW_WARPS;
  static constexpr int UNROLL = K_UNROLL, K_ITERS = Division::ITERS, K_STRIDE = Division::STRIDE;
  static constexpr bool EARLY_WEIGHTS = PDL;
  using XTile = Bytes<16>[TOKENS][16];  // one k-tile of the activations

  // Until this returns, a kernel reads only weights.
  INLINE static void before_activations() {
    if (PDL) pdl_wait();
    if (PDL || Split::SECOND_LAUNCH) pdl_launch_dependents();
  }

  // One thread's part in copying the activations with cp.async, which LOADERS threads do together. The rows of tokens
  // that do not exist are left as they are: they reach only accumulators that are never stored.
  template <int LOADERS, bool THROUGH_L1> struct XLoader {
    static constexpr int K = Product::K;
    const typename Product::Element* from;
    u32 to, thread;
    int column, tokens;

    INLINE XLoader(const Operands& op, XTile& first_stage, int first_token, int k_tile, u32 thread)
        : to(opaque(shared_address(first_stage) + thread / 16 * 256)),
          thread(thread),
          column(128 * k_tile + 8 * (thread % 16)),
          tokens(minimum(Product::token_count(op) - first_token, TOKENS) - thread / 16) {
      from = opaque(op.x + (first_token + thread / 16) * u64(K) + u32(column));
    }

    // Copies the k-tile that is `k_tiles` further on, to the stage that is `offset` bytes after the first.
    INLINE void copy(int k_tiles, u32 offset) const {
      const bool inside = 128ll * Division::PADDED_K_TILES == K || column + 128 * k_tiles < K;
#pragma unroll
      for (int token = 0; token < TOKENS; token += LOADERS / 16) {
        const u32 vector = Product::Decoder::swizzle(thread % 16, thread / 16 + token % 8);
        cp_async<16, THROUGH_L1>(to + 16 * vector + offset + 256 * token, from + i64(token) * K + 128 * k_tiles, inside,
                                 token >= tokens);
      }
    }

    // Copies one iteration's k-tiles to a buffer of UNROLL tiles, as one group of copies.
    INLINE void copy_iteration(int buffer) const {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) copy(u, (buffer * UNROLL + u) * sizeof(XTile));
      cp_async_commit();
    }

    INLINE void advance(int k_tiles) {
      from = opaque(from + 128 * k_tiles);
      column += 128 * k_tiles;
    }
  };
};

}  // namespace fp4tune
