// Thread block clusters, which here always lie along x.

INLINE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

// Split-K reduction through distributed shared memory. The other blocks of a cluster send up to MOST partial sums each
// to the first, which adds them in a fixed order. Every thread calls open() early, and cluster_wait() before add().
template <int BLOCKS, int MOST> struct ClusterSums {
  Mbarrier delivered;
  float sent[BLOCKS - 1][MOST];

  // Each block will add `count` values.
  INLINE void open(int count = MOST) {
    if (threadIdx.x == 0) {
      mbarrier_init(delivered, 1);
      mbarrier_arrive_expect_tx(delivered, 4 * (BLOCKS - 1) * count);
      fence_mbarrier_init();
    }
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
