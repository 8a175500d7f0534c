// What nvfp4-dual-gemm's kernels share. All three operands are NVFP4 in the plain layout.
//
// A code times its block scale is exact in f16, so the tensor cores multiply f16. They get value * scale * 2^-7.
// k goes in k-blocks of 64, which are four NVFP4 blocks. A dot product does not care about the order of k, so lane t of
// each four takes block t of the weights as it lies in memory, and a is rearranged to match.
#pragma once

#include "formats/e4m3.cuh"
#include "memory.cuh"

namespace fp4tune {

template <class Op, int TOKENS, int ROWS, int COLUMNS, int BATCHES> struct DualProduct {
  using Element = f16;
  using Operands = Op;
  static constexpr int M = TOKENS, N = ROWS, K = COLUMNS, L = BATCHES, MATRICES = 2;
  static constexpr int BLOCKS = K / 16;  // in a row
  static_assert(K % 16 == 0);

  struct GlobalScale {
    float alpha;

    INLINE float on_accumulators() const { return alpha; }
  };

  // The 2^14 undoes the 2^-7 of both operands.
  INLINE static void load_scales(const Operands& op, int, GlobalScale (&scales)[2]) {
    scales[0].alpha = 16384.f * op.alpha1 * load_factor(op.alpha1_device);
    scales[1].alpha = 16384.f * op.alpha2 * load_factor(op.alpha2_device);
  }

  struct Row {
    const Operands& op;
    i64 batch;
    int token;

    INLINE f16* at(int column) const {
      return op.out + batch * op.out_stride_l + token * op.out_stride_m + column * op.out_stride_n;
    }
  };
};

// A lane's block of b1 and of b2 as the A fragment of tensor-core step j of four. Row g is b1's and row g + 8 is b2's,
// so one thread ends with both factors of an output. Pair i of a word is its elements i and i + 4.
INLINE void decode_both(const Bytes<8> (&codes)[2], u32 two_scales, int j, u32 (&fragment)[4]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    // In an f16's top byte a code reads as value * 2^-14.
    const u32 word = codes[h].word[j / 2];
    const u32 bytes[2] = {((word << 4) & 0x80808080u) | ((word << 1) & 0x0e0e0e0eu),
                          (word & 0x80808080u) | ((word >> 3) & 0x0e0e0e0eu)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 pair = j % 2 ? bytes[i] & 0xff00ff00u : prmt(bytes[i], 0, 0x2404);
      fragment[2 * i + h] = mul2<f16>(pair, both_halves(scales_x128(two_scales), h));
    }
  }
}

// A row's k-block of a is expanded to a line of eight 16-byte pieces. Piece s holds pair s of each of the four blocks.
template <class Product> struct Piece {
  static constexpr int K = Product::K, BLOCKS = Product::BLOCKS;
  u32 codes[4] = {}, scales = 0;

  INLINE void fetch(const typename Product::Operands& op, i64 batch, int row, int k_block, int piece) {
    const i64 first = i64(row) * BLOCKS + 4 * k_block;
    const u8* sfa = op.sfa + batch * op.sfa_stride_l + first;
    constexpr int TOGETHER = K % 32 ? 1 : 2;  // scales that one aligned load can take
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      if (K % 64 && 4 * k_block + t >= BLOCKS) break;
      codes[t] = load<4>(op.a + batch * op.a_stride_l + 8 * (first + t) + piece / 4 * 4).word[0];
      if (t % TOGETHER == 0) scales |= load<TOGETHER>(sfa + t).word[0] << (8 * t);
    }
  }

  // `line` is the row's 128 bytes. Pieces are swizzled, so that the same piece of eight rows covers all banks.
  INLINE void store(Bytes<16>* line, int row, int piece) const {
    Bytes<16> pairs;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const u32 two = codes[t] >> (4 * (piece % 4));
      const u32 bits = ((two << 12) & 0x80008000u) | ((two << 9) & 0x0e000e00u);
      pairs.word[t] = mul2<f16>(bits, both_halves(scales_x128(scales >> (16 * (t / 2))), t % 2));
    }
    line[piece ^ (row % 8)] = pairs;
  }
};

}  // namespace fp4tune
