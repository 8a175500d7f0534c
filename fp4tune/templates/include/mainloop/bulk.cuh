// A warp-specialised few-token loop for experts. One producer warp streams weights and activations into a multistage
// pipeline with TMA bulk copies, so the consumer warps spend their instructions on decoding and on mma.sync alone.
#pragma once

#include "experts/layer.cuh"
#include "mainloop/few_tokens.cuh"
#include "pipeline.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"

namespace fp4tune {

// A stage holds one chunk of a tile: ITERS k-tiles for each k-slice.
template <class T, class Decoder, class Scheduler, class Epilogue, class Routing, int ITERS, int STAGES>
struct BulkGemm {
  using Product = typename Scheduler::Product;
  using Layout = typename Product::Layout;
  using Reduction = typename Scheduler::template Reduction<Epilogue>;
  static constexpr int SLICES = Scheduler::SLICES, ROW_WARPS = Scheduler::ROW_WARPS, WARPS = Scheduler::WARPS;
  static constexpr int WARP_STRIPS = 2 * Scheduler::TILES, STRIPS = WARP_STRIPS * ROW_WARPS;
  static constexpr int STAGE_K_TILES = minimum(ITERS * SLICES, Layout::K_TILES);
  static constexpr int CHUNKS = ceil_div(Layout::K_TILES, STAGE_K_TILES);
  static constexpr int PITCH = 16 * STAGE_K_TILES + 1;  // of a token's activations, padded against bank conflicts
  static constexpr bool SCALES_BY_TMA = Layout::SCALE_COPY_BYTES == 16;  // others are not aligned for it
  // Starting a copy takes about 35 ns, so each should be of several KB. Where a stage holds whole neighbouring strips,
  // one copy takes a RUN of them.
  static constexpr bool CONTIGUOUS = CHUNKS == 1 && Layout::TAIL_QUARTERS == 0 && Product::MATRICES == 1;
  static constexpr int RUN = CONTIGUOUS && Product::N % Scheduler::COLUMNS == 0 ? STRIPS : 1;
  using XRows = Bytes<16>[Scheduler::TOKENS][PITCH];

  struct alignas(128) Stage {
    CodeTile codes[STRIPS][STAGE_K_TILES];
    XRows x;
    typename Decoder::ScaleTile scales[STRIPS][Decoder::ONE_SCALE_TILE ? 1 : STAGE_K_TILES];
  };
  struct Shared {
    Stage stages[STAGES];
    typename Reduction::WarpSums sums[maximum(1, WARPS - ROW_WARPS)];
    Pipeline<STAGES> pipeline;
  };
  static constexpr int THREADS = 32 * (WARPS + 1), SHARED_BYTES = sizeof(Shared);
  static constexpr int BLOCKS_ON_SM = minimum((Scheduler::WARPS_ON_SM + 2) / (WARPS + 1), 16);

  // What one lane of the producer warp copies of a tile: part of a strip, and perhaps a token's activations.
  struct Copies {
    static constexpr int STRIP_LANES = 32 / STRIPS;
    static_assert(32 % STRIPS == 0);
    int lane, strip, in_strip, tokens;
    const u8 *codes, *scales;
    const T* row;

    INLINE Copies(const Scheduler& work, int index)
        : lane(work.at.lane), strip(lane / STRIP_LANES), in_strip(lane % STRIP_LANES) {
      const Segment segment = work.segment_of(index);
      const int first_tile = work.column_of(index, 0) / (16 / Product::MATRICES);
      const typename Scheduler::Strips strips(Product::weights(work.op, segment.expert), first_tile, 0);
      codes = strips.codes(strip);
      scales = strips.scales(strip);
      tokens = segment.count;
      row = work.input_row(work.routing.pair(segment.first + minimum(lane, tokens - 1)));
    }

    INLINE static u32 code_bytes(int chunk) {
      return chunk < CHUNKS - 1 ? 512 * STAGE_K_TILES : Layout::STRIP_BYTES - 512 * STAGE_K_TILES * (CHUNKS - 1);
    }
    INLINE static u32 scale_bytes(int chunk) {
      return sizeof(typename Decoder::ScaleTile) * (Decoder::ONE_SCALE_TILE ? 1 : (code_bytes(chunk) + 511) / 512);
    }

    INLINE void copy_weights(int chunk, Stage& to, Mbarrier& full) const {
      const u8* own_scales = scales + Layout::SCALE_STEP * STAGE_K_TILES * chunk;
      if (in_strip == 0 && strip % RUN == 0) {
        tma_load_once(to.codes[strip], codes + 512 * STAGE_K_TILES * chunk, RUN * code_bytes(chunk), full);
        if constexpr (SCALES_BY_TMA) tma_load_once(to.scales[strip], own_scales, RUN * scale_bytes(chunk), full);
      }
      if constexpr (!SCALES_BY_TMA) {
#pragma unroll
        for (int first = 0; first < sizeof to.scales[0]; first += 8 * STRIP_LANES) {
          const int byte = first + 8 * in_strip;
          cp_async<8>(shared_address(to.scales[strip]) + byte, own_scales + byte, true, byte >= scale_bytes(chunk));
        }
        cp_async_mbarrier_arrive(full);
      }
    }

    // Rows past the segment's last are left as they are: they reach only accumulators that are never stored.
    INLINE void copy_x_and_arrive(int chunk, Stage& to, Mbarrier& full) const {
      constexpr int LAST_VECTORS = Product::K / 8 - 16 * STAGE_K_TILES * (CHUNKS - 1);
      const u32 bytes = 16 * (chunk < CHUNKS - 1 ? 16 * STAGE_K_TILES : LAST_VECTORS);
      if (lane < tokens) {
        Bytes<16>* own = to.x[lane];
        tma_load_1d(own, row + 128 * STAGE_K_TILES * chunk, bytes, full);
        if (LAST_VECTORS % 16 && chunk == CHUNKS - 1) {  // the padding of the last k-tile must meet zeros
#pragma unroll
          for (int i = LAST_VECTORS; i < 16 * ceil_div(LAST_VECTORS, 16); ++i) own[i] = {};
          fence_proxy_async();
        }
      }
      __syncwarp();
      const u32 strip_bytes = code_bytes(chunk) + (SCALES_BY_TMA ? scale_bytes(chunk) : 0);
      if (lane == 0) mbarrier_arrive_expect_tx(full, STRIPS * strip_bytes + tokens * bytes);
      else mbarrier_arrive(full);
    }
  };

  INLINE static void produce(const Scheduler& work, Shared& shared) {
    // The down launch fetches its first tile's weights while the up launch still runs.
    constexpr int EARLY = Product::IS_DOWN ? minimum(CHUNKS, STAGES) : 0;
    PipelineState<STAGES> state;
#pragma unroll 1
    for (int index = blockIdx.x; index < work.tiles; index += gridDim.x) {
      const Copies copies(work, index);
      const int early = index == blockIdx.x ? EARLY : 0;
#pragma unroll 1
      for (int chunk = 0; chunk < early; ++chunk)
        copies.copy_weights(chunk, shared.stages[chunk], shared.pipeline.full[chunk]);
      if (early) pdl_wait();
#pragma unroll 1
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        Mbarrier& full = shared.pipeline.full[state.slot];
        shared.pipeline.wait_until_empty(state);
        if (chunk >= early) copies.copy_weights(chunk, shared.stages[state.slot], full);
        copies.copy_x_and_arrive(chunk, shared.stages[state.slot], full);
        state.advance();
      }
    }
    if constexpr (!SCALES_BY_TMA) {
      cp_async_commit();
      cp_async_wait<0>();
    }
  }

  // A lane's codes of a short last k-tile, which is in shared memory as it lies in the stack.
  INLINE static Bytes<16> short_k_tile(const CodeTile& codes, int lane) {
    if (!Decoder::CODES_IN_MMA_ORDER) return codes[lane % 4 * 8 + lane / 4];
    Bytes<16> words = {};
#pragma unroll
    for (int quarter = 0; quarter < Layout::TAIL_QUARTERS; ++quarter)
      words.word[quarter] = codes[8 * quarter + lane / 4].word[lane % 4];
    return words;
  }

  INLINE static void consume(const Scheduler& work, Shared& shared) {
    const int lane = work.at.lane, row_warp = work.at.row_warp;
    PipelineState<STAGES> state;
#pragma unroll 1
    for (int index = blockIdx.x; index < work.tiles; index += gridDim.x) {
      const auto tile = work.tile(index);
      const Epilogue epilogue(work.op, tile.expert());
      const Reduction reduction(tile, epilogue);
      typename Scheduler::Accumulators acc = {};
      if (Product::IS_DOWN && index == blockIdx.x) {
        pdl_wait();
        pdl_launch_dependents();
      }
#pragma unroll 1
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        shared.pipeline.wait_until_full(state);
        const Stage& from = shared.stages[state.slot];
#pragma unroll
        for (int k_iter = 0; k_iter < ceil_div(STAGE_K_TILES, SLICES); ++k_iter) {
          const int in_stage = work.k_tile(k_iter), k_tile = chunk * STAGE_K_TILES + in_stage;
          if (Layout::K_TILES % (ITERS * SLICES) && k_tile >= Layout::K_TILES) break;
          const bool is_short = Layout::TAIL_QUARTERS > 0 && k_tile == Layout::K_TILES - 1;
          typename Decoder::LaneWeights weights[WARP_STRIPS];
#pragma unroll
          for (int i = 0; i < WARP_STRIPS; ++i) {
            const int strip = row_warp * WARP_STRIPS + i;
            const CodeTile& codes = from.codes[strip][in_stage];
            const u8* scales = reinterpret_cast<const u8*>(&from.scales[strip][Decoder::ONE_SCALE_TILE ? 0 : in_stage]);
            weights[i].codes = codes[code_vector(lane / 4, lane % 4)];
            weights[i].read_scales(FromShared{}, scales + Decoder::LaneWeights::scales_at(lane), lane);
            if (is_short) weights[i].codes = short_k_tile(codes, lane);
          }
          const XRows& x = *reinterpret_cast<const XRows*>(&from.x[0][16 * in_stage]);
          tile.template multiply<T, Decoder>(weights, x, acc);
        }
        __syncwarp();
        mbarrier_arrive(shared.pipeline.empty[state.slot]);
        state.advance();
      }
      const auto sums_of = [&](int slice) -> typename Reduction::WarpSums& {
        return shared.sums[(slice - 1) * ROW_WARPS + row_warp];
      };
      reduction.finish(acc, sums_of, [&] { named_barrier_sync(1 + row_warp, 32 * SLICES); });
    }
  }

  INLINE static void run(const typename Product::Operands& op) {
    Shared& shared = dynamic_shared<Shared>();
    if (threadIdx.x == 0) {
      // Every lane arrives for itself, because racecheck does not see that one lane can speak for its warp.
      shared.pipeline.init(SCALES_BY_TMA ? 32 : 64, 32 * WARPS);
      fence_mbarrier_init();
    }
    __syncthreads();
    // The routing was complete before the up launch let the down launch start, so that one reads it ahead of its wait.
    if (!Product::IS_DOWN) {
      pdl_wait();
      pdl_launch_dependents();
    }
    const Scheduler work(op, Routing::template read<THREADS>(op));
    if (blockIdx.x >= work.tiles) pdl_wait();  // the next kernel's wait must cover the previous one too
    else if (work.at.slice < SLICES) consume(work, shared);
    else produce(work, shared);
  }
};

}  // namespace fp4tune
