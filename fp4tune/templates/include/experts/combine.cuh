// The last launch: the weighted sum of each token's results, in the order of its choices.
#pragma once

#include "epilogue/loaded_float.cuh"
#include "experts/layer.cuh"
#include "ptx/pdl.cuh"

namespace fp4tune {

// A thread takes eight columns of one token. A result's row is its pair's number or, with RANKED lists, its place.
template <class Lists> struct WeightedSum {
  using Layer = typename Lists::Layer;
  using T = typename Layer::Element;
  static constexpr int THREADS = 128, BLOCKS_ON_SM = 0, SHARED_BYTES = 0;
  static constexpr int K = Layer::K, TOP = Layer::TOP, EXPERTS = Layer::EXPERTS;

  INLINE static void run(const typename Layer::Operands& op) {
    const i64 thread = blockIdx.x * 128ll + threadIdx.x;
    const int token = minimum<i64>(thread / (K / 8), Layer::token_count(op) - 1), column = thread % (K / 8) * 8;

    // The routing was complete before the previous kernel let this one start, so it is read ahead of the PDL wait.
    constexpr int BATCH = minimum(TOP, 8);
    int rows[BATCH];
    float weights[BATCH];
    const auto read_routing = [&](int first) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int pair = token * TOP + minimum(first + i, TOP - 1);
        const int expert = first + i < TOP ? Layer::expert_of(op, pair) : EXPERTS;
        if constexpr (!Lists::RANKED) rows[i] = expert < EXPERTS ? pair : -1;
        else rows[i] = expert < EXPERTS ? Lists::of(op).start(expert) + Lists::of(op).rank(pair) : -1;
        weights[i] = LoadedFloat<T>::from(op.topk_weights, pair, op.weight_bytes).value(op.weight_bytes);
      }
    };
    pdl_launch_dependents();  // at once, so that a norm and the product after it can start while down still runs
    read_routing(0);
    pdl_wait();
    if (thread / (K / 8) >= Layer::token_count(op)) return;

    float sums[8] = {};
#pragma unroll 1
    for (int first = 0; first < TOP; first += BATCH) {
      if (first > 0) read_routing(first);
      Bytes<16> results[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (rows[i] >= 0) results[i] = load_coherent<16>(Layer::results(op) + i64(rows[i]) * K + column);
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (rows[i] >= 0)
#pragma unroll
          for (int e = 0; e < 8; ++e) sums[e] = fmaf(weights[i], half_of<T>(results[i].word[e / 2], e % 2), sums[e]);
    }

    T* to = op.out + token * op.out_stride_m + column * op.out_stride_n;
    if (op.out_stride_n == 1 && u64(to) % 16 == 0) {
      Bytes<16> rounded;
#pragma unroll
      for (int w = 0; w < 4; ++w) rounded.word[w] = round2<T>(sums[2 * w], sums[2 * w + 1]);
      *reinterpret_cast<Bytes<16>*>(to) = rounded;
    } else {
#pragma unroll
      for (int e = 0; e < 8; ++e) to[e * op.out_stride_n] = round_to<T>(sums[e]);
    }
  }
};

}  // namespace fp4tune
