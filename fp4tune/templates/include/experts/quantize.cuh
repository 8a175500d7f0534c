// The launches that round both GEMMs' inputs to E4M3, in the order of the experts.
#pragma once

#include "experts/layer.cuh"
#include "prologue/quantize.cuh"

namespace fp4tune {

// A GEMM's input lies at the end of the workspace. The up GEMM is done with its own before the down GEMM's is written.
template <class Product> INLINE auto fp8_input(const typename Product::Operands& op) {
  using Layer = typename Product::Layer;
  return Fp8Matrix<Layer::PAIRS, Product::K>{op.workspace + Layer::WORKSPACE_BYTES};
}

// Before the up GEMM, a block copies one token to the places of its pairs. Before the down GEMM, it takes one pair's
// hidden row.
template <class Product, class Lists> struct QuantizePairs {
  using Layer = typename Product::Layer;
  using Quantizer = TokenQuantizer<typename Layer::Element, typename Layer::Decoder, Product::K>;
  static constexpr int THREADS = Quantizer::THREADS, BLOCKS_ON_SM = 0, SHARED_BYTES = 0;
  static constexpr int COPIES = Product::IS_DOWN ? 1 : Layer::TOP;

  INLINE static void run(const typename Layer::Operands& op) {
    const int first_pair = blockIdx.x * COPIES;
    pdl_wait();
    pdl_launch_dependents();
    if (first_pair >= Layer::token_count(op) * Layer::TOP) return;
    Lists& sorted = Lists::of(op);
    Destination places[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int expert = Layer::expert_of(op, first_pair + i), rank = sorted.rank(first_pair + i);
      places[i] = {expert < Layer::EXPERTS ? sorted.start(expert) + rank : -1, rank};
    }
    if (Product::IS_DOWN && places[0].row < 0) return;
    const auto* from = Product::IS_DOWN ? Layer::hidden(op) : op.x;
    const i64 row = Product::IS_DOWN ? places[0].row : blockIdx.x;
    Quantizer::quantize(from + row * Product::K, fp8_input<Product>(op), places);
  }
};

}  // namespace fp4tune
