// A token's row of the operand `out`.
#pragma once

#include "types.cuh"

namespace fp4tune {

template <class Operands> struct OutputRow {
  const Operands& op;
  int token;

  INLINE auto* at(int column) const { return op.out + token * op.out_stride_m + column * op.out_stride_n; }
};

}  // namespace fp4tune
