// MXFP4: a weight is its E2M1 code, times a power of two for its 32 columns. The stored float is the matrix's largest
// power, and a scale tile holds each exponent less that one, plus 254. A weight is decoded to 2 * code * power / float.
#pragma once

#include "ptx/load.cuh"

namespace fp4tune {

template <class T> struct Mxfp4Scales {
  using Decoded = T;
  static constexpr float UNIT = 0.5f;
  static constexpr int LANE_SCALE_BYTES = 1;

  // The scale in the low byte, in both halves. In a weight that is decoded to f16, only blocks of zeros lie below
  // that type's range.
  INLINE static u32 scale_pair(u32 bytes) {
    // Where a load is conditional, the compiler would move this arithmetic up to it, and the warp would stall there.
    const u32 exponent = opaque(bytes & 0xffu);
    if constexpr (Same<T, f16>::value) return (maximum(exponent, 224u) - 224) * 0x04000400u;
    else return exponent * 0x00800080u;
  }
};

}  // namespace fp4tune
