// Instructions that give four bytes at once.
#pragma once

#include "types.cuh"

namespace fp4tune {

// Four floats, rounded to E4M3, with the first in the low byte. Beyond 448 they saturate. Needs sm_89 or later.
INLINE u32 round4_to_e4m3(float a, float b, float c, float d) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high}; }" : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// The same for two pairs of f16.
INLINE u32 round_pairs_to_e4m3(u32 first, u32 second) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
      " mov.b32 %0, {low, high}; }" : "=r"(four) : "r"(first), "r"(second));
  return four;
}

// |a - b| in each unsigned byte.
INLINE u32 absolute_differences(u32 a, u32 b) {
  u32 d;
  asm("vabsdiff4.u32.u32.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(0));
  return d;
}

// The bits of a where the mask is set, and those of b elsewhere, in one instruction.
INLINE u32 select_bits(u32 a, u32 b, u32 mask) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(d) : "r"(a), "r"(b), "r"(mask));
  return d;
}

}  // namespace fp4tune
