// The results of a dense GEMM, as the second launch of split-K stores them.
#pragma once

#include "types.cuh"

namespace fp4tune {

template <class Product, class Epilogue> struct SplitResults {
  static constexpr int TERMS = Product::MATRICES;
  const typename Product::Tile tile;
  const Epilogue epilogue;

  INLINE explicit SplitResults(const typename Product::Operands& op) : tile{op, 0, 0}, epilogue(op) {}
  INLINE bool has(i64 output) const { return int(output / Product::N) < tile.tokens(); }
  INLINE void store(i64 output, const float (&totals)[2]) const {
    const int token = output / Product::N, column = output % Product::N;
    const float result = epilogue.result(token, column, totals[0], totals[1], epilogue.load_column(column));
    Epilogue::store(tile.row(token), column, result);
  }
};

}  // namespace fp4tune
