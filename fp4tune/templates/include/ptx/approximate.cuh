// The special function unit's approximations.
#pragma once

#include "types.cuh"

namespace fp4tune {

// 2^v, with subnormals flushed to zero.
INLINE float ex2_approx(float v) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

// 1 / v, with subnormals flushed to zero.
INLINE float rcp_approx(float v) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

}  // namespace fp4tune
