// Loads from global memory.
#pragma once

#include "types.cuh"

namespace fp4tune {

#define FP4TUNE_LOAD(LD, ...)                                                                                    \
  if constexpr (BYTES == 16)                                                                                     \
    asm volatile(LD ".v4.u32 {%0,%1,%2,%3}, [%4];"                                                               \
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3]) : "l"(p) __VA_ARGS__);     \
  else if constexpr (BYTES == 8)                                                                                 \
    asm volatile(LD ".v2.u32 {%0,%1}, [%2];" : "=r"(v.word[0]), "=r"(v.word[1]) : "l"(p) __VA_ARGS__);           \
  else if constexpr (BYTES == 4) asm volatile(LD ".u32 %0, [%1];" : "=r"(v.word[0]) : "l"(p) __VA_ARGS__);       \
  else if constexpr (BYTES == 2) asm volatile(LD ".u16 %0, [%1];" : "=r"(v.word[0]) : "l"(p) __VA_ARGS__);       \
  else asm volatile(LD ".u8 %0, [%1];" : "=r"(v.word[0]) : "l"(p) __VA_ARGS__);

// A load of memory that does not change while the kernel runs. L1 says whether the line stays in that cache. With WIDE,
// or without L1, a miss makes L2 fetch 256 bytes. ptxas moves such a load across pdl_wait(), in both directions.
template <int BYTES, bool L1 = true, bool WIDE = false> INLINE Bytes<BYTES> load(const void* p) {
  Bytes<BYTES> v;
  if constexpr (!L1) { FP4TUNE_LOAD("ld.global.nc.L1::no_allocate.L2::256B", ) }
  else if constexpr (WIDE) { FP4TUNE_LOAD("ld.global.nc.L2::256B", ) }
  else { FP4TUNE_LOAD("ld.global.nc", ) }
  return v;
}

// A load with the same hints that stays on its own side of pdl_wait(). Lines that skip L1 are also the first to leave
// L2, whichever of the two loads fetched them.
template <int BYTES, bool L1 = true, bool WIDE = !L1> INLINE Bytes<BYTES> load_ordered(const void* p) {
  Bytes<BYTES> v;
  if constexpr (!L1 && WIDE) { FP4TUNE_LOAD("ld.global.L1::no_allocate.L2::256B", ) }
  else if constexpr (!L1) { FP4TUNE_LOAD("ld.global.L1::no_allocate", ) }
  else if constexpr (WIDE) { FP4TUNE_LOAD("ld.global.L2::256B", ) }
  else { FP4TUNE_LOAD("ld.global", ) }
  return v;
}

// A load that keeps its place among all other memory accesses, as for data that the previous kernel wrote.
template <int BYTES> INLINE Bytes<BYTES> load_coherent(const void* p) {
  Bytes<BYTES> v;
  FP4TUNE_LOAD("ld.global", : "memory")
  return v;
}

// Loads a word from L2 that another kernel may be writing, and makes L2 fetch the 256 bytes around it.
INLINE u32 load_relaxed(const u32* p) {
  u32 v;
  asm volatile("ld.relaxed.gpu.global.L1::no_allocate.L2::256B.u32 %0, [%1];" : "=r"(v) : "l"(p));
  return v;
}

INLINE void prefetch_to_l2(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// Hides where a value came from. The compiler then adds constants to an address, and does not work each one out afresh.
template <class T> INLINE T opaque(T address) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(address));
  else asm("" : "+r"(address));
  return address;
}

}  // namespace fp4tune
