// Blocks that work together. A cluster lies along x.

INLINE void sync_cluster() { arrive_in_cluster(), wait_for_cluster(); }

// Adds sums over the blocks of a cluster, in a fixed order, and in the first block. Every thread calls open() early,
// and wait_for_cluster() before any calls add().
template <int BLOCKS, int MOST> struct ClusterSums {
  Barrier delivered;
  float sent[BLOCKS - 1][MOST];

  // Each block will add `count` values.
  INLINE void open(int count = MOST) {
    if (threadIdx.x == 0) init_barrier(delivered, 1), arrive_expecting(delivered, 4 * (BLOCKS - 1) * count), publish_barriers();
    arrive_in_cluster();
  }

  // Turns values `first` and on into totals, and says so, in the first block. Each thread may call this several times,
  // but in the first block none returns before the other blocks have made all their calls.
  template <int COUNT> INLINE bool add(int first, float* values) {
    const u32 rank = blockIdx.x % BLOCKS;
    if (rank > 0) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) send_one_to_block(&sent[rank - 1][first + i], values[i], delivered, 0);
      return false;
    }
    wait_for_phase(delivered, 0);
#pragma unroll
    for (int i = 0; i < COUNT * (BLOCKS - 1); ++i) values[i % COUNT] += sent[i / COUNT][first + i % COUNT];
    return true;
  }
};
