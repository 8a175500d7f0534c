// The residual add and RMSNorm.
#pragma once

#include "step/row.cuh"

namespace fp4tune {

enum class NormKind { none, plain, gemma, float32 };

// One row, by THREADS threads. The norm is that of the unrounded sum. A plain one is rounded before its weight is
// applied, and again after. A row that is not `wanted` is not read.
template <class T, class W, int K, int THREADS, NormKind KIND, bool ADDS> struct NormalizedRow {
  using Part = RowPart<T, K, THREADS>;
  Part x, added, norm, sum;
  RowPart<W, K, THREADS> gain;

  INLINE NormalizedRow(const T* row, const T* residual, const W* weight, bool wanted) {
    x.load(row, wanted);
    added.load(residual, ADDS && wanted);
    gain.load(weight);
  }

  // The whole block calls this.
  INLINE void normalize(float eps) {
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

template <int THREADS, NormKind KIND, bool ADDS, int K, class T, class W>
INLINE auto load_row(const T* row, const T* residual, const W* weight, bool wanted = true) {
  return NormalizedRow<T, W, K, THREADS, KIND, ADDS>(row, residual, weight, wanted);
}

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
    auto row = load_row<THREADS, KIND, ADDS, K>(op.x + token * K, residual, op.weight);
    row.normalize(op.eps);
    row.store(op.out, token, op.tokens);
  }
};

}  // namespace fp4tune
