// NVFP4 in E4M3: code * scale / 6, which is exact for the codes 1.5, 3 and 6.
#pragma once

#include "formats/nvfp4.cuh"

namespace fp4tune {

struct Nvfp4Fp8Scales : Nvfp4Scales<f16> {
  static constexpr float FP8_UNIT = 6.f;

  INLINE static float in_fp8(float magnitude, u32 byte) { return magnitude * half_of<f16>(cvt_e4m3x2(byte), 0) / 6.f; }
};

}  // namespace fp4tune
