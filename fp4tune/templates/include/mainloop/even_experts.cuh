// A loop for one token's experts, with about one block of each launch on every SM. Weights go straight to registers,
// one step ahead of their decoding. An mma takes two k-tiles of one strip as its 16 rows, and their activations as
// two tokens, of whose four products two count. So any number of strips fills whole tiles.
#pragma once

#include "epilogue/choice_reduction.cuh"
#include "mainloop/few_tokens.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"

namespace fp4tune {

template <class T, class Decoder, class Scheduler, class Epilogue> struct EvenExperts {
  using Product = typename Scheduler::Product;
  using Layout = typename Product::Layout;
  using Reduction = ChoiceReduction<Scheduler, Epilogue>;
  using XTiles = Bytes<16>[Scheduler::WARP_K_TILES / 2][2][16];
  static constexpr bool IS_DOWN = Product::IS_DOWN;
  static constexpr int STEPS = Scheduler::STEPS, UNROLL = Scheduler::UNROLL, STRIPS = Scheduler::STRIPS;
  static constexpr int THREADS = 32 * Scheduler::WARPS, BLOCKS_ON_SM = 1, MATRICES = Product::MATRICES;
  using StepWeights = typename Decoder::LaneWeights[UNROLL / 2][2 * STRIPS];

  struct Shared {
    alignas(128) XTiles x[Scheduler::WARPS];
    Reduction reduction;
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // Loads a lane's weights for one step after another.
  struct WeightLoader {
    const Scheduler& work;
    const u8 *codes[MATRICES], *scales[MATRICES];

    INLINE explicit WeightLoader(const Scheduler& work) : work(work) {
      const u64 strip = work.first_strip_of(work.part(0));
      const u32 code_byte = 512 * work.k_tile(0) + 16 * code_vector(work.lane / 4, work.lane % 4);
      const u32 scale_byte = Layout::SCALE_STEP * work.k_tile(0) + Decoder::LaneWeights::scales_at(work.lane);
#pragma unroll
      for (int h = 0; h < MATRICES; ++h) {
        const u8* matrix = Product::weights(work.op, 0).data[h];
        codes[h] = opaque(matrix + code_byte + strip * Layout::STRIP_BYTES);
        scales[h] = opaque(matrix + Layout::SCALES_AT + scale_byte + strip * Layout::SCALE_STRIP);
      }
    }

    INLINE void move(u64 code_bytes, u64 scale_bytes) {
#pragma unroll
      for (int h = 0; h < MATRICES; ++h) {
        codes[h] = opaque(codes[h] + code_bytes);
        scales[h] = opaque(scales[h] + scale_bytes);
      }
    }

    // Where a lane has a whole quarter of the k-tile, a short one needs no branch: the lanes past its end read the
    // first quarter again, and meet activations of zero.
    INLINE Bytes<16> load_codes(const u8* from, bool is_short) const {
      const int g = work.lane / 4, t = work.lane % 4;
      const int in_short = (t < Layout::TAIL_QUARTERS ? 128 * t : 0) + 16 * (g - code_vector(g, t));
      if (!Decoder::CODES_IN_MMA_ORDER || !is_short) return load_ordered<16, false>(from + (is_short ? in_short : 0));
      return Layout::template read_short_k_tile<FromGlobal<true, false>>(from, work.lane);
    }

    INLINE void load(int step, StepWeights& to) {
#pragma unroll
      for (int i = 0; i < UNROLL * STRIPS; ++i) {
        const int u = i / STRIPS, s = i % STRIPS, h = s % MATRICES;
        if (!work.has_k_tile(step, u) || !work.has_strip(step, s)) continue;
        const u8* from = codes[h] + s / MATRICES * Layout::STRIP_BYTES + 512 * u;
        const bool may_be_short = Layout::TAIL_QUARTERS > 0 && u == (Layout::K_TILES - 1) % UNROLL;
        auto& loaded = to[u / 2][2 * s + u % 2];
        loaded.codes = load_codes(from, may_be_short && work.k_tile(step) + u == Layout::K_TILES - 1);
        loaded.read_scales(FromGlobal<true, true, true>{},
                           scales[h] + s / MATRICES * Layout::SCALE_STRIP + Layout::SCALE_STEP * u, work.lane);
      }
      move(Scheduler::STEP_STRIPS * Layout::STRIP_BYTES + 512 * Scheduler::STEP_K_TILES,
           Scheduler::STEP_STRIPS * Layout::SCALE_STRIP + Layout::SCALE_STEP * Scheduler::STEP_K_TILES);
    }
  };

  // Each half of the warp copies one k-tile at a time, of the token's x or of its choice's hidden row.
  INLINE static void copy_x(const Scheduler& work, const T* row, XTiles& to) {
#pragma unroll
    for (int first = 0; first < Scheduler::WARP_K_TILES; first += 2) {
      const int u = first + work.lane / 16, column = 128 * (work.k_tile(0) + u) + 8 * (work.lane % 16);
      const u32 address = shared_address(to) + 256 * u + 16 * Decoder::swizzle(work.lane % 16, work.lane / 16);
      cp_async<16, true>(address, row + column, column < Product::K);
    }
    cp_async_commit();
  }

  INLINE static void run(const typename Product::Operands& op) {
    // All that can be worked out without the expert comes first, so that the loads follow closely on the PDL wait.
    Shared& shared = dynamic_shared<Shared>();
    const Scheduler work{op};
    const u32 choice = work.choice_of(work.first_part);
    const typename Product::Layer::IdAddress id(op, choice);
    const T* row = IS_DOWN ? Product::Layer::hidden(op) + choice * Product::K : op.x;
    XTiles& x = shared.x[work.warp];
    WeightLoader loader(work);
    if (!IS_DOWN) {
      // As in mainloop/direct.cuh, a branch that is never taken keeps the addresses ahead of the wait.
      if ((u64(id.high) | u64(loader.codes[0]) | u64(loader.codes[MATRICES - 1]) | u64(loader.scales[0]) |
           u64(loader.scales[MATRICES - 1])) == 0) return;
      pdl_wait();
    }
    // The routing was complete before the up launch let the down launch start, so that one reads it ahead of its wait.
    const int expert = id.expert();
    typename Reduction::Factors factors(work);
    if (!IS_DOWN) copy_x(work, row, x);
    const bool exists = expert != Scheduler::NO_EXPERT;
    if (!IS_DOWN && !exists) return cp_async_wait<0>();
    StepWeights weights[2] = {};
    loader.move(expert * u64(Layout::EXPERT_BYTES), expert * u64(Layout::EXPERT_BYTES));
    if (exists) loader.load(0, weights[0]);
    factors.load(op);
    if (IS_DOWN) {
      pdl_wait();
      if (exists) copy_x(work, row, x);
      pdl_launch_dependents();
    }
    cp_async_wait<0>();
    __syncwarp();

    if (exists) {
      float acc[STRIPS][1][4] = {};
      for_each_step<STEPS, 2>([&](int step, int buffer) {
        // As in mainloop/even.cuh, the branch waits for this step's loads, so that decoding waits for no later ones.
        const u32 zero = blockIdx.z & weights[buffer][0][0].codes.word[0];
        if (step + 1 + zero < STEPS) loader.load(step + 1, weights[1 - buffer]);
        // Any sooner, the down launch's first loads would hold up those that it waits for.
        if (!IS_DOWN && step == maximum(0, STEPS - 2)) pdl_launch_dependents();
        if (!IS_DOWN && !work.has_strip(step, 0)) return;
        const auto* own_x = x + step * Scheduler::STEP_K_TILES / 2;
#pragma unroll
        for (int pair = 0; pair < UNROLL / 2; ++pair)
          if (work.has_k_tile(step, 2 * pair))
            Decoder::template multiply_k_tile<T, 1>(weights[buffer][pair], own_x[pair], work.lane, acc);
        if (IS_DOWN) return;
        shared.reduction.put(work, work.part(step), acc);
#pragma unroll
        for (int i = 0; i < 4 * STRIPS; ++i) acc[i / 4][0][i % 4] = 0;
      });
      if (IS_DOWN) shared.reduction.put(work, work.first_part, acc);
    }
    __syncthreads();
    shared.reduction.finish(work, factors);
  }
};

}  // namespace fp4tune
