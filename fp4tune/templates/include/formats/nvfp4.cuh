// NVFP4: a weight is its E2M1 code, times the E4M3 scale of its 16 columns, times the stored float.
// It is decoded to code * scale * 2^-7, which is exact in f16 and in bf16.
#pragma once

#include "formats/e4m3.cuh"

namespace fp4tune {

template <class T> struct Nvfp4Scales {
  using Decoded = T;
  static constexpr float UNIT = 128.f;
  static constexpr int LANE_SCALE_BYTES = 2;

  // The scales in the two low bytes: times 2^7 in f16, and times 2^119 in bf16.
  INLINE static u32 scale_pair(u32 bytes) {
    if constexpr (Same<T, f16>::value) return scales_x128(bytes);
    const u32 pair = e4m3x2_to_f16x2(bytes);
    const u32 exact = prmt(__float_as_uint(half_of<f16>(pair, 0)), __float_as_uint(half_of<f16>(pair, 1)), 0x7632);
    return mul2<bf16>(exact, 0x7b007b00u);
  }
};

}  // namespace fp4tune
