// The end of the loop for evenly divided choices. A thread adds the sums of one column of one part, in a fixed order.
// In the down launch, neighbouring lanes have the same column of every choice, and add their weighted results.
#pragma once

#include "epilogue/epilogue.cuh"
#include "epilogue/loaded_float.cuh"
#include "step/row.cuh"

namespace fp4tune {

// This lies in shared memory.
template <class Scheduler, class Epilogue> struct ChoiceReduction {
  using Product = typename Scheduler::Product;
  using T = typename Product::Element;
  using Functor = decltype(Epilogue::functor);
  static constexpr bool IS_DOWN = Product::IS_DOWN;
  static constexpr int COLUMNS = Scheduler::COLUMNS, PARTS = Scheduler::PARTS, THREADS = 32 * Scheduler::WARPS;
  static constexpr int LANES = IS_DOWN ? power_of_two(PARTS) : 1;  // that share a column
  static constexpr int RESULTS = 32 * ceil_div(COLUMNS * (IS_DOWN ? LANES : PARTS), 32);
  static constexpr int OWN_RESULTS = ceil_div(RESULTS, THREADS);

  float sums[PARTS][Scheduler::SLICES * 8 * Scheduler::STRIPS + 1];  // padded against bank conflicts

  struct Result {
    const u32 i, part = IS_DOWN ? i % LANES : i / COLUMNS, in_span = IS_DOWN ? i / LANES : i % COLUMNS;
    const u32 choice = Scheduler::choice_of(part), column = 8 * Scheduler::first_strip_of(part) + in_span;

    INLINE bool is_inside() const { return part < PARTS && in_span < COLUMNS && column < Product::N; }
  };

  // What a thread's results need besides their sums. A load queues behind any weights that are on their way. So the
  // experts are read before the first weights, and the rest at once after them.
  struct Factors {
    int experts[OWN_RESULTS];
    typename Epilogue::Column columns[OWN_RESULTS] = {};
    typename Product::GlobalScale scales[OWN_RESULTS][2] = {};
    LoadedFloat<T> weights[OWN_RESULTS];

    INLINE explicit Factors(const Scheduler& work) {
#pragma unroll
      for (int i = 0; i < OWN_RESULTS; ++i) {
        const Result result{i * THREADS + threadIdx.x};
        const int expert = Product::Layer::expert_of(work.op, Scheduler::choice_of(minimum(result.part, PARTS - 1u)));
        experts[i] = result.is_inside() ? expert : Scheduler::NO_EXPERT;
      }
    }

    INLINE void load(const typename Product::Operands& op) {
#pragma unroll
      for (int i = 0; i < OWN_RESULTS; ++i) {
        if (experts[i] == Scheduler::NO_EXPERT) continue;
        const Result result{i * THREADS + threadIdx.x};
        const Epilogue epilogue(op, experts[i]);
        weights[i] = LoadedFloat<T>::from(IS_DOWN ? op.topk_weights : nullptr, result.choice, op.weight_bytes);
        columns[i] = epilogue.load_column(result.column);
        scales[i][0] = epilogue.scales[0], scales[i][1] = epilogue.scales[1];
      }
    }
  };

  // The lanes of a quad have the same sums, so each can store another strip's.
  INLINE void put(const Scheduler& work, u32 part, const float (&acc)[Scheduler::STRIPS][1][4]) {
    const int strip = work.lane % 4;
    float sum = 0;
#pragma unroll
    for (int s = 0; s < Scheduler::STRIPS; ++s) sum = strip == s ? acc[s][0][0] + acc[s][0][3] : sum;
    if (strip < Scheduler::STRIPS) sums[part][8 * (work.slice * Scheduler::STRIPS + strip) + work.lane / 4] = sum;
  }

  // After a barrier.
  INLINE void finish(const Scheduler& work, const Factors& own) const {
#pragma unroll
    for (int i = 0; i < OWN_RESULTS; ++i) {
      const Result result{i * THREADS + threadIdx.x};
      if (result.i >= RESULTS) return;
      float value = 0, totals[2] = {};
      if (own.experts[i] != Scheduler::NO_EXPERT) {
#pragma unroll
        for (int at = 0; at < Scheduler::SLICES * Product::MATRICES; ++at)
          totals[at % Product::MATRICES] += sums[result.part][at * COLUMNS + result.in_span];
        const auto sum = [&](int h) { return Sum{totals[h], own.scales[i][h].on_accumulators()}; };
        value = Functor{work.op, own.experts[i]}(0, result.column, sum(0), sum(1), own.columns[i]);
        if constexpr (IS_DOWN) value *= own.weights[i].value(work.op.weight_bytes);
        else Epilogue::store(Product::row(work.op, result.choice), result.column, value);
      }
      if constexpr (IS_DOWN) {
#pragma unroll
        for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
        const OutputRow<typename Product::Operands> out{work.op, 0};
        if (result.part == 0 && result.is_inside()) Epilogue::store(out, result.column, value);
      }
    }
  }
};

}  // namespace fp4tune
