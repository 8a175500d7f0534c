// The warp-specialised GEMM for many tokens on Hopper. The weights are the A operand of wgmma, which may come from
// registers, so they are decoded there and never written out at 16 bits:
//
//   producer warp 0       activations --TMA------------> x_pipeline -------------------------> B operand
//   producer warps 1-3    packed weights --------------> weight_pipeline --decode, registers--> A operand
//   consumer warpgroups   64 rows of weights each, by all the tile's tokens
//
// k goes in k-blocks, which are 128 bytes of a token's activations. The consumers decode the next fragments while the
// tensor cores work on the last.
#pragma once

#include "epilogue/warpgroup_store.cuh"
#include "mainloop/x_block.cuh"
#include "pipeline.cuh"
#include "ptx/cluster.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/load.cuh"
#include "ptx/pdl.cuh"

namespace fp4tune {

// What the consumers' loop keeps in shared memory. Only that of mainloop/wgmma_fp8.cuh has anything.
template <class T, class Decoder, int TOKENS, int WARPGROUPS> struct LoopState {
  static constexpr int SETS_OF_SUMS = Decoder::SCALE_INTERVAL ? 2 : 1;
};

// Scheduler is a WgmmaTiling that is made from the kernel's parameters. It also has:
//   XLoader(scheduler, tile, lane), whose load(k_block, to, barrier) one warp calls, and which arrives once;
//   Chunk<Decoder>, whose load() the WEIGHT_LOADERS call and arrive in, and whose read() gives a lane's k-block;
//   prefetch<Chunk>(tile, chunk, warp, lane), which consumers call first of all, and after_pdl_wait().
template <class T, class Decoder, class Scheduler, class Epilogue, int STAGES, int WEIGHT_STAGES> struct WgmmaGemm {
  using Tiles = Scheduler;
  using Tile = typename Scheduler::Tile;
  using Chunk = typename Scheduler::template Chunk<Decoder>;
  static constexpr int TOKENS = Scheduler::TOKENS, WARPGROUPS = Scheduler::WARPGROUPS, UNROLL = Scheduler::UNROLL;
  static constexpr int MULTICAST = Scheduler::MULTICAST, SPLIT = Scheduler::SPLIT;
  static constexpr int K_BLOCKS = Scheduler::K_BLOCKS, CHUNKS = Scheduler::CHUNKS;
  static constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;
  using Loop = LoopState<T, Decoder, TOKENS, WARPGROUPS>;
  static constexpr bool IS_FP8 = Same<T, e4m3>::value;
  // A stage of activations is X_SPAN k-blocks, so that narrow tiles share a barrier. A chunk of weights spans two
  // stages or more, because ptxas serialises wgmma in a loop body with a single barrier wait.
  static constexpr int X_SPAN = IS_FP8 ? 1 : minimum(UNROLL / 2, TOKENS <= 32 ? 4 : TOKENS < 128 ? 2 : 1);
  static_assert(UNROLL % (2 * X_SPAN) == 0);
  // With split-K, the first OWNERS blocks of a cluster each finish OWNED of the tile's tokens.
  static constexpr int OWNERS = gcd(TOKENS / 8, SPLIT);
  static constexpr int OWNED = TOKENS / OWNERS;
  static constexpr int INBOX_BYTES = 4 * (SPLIT - 1) * OWNED * Scheduler::ROWS;
  static constexpr bool OWN_INBOX = INBOX_BYTES <= (32 << 10);  // a larger one takes the place of the stages
  using Results =
      WarpgroupStore<typename Scheduler::Product, Epilogue, Scheduler::COLUMNS / WARPGROUPS, gcd(OWNED, 64)>;

  struct Shared {
    struct Stages {
      XBlock<TOKENS> x[STAGES][X_SPAN];
      Chunk weights[WEIGHT_STAGES];
    };
    union {
      Stages stages;
      u8 room[(OWN_INBOX ? sizeof(Stages) : 0) + INBOX_BYTES];
    };
    alignas(16) typename Results::Staged results[WARPGROUPS];
    Pipeline<STAGES> x_pipeline;
    Pipeline<WEIGHT_STAGES> weight_pipeline;
    Mbarrier delivered;  // the sums of split-K
    Loop loop;
  };
  static constexpr int THREADS = 128 * (WARPGROUPS + 1), BLOCKS_ON_SM = 1, SHARED_BYTES = sizeof(Shared);

  const Scheduler& tiles;
  Shared& shared;
  const int warp, lane;

  INLINE explicit WgmmaGemm(const Scheduler& tiles)
      : tiles(tiles),
        shared(dynamic_shared<Shared>()),
        warp(__shfl_sync(~0u, threadIdx.x / 32, 0)),  // the shuffle puts it in a uniform register
        lane(threadIdx.x % 32) {}

  template <class Work> INLINE void for_each_tile(Work work) const { Scheduler::for_each_tile(tiles, work); }

  INLINE void produce_x() const {
    PipelineState<STAGES> at;
    pdl_wait();
    for_each_tile([&](const Tile& tile, int first, int end) {
      const typename Scheduler::XLoader loader(tiles, tile, lane);
#pragma unroll 1
      for (int k_block = first * UNROLL; k_block < minimum(end * UNROLL, K_BLOCKS); k_block += X_SPAN) {
        shared.x_pipeline.wait_until_empty(at);
#pragma unroll
        for (int i = 0; i < X_SPAN; ++i) {
          Mbarrier& full = shared.x_pipeline.full[at.slot];
          const bool inside_k = K_BLOCKS % X_SPAN == 0 || k_block + i < K_BLOCKS;
          if (inside_k) loader.load(k_block + i, shared.stages.x[at.slot][i], full);
          else if (lane == 0) mbarrier_arrive(full);
        }
        at.advance();
      }
    });
  }

  INLINE void produce_weights() const {
    PipelineState<WEIGHT_STAGES> at;
    const int thread = threadIdx.x - 32 * (CONSUMER_WARPS + 1);
    for_each_tile([&](const Tile& tile, int first, int end) {
#pragma unroll 1
      for (int chunk = first; chunk < end; ++chunk) {
        shared.weight_pipeline.wait_until_empty(at);
        Mbarrier& full = shared.weight_pipeline.full[at.slot];
        shared.stages.weights[at.slot].template load<Scheduler::WEIGHT_LOADERS>(tile, chunk, thread, full);
        at.advance();
      }
    });
    cp_async_commit();
    cp_async_wait<0>();
  }

  // Split-K. For the tokens that another block owns, each thread sends its sums to the thread of the same index there,
  // through distributed shared memory. An owner adds what it is sent in a fixed order.
  INLINE void reduce_and_store(const Tile& tile, const Results& results, const float* acc) const {
    using Inbox = Bytes<16>[SPLIT - 1][OWNED / 8][32 * CONSUMER_WARPS];
    Inbox& inbox = *reinterpret_cast<Inbox*>(shared.room + sizeof shared.room - INBOX_BYTES);
    const int rank = blockIdx.x % SPLIT;
    if (!OWN_INBOX) cluster_arrive();  // the inbox lies in the stages, so every block must be done with those
    cluster_wait();
    float own[OWNED / 2];
#pragma unroll
    for (int owner = 0; owner < OWNERS; ++owner) {
      const float* part = acc + owner * (OWNED / 2);
      if (owner == rank) {
#pragma unroll
        for (int e = 0; e < OWNED / 2; ++e) own[e] = part[e];
      } else {
#pragma unroll
        for (int j = 0; j < OWNED / 8; ++j)
          st_async_v4(&inbox[rank - (rank > owner)][j][threadIdx.x], part + 4 * j, shared.delivered, owner);
      }
    }
    if (rank >= OWNERS) return;
    mbarrier_wait(shared.delivered, 0);
#pragma unroll
    for (int sender = 0; sender < SPLIT - 1; ++sender)
#pragma unroll
      for (int j = 0; j < OWNED / 8; ++j) {
        const Bytes<16> four = inbox[sender][j][threadIdx.x];
#pragma unroll
        for (int e = 0; e < 4; ++e) own[4 * j + e] += __uint_as_float(four.word[e]);
      }
    results.template store<OWNED, false>(tile, rank * OWNED, shared.results, own);
  }

  // How far a consumer warp is in the two pipelines. It releases a stage of x only after it has taken the next.
  struct PipelineStates {
    PipelineState<STAGES> x, spent_x;
    PipelineState<WEIGHT_STAGES> weights;
  };

  INLINE void release_x(PipelineStates& at) const {
    Mbarrier& empty = shared.x_pipeline.empty[at.spent_x.slot];
    if constexpr (MULTICAST > 1) {
      if (lane < MULTICAST) mbarrier_arrive_remote(empty, lane);
    } else if (lane == 0) {
      mbarrier_arrive(empty);
    }
    at.spent_x.advance();
  }

  // Every lane arrives for its own reads. One could do so for all after __syncwarp, but racecheck cannot follow that.
  // The condition always holds. Without it the compiler orders the FP8 loop in a way that takes up to 12% longer.
  INLINE void release_weights(PipelineStates& at) const {
    __syncwarp();
    if (lane != opaque(32u)) mbarrier_arrive(shared.weight_pipeline.empty[at.weights.slot]);
    at.weights.advance();
  }

  INLINE auto read_weights(const PipelineStates& at, int in_chunk) const {
    if (in_chunk == 0) shared.weight_pipeline.wait_until_full(at.weights);
    return shared.stages.weights[at.weights.slot].read(in_chunk, warp, lane);
  }

  // Calls step(0), step(1) and so on while they return true. A loop will not do: `#pragma unroll` may be refused, and
  // ptxas would then, with no warning, decode each k-block into registers that a running wgmma still reads.
  template <int COUNT, class Step> INLINE static bool unrolled(const Step& step) {
    if constexpr (COUNT == 1) return step(0);
    else return unrolled<COUNT - 1>(step) && step(COUNT - 1);
  }

  // The main loop of one tile on 16-bit tensor cores, over its chunks from `first` to before `end`.
  template <int WIDTH>
  INLINE void sum(PipelineStates& at, const Results& results, int first, int end, float (&acc)[WIDTH / 2]) const {
    constexpr int SCALE_INTERVAL = Decoder::SCALE_INTERVAL;
    // Only one set of accumulators is ever in flight. With two, ptxas may copy the registers of a running wgmma.
    float unscaled[WIDTH / 2] = {}, scales[2] = {};
    float(&running)[WIDTH / 2] = SCALE_INTERVAL ? unscaled : acc;
    const auto drain = [&] {
      wgmma_wait<0>();
      fence_operand(running);
      if constexpr (SCALE_INTERVAL > 0)
#pragma unroll
        for (int e = 0; e < WIDTH / 2; ++e) acc[e] = fmaf(unscaled[e], scales[e / 2 % 2], acc[e]);
    };

    auto next = read_weights(at, 0);
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk) {
      // Multiplies one k-block of the chunk, reads the weights of the next, and says whether k goes on.
      const auto multiply_k_block = [&](int in_chunk) {
        const auto weights = next;
        if (in_chunk + 1 == UNROLL) release_weights(at);
        if (in_chunk + 1 < UNROLL || chunk + 1 < end) next = read_weights(at, (in_chunk + 1) % UNROLL);
        // Two steps are decoded while the tensor cores work on the last two.
#pragma unroll
        for (int j = 0; j < 4; j += 2) {
          u32 fragments[2][4];
          weights.decode(j, results.epilogue.scales, fragments[0]);
          weights.decode(j + 1, results.epilogue.scales, fragments[1]);
          fence_operand(fragments);
          if (j == 0 && in_chunk % X_SPAN == 0) shared.x_pipeline.wait_until_full(at.x);
          bool restart = false;
          if constexpr (SCALE_INTERVAL > 0) {
            restart = (64 * in_chunk + 16 * j) % SCALE_INTERVAL == 0;
            if (restart) {
              drain();
              scales[0] = weights.scale(j, 0);
              scales[1] = weights.scale(j, 1);
            }
          }
          fence_operand(running);
          wgmma_fence();
          const XBlock<TOKENS>& x = shared.stages.x[at.x.slot][in_chunk % X_SPAN];
#pragma unroll
          for (int i = 0; i < 2; ++i) wgmma<T>(running, fragments[i], x.descriptor(j + i), i > 0 || !restart);
          wgmma_commit();
        }
        // This waits for the k-block before. If drain() has waited in between, a second wait would serialise wgmma.
        if (SCALE_INTERVAL != 32) wgmma_wait<2>();
        if (in_chunk % X_SPAN == 0 && (in_chunk > 0 || chunk > first)) release_x(at);
        if ((in_chunk + 1) % X_SPAN == 0) at.x.advance();
        return K_BLOCKS % UNROLL != in_chunk + 1 || chunk < CHUNKS - 1;
      };
      if (!unrolled<UNROLL>(multiply_k_block)) break;
    }
    if (K_BLOCKS % UNROLL && end == CHUNKS) release_weights(at);
    if (K_BLOCKS % X_SPAN && end == CHUNKS) at.x.advance();
    drain();
    release_x(at);
  }

  template <int WIDTH> INLINE void multiply_tile(PipelineStates& at, const Tile& tile, int first, int end) const {
    if constexpr (WIDTH > Scheduler::WIDTH_STEP)
      if (tile.tokens() <= WIDTH - Scheduler::WIDTH_STEP)
        return multiply_tile<WIDTH - Scheduler::WIDTH_STEP>(at, tile, first, end);

    const Results results(tile);
    float acc[WIDTH / 2] = {};
    if constexpr (IS_FP8) shared.loop.template sum<WIDTH>(*this, at, tile, results.epilogue.scales, first, end, acc);
    else sum<WIDTH>(at, results, first, end, acc);
    if constexpr (SPLIT > 1) reduce_and_store(tile, results, acc);
    else results.template store<WIDTH, Scheduler::PERSISTENT || (WIDTH < TOKENS)>(tile, 0, shared.results, acc);
  }

  INLINE void consume() const {
    PipelineStates at;
    pdl_wait();  // the previous kernel may have written the bias
    tiles.after_pdl_wait();
    for_each_tile([&](const Tile& tile, int first, int end) { multiply_tile<TOKENS>(at, tile, first, end); });
    if (MULTICAST > 1) cluster_sync();  // no block leaves while another may still signal it
  }

  INLINE void run_block() const {
    // Three warps share the setting up, because one thread would take a while over all the barriers.
    if (threadIdx.x == 0) {
      shared.weight_pipeline.init(Scheduler::WEIGHT_LOADERS, 32 * CONSUMER_WARPS);
      fence_mbarrier_init();
    }
    if (threadIdx.x == 32) {
      shared.x_pipeline.init(X_SPAN, CONSUMER_WARPS * MULTICAST);
      fence_mbarrier_init();
    }
    if (SPLIT > 1) expect_delivery(shared.delivered, INBOX_BYTES, 64);
    if (!Scheduler::PERSISTENT && warp < CONSUMER_WARPS)
      for_each_tile([&](const Tile& tile, int first, int) { tiles.template prefetch<Chunk>(tile, first, warp, lane); });
    if constexpr (IS_FP8) shared.loop.init();
    __syncthreads();
    if (MULTICAST > 1) cluster_sync();
    if (SPLIT > 1 && blockIdx.x / SPLIT >= tiles.token_tiles() * Scheduler::COLUMN_TILES * tiles.batches()) return;
    if (SPLIT > 1 && OWN_INBOX) cluster_arrive();  // this is waited for before anything is sent

    // With many accumulators or several widths, the consumers need the registers that the producers can spare. Even so,
    // three warpgroups have too few for 192 tokens, and ptxas serialises that tile's wgmma.
    constexpr bool MANY = Loop::SETS_OF_SUMS * TOKENS * WARPGROUPS >= 384;
    constexpr int SPARE = !IS_FP8 ? 56 : WARPGROUPS > 2 ? 32 : TOKENS > 192 ? 24 : 40;
    constexpr bool TIGHT = WARPGROUPS > 1 && (MANY || Scheduler::WIDTH_STEP < TOKENS);
    if (warp < CONSUMER_WARPS) {
      if constexpr (TIGHT) setmaxnreg_inc<(512 - SPARE) / WARPGROUPS / 8 * 8>();
      consume();
    } else {
      if constexpr (TIGHT) setmaxnreg_dec<SPARE>();
      if (warp == CONSUMER_WARPS) produce_x();
      else produce_weights();
      if (SPLIT > 1 && OWN_INBOX) cluster_wait();
    }
  }

  template <class... Parameters> INLINE static void run(const Parameters&... parameters) {
    const Scheduler tiles(parameters...);
    WgmmaGemm(tiles).run_block();
  }
};

}  // namespace fp4tune
