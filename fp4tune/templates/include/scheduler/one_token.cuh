// The grouped scheduler for one token, which needs no sort: each choice is a segment, and a block takes one tile.
#pragma once

#include "scheduler/grouped_few_tokens.cuh"

namespace fp4tune {

template <int TOP> struct ChoicesInOrder {
  INLINE int count() const { return TOP; }
  INLINE int pair(int place) const { return place; }
};

// An up block takes one choice. A down block has k-slices for every choice, and adds their weighted results.
template <class Product, int K_SLICES, int UNROLL>
struct OneToken
    : GroupedFewTokens<Product, ChoicesInOrder<Product::Layer::TOP>, 1, 1, K_SLICES, UNROLL, Product::IS_DOWN> {
  using Routing = ChoicesInOrder<Product::Layer::TOP>;
  using Base = GroupedFewTokens<Product, Routing, 1, 1, K_SLICES, UNROLL, Product::IS_DOWN>;
  const int choice;
  const typename Product::Element* const x;

  INLINE OneToken(const typename Product::Operands& op, const Routing& routing)
      : Base(op, routing),
        choice(Product::IS_DOWN ? u32(this->at.slice) / K_SLICES : blockIdx.x / Base::COLUMN_TILES),
        x(opaque(this->input_row(choice))) {}

  // A choice that names no expert is an empty segment.
  INLINE Segment segment(int expert) const {
    const bool exists = expert < Product::Layer::EXPERTS;
    return {exists ? expert : 0, choice, exists};
  }

  // These are the first expert's, so that their addresses can be worked out before the routing is known.
  INLINE auto weights(int) const { return Product::weights(this->op, 0); }
};

}  // namespace fp4tune
