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

  struct Factors {
    int expert;
    typename Epilogue::Column column;
    float scales[2], weight;
  };
  float sums[PARTS][Scheduler::SLICES * 8 * Scheduler::STRIPS + 1];  // padded against bank conflicts
  Factors factors[RESULTS];

  struct Result {
    const u32 i, part = IS_DOWN ? i % LANES : i / COLUMNS, in_span = IS_DOWN ? i / LANES : i % COLUMNS;
    const u32 choice = Scheduler::choice_of(part), column = 8 * Scheduler::first_strip_of(part) + in_span;

    INLINE bool is_inside() const { return part < PARTS && in_span < COLUMNS && column < Product::N; }
  };

  // Loads what the results need, while the first weights are on their way.
  INLINE void prepare(const Scheduler& work) {
    const auto& op = work.op;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < RESULTS; i += THREADS) {
      const Result result{i};
      Factors own = {result.is_inside() ? Product::Layer::expert_of(op, result.choice) : Scheduler::NO_EXPERT};
      if (own.expert != Scheduler::NO_EXPERT) {
        const auto weight = LoadedFloat<T>::from(IS_DOWN ? op.topk_weights : nullptr, result.choice, op.weight_bytes);
        const Epilogue epilogue(op, own.expert);
        own.column = epilogue.load_column(result.column);
        own.scales[0] = epilogue.scales[0].on_accumulators(), own.scales[1] = epilogue.scales[1].on_accumulators();
        own.weight = weight.value(op.weight_bytes);
      }
      factors[i] = own;
    }
  }

  // The lanes of a quad have the same sums, so each can store another strip's.
  INLINE void put(const Scheduler& work, u32 part, const float (&acc)[Scheduler::STRIPS][1][4]) {
    const int strip = work.lane % 4;
    float sum = 0;
#pragma unroll
    for (int s = 0; s < Scheduler::STRIPS; ++s) sum = strip == s ? acc[s][0][0] + acc[s][0][3] : sum;
    if (strip < Scheduler::STRIPS) sums[part][8 * (work.slice * Scheduler::STRIPS + strip) + work.lane / 4] = sum;
  }

  // After a barrier.
  INLINE void finish(const Scheduler& work) const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < RESULTS; i += THREADS) {
      const Result result{i};
      const Factors own = factors[i];
      float value = 0, totals[2] = {};
      if (own.expert != Scheduler::NO_EXPERT) {
#pragma unroll
        for (int at = 0; at < Scheduler::SLICES * Product::MATRICES; ++at)
          totals[at % Product::MATRICES] += sums[result.part][at * COLUMNS + result.in_span];
        value = Functor{work.op, own.expert}(0, result.column, Sum{totals[0], own.scales[0]},
                                             Sum{totals[1], own.scales[1]}, own.column);
        if constexpr (IS_DOWN) value *= own.weight;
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
