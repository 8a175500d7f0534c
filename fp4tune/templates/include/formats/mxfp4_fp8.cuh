// MXFP4 in E4M3. The matrix's largest power becomes 64, and a weight is exact down to 14 powers below that.
#pragma once

#include "formats/mxfp4.cuh"

namespace fp4tune {

struct Mxfp4Fp8Scales : Mxfp4Scales<bf16> {
  static constexpr float FP8_UNIT = 1 / 64.f;

  INLINE static float in_fp8(float magnitude, u32 byte) {
    return magnitude * __uint_as_float((maximum(byte, 121u) - 121) << 23);
  }
};

}  // namespace fp4tune
