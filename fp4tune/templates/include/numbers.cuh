// Conversions between float, f16 and bf16.
#pragma once

#include "ptx/arithmetic.cuh"

namespace fp4tune {

// Half i of a pair of f16 or bf16.
template <class T> INLINE float half_of(u32 pair, int i) {
  if constexpr (Same<T, f16>::value) return f16_to_float(u16(pair >> (16 * i)));
  else return __uint_as_float(i ? pair & 0xffff0000u : pair << 16);
}

template <class T> INLINE float to_float(T v) {
  if constexpr (Same<T, float>::value) return v;
  else return half_of<T>(v.bits, 0);
}

template <class T> INLINE T round_to(float v) {
  if constexpr (Same<T, float>::value) return v;
  else return {u16(round2<T>(v, 0.f))};
}

// a * b on pairs of f16 or bf16. Before sm_90, bf16 has only an fma, and adding -0 changes no product.
template <class T> INLINE u32 mul2(u32 a, u32 b) { return fma2<T>(a, b, 0x80008000u); }

}  // namespace fp4tune
