// Split-K within a cluster, whose blocks add their sums through distributed shared memory.
#pragma once

#include "pipeline.cuh"
#include "ptx/cluster.cuh"

namespace fp4tune {

// The other blocks of a cluster send up to MOST partial sums each to the first, which adds them in a fixed order.
// Every thread calls open() early, and cluster_wait() before add().
template <int BLOCKS, int MOST> struct ClusterSums {
  Mbarrier delivered;
  float sent[BLOCKS - 1][MOST];

  // Each block will add `count` values.
  INLINE void open(int count = MOST) {
    expect_delivery(delivered, 4 * (BLOCKS - 1) * count);
    cluster_arrive();
  }

  // `values` are this block's partial sums from index `first` on. In the first block they become the totals, and the
  // result is true. A thread may call this several times, but in the first block no call returns before the other
  // blocks have made all of theirs.
  template <int COUNT> INLINE bool add(int first, float* values) {
    const u32 rank = blockIdx.x % BLOCKS;
    if (rank > 0) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) st_async(&sent[rank - 1][first + i], values[i], delivered, 0);
      return false;
    }
    mbarrier_wait(delivered, 0);
#pragma unroll
    for (int i = 0; i < COUNT * (BLOCKS - 1); ++i) values[i % COUNT] += sent[i / COUNT][first + i % COUNT];
    return true;
  }
};

// The sums end at byte END of dynamic shared memory, behind what the block works in. With 0, they start that memory.
template <int BLOCKS, int END> struct ClusterSplit {
  static constexpr int PARTS = BLOCKS;
  static constexpr bool IN_CLUSTER = true, SECOND_LAUNCH = false;

  INLINE static u32 tile() { return blockIdx.x / PARTS; }
  INLINE static u32 part() { return blockIdx.x % PARTS; }
  CONSTANT static int shared_bytes(int sums) { return 8 + 8 * ceil_div((PARTS - 1) * sums, 2); }

  template <int MOST> INLINE static ClusterSums<PARTS, MOST>& sums() {
    static_assert(sizeof(ClusterSums<PARTS, MOST>) == shared_bytes(MOST));
    return *reinterpret_cast<ClusterSums<PARTS, MOST>*>(&dynamic_shared<u8>() + maximum(0, END - shared_bytes(MOST)));
  }
  INLINE static void wait() { cluster_wait(); }
};

}  // namespace fp4tune
