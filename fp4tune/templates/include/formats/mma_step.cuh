// One mma.sync of decoded weights and activations.
#pragma once

#include "numbers.cuh"
#include "ptx/mma.cuh"

namespace fp4tune {

// `a` is four registers of Decoded, and `b` two of T. The types differ where scales need bf16's range and x is f16.
// Any f16 is exactly the sum of two bf16, so x then goes in two parts.
template <class Decoded, class T> INLINE void mma_step(float (&acc)[4], const u32* a, const u32* b) {
  if constexpr (Same<Decoded, T>::value) {
    mma<T>(acc, a[0], a[1], a[2], a[3], b[0], b[1]);
  } else {
    u32 high[2], low[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float even = half_of<T>(b[i], 0), odd = half_of<T>(b[i], 1);
      high[i] = round2<Decoded>(even, odd);
      low[i] = round2<Decoded>(even - half_of<Decoded>(high[i], 0), odd - half_of<Decoded>(high[i], 1));
    }
    mma<Decoded>(acc, a[0], a[1], a[2], a[3], low[0], low[1]);
    mma<Decoded>(acc, a[0], a[1], a[2], a[3], high[0], high[1]);
  }
}

}  // namespace fp4tune
