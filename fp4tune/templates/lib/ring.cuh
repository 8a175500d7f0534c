// Buffers that a producer fills and consumers empty, in a circle.

// A thread's place in a ring.
template <int SLOTS> struct Cursor {
  u32 slot = 0, parity = 0;

  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};

template <int SLOTS> struct Ring {
  Barrier full[SLOTS], empty[SLOTS];

  INLINE void init(int slot, int producers, int consumers) {
    if (slot < SLOTS) init_barrier(full[slot], producers), init_barrier(empty[slot], consumers);
  }
  INLINE void wait_until_full(Cursor<SLOTS> at) { wait_for_phase(full[at.slot], at.parity); }
  INLINE void wait_until_empty(Cursor<SLOTS> at) { wait_for_phase(empty[at.slot], at.parity ^ 1); }  // at once, in lap 0
};

INLINE void sync_cluster() { arrive_in_cluster(), wait_for_cluster(); }
