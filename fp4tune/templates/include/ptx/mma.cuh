// mma.sync, the tensor core instruction of one warp.
#pragma once

#include "types.cuh"

namespace fp4tune {

// The m16n8k16 tensor core instruction: d [16][8] += a [16][16] times b [16][8], on one warp's fragments.
// With g = lane / 4 and t = lane % 4, a lane holds:
//   of a: row g in a0 and a2, and row g + 8 in a1 and a3; k = 2t, 2t + 1 in a0 and a1, and 8 further in a2 and a3;
//   of b: column g; k = 2t, 2t + 1 in b0, and 8 further in b1;
//   of d: columns 2t and 2t + 1; row g in d[0] and d[1], and row g + 8 in d[2] and d[3].
template <class T> INLINE void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if constexpr (Same<T, f16>::value)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  else
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

}  // namespace fp4tune
