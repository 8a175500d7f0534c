// The end of the loop for evenly divided choices. A thread adds the sums of one column of one part, in a fixed order.
// In the down launch, neighbouring lanes have the same column of every choice, and add their weighted results.
#pragma once

#include "epilogue/epilogue.cuh"
#include "epilogue/loaded_float.cuh"
#include "formats/packed.cuh"
#include "step/row.cuh"

namespace fp4tune {

// This lies in shared memory.
template <class Scheduler, class Epilogue> struct ChoiceReduction {
  using Product = typename Scheduler::Product;
  using T = typename Product::Element;
  using Functor = decltype(Epilogue::functor);
  static constexpr bool IS_DOWN = Product::IS_DOWN, SHARES = Scheduler::HAS_SHARED && IS_DOWN;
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
  float shared_logit[Scheduler::WARPS];  // each warp's part of it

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
      Factors own = {Scheduler::expert_of(result.choice, work.id_of(result.choice))};
      if (!result.is_inside()) own.expert = Scheduler::NO_EXPERT;
      if (own.expert != Scheduler::NO_EXPERT) {
        const bool is_routed = own.expert != Scheduler::SHARED_EXPERT;
        const auto weight =
            LoadedFloat<T>::from(IS_DOWN && is_routed ? op.topk_weights : nullptr, result.choice, op.weight_bytes);
        auto matrices = work.base_of(result.choice);
        for (const u8*& each : matrices.data) each += Scheduler::offset_of(own.expert);
        typename Product::GlobalScale scales[2];
        load_global_scales<typename Product::Layout>(matrices, scales);
        if (is_routed) own.column = Functor{op, own.expert}.load_column(result.column);
        own.scales[0] = scales[0].on_accumulators(), own.scales[1] = scales[1].on_accumulators();
        own.weight = weight.value(op.weight_bytes);
      }
      factors[i] = own;
    }
    if constexpr (SHARES) {
      RowPart<T, Product::N, THREADS> x, router;
      x.load(op.x, op.shared_router), router.load(op.shared_router, op.shared_router);
      float logit = 0;
#pragma unroll
      for (int i = 0; i < x.COUNT; ++i) logit = fmaf(x[i], router[i], logit);
      logit = sum_in_warp(logit);
      if (work.lane == 0) shared_logit[work.warp] = logit;
    }
  }

  // Every column of the mma has the one token, so each lane of a quad can store another strip.
  template <int TILES> INLINE void put(const Scheduler& work, u32 part, const float (&acc)[TILES][1][4]) {
    const int strip = work.lane % 4;
    float sum = acc[0][0][0];
#pragma unroll
    for (int s = 1; s < Scheduler::STRIPS; ++s) sum = strip == s ? acc[s / 2][0][s % 2 * 2] : sum;
    if (strip < Scheduler::STRIPS) sums[part][8 * (work.slice * Scheduler::STRIPS + strip) + work.lane / 4] = sum;
  }

  INLINE float weight_of(const Scheduler& work, const Factors& own) const {
    if constexpr (SHARES) {
      float logit = 0;
#pragma unroll
      for (const float part : shared_logit) logit += part;
      if (own.expert == Scheduler::SHARED_EXPERT) return work.op.shared_router ? logistic(logit) : 1.f;
    }
    return own.weight;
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
        if constexpr (IS_DOWN) value *= weight_of(work, own);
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
