// The few-token loop whose weights and activations both pass through a multistage cp.async pipeline, so that loads run
// far ahead of the arithmetic and take no registers. Each k-slice has a pipeline of its own, and a stage is one k-tile.
// Dense layers and experts both run it. With a persistent scheduler, the pipeline runs on from one tile into the next.
#pragma once

#include "mainloop/few_tokens.cuh"
#include "ptx/cp_async.cuh"

namespace fp4tune {

// The scheduler's Loads say what is copied next. Of its i-th copy, has(i) says whether it is made and k_iter(i) which
// iteration of a tile it is for. Once they have ended(), the copies are empty.
template <class T, class Decoder, class Scheduler, class Epilogue, int STAGES> struct RingGemm {
  using Layout = typename Scheduler::Layout;
  using Reduction = typename Scheduler::template Reduction<Epilogue>;
  using SliceSums = typename Reduction::SliceSums;
  static constexpr int STRIPS = 2 * Scheduler::TILES, ROW_WARPS = Scheduler::ROW_WARPS, K_ITERS = Scheduler::K_ITERS;
  static constexpr int AHEAD = STAGES - 1;
  static constexpr int EARLY = Scheduler::EARLY_WEIGHTS ? minimum(AHEAD, K_ITERS) : 0;  // stages before the PDL wait
  // A lane copies one vector of each strip's codes, and one piece of one scale tile in each pass.
  static constexpr int PIECE_BYTES = Layout::SCALE_COPY_BYTES, PIECES = Layout::SCALE_TILE_BYTES / PIECE_BYTES;
  static constexpr int STRIPS_IN_PASS = 32 / PIECES;

  struct Tiles {
    typename Scheduler::XTile x;
    CodeTile codes[ROW_WARPS][STRIPS];
    typename Decoder::ScaleTile scales[ROW_WARPS][STRIPS];
  };
  // The sums take the place of the whole pipeline or, if that runs on, of the stage that was multiplied last.
  union alignas(128) Stage {
    Tiles tiles;
    u8 sums[Scheduler::PERSISTENT ? sizeof(SliceSums) : 1];
  };
  union SliceMemory {
    Stage stages[STAGES];
    SliceSums sums;
  };
  static constexpr int THREADS = Scheduler::THREADS, BLOCKS_ON_SM = Scheduler::BLOCKS_ON_SM;
  static constexpr int SHARED_BYTES = Scheduler::SLICES * sizeof(SliceMemory) + Reduction::SPLIT_BYTES;

  INLINE static void run(const typename Scheduler::Operands& op) {
    const Scheduler work(op);
    if (work.idle()) return;
    const int lane = work.at.lane, row_warp = work.at.row_warp;
    SliceMemory* memory = &dynamic_shared<SliceMemory>();
    Tiles& first_stage = memory[work.at.slice].stages[0].tiles;
    const auto strips_of = [&](int index) -> typename Scheduler::Strips {
      return {work.weights(index), work.first_tile(index), u32(work.k_tile(0)), u32(16 * lane),
              u32(lane % PIECES * PIECE_BYTES)};
    };
    auto strips = strips_of(blockIdx.x);
    const u32 codes_to = opaque(shared_address(first_stage.codes[row_warp]) + 16 * lane);
    const u32 scales_to = opaque(shared_address(first_stage.scales[row_warp]) + PIECE_BYTES * lane);
    typename Scheduler::Loads loads(work, first_stage.x);

    const auto copy_weights = [&](int k_iter, int stage) {
      const bool skip = loads.ended() || !work.inside_k(k_iter);
      const u32 offset = stage * sizeof(Stage);
      if (Layout::TAIL_QUARTERS == 0 || work.k_tile(k_iter) != Layout::K_TILES - 1) {
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip)
          cp_async<16>(codes_to + offset + 512 * strip, strips.codes(strip), true, skip);
      } else if constexpr (Layout::TAIL_QUARTERS > 0) {
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip)
          Layout::copy_short_k_tile(codes_to - 16 * lane + offset + 512 * strip, strips.codes(strip) - 16 * lane, lane,
                                    skip);
      }
#pragma unroll
      for (int first = 0; first < STRIPS; first += STRIPS_IN_PASS)
        cp_async<PIECE_BYTES>(scales_to + offset + first * sizeof(typename Decoder::ScaleTile),
                              strips.scales(first + lane / PIECES), true,
                              skip || lane >= PIECES * minimum(STRIPS_IN_PASS, STRIPS - first));
      strips.advance(Scheduler::K_STRIDE);
    };
    const auto copy_x = [&](int stage) {
      loads.copy_x(stage * sizeof(Stage));
      if constexpr (Scheduler::PERSISTENT)
        if (loads.start_next_tile()) strips = strips_of(loads.index);
    };

#pragma unroll
    for (int i = 0; i < EARLY; ++i) copy_weights(i, i);
    work.before_activations();
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      if (i >= EARLY && loads.has(i)) copy_weights(loads.k_iter(i), i);
      if (loads.has(i)) copy_x(i);
      cp_async_commit();
    }

    int next_stage = 0;
#pragma unroll 1
    for (int index = blockIdx.x; work.has_tile(index); index += gridDim.x) {
      const auto tile = work.tile(index);
      const Epilogue epilogue(op, tile.expert());
      const Reduction reduction(tile, epilogue);
      typename Scheduler::Accumulators acc = {};
      int k_iter = 0, stage = next_stage, spent = stage ? stage - 1 : AHEAD;
#pragma unroll 1
      for (; k_iter < K_ITERS; ++k_iter, spent = stage, stage = stage == AHEAD ? 0 : stage + 1) {
        cp_async_wait<AHEAD - 1>();
        sync_slice<ROW_WARPS>(work.at.slice);  // this iteration's stage is full, and the last one's is free
        if (loads.has(k_iter + AHEAD)) {
          copy_weights(loads.k_iter(k_iter + AHEAD), spent);
          copy_x(spent);
        }
        cp_async_commit();
        if (!work.inside_k(k_iter)) continue;
        const Tiles& from = memory[work.at.slice].stages[stage].tiles;
        typename Decoder::LaneWeights weights[STRIPS];
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) {
          const u8* scales = reinterpret_cast<const u8*>(&from.scales[row_warp][strip]);
          weights[strip].codes = from.codes[row_warp][strip][code_vector(lane / 4, lane % 4)];
          weights[strip].read_scales(FromShared{}, scales + Decoder::LaneWeights::scales_at(lane), lane);
        }
        if constexpr (Scheduler::PERSISTENT) tile.template multiply<T, Decoder>(weights, from.x, acc);
        else Decoder::template multiply_k_tile<T, Scheduler::TOKEN_TILES>(weights, from.x, lane, acc);
      }
      if (!Scheduler::PERSISTENT || Scheduler::SLICES > 1) sync_slice<ROW_WARPS>(work.at.slice);
      work.finish(reduction, acc, [&](int slice) -> SliceSums& {
        return Scheduler::PERSISTENT ? reinterpret_cast<SliceSums&>(memory[slice].stages[spent]) : memory[slice].sums;
      });
      if (!Scheduler::PERSISTENT) break;
      next_stage = stage;
    }
  }
};

}  // namespace fp4tune
