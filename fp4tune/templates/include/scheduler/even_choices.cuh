// The scheduler that divides one token's experts evenly among the blocks. A warp stays with one choice.
//
// A span is some neighbouring strips of an expert, and a part is one span of one choice. An up block has BLOCK_SPANS
// spans of one choice, and its warps keep their k-tiles and step from span to span. A down block has one span of every
// choice, so that it can add their weighted results, and its warps step along k.
#pragma once

#include "experts/layer.cuh"

namespace fp4tune {

// PART_WARPS parts are taken at a time, each by K_SLICES warps.
template <class Gemm, int SPAN_STRIPS, int BLOCK_SPANS, int PART_WARPS, int K_SLICES, int K_UNROLL>
struct EvenChoices {
  using Product = Gemm;
  using Layer = typename Product::Layer;
  using Layout = typename Product::Layout;
  static constexpr bool IS_DOWN = Product::IS_DOWN;
  static constexpr int NO_EXPERT = Layer::EXPERTS, PARTS = IS_DOWN ? Layer::TOP : BLOCK_SPANS;
  static constexpr int STRIPS = SPAN_STRIPS * Product::MATRICES, COLUMNS = 8 * SPAN_STRIPS;
  static constexpr int SLICES = K_SLICES, UNROLL = K_UNROLL, WARPS = PART_WARPS * SLICES;
  static constexpr int K_ITERS = ceil_div(Layout::K_TILES, SLICES * UNROLL), WARP_K_TILES = K_ITERS * UNROLL;
  static constexpr int STEPS = IS_DOWN ? K_ITERS : ceil_div(PARTS, PART_WARPS);
  static constexpr int STEP_PARTS = IS_DOWN ? 0 : PART_WARPS, STEP_STRIPS = STEP_PARTS * SPAN_STRIPS;
  static constexpr int STEP_K_TILES = IS_DOWN ? UNROLL : 0;
  static constexpr int CHOICE_BLOCKS = ceil_div(Product::N, COLUMNS * BLOCK_SPANS);
  static_assert(IS_DOWN ? PART_WARPS == PARTS && BLOCK_SPANS == 1 : K_ITERS == 1);

  const typename Product::Operands& op;
  const u32 lane = threadIdx.x % 32;
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle puts it in a uniform register
  const u32 first_part = warp / SLICES, slice = warp % SLICES;

  INLINE static u32 choice_of(u32 part) { return IS_DOWN ? part : blockIdx.x / CHOICE_BLOCKS; }
  INLINE static u32 first_strip_of(u32 part) {
    return SPAN_STRIPS * (IS_DOWN ? blockIdx.x : blockIdx.x % CHOICE_BLOCKS * BLOCK_SPANS + part);
  }
  INLINE u32 part(int step) const { return first_part + step * STEP_PARTS; }
  INLINE u32 k_tile(int step) const { return slice * WARP_K_TILES + step * STEP_K_TILES; }

  // Whether the warp has the u-th k-tile of a step, and the s-th strip.
  INLINE bool has_k_tile(int step, int u) const {
    return SLICES * WARP_K_TILES == Layout::K_TILES || k_tile(step) + u < Layout::K_TILES;
  }
  INLINE bool has_strip(int step, int s) const {
    const bool is_whole = Product::N % (COLUMNS * BLOCK_SPANS) == 0;
    if (PARTS % PART_WARPS && part(step) >= PARTS) return false;
    return is_whole || first_strip_of(part(step)) + s / Product::MATRICES < Layout::STRIPS;
  }
};

}  // namespace fp4tune
