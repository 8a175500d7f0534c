// Bulk copies by the Tensor Memory Accelerator (TMA). They need sm_90.
#pragma once

#include "ptx/mbarrier.cuh"

namespace fp4tune {

// A copy from global to shared memory, whose bytes count at the barrier. Addresses and size are multiples of 16 bytes.
INLINE void tma_load_1d(void* to, const void* from, u32 bytes, Mbarrier& barrier) {
#if __CUDA_ARCH__ >= 1200
  // Here ptxas turns a copy to .shared::cluster into a call to the driver, which reserves a stack for every thread of
  // the GPU. Older cards keep that form, because toolkits before CUDA 12.8 know no other.
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#else
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#endif
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// A copy to the same place in each block of the cluster. Its bytes count at each block's barrier.
template <int BLOCKS> INLINE void tma_load_1d_multicast(void* to, const void* from, u32 bytes, Mbarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)),
               "h"(u16((1 << BLOCKS) - 1)) : "memory");
}

}  // namespace fp4tune
