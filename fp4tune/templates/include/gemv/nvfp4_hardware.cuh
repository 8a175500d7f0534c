// Dot products of E2M1 codes on Blackwell: the hardware converts codes to f16, and an f16x2 fma multiplies them.
#pragma once

#include "numbers.cuh"
#include "ptx/e2m1.cuh"

namespace fp4tune {

// The two codes in byte i of an array, as a pair of f16.
INLINE u32 convert_pair(const u32* codes, int i) { return cvt_e2m1x2(codes[i / 4] >> (8 * (i % 4))); }

// The codes of b that share one scale, decoded once for all the rows.
template <int BLOCK_WORDS> struct HardwareDot {
  static constexpr float UNIT = 1.f;  // what 1 in a dot product is worth
  u32 pairs[4 * BLOCK_WORDS];
  float scale;

  INLINE HardwareDot(const u32* codes, float scale) : scale(scale) {
#pragma unroll
    for (int i = 0; i < 4 * BLOCK_WORDS; ++i) pairs[i] = convert_pair(codes, i);
  }

  // The dot product with the same codes of a row of a, times b's scale. Each half of `acc` adds at most eight
  // products, which are multiples of 1/4 up to 36, so f16 holds their sum exactly.
  INLINE float dot(const u32* codes) const {
    u32 acc = 0;
#pragma unroll
    for (int i = 0; i < 4 * BLOCK_WORDS; ++i) acc = fma2<f16>(convert_pair(codes, i), pairs[i], acc);
    return (half_of<f16>(acc, 0) + half_of<f16>(acc, 1)) * scale;
  }
};

}  // namespace fp4tune
