// A few-token loop for a grid that is resident all at once. Weights go straight to registers, one step ahead of their
// decoding, and a warp's loads run on from one span of rows into the next.
#pragma once

#include "epilogue/block_reduction.cuh"
#include "mainloop/few_tokens.cuh"
#include "ptx/cp_async.cuh"

namespace fp4tune {

template <class T, class Decoder, class Scheduler, class Epilogue, int RESIDENT_BLOCKS> struct EvenGemm {
  using Product = typename Scheduler::Product;
  using Operands = typename Product::Operands;
  using Layout = typename Product::Layout;
  using Division = typename Scheduler::Division;
  using Step = typename Scheduler::Step;
  using XTile = typename Scheduler::XTile;
  using Reduction = BlockReduction<Scheduler, Epilogue>;
  using SliceSums = typename Reduction::SliceSums;
  static constexpr int M = Product::M, MATRICES = Product::MATRICES, TOKEN_TILES = Scheduler::TOKEN_TILES;
  static constexpr int UNROLL = Scheduler::UNROLL, ROW_WARPS = Scheduler::ROW_WARPS, K_STRIDE = Scheduler::K_STRIDE;
  static constexpr int STEPS = Scheduler::PASSES * Scheduler::K_ITERS;
  static constexpr int THREADS = Scheduler::THREADS, BLOCKS_ON_SM = RESIDENT_BLOCKS;
  using StepWeights = typename Decoder::LaneWeights[UNROLL][2 * Scheduler::TILES];
  using Accumulators = float[Scheduler::TILES][TOKEN_TILES][4];

  // With many tokens the warps of a k-slice share one copy of the activations. With few, that is not worth a barrier.
  static constexpr int X_WARPS = M >= 8 ? ROW_WARPS : 1;
  static constexpr int X_BYTES = THREADS / 32 / X_WARPS * 2 * UNROLL * sizeof(XTile);
  // Many tokens' sums are large, so they take the activations' place if no pass needs that any more.
  static constexpr bool SUMS_REPLACE_X = M >= 8 && Scheduler::PASSES == 1;
  static constexpr int SUMS_AT = SUMS_REPLACE_X ? 0 : X_BYTES;
  static constexpr int SHARED_BYTES =
      maximum<int>(X_BYTES, SUMS_AT + Scheduler::SLICES * sizeof(SliceSums)) + Reduction::SPLIT_BYTES;

  // Loads a lane's weights for one step after another.
  struct WeightLoader {
    const Operands& op;
    const int slice, lane;
    Step at;
    const u8* codes[MATRICES];
    const u8* scales[MATRICES];

    INLINE WeightLoader(const Operands& op, int slice, int lane, Step at) : op(op), slice(slice), lane(lane), at(at) {
      start_pass();
    }

    INLINE void start_pass() {
      const u32 code_byte = 512 * Division::first_k_tile(slice, 0) + 16 * code_vector(lane / 4, lane % 4);
      const u32 scale_byte =
          Layout::SCALE_STEP * Division::first_k_tile(slice, 0) + Decoder::LaneWeights::scales_at(lane);
#pragma unroll
      for (int h = 0; h < MATRICES; ++h) {
        const u8* matrix = Product::weights(op).data[h];
        codes[h] = opaque(matrix + at.first_strip * u64(Layout::STRIP_BYTES) + code_byte);
        scales[h] = opaque(matrix + Layout::SCALES_AT + at.first_strip * Layout::SCALE_STRIP + scale_byte);
      }
    }

    INLINE void load_step(StepWeights& to) {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        if (!Division::inside(Division::first_k_tile(slice, at.k_iter) + u)) continue;
#pragma unroll
        for (int strip = 0; strip < Scheduler::WARP_STRIPS; ++strip) {
          if (!at.has(strip)) continue;
          const int h = strip % MATRICES, in_span = strip / MATRICES;
          to[u][strip].codes = load_ordered<16, false>(codes[h] + in_span * Layout::STRIP_BYTES + 512 * u);
          to[u][strip].read_scales(FromGlobal<true, true, true>{},
                                   scales[h] + in_span * Layout::SCALE_STRIP + Layout::SCALE_STEP * u, lane);
        }
      }
      const bool ends_pass = at.ends_pass();
      at.advance();
      if (ends_pass) return start_pass();
#pragma unroll
      for (int h = 0; h < MATRICES; ++h) {
        codes[h] = opaque(codes[h] + 512 * K_STRIDE);
        scales[h] = opaque(scales[h] + Layout::SCALE_STEP * K_STRIDE);
      }
    }
  };

  // Moves the accumulators of a span to where the reduction finds them, and leaves zeros.
  INLINE static void put_sums(Accumulators& acc, const Step& at, int first_column, SliceSums& sums) {
#pragma unroll
    for (int e = 0; e < Scheduler::WARP_STRIPS * TOKEN_TILES * 2; ++e) {
      const int strip = e / 2 / TOKEN_TILES, j = e / 2 % TOKEN_TILES;
      const int token = 8 * j + threadIdx.x % 4 * 2 + e % 2;
      const int column = 8 * (at.first_strip + strip / MATRICES) + threadIdx.x % 32 / 4;
      float& sum = acc[strip / 2][j][strip % 2 * 2 + e % 2];
      if (token < M && at.has(strip)) sums[token][strip % MATRICES * Scheduler::COLUMNS + column - first_column] = sum;
      sum = 0;
    }
  }

  INLINE static void run(const Operands& op) {
    const int lane = threadIdx.x % 32;
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle puts it in a uniform register
    const int slice = warp / ROW_WARPS;
    const u32 first_span = Scheduler::Split::tile() * Scheduler::BLOCK_SPANS;
    Step at(first_span + warp % ROW_WARPS);
    StepWeights weights[2] = {};
    WeightLoader loader(op, slice, lane, at);
    loader.load_step(weights[0]);
    const Epilogue epilogue(op);

    auto& x_stages = (&dynamic_shared<XTile[2][UNROLL]>())[warp / X_WARPS];
    typename Scheduler::template XLoader<32 * X_WARPS, (M < 8)> x(
        op, x_stages[0][0], 0, Division::first_k_tile(slice, 0), threadIdx.x % (32 * X_WARPS));
    Scheduler::before_activations();
    x.copy_iteration(0);
    const int first_column = 8 * Scheduler::first_strip_of(first_span);
    const typename Product::Tile tile{op, 0, first_column};
    const Reduction reduction(tile, epilogue);
    SliceSums* sums = reinterpret_cast<SliceSums*>(&dynamic_shared<u8>() + SUMS_AT);

    Accumulators acc = {};
    for_each_step<STEPS, 2>([&](int step, int buffer) {
      // ptxas counts all of a loop's loads on one scoreboard, so a wait for this step's would also wait for the next
      // step's, if those had started. blockIdx.z is zero, but it makes the branch wait for this step's first.
      const u32 zero = blockIdx.z & weights[buffer][0][0].codes.word[0];
      if (step + 1 + zero < STEPS) loader.load_step(weights[1 - buffer]);
      cp_async_wait<0>();
      sync_slice<X_WARPS>(slice);
      if (step + 1 < STEPS) {
        x.advance(at.ends_pass() ? K_STRIDE * (1 - Scheduler::K_ITERS) : K_STRIDE);
        x.copy_iteration(1 - buffer);
      }
      // Where spans and k divide evenly, this loop has no branch. ptxas then merges two steps, takes up to 30 more
      // registers and may spill, which costs up to 15% on an H200. The knob `equal` chooses a grid with or without
      // that.
#pragma unroll
      for (int u = 0; u < UNROLL; ++u)
        if (Division::inside(Division::first_k_tile(slice, at.k_iter) + u))
          Decoder::template multiply_k_tile<T, TOKEN_TILES>(weights[buffer][u], x_stages[buffer][u], lane, acc);
      if (at.ends_pass()) put_sums(acc, at, first_column, sums[slice]);
      at.advance();
    });

    if (SUMS_REPLACE_X) __syncthreads();
    if (Scheduler::PASSES == 1) put_sums(acc, at, first_column, sums[slice]);
    const int end_column = minimum<int>(Product::N, 8 * Scheduler::first_strip_of(first_span + Scheduler::BLOCK_SPANS));
    reduction.finish(end_column, [&](int s) -> SliceSums& { return sums[s]; });
  }
};

}  // namespace fp4tune
