// A multistage pipeline: stages in shared memory that producers fill and consumers empty, in a circle.
#pragma once

#include "ptx/mbarrier.cuh"

namespace fp4tune {

// The stage of a pipeline that a thread has reached, and the parity of the barriers' phase in this round.
template <int SLOTS> struct PipelineState {
  u32 slot = 0, parity = 0;

  INLINE void advance() {
    if (++slot == SLOTS) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// The barriers of a multistage pipeline. Producers arrive at a stage's `full`, and consumers at its `empty`.
template <int SLOTS> struct Pipeline {
  Mbarrier full[SLOTS], empty[SLOTS];

  // One thread calls this. The lanes of a warp would run their mbarrier.init one after another anyway.
  INLINE void init(int producers, int consumers) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      mbarrier_init(full[slot], producers);
      mbarrier_init(empty[slot], consumers);
    }
  }

  INLINE void wait_until_full(PipelineState<SLOTS> at) { mbarrier_wait(full[at.slot], at.parity); }

  // In the first round this returns at once: a new barrier counts the phase before its first as ended.
  INLINE void wait_until_empty(PipelineState<SLOTS> at) { mbarrier_wait(empty[at.slot], at.parity ^ 1); }
};

// Sets up the barrier of a buffer that the cluster fills only once, with `bytes`. Every thread calls this.
INLINE void expect_delivery(Mbarrier& delivered, u32 bytes, u32 acting_thread = 0) {
  if (threadIdx.x == acting_thread) mbarrier_init(delivered, 1);
  __syncwarp();  // ptxas may give the init to the whole warp, and racecheck then reports the arrival as a race
  if (threadIdx.x == acting_thread) {
    mbarrier_arrive_expect_tx(delivered, bytes);
    fence_mbarrier_init();
  }
}

}  // namespace fp4tune
