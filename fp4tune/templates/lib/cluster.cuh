// Blocks that work together. A cluster lies along x.

INLINE void cluster_sync() { cluster_arrive(), cluster_wait(); }

// Adds sums over the blocks of a cluster, in a fixed order, and in the first block. Every thread calls open() early,
// and cluster_wait() before any calls add().
template <int BLOCKS, int MOST> struct ClusterSums {
  Mbarrier delivered;
  float sent[BLOCKS - 1][MOST];

  // Each block will add `count` values.
  INLINE void open(int count = MOST) {
    if (threadIdx.x == 0) mbarrier_init(delivered, 1), mbarrier_arrive_expect_tx(delivered, 4 * (BLOCKS - 1) * count), fence_mbarrier_init();
    cluster_arrive();
  }

  // Turns values `first` and on into totals, and says so, in the first block. Each thread may call this several times,
  // but in the first block none returns before the other blocks have made all their calls.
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
