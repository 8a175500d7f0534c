// A shared expert as the last of one token's choices. The warps that take that choice see operands in which the shared
// expert's matrices are stacks of one expert, so the main loop needs to know nothing of it.
#pragma once

#include "step/row.cuh"

namespace fp4tune {

// Layer's TOP counts the shared expert, which topk_ids leaves out.
template <class Layer> struct SharingLayer : Layer {
  static constexpr int SHARED_CHOICE = Layer::TOP - 1;

  struct IdAddress : Layer::IdAddress {
    const bool is_shared;

    INLINE IdAddress(const typename Layer::Operands& op, int choice)
        : Layer::IdAddress(op, minimum(choice, SHARED_CHOICE - 1)), is_shared(choice == SHARED_CHOICE) {}
    INLINE int expert() const { return is_shared ? 0 : Layer::IdAddress::expert(); }
  };
};

// Kernel is a DirectGemm with this Scheduler.
template <class Kernel, class Scheduler> struct WithSharedExpert : Kernel {
  using Product = typename Scheduler::Product;
  using Operands = typename Product::Operands;
  static constexpr int CHOICE = Product::Layer::SHARED_CHOICE, K = Product::Layer::K;
  static constexpr int K_SLICES = Scheduler::UNROLL_STRIDE;

  // By one warp. Like the routing, these operands were complete before the up launch let the down launch start.
  INLINE static float weight_of_shared(const Operands& op) {
    if (!op.shared_router) return 1.f;
    float logit = 0;
#pragma unroll 4
    for (int first = 0; first < K; first += 256) {
      RowPart<typename Product::Element, 256, 32> x, router;
      const bool is_inside = K % 256 == 0 || first + x.column(0) < K;
      x.load(op.x + first, is_inside), router.load(op.shared_router + first, is_inside);
#pragma unroll
      for (int i = 0; i < x.COUNT; ++i) logit = fmaf(x[i], router[i], logit);
    }
    return logistic(sum_in_warp(logit));
  }

  INLINE static void run(Operands op) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if ((Product::IS_DOWN ? warp / K_SLICES : blockIdx.x / Scheduler::COLUMN_TILES) == CHOICE) {
      op.gate = op.shared_gate, op.up = op.shared_up, op.down = op.shared_down;
      op.gate_bias = op.up_bias = op.down_bias = nullptr;
      if constexpr (Product::IS_DOWN) {
        __shared__ float topk_weights[K_SLICES][CHOICE + 1];
        const float weight = weight_of_shared(op);
        if (threadIdx.x % 32 == 0) topk_weights[warp % K_SLICES][CHOICE] = weight;
        __syncwarp();
        op.topk_weights = topk_weights[warp % K_SLICES], op.weight_bytes = 4;
      }
    }
    Kernel::run(op);
  }
};

}  // namespace fp4tune
