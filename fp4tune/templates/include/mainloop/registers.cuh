// The few-token loop whose weights go straight from global memory to registers, in the order that mma.sync takes them.
// Each warp copies the activations of its own k-tiles to shared memory with cp.async. Dense layers and experts both run
// it, and differ in how they start.
#pragma once

#include "mainloop/few_tokens.cuh"
#include "ptx/cp_async.cuh"

namespace fp4tune {

// When an iteration's loads start: once the last user of their buffer is done, or ahead of the wait for the iteration
// before. ptxas spreads such early loads through the arithmetic, unless they are kept `together`.
enum class Refill { late, early, together };

// An iteration is Scheduler::UNROLL k-tiles of the warp's strips. A lane loads its codes VECTOR bytes at a time.
template <class T, class Decoder, class Scheduler, int BUFFERS, Refill REFILL, int VECTOR = 16> struct RegisterLoop {
  using Layout = typename Scheduler::Layout;
  static constexpr int UNROLL = Scheduler::UNROLL, ITERS = Scheduler::K_ITERS, STRIPS = 2 * Scheduler::TILES;
  using XBuffers = typename Scheduler::XTile[BUFFERS][UNROLL];

  const Scheduler& work;
  typename Scheduler::Strips strips;
  typename Decoder::LaneWeights weights[BUFFERS][UNROLL][STRIPS];

  INLINE explicit RegisterLoop(const Scheduler& work)
      : work(work),
        strips(work.weights(blockIdx.x), work.first_tile(blockIdx.x), work.k_tile(0),
               16 * code_vector(work.at.lane / 4, work.at.lane % 4), Decoder::LaneWeights::scales_at(work.at.lane)) {}

  // Iterations are loaded in their order. Codes and Scales are ways of reading memory.
  template <class Codes, class Scales> INLINE void load_weights(Codes, Scales, int k_iter, int buffer) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (!work.inside_k(k_iter, u)) continue;
      const bool is_short = Layout::TAIL_QUARTERS > 0 && work.k_tile(k_iter, u) == Layout::K_TILES - 1;
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        auto& loaded = weights[buffer][u][strip];
        loaded.codes = load_codes<Codes>(strips.codes(strip, u * Scheduler::UNROLL_STRIDE), is_short);
        loaded.read_scales(Scales{}, strips.scales(strip, u * Scheduler::UNROLL_STRIDE), work.at.lane);
      }
    }
    strips.advance(Scheduler::K_STRIDE);
  }

  template <class Memory> INLINE Bytes<16> load_codes(const u8* from, bool is_short) const {
    if constexpr (Layout::TAIL_QUARTERS > 0)
      if (is_short) return Layout::template read_short_k_tile<Memory>(from, work.at.lane);
    Bytes<16> codes;
#pragma unroll
    for (int byte = 0; byte < 16; byte += VECTOR) {
      Bytes<VECTOR> part;
      Memory::read(part, from + byte);
#pragma unroll
      for (int w = 0; w < VECTOR / 4; ++w) codes.word[byte / 4 + w] = part.word[w];
    }
    return codes;
  }

  // fetch(k_iter, buffer) loads an iteration's weights, and commits one group of copies of its activations. The caller
  // has done that for every buffer if refills are late, and otherwise for the first.
  template <class Fetch> INLINE void run(const XBuffers& x, typename Scheduler::Accumulators& acc, Fetch fetch) {
    constexpr bool LATE = REFILL == Refill::late;
    constexpr int AHEAD = LATE ? BUFFERS : 1;
    const int lane = work.at.lane;
    for_each_step<ITERS, BUFFERS>([&](int k_iter, int buffer) {
      // blockIdx.z is zero, but ptxas cannot know that, and so keeps a real branch around the loads.
      const bool more = REFILL == Refill::together ? k_iter + 1 + blockIdx.z < ITERS : k_iter + AHEAD < ITERS;
      if (!LATE && more) fetch(k_iter + AHEAD, BUFFERS - 1 - buffer);
      if (LATE || more) cp_async_wait<BUFFERS - 1>();
      else cp_async_wait<0>();
      __syncwarp();
#pragma unroll
      for (int u = 0; u < UNROLL; ++u)
        if (work.inside_k(k_iter, u))
          Decoder::template multiply_k_tile<T, Scheduler::TOKEN_TILES>(weights[buffer][u], x[buffer][u], lane, acc);
      __syncwarp();
      if (LATE && more) fetch(k_iter + AHEAD, buffer);
      else if (LATE && BUFFERS > 1) cp_async_commit();
    });
  }
};

}  // namespace fp4tune
