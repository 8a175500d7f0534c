// Sorting up to 256 pairs in shared memory. Each block does it for itself, in less time than a launch would take.
#pragma once

#include "experts/layer.cuh"

namespace fp4tune {

CONSTANT int bit_width(int value) { return value ? 1 + bit_width(value / 2) : 0; }

// Every block of a launch arrives at the same lists.
template <class Experts> struct BlockRouting {
  using Layer = Experts;
  static constexpr int PAIRS = Layer::PAIRS, EXPERTS = Layer::EXPERTS, SEGMENT_PAIRS = Layer::SEGMENT_PAIRS;
  static constexpr int CHUNKS = ceil_div(PAIRS, 32);
  static constexpr bool RANKED = false;
  static_assert(PAIRS <= 256);
  u32 started_by[PAIRS];  // the segment that each pair would start: its expert, its count and its place, in a word
  u32 starts[CHUNKS];     // a bit for each pair that starts one
  int segment_count;
  u8 pairs[PAIRS];    // in the sorted order
  u8 leaders[PAIRS];  // the pair that starts each segment

  INLINE int count() const { return segment_count; }
  INLINE int pair(int place) const { return pairs[place]; }
  INLINE Segment segment(int i) const {
    const u32 word = started_by[leaders[i]];
    return {int(word >> 16), int(word & 0xff), int((word >> 8) & 0xff)};
  }

  // All of a block's threads call this. A lane finds its pair's place by comparing its expert with those of 32 other
  // pairs at a time, bit by bit.
  template <int THREADS> INLINE static const BlockRouting& read(const typename Layer::Operands& op) {
    __shared__ BlockRouting routing;
    const int lane = threadIdx.x % 32, pairs = Layer::token_count(op) * Layer::TOP;
    const u32 lower_lanes = (1u << lane) - 1;
#pragma unroll 1
    for (int own = threadIdx.x / 32; own < CHUNKS; own += THREADS / 32) {
      int experts[CHUNKS], expert = 0;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const int named = Layer::expert_of(op, minimum(32 * chunk + lane, pairs - 1));
        experts[chunk] = 32 * chunk + lane < pairs ? named : EXPERTS;
        if (chunk == own) expert = experts[chunk];
      }
      int first = 0, rank = 0, total = 0;  // the expert's first place, this pair's rank in it, and its number of pairs
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        u32 equal = ~0u, less = 0;
#pragma unroll
        for (int bit = bit_width(EXPERTS) - 1; bit >= 0; --bit) {
          const u32 theirs = __ballot_sync(~0u, experts[chunk] & (1 << bit));
          const u32 ours = expert & (1 << bit) ? ~0u : 0;
          less |= equal & ours & ~theirs;
          equal &= ~(ours ^ theirs);
        }
        first += __popc(less);
        total += __popc(equal);
        rank += __popc(equal & (chunk < own ? ~0u : chunk == own ? lower_lanes : 0));
      }
      if (expert < EXPERTS) {
        const int place = first + rank, count = minimum(total - rank, SEGMENT_PAIRS);
        routing.pairs[place] = 32 * own + lane;
        routing.started_by[32 * own + lane] = (expert << 16) | (count << 8) | place;
      }
      const u32 starts = __ballot_sync(~0u, expert < EXPERTS && rank % SEGMENT_PAIRS == 0);
      if (lane == 0) routing.starts[own] = starts;
    }
    __syncthreads();
    for (int own = threadIdx.x / 32; own < CHUNKS; own += THREADS / 32) {
      int before = 0;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS - 1; ++chunk) before += chunk < own ? __popc(routing.starts[chunk]) : 0;
      const u32 starts = routing.starts[own];
      if ((starts >> lane) & 1) routing.leaders[before + __popc(starts & lower_lanes)] = 32 * own + lane;
      if (own == CHUNKS - 1 && lane == 0) routing.segment_count = before + __popc(starts);
    }
    __syncthreads();
    return routing;
  }
};

}  // namespace fp4tune
