// The hardware's E4M3 conversion.
#pragma once

#include "types.cuh"

namespace fp4tune {

// Two E4M3 numbers as a pair of f16. Needs sm_89 or later.
INLINE u32 cvt_e4m3x2(u16 two_bytes) {
  u32 d;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(d) : "h"(two_bytes));
  return d;
}

}  // namespace fp4tune
