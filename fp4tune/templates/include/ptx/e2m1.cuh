// The hardware's E2M1 conversion.
#pragma once

#include "types.cuh"

namespace fp4tune {

// The two E2M1 codes of the lowest byte as a pair of f16. Needs a Blackwell target, such as sm_100a.
INLINE u32 cvt_e2m1x2(u32 codes) {
  u32 d;
  asm("{ .reg .b8 b; mov.b32 {b, _, _, _}, %1; cvt.rn.f16x2.e2m1x2 %0, b; }" : "=r"(d) : "r"(codes));
  return d;
}

}  // namespace fp4tune
