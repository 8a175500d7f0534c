// The launch that sorts the pairs by expert, and cuts each expert's into segments.
#pragma once

#include "experts/layer.cuh"
#include "ptx/pdl.cuh"

namespace fp4tune {

// The sort's lists lie at the start of the workspace. They lead from a place in the sorted order to its pair or, if
// they are RANKED, from a pair to its place.
template <class Experts, bool BY_PAIR> struct SortedPairs {
  using Layer = Experts;
  static constexpr bool RANKED = BY_PAIR;
  Segment segments[Layer::MOST_SEGMENTS];
  int segment_count;
  int entries[(RANKED ? Layer::EXPERTS : 0) + Layer::PAIRS];

  INLINE static SortedPairs& of(const typename Layer::Operands& op) {
    static_assert(sizeof(SortedPairs) <= Layer::HIDDEN_AT);
    return *reinterpret_cast<SortedPairs*>(op.workspace);
  }
  template <int THREADS> INLINE static const SortedPairs& read(const typename Layer::Operands& op) { return of(op); }
  INLINE int count() const { return segment_count; }
  INLINE Segment segment(int i) const { return segments[i]; }

  INLINE int pair(int place) const { return entries[place]; }
  INLINE int& start(int expert) { return entries[expert]; }               // if RANKED: the place of its first pair
  INLINE int& rank(int pair) { return (entries + Layer::EXPERTS)[pair]; }  // and how far after that a pair is
};

// The sum of `value` over this lane and the lower ones.
INLINE int inclusive_scan(int value, int lane) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(~0u, value, distance);
    if (lane >= distance) value += lower;
  }
  return value;
}

// A counting sort in one block. Atomics decide the order within an expert, but no result depends on that order,
// because each token is a column of its own to the tensor cores.
template <class Lists, int BLOCK_THREADS> struct CountingSort {
  using Layer = typename Lists::Layer;
  using Operands = typename Layer::Operands;
  static constexpr int THREADS = BLOCK_THREADS, BLOCKS_ON_SM = 0, SHARED_BYTES = 0;
  static constexpr int EXPERTS = Layer::EXPERTS, SEGMENT_PAIRS = Layer::SEGMENT_PAIRS;

  // Calls visit(pair, expert) for those of this thread's pairs that name an expert. Loads go in batches, so that their
  // latencies overlap.
  template <class Visit> INLINE static void for_each_pair(const Operands& op, Visit visit) {
    constexpr int BATCH = minimum<int>(8, ceil_div(Layer::PAIRS, THREADS));
    const int pairs = Layer::token_count(op) * Layer::TOP;
#pragma unroll 1
    for (int first = threadIdx.x; first < pairs; first += BATCH * THREADS) {
      int experts[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) experts[i] = Layer::expert_of(op, minimum(first + i * THREADS, pairs - 1));
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * THREADS < pairs && experts[i] < EXPERTS) visit(first + i * THREADS, experts[i]);
    }
  }

  INLINE static void run(const Operands& op) {
    constexpr int OWN = ceil_div(EXPERTS, THREADS);  // experts for each thread
    __shared__ int counters[OWN * THREADS];
    __shared__ int warp_pairs[32], warp_segments[32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int* own = counters + OWN * threadIdx.x;
#pragma unroll
    for (int i = 0; i < OWN; ++i) own[i] = 0;
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();
    Lists& sorted = Lists::of(op);
    for_each_pair(op, [&](int pair, int expert) {
      const int rank = atomicAdd(&counters[expert], 1);
      if (Lists::RANKED) sorted.rank(pair) = rank;
    });
    __syncthreads();

    int pairs = 0, segments = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      pairs += own[i];
      segments += (own[i] + SEGMENT_PAIRS - 1) / SEGMENT_PAIRS;
    }
    int place = inclusive_scan(pairs, lane), segment = inclusive_scan(segments, lane);
    if (lane == 31) {
      warp_pairs[warp] = place;
      warp_segments[warp] = segment;
    }
    __syncthreads();
    place += __shfl_sync(~0u, inclusive_scan(lane < warp ? warp_pairs[lane] : 0, lane), 31) - pairs;
    segment += __shfl_sync(~0u, inclusive_scan(lane < warp ? warp_segments[lane] : 0, lane), 31) - segments;

#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const int expert = OWN * threadIdx.x + i, count = own[i];
      if (!Lists::RANKED) own[i] = place;
      else if (expert < EXPERTS) sorted.start(expert) = place;
#pragma unroll 1
      for (int done = 0; done < count; done += SEGMENT_PAIRS)
        sorted.segments[segment++] = {expert, place + done, minimum(count - done, SEGMENT_PAIRS)};
      place += count;
    }
    if (threadIdx.x == THREADS - 1) sorted.segment_count = segment;
    if constexpr (!Lists::RANKED) {
      __syncthreads();
      for_each_pair(op, [&](int pair, int expert) { sorted.entries[atomicAdd(&counters[expert], 1)] = pair; });
    }
  }
};

}  // namespace fp4tune
