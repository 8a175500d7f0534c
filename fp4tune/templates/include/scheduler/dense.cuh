// The GEMM of linear and swiglu, and where its results go.
#pragma once

#include "epilogue/epilogue.cuh"
#include "formats/packed.cuh"

namespace fp4tune {

// Up to MOST_TOKENS rows of x, times one packed matrix or times a gate and an up.
template <class T, class WeightDecoder, class Op, int MOST_TOKENS, int ROWS, int COLUMNS, int MATRIX_COUNT>
struct DenseProduct {
  using Element = T;
  using Decoder = WeightDecoder;
  using Operands = Op;
  using Layout = PackedLayout<Decoder, ROWS, COLUMNS>;
  using GlobalScale = typename Decoder::GlobalScale;
  static constexpr int M = MOST_TOKENS, N = ROWS, K = COLUMNS, MATRICES = MATRIX_COUNT;

  INLINE static int token_count(const Operands& op) { return M == 1 ? 1 : int(op.tokens); }
  INLINE static const void* bias(const Operands& op) { return op.bias; }
  INLINE static u32 bias_index(int, int column) { return column; }

  INLINE static Matrices<MATRICES> weights(const Operands& op) {
    if constexpr (MATRICES == 2) return {{op.gate, op.up}};
    else return {{op.weight}};
  }

  // This reads only weights, which are constant, and so needs no PDL wait.
  INLINE static void load_scales(const Operands& op, int, GlobalScale (&scales)[2]) {
    load_global_scales<Layout>(weights(op), scales);
  }

  // The results from one token and one column on.
  struct Tile {
    static constexpr bool ALIGNED = false;  // the caller chooses the output's address and strides
    const Operands& op;
    int first_token, column;

    INLINE int expert() const { return 0; }
    INLINE auto weights() const { return DenseProduct::weights(op); }
    INLINE int tokens() const { return token_count(op) - first_token; }
    INLINE OutputRow<Operands> row(int i) const { return {op, first_token + i}; }
    INLINE i64 token_stride() const { return op.out_stride_m; }
    INLINE i64 column_stride() const { return op.out_stride_n; }
  };
};

}  // namespace fp4tune
