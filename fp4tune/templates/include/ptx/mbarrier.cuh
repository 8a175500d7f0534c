// Barriers in shared memory, which count threads and copied bytes. They need sm_90.
#pragma once

#include "ptx/shared.cuh"

namespace fp4tune {

// A barrier in shared memory. A phase ends when `count` arrivals are in and all the expected bytes have been copied.
struct Mbarrier { u64 state; };

INLINE void mbarrier_init(Mbarrier& barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(count) : "memory");
}

// Makes this thread's mbarrier_init visible to the whole cluster.
INLINE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

INLINE void mbarrier_arrive_expect_tx(Mbarrier& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

INLINE void mbarrier_expect_tx(Mbarrier& barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;"
               ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// Arrives once the asynchronous copies that this thread has started are done.
INLINE void cp_async_mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Waits until the phase with this parity has ended.
INLINE void mbarrier_wait(Mbarrier& barrier, u32 parity) {
  asm volatile("{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra WAIT; }"
               ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
}

// Lets the asynchronous proxy (wgmma and TMA) see what this thread has stored to shared memory.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace fp4tune
