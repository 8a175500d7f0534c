// The residual add and RMSNorm in the launch that rounds a dense GEMM's activations to E4M3.
#pragma once

#include "prologue/quantize.cuh"
#include "step/norm.cuh"

namespace fp4tune {

// The norm is rounded to 16 bits as it is in a launch of its own, but goes no further than shared memory.
template <class Product, class Matrix, NormKind KIND> struct NormalizeAndQuantize {
  using T = typename Product::Element;
  using Quantizer = TokenQuantizer<T, typename Product::Decoder, Product::K, /*IN_SHARED=*/true>;
  static constexpr int THREADS = Quantizer::THREADS, BLOCKS_ON_SM = 0, SHARED_BYTES = 0;

  INLINE static void run(const typename Product::Operands& op) {
    __shared__ Bytes<16> vectors[Product::K / 8];
    T* norm = reinterpret_cast<T*>(vectors);
    const int token = blockIdx.x;
    const i64 at = i64(token) * Product::K;
    pdl_wait();
    pdl_launch_dependents();
    if (token >= Product::token_count(op)) return;
    auto row = load_row<THREADS, KIND, true, Product::K>(op.x + at, op.residual + at, op.norm_weight);
    row.normalize(op.eps);
    row.sum.store(op.sum + at);
    row.norm.store(norm);
    __syncthreads();
    const Destination only[] = {{token, token}};
    Quantizer::quantize(norm, Matrix{op.workspace}, only);
  }
};

}  // namespace fp4tune
