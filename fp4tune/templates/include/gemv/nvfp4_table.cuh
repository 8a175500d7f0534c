// Dot products of E2M1 codes on any GPU: codes become small integers through a byte table, and dp4a multiplies them.
#pragma once

#include "ptx/arithmetic.cuh"
#include "ptx/dot.cuh"

namespace fp4tune {

// Twice an E2M1 magnitude is a small integer, so prmt can look four of them up in an eight-byte table. To prmt, a
// code's sign bit means "spread the byte's sign", which is zero in this table: a negative code gives zero.
// threadIdx.z is always zero. If ptxas knew the table to be constant, it would copy it to a register for every lookup.
INLINE u32 positive_magnitudes(u32 codes) { return prmt(0x03020100u + threadIdx.z, 0x0c080604u, codes); }

// The doubled magnitudes of the four codes in one half of a word, as bytes: the positive and the negative ones apart.
struct Magnitudes {
  u32 positive, negative;

  INLINE Magnitudes(u32 codes, int half)
      : positive(positive_magnitudes(half ? high_half(codes) : codes)),
        negative(positive_magnitudes(half ? high_half(codes ^ 0x88888888u) : codes ^ 0x88888888u)) {}
};

// The codes of b that share one scale, decoded once for all the rows.
template <int BLOCK_WORDS> struct TableDot {
  static constexpr float UNIT = 0.25f;  // what 1 in a dot product is worth, since both operands are doubled
  u32 values[2 * BLOCK_WORDS];          // four signed bytes each
  float scale;

  INLINE TableDot(const u32* codes, float scale) : scale(scale) {
#pragma unroll
    for (int i = 0; i < 2 * BLOCK_WORDS; ++i) {
      const Magnitudes four(codes[i / 2], i % 2);
      // Subtracts byte by byte. The top bits are set first, so that no byte borrows from the next.
      values[i] = (four.positive + 0x80808080u - four.negative) ^ 0x80808080u;
    }
  }

  // The dot product with the same codes of a row of a, times b's scale.
  INLINE float dot(const u32* codes) const {
    // An integer that is added to the bits of 1.5 * 2^23 is added to that float too, which saves a conversion.
    constexpr int BIAS_BITS = 0x4b400000;
    constexpr float BIAS = 12582912.f;
    int plus = BIAS_BITS;
    int minus = 0;
#pragma unroll
    for (int i = 0; i < 2 * BLOCK_WORDS; ++i) {
      const Magnitudes four(codes[i / 2], i % 2);
      plus = dp4a(four.positive, values[i], plus);
      minus = dp4a(four.negative, values[i], minus);
    }
    return fmaf(__uint_as_float(plus - minus), scale, -BIAS * scale);
  }
};

}  // namespace fp4tune
