// Routing as separate launches, for a router that is too large for one cluster to read quickly.
#pragma once

#include "step/plain_linear.cuh"
#include "step/norm.cuh"
#include "step/top_k.cuh"

namespace fp4tune {

template <class T, int K, NormKind NORM> struct NormBeforeRouter : RmsNorm<T, K, 512, NORM, true> {
  template <class Operands> INLINE static void run(const Operands& op) {
    struct Own { const T *x, *residual; decltype(op.norm_weight) weight; T* out; i64 tokens; float eps; };
    const Own own = {op.x, op.residual, op.norm_weight, reinterpret_cast<T*>(op.out), op.tokens, op.eps};
    RmsNorm<T, K, 512, NORM, true>::run(own);
  }
};

// The products go to the workspace, as float [tokens][EXPERTS].
template <class T, class Linear, bool NORMALIZES> struct RouterProduct : Linear {
  template <class Operands> INLINE static void run(const Operands& op) {
    struct Own { const T *x, *weight, *bias; float* out; i64 tokens; };
    const T* x = NORMALIZES ? reinterpret_cast<const T*>(op.out) : op.x;
    pdl_launch_dependents();
    Linear::run(Own{x, op.router, nullptr, reinterpret_cast<float*>(op.workspace), op.tokens});
  }
};

// A block takes one token. Each thread fetches one expert's numbers, and the first warp chooses.
template <class T, class Chooser, int EXPERTS, int K, bool NORMALIZES> struct ChooseExperts {
  static constexpr int THREADS = 32 * Chooser::HELD, BLOCKS_ON_SM = 1, SHARED_BYTES = 0;

  template <class Operands> INLINE static void run(const Operands& op) {
    __shared__ float products[EXPERTS], scratch[EXPERTS];
    __shared__ typename Chooser::Biases biases;
    const i64 token = blockIdx.x;
    const int expert = threadIdx.x;
    pdl_launch_dependents();
    if (token >= op.tokens) return;
    if (token == 0) warm<THREADS>(op.bias, 2 * EXPERTS), warm<THREADS>(op.correction, 4 * EXPERTS);
    pdl_wait();
    const u32 is_padding = load_optional(op.padding, token);
    if (expert < EXPERTS) {
      const u32 product = load_ordered<4>(op.workspace + 4 * (token * EXPERTS + expert)).word[0];
      const u32 bias = load_optional(op.bias, expert), correction = load_optional(op.correction, expert);
      products[expert] = __uint_as_float(product);
      biases.bias[expert] = half_of<T>(bias, 0);
      biases.correction[expert] = __uint_as_float(correction);
    }
    __syncthreads();
    if (threadIdx.x >= 32) return;
    Chooser::route(op, NORMALIZES ? op.tokens * K : 0, token, is_padding, products, biases, scratch);
  }
};

}  // namespace fp4tune
