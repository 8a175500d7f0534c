// E4M3, the type of NVFP4's block scales.
#pragma once

#include "numbers.cuh"
#include "ptx/e4m3.cuh"

namespace fp4tune {

// The two low bytes, E4M3, as a pair of f16.
INLINE u32 e4m3x2_to_f16x2(u32 bytes) {
#if __CUDA_ARCH__ >= 890
  return cvt_e4m3x2(u16(bytes));
#else
  // Moved under an f16's exponent and mantissa, the bits read as value / 256. E4M3's NaN has all seven set, and only
  // then does adding 1 carry into the top exponent bit, which makes an f16 NaN of it.
  const u32 spread = prmt(bytes, 0, 0x1404);  // each byte at the top of its half
  const u32 magnitude = (spread & 0x7f007f00u) >> 1;
  const u32 nan = (magnitude + 0x00800080u) & 0x40004000u;
  return fma2<f16>((spread & 0x80008000u) | magnitude | nan, 0x5c005c00u, 0x80008000u);  // times 256, plus -0
#endif
}

// Two E4M3 scales, times 2^7, as a pair of f16. The largest scale is 448, so 2^8 would overflow f16.
INLINE u32 scales_x128(u32 bytes) { return mul2<f16>(e4m3x2_to_f16x2(bytes), 0x58005800u); }

}  // namespace fp4tune
