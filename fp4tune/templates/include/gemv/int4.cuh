// What int4-gemv's kernels share. The weights are the 16-row operand of a bf16 mma. Any float32 is the exact sum of
// three bf16 numbers, so x is three columns of the other operand, and the tensor cores work at float32's accuracy. A
// k-tile is two groups of 128.
#pragma once

#include "numbers.cuh"

namespace fp4tune {

// Eight codes as bf16, divided by 64; pairs[j] holds elements j and j + 4. The low byte of a bf16 counts in steps of
// 2^-133, on through the subnormals into the first binade. So either nibble needs only one lop3, which masks it and
// flips its sign bit to give code + 8, and one fma, which scales that and takes 8 / 64 away.
INLINE void decode_int4(u32 codes, u32 (&pairs)[4]) {
  constexpr u32 TWO_TO_127 = 0x7f007f00u;
  constexpr u32 TWO_TO_123 = 0x7d007d00u;
  constexpr u32 MINUS_EIGHTH = 0xbe00be00u;
#pragma unroll
  for (int j = 0; j < 4; j += 2) {
    pairs[j] = fma2<bf16>(and_xor(codes, 0x000f000fu, 0x00080008u), TWO_TO_127, MINUS_EIGHTH);
    pairs[j + 1] = fma2<bf16>(and_xor(codes, 0x00f000f0u, 0x00800080u), TWO_TO_123, MINUS_EIGHTH);
    codes >>= 8;
  }
}

// A quad (four neighbouring lanes) loads a group's 16 words, LOAD_WORDS for each lane at a time. This is the place in
// the group of the i-th of a lane's four words.
template <int LOAD_WORDS> INLINE int word_in_group(int quad_lane, int i) {
  return (i / LOAD_WORDS * 4 + quad_lane) * LOAD_WORDS + i % LOAD_WORDS;
}

// The eight elements of x that multiply one word of codes.
template <class X> struct XFragment {
  Bytes<16> vector[sizeof(X) / 2];

  INLINE float operator[](int i) const {
    if constexpr (Same<X, float>::value) return __uint_as_float(vector[i / 4].word[i % 4]);
    else return half_of<X>(vector[0].word[i / 2], i % 2);
  }
};

// A warp's copy of one k-tile of x in shared memory, as three bf16 terms. The padding avoids bank conflicts, for both
// the stores and the loads.
template <class X, int LOAD_WORDS> struct StagedX {
  Bytes<16> vectors[3][44];

  // One term of the elements that multiply a lane's i-th word, in one of the k-tile's two groups.
  INLINE Bytes<16>& at(int term, int group, int quad_lane, int i) {
    return vectors[term][10 * i + 4 * group + quad_lane];
  }

  // Lane n has the elements for word n of the k-tile.
  INLINE void write(const XFragment<X>& x, int lane) {
    const int word = lane % 16;
    const int quad_lane = word / LOAD_WORDS % 4;  // this and i invert word_in_group
    const int i = word / (4 * LOAD_WORDS) * LOAD_WORDS + word % LOAD_WORDS;
    Bytes<16> terms[3];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float low = x[j];
      float high = x[j + 4];
#pragma unroll
      for (int term = 0; term < 3; ++term) {
        // A float's upper half is a bf16. What that leaves over goes into the next term.
        terms[term].word[j] = prmt(__float_as_uint(low), __float_as_uint(high), 0x7632);
        low -= half_of<bf16>(__float_as_uint(low), 1);
        high -= half_of<bf16>(__float_as_uint(high), 1);
      }
    }
    __syncwarp();
#pragma unroll
    for (int term = 0; term < 3; ++term) at(term, lane / 16, quad_lane, i) = terms[term];
    __syncwarp();
  }
};

}  // namespace fp4tune
