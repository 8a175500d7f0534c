// Integer dot products.
#pragma once

#include "types.cuh"

namespace fp4tune {

// c plus the dot product of four signed bytes.
INLINE int dp4a(u32 a, u32 b, int c) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// v >> 16. A shift would run on the ALU, which decoding keeps busy, and dp2a runs on the multiplier.
INLINE u32 high_half(u32 v) {
  u32 d;
  asm("dp2a.lo.u32.u32 %0, %1, 0x100, 0;" : "=r"(d) : "r"(v));
  return d;
}

}  // namespace fp4tune
