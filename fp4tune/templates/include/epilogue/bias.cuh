// linear's functor: the product plus a bias.
#pragma once

#include "epilogue/epilogue.cuh"
#include "epilogue/loaded_float.cuh"

namespace fp4tune {

template <class Product> struct AddBias {
  using Column = LoadedFloat<typename Product::Element>;
  const typename Product::Operands& op;
  int expert;

  INLINE bool has_columns() const { return Product::bias(op); }
  INLINE Column load_column(int column) const {
    return Column::from(Product::bias(op), Product::bias_index(expert, column), op.bias_bytes);
  }
  INLINE float operator()(int, int, Sum product, Sum, Column bias) const {
    return product.plus(bias.value(op.bias_bytes));
  }
};

}  // namespace fp4tune
