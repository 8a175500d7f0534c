// INT4: a weight is (code - zero point) * scale. The stored float is the power of two that brings the largest scale
// into [2^14, 2^15). Slot q of word i of lane t holds k = 32i + 8q + 2t and the next, as the tensor cores take them.
#pragma once

#include "formats/packed.cuh"
#include "numbers.cuh"

namespace fp4tune {

template <class Scale, int GROUPS, bool ZERO_POINTS> struct Int4ScaleTile {
  Scale scales[8][GROUPS];
};
template <class Scale, int GROUPS> struct Int4ScaleTile<Scale, GROUPS, true> {
  Scale scales[8][GROUPS];
  u8 zero_points[8][GROUPS];
};

// A GROUP of 0 means that a whole row has one scale. Without ZERO_POINTS, the zero point is 8.
// A weight is decoded to (code - zero point) / UNIT, which is exact. If it is ROUNDED, it is then scaled in T.
template <class T, class ScaleType, int GROUP, bool HAS_ZERO_POINTS, bool ROUNDED = false> struct Int4 {
  using Decoded = T;
  using Scale = ScaleType;
  static constexpr bool CODES_IN_MMA_ORDER = true;
  static constexpr bool ONE_SCALE_TILE = GROUP == 0;
  static constexpr bool ZERO_POINTS = HAS_ZERO_POINTS;
  static constexpr int GROUP_SIZE = GROUP ? GROUP : 128;
  static constexpr int TILE_GROUPS = 128 / GROUP_SIZE;  // in a k-tile
  static constexpr int SCALE_INTERVAL = ROUNDED ? 0 : GROUP_SIZE;
  using ScaleTile = Int4ScaleTile<Scale, TILE_GROUPS, ZERO_POINTS>;

  static constexpr bool IS_F16 = Same<T, f16>::value;
  static constexpr float UNIT = IS_F16 ? 512.f : 64.f;
  static constexpr u32 FOR_LOW_NIBBLE = IS_F16 ? 0x78007800u : 0x7f007f00u;   // 2^15 or 2^127, twice
  static constexpr u32 FOR_HIGH_NIBBLE = IS_F16 ? 0x68006800u : 0x7d007d00u;  // 2^11 or 2^123
  static constexpr u32 OFFSET_OF_EIGHT = IS_F16 ? 0xa400a400u : 0xbe00be00u;

  // f16 has the range for scaled weights only if the scales are first normalised. Nothing else uses the stored float.
  struct GlobalScale {
    // A default value here would make the compiler construct an array of these in a loop. It then keeps the whole
    // epilogue in memory until late, and misses optimisations that are worth up to 5%.
    float on_scales;

    INLINE void load_from(const u8* address) {
      on_scales = ROUNDED && IS_F16 ? __uint_as_float(load<4>(address).word[0]) : 1.f;
    }
    // The subtraction gives the reciprocal of a power of two.
    INLINE float on_accumulators() const { return UNIT * __uint_as_float(0x7f000000u - __float_as_uint(on_scales)); }
  };

  // Minus a zero point, over UNIT, in both halves.
  INLINE static u32 offset_of(u32 zero_point) {
    return mul2<T>(both_halves(zero_point, 0), FOR_LOW_NIBBLE | 0x80008000u);
  }

  // Slot q is nibble q of each half. The low byte of T counts in T's smallest steps, so either of that byte's nibbles
  // needs one mask and one fma.
  INLINE static u32 decode_pair(u32 word, int q, u32 offset) {
    const u32 nibbles = (word >> (8 * (q / 2))) & (0x000f000fu << (4 * (q % 2)));
    return fma2<T>(nibbles, q % 2 ? FOR_HIGH_NIBBLE : FOR_LOW_NIBBLE, offset);
  }
};

}  // namespace fp4tune
