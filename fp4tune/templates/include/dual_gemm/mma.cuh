// nvfp4-dual-gemm on mma.sync. Each block expands its rows of a in shared memory, so there is no workspace.
#pragma once

#include "dual_gemm/common.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace fp4tune {

// A block takes TOKENS rows of a, and each of its WARPS takes TILES times 8 columns.
template <class Product, class Epilogue, int TOKENS, int TILES, int WARPS, int UNROLL> struct DualMmaGemm {
  static constexpr int M = Product::M, N = Product::N, K = Product::K, BLOCKS = Product::BLOCKS;
  static constexpr int THREADS = 32 * WARPS, BLOCKS_ON_SM = 1, SHARED_BYTES = 0;
  static constexpr int PIECES = ceil_div(8 * TOKENS, THREADS);  // that each thread expands
  static constexpr int K_BLOCKS = ceil_div(K, 64);
  static constexpr int TOKEN_TILES = ceil_div(M, TOKENS);
  static constexpr int COLUMN_TILES = ceil_div(N, 8 * TILES * WARPS);

  // What one thread loads of a k-block.
  struct Loaded {
    Piece<Product> a[PIECES];
    Bytes<8> codes[TILES][2] = {};
    u32 scales[TILES][2] = {};
  };

  INLINE static void run(const typename Product::Operands& op) {
    __shared__ Bytes<16> lines[2][TOKENS][8];
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const i64 batch = blockIdx.x / TOKEN_TILES / COLUMN_TILES;
    const int first_token = blockIdx.x % TOKEN_TILES * TOKENS;
    const int column = (blockIdx.x / TOKEN_TILES % COLUMN_TILES * WARPS + threadIdx.x / 32) * 8 * TILES + g;

    const auto fetch = [&](int k_block) {
      Loaded loaded;
#pragma unroll
      for (int i = 0; i < PIECES; ++i) {
        const int row = (i * THREADS + threadIdx.x) / 8;
        if (row < TOKENS && first_token + row < M) loaded.a[i].fetch(op, batch, first_token + row, k_block, lane % 8);
      }
      if (K % 64 && 4 * k_block + t >= BLOCKS) return loaded;
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const i64 block = i64(minimum(column + 8 * tile, N - 1)) * BLOCKS + 4 * k_block + t;
        loaded.codes[tile][0] = load<8, true, true>(op.b1 + batch * op.b1_stride_l + 8 * block);
        loaded.codes[tile][1] = load<8, true, true>(op.b2 + batch * op.b2_stride_l + 8 * block);
        loaded.scales[tile][0] = load<1>(op.sfb1 + batch * op.sfb1_stride_l + block).word[0];
        loaded.scales[tile][1] = load<1>(op.sfb2 + batch * op.sfb2_stride_l + block).word[0];
      }
      return loaded;
    };

    float acc[TILES][TOKENS / 8][4] = {};
    Loaded next = fetch(0);
#pragma unroll UNROLL
    for (int k_block = 0; k_block < K_BLOCKS; ++k_block) {
      u32 weights[TILES][4][4];
#pragma unroll
      for (int i = 0; i < 4 * TILES; ++i) {
        const int tile = i / 4, step = i % 4;
        decode_both(next.codes[tile], next.scales[tile][0] | (next.scales[tile][1] << 8), step, weights[tile][step]);
      }
#pragma unroll
      for (int i = 0; i < PIECES; ++i) {
        const int row = (i * THREADS + threadIdx.x) / 8;
        if (row < TOKENS) next.a[i].store(lines[k_block % 2][row], row, lane % 8);
      }
      if (k_block + 1 < K_BLOCKS) next = fetch(k_block + 1);
      __syncthreads();  // with two buffers, one barrier for each k-block is enough
#pragma unroll
      for (int step = 0; step < 4; step += 2)
#pragma unroll
        for (int j = 0; j < TOKENS / 8; ++j) {
          const Bytes<16> a = ldmatrix(&lines[k_block % 2][8 * j + lane % 8][(2 * step + lane / 8) ^ (lane % 8)]);
#pragma unroll
          for (int e = 0; e < 2 * TILES; ++e) {
            const u32(&w)[4] = weights[e / 2][step + e % 2];
            mma<f16>(acc[e / 2][j], w[0], w[1], w[2], w[3], a.word[2 * (e % 2)], a.word[2 * (e % 2) + 1]);
          }
        }
    }

    const Epilogue epilogue(op);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
      for (int e = 0; e < TOKENS / 4; ++e) {
        const int token = first_token + e / 2 * 8 + 2 * t + e % 2, n = column + 8 * tile;
        const float(&four)[4] = acc[tile][e / 2];
        if (token >= M || n >= N) continue;
        const float result = epilogue.result(token, n, four[e % 2], four[2 + e % 2], epilogue.load_column(n));
        Epilogue::store(typename Product::Row{op, batch, token}, n, result);
      }
  }
};

}  // namespace fp4tune
