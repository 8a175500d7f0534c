// swiglu's functor: the SiLU of the gate, times up.
#pragma once

#include "epilogue/epilogue.cuh"
#include "epilogue/silu.cuh"

namespace fp4tune {

template <class Product> struct SiluTimesUp {
  struct Column {};
  const typename Product::Operands& op;
  int expert;

  INLINE Column load_column(int) const { return {}; }
  INLINE float operator()(int, int, Sum gate, Sum up, Column) const { return silu(gate.value()) * up.value(); }
};

}  // namespace fp4tune
