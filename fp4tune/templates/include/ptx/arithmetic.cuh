// Bit operations, and arithmetic on pairs of 16-bit floats.
#pragma once

#include "types.cuh"

namespace fp4tune {

// Byte permute. Each of the selector's four low nibbles picks one of the eight bytes of b:a. If the nibble's top bit
// is set, the result is 0xff or 0 instead, by that byte's sign.
INLINE u32 prmt(u32 a, u32 b, u32 selector) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(selector));
  return d;
}

// (v & mask) ^ flip. Left to itself, the compiler takes two instructions when both are constants.
INLINE u32 and_xor(u32 v, u32 mask, u32 flip) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(d) : "r"(v), "r"(mask), "r"(flip));
  return d;
}

// A pair whose halves are both half i of `pair`. This is free: f16x2 and bf16x2 instructions can select a half.
INLINE u32 both_halves(u32 pair, int i) {
  u32 d;
  if (i) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(d) : "r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(d) : "r"(pair));
  return d;
}

// a * b + c on pairs of f16 or bf16, subnormals included.
template <class T> INLINE u32 fma2(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (Same<T, f16>::value) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

INLINE float f16_to_float(u16 bits) {
  float d;
  asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"(bits));
  return d;
}

// Two floats, rounded to a pair of f16 or bf16.
template <class T> INLINE u32 round2(float low, float high) {
  u32 d;
  if constexpr (Same<T, f16>::value) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

}  // namespace fp4tune
