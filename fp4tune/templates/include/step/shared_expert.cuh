// The shared expert's sigmoid gate, and the sum with the routed experts.
#pragma once

#include "step/row.cuh"

namespace fp4tune {

template <class T, int K, int THREADS_> struct AddSharedExpert {
  static constexpr int THREADS = THREADS_, BLOCKS_ON_SM = 1, SHARED_BYTES = 0;
  using Part = RowPart<T, K, THREADS>;

  template <class Operands> INLINE static void run(const Operands& op) {
    const i64 token = blockIdx.x;
    const bool gated = op.x && op.gate;
    pdl_launch_dependents();
    if (token >= op.tokens) return;
    if (token == 0) warm<THREADS>(op.gate, 2 * K);
    pdl_wait();
    Part x, gate, routed, shared, out;
    x.load(op.x + token * K, gated);
    gate.load(op.gate, gated);
    routed.load(op.routed + token * K);
    shared.load(op.shared + token * K);
    float logit = 0;
#pragma unroll
    for (int i = 0; i < Part::COUNT; ++i) logit = fmaf(x[i], gate[i], logit);
    const float share = gated ? logistic(sum_in_warps<THREADS>(logit)) : 1.f;
    out.fill([&](int i) { return fmaf(share, shared[i], op.scale * routed[i]); });
    out.store(op.out + token * K);
  }
};

}  // namespace fp4tune
