// The launch that copies x into the order of the experts, for the wgmma main loop. One warp could not gather the tokens
// with cp.async as fast as wgmma consumes them.
#pragma once

#include "experts/layer.cuh"
#include "ptx/pdl.cuh"

namespace fp4tune {

// Both GEMMs' inputs lie in the workspace as wgmma reads them, so that one bulk copy loads a segment's k-block: as
// [k-block][place] lines of 64 elements, padded with zeros, and swizzled by the pair's rank within its expert.
template <class Layer, class T> INLINE T* input_element(T* matrix, int place, int rank, u32 column) {
  return matrix + (column / 64 * i64(Layer::PAIRS) + place) * 64 + ((column % 64) ^ (rank % 8 * 8));
}

// Copies each token to the places of its pairs, in the memory that will later hold their results. It also writes
// the padding of their hidden rows. A thread takes eight columns of one token.
template <class Lists> struct PermuteTokens {
  using Layer = typename Lists::Layer;
  static constexpr int THREADS = 128, BLOCKS_ON_SM = 0, SHARED_BYTES = 0;
  static constexpr int N = Layer::N, K = Layer::K, TOP = Layer::TOP, EXPERTS = Layer::EXPERTS;

  INLINE static void run(const typename Layer::Operands& op) {
    constexpr int VECTORS = 8 * ceil_div(K, 64), BATCH = minimum(TOP, 8);
    const i64 thread = blockIdx.x * 128ll + threadIdx.x;
    const int token = thread / VECTORS, column = thread % VECTORS * 8;
    pdl_wait();
    pdl_launch_dependents();
    if (token >= Layer::token_count(op)) return;
    Lists& sorted = Lists::of(op);
    const bool inside = K % 64 == 0 || column < K;
    const Bytes<16> eight = inside ? load_coherent<16>(op.x + i64(token) * K + column) : Bytes<16>{};
#pragma unroll 1
    for (int first = 0; first < TOP; first += BATCH) {
      int places[BATCH], ranks[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int pair = token * TOP + minimum(first + i, TOP - 1);
        const int expert = first + i < TOP ? Layer::expert_of(op, pair) : EXPERTS;
        ranks[i] = sorted.rank(pair);
        places[i] = expert < EXPERTS ? sorted.start(expert) + ranks[i] : -1;
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (places[i] < 0) continue;
        *reinterpret_cast<Bytes<16>*>(input_element<Layer>(Layer::results(op), places[i], ranks[i], column)) = eight;
        if (N % 64 && column < 64 - N % 64)
          *reinterpret_cast<Bytes<16>*>(input_element<Layer>(Layer::hidden(op), places[i], ranks[i], N + column)) = {};
      }
    }
  }
};

}  // namespace fp4tune
