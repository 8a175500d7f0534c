// The SiLU.
#pragma once

#include "ptx/approximate.cuh"

namespace fp4tune {

INLINE float silu(float v) { return v * rcp_approx(1.f + ex2_approx(-1.44269504f * v)); }

}  // namespace fp4tune
