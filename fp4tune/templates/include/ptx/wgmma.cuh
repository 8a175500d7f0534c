// wgmma, the asynchronous tensor core instruction of a warpgroup, and what goes with it. They need sm_90a.
#pragma once

#include "ptx/shared.cuh"

namespace fp4tune {

struct e4m3 { u8 bits; };

// The reverse of ldmatrix, for 1, 2 or 4 matrices, which it transposes.
template <int COUNT> INLINE void stmatrix_transposed(void* row, const u32 (&m)[COUNT]) {
  const u32 to = shared_address(row);
  if constexpr (COUNT == 4)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(to), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
  else if constexpr (COUNT == 2)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1,%2};"
                 ::"r"(to), "r"(m[0]), "r"(m[1]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(to), "r"(m[0]) : "memory");
}

// Lowers this warpgroup's registers to COUNT for each thread, so that another warpgroup can take the rest.
template <int COUNT> INLINE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Raises this warpgroup's registers to COUNT for each thread, and waits until they are free.
template <int COUNT> INLINE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Keeps the compiler from moving work on these registers across this point, and so into a running wgmma.
template <class T, int COUNT> INLINE void fence_operand(T (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr (Same<T, float>::value) asm volatile("" : "+f"(registers[i])::"memory");
    else if constexpr (Same<T, u32>::value) asm volatile("" : "+r"(registers[i])::"memory");
    else fence_operand(registers[i]);
  }
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last PENDING committed groups of wgmma.
template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// wgmma names each of its accumulators, and an asm statement must be a literal. These macros spell out each width's.
#define FP4TUNE_BIND_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FP4TUNE_D16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FP4TUNE_D32 FP4TUNE_D16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FP4TUNE_D48 FP4TUNE_D32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FP4TUNE_D64 FP4TUNE_D48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FP4TUNE_D80 FP4TUNE_D64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FP4TUNE_D96 FP4TUNE_D80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FP4TUNE_D112 FP4TUNE_D96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define FP4TUNE_D128 FP4TUNE_D112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define FP4TUNE_D144 FP4TUNE_D128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define FP4TUNE_D160 FP4TUNE_D144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define FP4TUNE_D176 FP4TUNE_D160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define FP4TUNE_D192 FP4TUNE_D176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define FP4TUNE_D208 FP4TUNE_D192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define FP4TUNE_D224 FP4TUNE_D208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define FP4TUNE_D240 FP4TUNE_D224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define FP4TUNE_D256 FP4TUNE_D240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define FP4TUNE_BIND16 FP4TUNE_BIND_EIGHT(0)
#define FP4TUNE_BIND32 FP4TUNE_BIND16, FP4TUNE_BIND_EIGHT(8)
#define FP4TUNE_BIND48 FP4TUNE_BIND32, FP4TUNE_BIND_EIGHT(16)
#define FP4TUNE_BIND64 FP4TUNE_BIND48, FP4TUNE_BIND_EIGHT(24)
#define FP4TUNE_BIND80 FP4TUNE_BIND64, FP4TUNE_BIND_EIGHT(32)
#define FP4TUNE_BIND96 FP4TUNE_BIND80, FP4TUNE_BIND_EIGHT(40)
#define FP4TUNE_BIND112 FP4TUNE_BIND96, FP4TUNE_BIND_EIGHT(48)
#define FP4TUNE_BIND128 FP4TUNE_BIND112, FP4TUNE_BIND_EIGHT(56)
#define FP4TUNE_BIND144 FP4TUNE_BIND128, FP4TUNE_BIND_EIGHT(64)
#define FP4TUNE_BIND160 FP4TUNE_BIND144, FP4TUNE_BIND_EIGHT(72)
#define FP4TUNE_BIND176 FP4TUNE_BIND160, FP4TUNE_BIND_EIGHT(80)
#define FP4TUNE_BIND192 FP4TUNE_BIND176, FP4TUNE_BIND_EIGHT(88)
#define FP4TUNE_BIND208 FP4TUNE_BIND192, FP4TUNE_BIND_EIGHT(96)
#define FP4TUNE_BIND224 FP4TUNE_BIND208, FP4TUNE_BIND_EIGHT(104)
#define FP4TUNE_BIND240 FP4TUNE_BIND224, FP4TUNE_BIND_EIGHT(112)
#define FP4TUNE_BIND256 FP4TUNE_BIND240, FP4TUNE_BIND_EIGHT(120)
#define FP4TUNE_WGMMA_OF(TYPE, K_AND_TYPES, TRANSPOSE, N, A_B, ADD)                                     \
  if constexpr (2 * SUMS == N && Same<T, TYPE>::value)                                                  \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N  \
                 K_AND_TYPES " {" FP4TUNE_D##N "}, " A_B ", add, 1, 1" TRANSPOSE "; }"                  \
                 : FP4TUNE_BIND##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)));
#define FP4TUNE_WGMMA(N, A_B, ADD)                                \
  FP4TUNE_WGMMA_OF(f16, "k16.f32.f16.f16", ", 0", N, A_B, ADD)    \
  FP4TUNE_WGMMA_OF(bf16, "k16.f32.bf16.bf16", ", 0", N, A_B, ADD) \
  FP4TUNE_WGMMA_OF(e4m3, "k32.f32.e4m3.e4m3", "", N, A_B, ADD)

// Starts d = a b, or d += a b, in a warpgroup. Each of its four warps has 16 rows of a and d, in registers as for mma.
// b is [2 * SUMS] rows of 32 bytes in shared memory, given by a matrix descriptor.
template <class T, int SUMS> INLINE void wgmma(float (&d)[SUMS], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(SUMS % 8 == 0 && SUMS <= 128 && (Same<T, f16>::value || Same<T, bf16>::value || Same<T, e4m3>::value));
  FP4TUNE_WGMMA(16, "{%8,%9,%10,%11}, %12", "%13")
  FP4TUNE_WGMMA(32, "{%16,%17,%18,%19}, %20", "%21")
  FP4TUNE_WGMMA(48, "{%24,%25,%26,%27}, %28", "%29")
  FP4TUNE_WGMMA(64, "{%32,%33,%34,%35}, %36", "%37")
  FP4TUNE_WGMMA(80, "{%40,%41,%42,%43}, %44", "%45")
  FP4TUNE_WGMMA(96, "{%48,%49,%50,%51}, %52", "%53")
  FP4TUNE_WGMMA(112, "{%56,%57,%58,%59}, %60", "%61")
  FP4TUNE_WGMMA(128, "{%64,%65,%66,%67}, %68", "%69")
  FP4TUNE_WGMMA(144, "{%72,%73,%74,%75}, %76", "%77")
  FP4TUNE_WGMMA(160, "{%80,%81,%82,%83}, %84", "%85")
  FP4TUNE_WGMMA(176, "{%88,%89,%90,%91}, %92", "%93")
  FP4TUNE_WGMMA(192, "{%96,%97,%98,%99}, %100", "%101")
  FP4TUNE_WGMMA(208, "{%104,%105,%106,%107}, %108", "%109")
  FP4TUNE_WGMMA(224, "{%112,%113,%114,%115}, %116", "%117")
  FP4TUNE_WGMMA(240, "{%120,%121,%122,%123}, %124", "%125")
  FP4TUNE_WGMMA(256, "{%128,%129,%130,%131}, %132", "%133")
}

}  // namespace fp4tune
