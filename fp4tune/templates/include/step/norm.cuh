// The residual add and RMSNorm.
#pragma once

#include "step/row.cuh"

namespace fp4tune {

enum class NormKind { none, plain, gemma, float32 };

// One row, by THREADS threads. The norm is that of the unrounded sum. A plain one is rounded before its weight is
// applied, and again after. The whole block constructs this, and a row that is not `wanted` is not read.
template <class T, int K, int THREADS, NormKind KIND, bool ADDS> struct NormalizedRow {
  using Part = RowPart<T, K, THREADS>;
  Part norm, sum;

  template <class W> INLINE NormalizedRow(const T* row, const T* residual, const W* weight, float eps, bool wanted) {
    Part x, added;
    RowPart<W, K, THREADS> gain;
    x.load(row, wanted);
    added.load(residual, ADDS && wanted);
    gain.load(weight);
    const auto total = [&](int i) { return ADDS ? x[i] + added[i] : x[i]; };
    float squares = 0;
#pragma unroll
    for (int i = 0; i < Part::COUNT; ++i) squares = fmaf(total(i), total(i), squares);
    const float factor = rsqrtf(sum_in_warps<THREADS>(squares) * (1.f / K) + eps);
    sum.fill(total);
    if constexpr (KIND == NormKind::plain) {
      Part unit;
      unit.fill([&](int i) { return total(i) * factor; });
      norm.fill([&](int i) { return unit[i] * gain[i]; });
    } else {
      norm.fill([&](int i) { return total(i) * factor * (KIND == NormKind::gemma ? 1.f + gain[i] : gain[i]); });
    }
  }

  // `out` is [2][tokens][K], or without a residual its first half.
  INLINE void store(T* out, i64 token, i64 tokens) const {
    norm.store(out + token * K);
    if constexpr (ADDS) sum.store(out + (tokens + token) * K);
  }
};

// A kernel as short as this lets the next one start at once, which then fetches its weights the sooner.
template <class T, int K, int THREADS_, NormKind KIND, bool ADDS> struct RmsNorm {
  static constexpr int THREADS = THREADS_, BLOCKS_ON_SM = 1, SHARED_BYTES = 0;

  template <class Operands> INLINE static void run(const Operands& op) {
    const i64 token = blockIdx.x;
    pdl_launch_dependents();
    if (token >= op.tokens) return;
    if (token == 0) warm<THREADS>(op.weight, K * sizeof(*op.weight));
    pdl_wait();
    const T* residual = ADDS ? op.residual + token * K : nullptr;
    const NormalizedRow<T, K, THREADS, KIND, ADDS> row(op.x + token * K, residual, op.weight, op.eps, true);
    row.store(op.out, token, op.tokens);
  }
};

}  // namespace fp4tune
