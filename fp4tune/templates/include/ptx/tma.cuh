// Bulk copies by the Tensor Memory Accelerator (TMA). They need sm_90.
#pragma once

#include "ptx/mbarrier.cuh"

namespace fp4tune {

#if __CUDA_ARCH__ >= 1200
// Here ptxas turns a copy to .shared::cluster into a call to the driver, which reserves a stack for every thread of
// the GPU. Older cards keep that form, because toolkits before CUDA 12.8 know no other.
#define FP4TUNE_BULK_COPY "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
#else
#define FP4TUNE_BULK_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#endif

// A copy from global to shared memory, whose bytes count at the barrier. Addresses and size are multiples of 16 bytes.
INLINE void tma_load_1d(void* to, const void* from, u32 bytes, Mbarrier& barrier) {
  asm volatile(FP4TUNE_BULK_COPY " [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// The same for weights that a launch reads only once. Their lines are the first to leave L2, so they do not push out
// the activations, the small weights and the code of the other kernels.
INLINE void tma_load_once(void* to, const void* from, u32 bytes, Mbarrier& barrier) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(FP4TUNE_BULK_COPY ".L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy) : "memory");
}

// A copy to the same place in each block of the cluster. Its bytes count at each block's barrier.
template <int BLOCKS> INLINE void tma_load_1d_multicast(void* to, const void* from, u32 bytes, Mbarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)),
               "h"(u16((1 << BLOCKS) - 1)) : "memory");
}

}  // namespace fp4tune
