// A dense scheduler that gives every block the same number of rows, to within a strip.
//
// The strips are cut into spans, whose lengths differ by one at most. A warp takes one span in each pass over k.
#pragma once

#include "scheduler/dense_slices.cuh"

namespace fp4tune {

// There are ROW_BLOCKS blocks along the rows, and a warp has registers for MOST_STRIPS. Slices is a DenseSlices.
template <class Slices, int ROW_BLOCKS, int MOST_STRIPS> struct EvenScheduler : Slices {
  using Product = typename Slices::Product;
  static constexpr int STRIPS = Product::Layout::STRIPS, MATRICES = Product::MATRICES, ROW_WARPS = Slices::ROW_WARPS;
  static constexpr int PASSES = ceil_div(STRIPS, ROW_BLOCKS * ROW_WARPS * (MOST_STRIPS / MATRICES));
  static constexpr int BLOCK_SPANS = PASSES * ROW_WARPS;
  static constexpr int SPANS = ROW_BLOCKS * BLOCK_SPANS;
  static constexpr int SPAN_STRIPS = ceil_div(STRIPS, SPANS);  // of each matrix, in the longer spans
  static constexpr int WARP_STRIPS = SPAN_STRIPS * MATRICES;
  static constexpr int TILES = ceil_div(WARP_STRIPS, 2);  // of 16 rows. An odd strip is paired with zeros.
  static constexpr int COLUMNS = 8 * ceil_div(STRIPS, ROW_BLOCKS);  // the most that a block has of the result
  static constexpr bool WHOLE_BLOCKS = i64(COLUMNS) * ROW_BLOCKS == Product::N;

  INLINE static u32 first_strip_of(u32 span) {
    constexpr u32 LONGER_SPANS = STRIPS % SPANS;
    static_assert(u64(LONGER_SPANS) * SPANS < 1ull << 32, "the product below must fit");
    return span * (STRIPS / SPANS) + span * LONGER_SPANS / SPANS;
  }

  // A warp's coordinate in its work: an iteration along k, in one of its spans.
  struct Step {
    u32 span, first_strip;
    bool is_long;
    int k_iter = 0;

    INLINE explicit Step(u32 span)
        : span(span),
          first_strip(first_strip_of(span)),
          is_long(STRIPS % SPANS == 0 || first_strip_of(span + 1) - first_strip == SPAN_STRIPS) {}

    INLINE bool has(int strip) const { return strip < WARP_STRIPS - MATRICES || is_long; }
    INLINE bool ends_pass() const { return PASSES > 1 && k_iter == Slices::K_ITERS - 1; }
    INLINE void advance() {
      if (ends_pass()) *this = Step(span + ROW_WARPS);
      else ++k_iter;
    }
  };
};

}  // namespace fp4tune
