// Decoding E2M1 codes, for the formats that have them.
//
// Slot q of word i of lane t holds k = 32t + 8q + 2i and the next. A lane thus has 32 consecutive k, and the words of
// four lanes, transposed, are in the order that the tensor cores take.
#pragma once

#include "formats/packed.cuh"
#include "numbers.cuh"

namespace fp4tune {

// Scales describes a format's block scales. It has:
//   Decoded            the 16-bit type that weights are decoded to
//   LANE_SCALE_BYTES   the bytes of scales for 32 k
//   scale_pair(bytes)  those scales as a pair of Decoded, for the first 16 k and the next
//   UNIT               what a decoded weight of 1 is worth, before the stored float
template <class Scales> struct E2m1 {
  using Decoded = typename Scales::Decoded;
  static constexpr bool CODES_IN_MMA_ORDER = false;
  static constexpr bool ONE_SCALE_TILE = false;

  struct ScaleTile {
    u8 scales[8][4 * Scales::LANE_SCALE_BYTES];
  };

  struct GlobalScale {
    float stored;

    INLINE void load_from(const u8* address) { stored = __uint_as_float(load<4>(address).word[0]); }
    INLINE float on_accumulators() const { return Scales::UNIT * stored; }
  };

  // The pair of codes in slot q, times a pair of scales. The slot has its magnitudes in bits 9 - 3q to 11 - 3q of each
  // half, and its signs in bit 15, 14, 12 or 13. Moved to the bottom of the exponent and to the sign bit, they read as
  // value * 2^-14 in f16, and value * 2^-126 in bf16. Where it can, one integer multiplication makes both moves.
  INLINE static u32 decode_pair(u32 word, int q, u32 scales) {
    const int to = Same<Decoded, f16>::value ? 9 : 6;
    const int shift = to - (9 - 3 * q);
    const int sign_shift = q < 2 ? q : 5 - q;
    const u32 magnitude = 0x00070007u << to;
    const u32 sign = 0x80008000u;
    u32 bits;
    if (shift == sign_shift) {
      bits = (word << shift) & (magnitude | sign);
    } else if (shift >= sign_shift + 3) {
      const u32 slot = word & ((magnitude >> shift) | (sign >> sign_shift));
      bits = (slot * ((1 << shift) + (1 << sign_shift))) & (magnitude | sign);
    } else {
      bits = and_xor(word << sign_shift, sign, (shift < 0 ? word >> -shift : word << shift) & magnitude);
    }
    return mul2<Decoded>(bits, scales);
  }
};

}  // namespace fp4tune
