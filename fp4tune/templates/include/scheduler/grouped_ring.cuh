// What the ring needs of a grouped scheduler, besides its tiles: where its loads go next.
#pragma once

#include "ptx/cp_async.cuh"
#include "scheduler/grouped_few_tokens.cuh"

namespace fp4tune {

template <class Product, class Routing, int TILES, int ROW_WARPS, int K_SLICES>
struct GroupedRing : GroupedFewTokens<Product, Routing, TILES, ROW_WARPS, K_SLICES> {
  using Base = GroupedFewTokens<Product, Routing, TILES, ROW_WARPS, K_SLICES>;
  using Operands = typename Product::Operands;
  static constexpr int THREADS = 32 * Base::WARPS, BLOCKS_ON_SM = minimum(Base::WARPS_ON_SM / Base::WARPS, 16);
  // The routing was complete before the up launch let the down launch start. So that one reads the routing, and then
  // its first weights, ahead of its PDL wait.
  static constexpr bool EARLY_WEIGHTS = Product::IS_DOWN;

  INLINE static const Routing& read_routing(const Operands& op) {
    if (!EARLY_WEIGHTS) pdl_wait();
    return Routing::template read<THREADS>(op);
  }
  INLINE explicit GroupedRing(const Operands& op) : Base(op, read_routing(op)) {}

  INLINE static void before_activations() {
    if (EARLY_WEIGHTS) pdl_wait();
    pdl_launch_dependents();
  }
  INLINE static bool idle() { return false; }
  INLINE bool has_tile(int index) const { return index < this->tiles; }

  template <class Reducer, class Where>
  INLINE void finish(const Reducer& reduction, typename Base::Accumulators& acc, Where sums_of) const {
    const auto own_rows = [&](int slice) -> typename Reducer::WarpSums& { return sums_of(slice)[this->at.row_warp]; };
    reduction.finish(acc, own_rows, [] { __syncthreads(); });
  }

  // Past the last tile, the segment is empty.
  INLINE Segment segment_or_empty(int index) const {
    return has_tile(index) ? this->segment_of(index) : Segment{0, 0, 0};
  }

  INLINE auto weights(int index) const { return Product::weights(this->op, segment_or_empty(index).expert); }

  // The loads go through the block's tiles as the multiplications do, but some iterations ahead of them.
  struct Loads {
    // Sixteen threads copy a token's k-tile.
    static constexpr int X_STEP = 2 * ROW_WARPS, X_PASSES = ceil_div(Base::TOKENS, X_STEP);
    const GroupedRing& work;
    const u32 x_to;
    int index = blockIdx.x, iteration, tokens;
    const typename Product::Element* x_from[X_PASSES];

    INLINE Loads(const GroupedRing& work, typename Base::XTile& first_stage)
        : work(work), x_to(opaque(shared_address(first_stage) + work.at.in_slice / 16 * 256)) {
      find_tokens();
    }
    INLINE static bool has(int) { return true; }
    INLINE bool ended() const { return tokens == 0; }
    INLINE int k_iter(int) const { return iteration; }

    INLINE void find_tokens() {
      const Segment segment = work.segment_or_empty(index);
      iteration = 0;
      tokens = segment.count;
#pragma unroll
      for (int pass = 0; pass < X_PASSES; ++pass) {
        const int row = pass * X_STEP + work.at.in_slice / 16;
        const u32 pair = row < tokens ? work.routing.pair(segment.first + row) : 0;
        x_from[pass] = opaque(work.input_row(pair) + u32(128 * work.k_tile(0) + 8 * (work.at.in_slice % 16)));
      }
    }

    // Rows past the segment's last are left as they are: they reach only accumulators that are never stored.
    INLINE void copy_x(u32 offset) {
      const int thread = work.at.in_slice, column = 128 * work.k_tile(iteration) + 8 * (thread % 16);
      const bool inside = Product::K % (128 * K_SLICES) == 0 || column < Product::K;
#pragma unroll
      for (int pass = 0; pass < X_PASSES; ++pass) {
        const int row = pass * X_STEP + thread / 16;
        const u32 to = x_to + 16 * Product::Decoder::swizzle(thread % 16, row) + 256 * X_STEP * pass + offset;
        cp_async<16, Base::TOKENS == 1>(to, x_from[pass], inside, row >= tokens);
        x_from[pass] = opaque(x_from[pass] + 128 * K_SLICES);
      }
    }

    // Counts an iteration, and says whether that ended a tile.
    INLINE bool start_next_tile() {
      if (++iteration < Base::K_ITERS) return false;
      index += gridDim.x;
      find_tokens();
      return true;
    }
  };
};

}  // namespace fp4tune
