// Thread block clusters, which here always lie along x, and their distributed shared memory. They need sm_90.
#pragma once

#include "ptx/mbarrier.cuh"

namespace fp4tune {

// Arrives at the barrier of all the cluster's running threads. It is relaxed: it does not wait for earlier stores.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

INLINE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

// The address of the same place in the shared memory of block `rank` of the cluster (distributed shared memory).
INLINE u32 mapa(const void* p, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(p)), "r"(rank));
  return address;
}

INLINE void mbarrier_arrive_remote(Mbarrier& barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(&barrier, rank)) : "memory");
}

// Stores four floats in the shared memory of block `rank`, where they count as 16 bytes at that block's barrier.
INLINE void st_async_v4(void* to, const float* four, Mbarrier& barrier, u32 rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
               ::"r"(mapa(to, rank)), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]),
               "r"(mapa(&barrier, rank)) : "memory");
}

// Stores one float in the shared memory of block `rank`, where it counts as 4 bytes at that block's barrier.
INLINE void st_async(float* to, float value, Mbarrier& barrier, u32 rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               ::"r"(mapa(to, rank)), "f"(value), "r"(mapa(&barrier, rank)) : "memory");
}

}  // namespace fp4tune
