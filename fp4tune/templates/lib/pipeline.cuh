// Buffers that a producer fills and consumers empty, in a circle.

// A thread's place in a ring.
template <int SLOTS> struct PipelineState {
  u32 slot = 0, parity = 0;

  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};

template <int SLOTS> struct Pipeline {
  Mbarrier full[SLOTS], empty[SLOTS];

  // For one thread: lanes that each took a slot would only wait for one another.
  INLINE void init(int producers, int consumers) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) mbarrier_init(full[slot], producers), mbarrier_init(empty[slot], consumers);
  }
  INLINE void wait_until_full(PipelineState<SLOTS> at) { mbarrier_wait(full[at.slot], at.parity); }
  INLINE void wait_until_empty(PipelineState<SLOTS> at) { mbarrier_wait(empty[at.slot], at.parity ^ 1); }  // at once, in lap 0
};
