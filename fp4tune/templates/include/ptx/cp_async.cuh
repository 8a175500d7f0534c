// Asynchronous copies from global to shared memory.
#pragma once

#include "types.cuh"

namespace fp4tune {

#define FP4TUNE_COPY(HINTS)                                                                          \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %3, 0; @p cp.async" HINTS " [%0], [%1], %4, %2; }"    \
               ::"r"(to), "l"(from), "r"(wanted ? BYTES : 0), "r"(u32(skip)), "n"(BYTES) : "memory");

// Starts an asynchronous copy from global memory to a shared address, unless `skip`. If not `wanted`, it writes zeros
// and reads nothing. Copies that bypass L1 take twice as long when they go to padded rows with the WIDE hint, so the
// kernels' activations land on whole 128-byte lines, swizzled, and with no hint.
template <int BYTES, bool L1 = false, bool WIDE = false>
INLINE void cp_async(u32 to, const void* from, bool wanted = true, bool skip = false) {
  if constexpr (L1 || BYTES < 16) { FP4TUNE_COPY(".ca.shared.global") }
  else if constexpr (WIDE) { FP4TUNE_COPY(".cg.shared.global.L2::256B") }
  else { FP4TUNE_COPY(".cg.shared.global") }
}

// Starts an asynchronous copy of the first `bytes` of an aligned word. The other bytes become zero, and are not read.
INLINE void cp_async_partial_word(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last PENDING groups of this thread's copies.
template <int PENDING> INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace fp4tune
