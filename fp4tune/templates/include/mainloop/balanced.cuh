// A leaner warp-specialised wgmma GEMM, for a few dozen tokens, where issuing instructions sets the pace. The consumer
// warpgroups come first. Of the four warps after them, the last loads activations, and the others each load one
// warpgroup's weights.
#pragma once

#include "epilogue/warpgroup_store.cuh"
#include "mainloop/packed_chunk.cuh"
#include "mainloop/x_block.cuh"
#include "pipeline.cuh"
#include "ptx/cluster.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tensor_map.cuh"

namespace fp4tune {

template <class T, class Decoder, class Scheduler, class Epilogue, int STAGES, int WEIGHT_STAGES> struct BalancedGemm {
  using Product = typename Scheduler::Product;
  using Operands = typename Product::Operands;
  using Layout = typename Product::Layout;
  using Tile = typename Product::Tile;
  using Pass = typename Scheduler::Pass;
  using Chunk = PackedChunk<Decoder, Product, 8, 2, Product::N % Scheduler::COLUMNS == 0>;
  static constexpr int TOKENS = Scheduler::TOKENS, GROUPS = Scheduler::GROUPS, K_GROUPS = Scheduler::K_GROUPS;
  static constexpr int WARPGROUPS = GROUPS * K_GROUPS, PARTS = Scheduler::PARTS, PASSES = Scheduler::PASSES;
  static constexpr int SCALE_INTERVAL = Decoder::SCALE_INTERVAL;
  // The warpgroups of the first OWNERS parts of k each finish up to OWNED of a tile's tokens.
  static constexpr int OWNED = 8 * ceil_div(TOKENS / 8, PARTS);
  static constexpr int OWNERS = ceil_div(TOKENS, OWNED);
  using Results = WarpgroupStore<Product, Epilogue, Scheduler::COLUMNS, minimum(OWNED, 32)>;
  static_assert(WARPGROUPS <= 3);

  struct Shared {
    XBlock<TOKENS> x[K_GROUPS][STAGES][2];  // a stage is a k-tile
    Chunk weights[WARPGROUPS][WEIGHT_STAGES];
    Bytes<16> inbox[WARPGROUPS][PARTS > 1 ? (PARTS - 1) * OWNED / 8 * 128 : 1];  // [sender][8 tokens][thread]
    alignas(16) typename Results::Staged results[WARPGROUPS];
    Pipeline<STAGES> x_pipelines[K_GROUPS];
    Pipeline<WEIGHT_STAGES> weight_pipelines[WARPGROUPS];
    Mbarrier delivered[WARPGROUPS];  // the warpgroup's inbox is full
    Mbarrier emptied[WARPGROUPS];    // the inboxes that it sends to have been read
  };
  static constexpr int THREADS = 128 * (WARPGROUPS + 1), BLOCKS_ON_SM = 1, SHARED_BYTES = sizeof(Shared);

  const Operands& op;
  const TensorMap& x;
  Shared& shared;
  const int warp, lane;
  const int group;  // the consumer warpgroup that this warp belongs to or loads for; WARPGROUPS and up in other warps
  mutable bool has_waited = false;

  INLINE BalancedGemm(const Operands& op, const TensorMap& x)
      : op(op),
        x(x),
        shared(dynamic_shared<Shared>()),
        warp(__shfl_sync(~0u, threadIdx.x / 32, 0)),  // the shuffle puts it in a uniform register
        lane(threadIdx.x % 32),
        group(warp < 4 * WARPGROUPS ? warp / 4 : warp % 4) {}

  INLINE int k_group() const { return K_GROUPS > 1 ? group : 0; }
  INLINE int row_group() const { return K_GROUPS > 1 ? 0 : group; }
  INLINE static int part_of(int k_group) { return Scheduler::part_of(k_group); }
  INLINE static int k_tiles_in(u32 part) { return Scheduler::k_tiles_in(part); }
  INLINE typename Chunk::Strips strips_of(const Pass& pass, int part) const {
    return {Product::weights(op), 4 * (pass.row_tile + row_group()), u32(Scheduler::first_k_tile(part))};
  }

  // Waits, the first time, until every block of the cluster has set up its barriers. Only the consumers need that. But
  // racecheck holds them until the producers have come too, so these must not put it off beyond their first pass.
  INLINE void wait_for_cluster() const {
    if (PARTS > 1 && !has_waited) cluster_wait();
    has_waited = true;
  }

  INLINE void produce_x() const {
    PipelineState<STAGES> at[K_GROUPS];
    prefetch_tensor_map(x);
    pdl_wait();
    Scheduler::for_each_pass(0, [&](const Pass&) {
#pragma unroll 1
      for (int i = 0; i < ceil_div(Scheduler::K_TILES, PARTS); ++i)
#pragma unroll
        for (int g = 0; g < K_GROUPS; ++g) {
          if (i >= k_tiles_in(part_of(g))) continue;
          shared.x_pipelines[g].wait_until_empty(at[g]);
          Mbarrier& full = shared.x_pipelines[g].full[at[g].slot];
          const int column = 128 * (Scheduler::first_k_tile(part_of(g)) + i);
          if (elect_one()) {
            mbarrier_arrive_expect_tx(full, 2 * sizeof(XBlock<TOKENS>));
            tma_load_2d<1>(&shared.x[g][at[g].slot][0], x, Scheduler::first_token(), column, full);
            tma_load_2d<1>(&shared.x[g][at[g].slot][1], x, Scheduler::first_token(), column + 64, full);
          }
          at[g].advance();
        }
      wait_for_cluster();
    });
  }

  // One lane starts a TMA copy of each strip's codes, and four lanes copy each strip's scales with cp.async.
  INLINE void produce_weights() const {
    constexpr int PIECE_BYTES = Layout::SCALE_COPY_BYTES;
    auto& pipeline = shared.weight_pipelines[group];
    PipelineState<WEIGHT_STAGES> at;
    const int part = part_of(k_group());
    Scheduler::for_each_pass(row_group(), [&](const Pass& pass) {
      const auto strips = strips_of(pass, part);
      const u8* scales = strips.scales(lane / 4) + lane % 4 * PIECE_BYTES;
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles_in(part); k_tile += 2, scales += 2 * Layout::SCALE_STEP) {
        const int k_tiles = minimum(2, k_tiles_in(part) - k_tile);
        Chunk& to = shared.weights[group][at.slot];
        Mbarrier& full = pipeline.full[at.slot];
        pipeline.wait_until_empty(at);
        if (elect_one()) {
          mbarrier_expect_tx(full, 8 * 512 * k_tiles);
#pragma unroll
          for (int strip = 0; strip < 8; ++strip)
            tma_load_once(to.codes[strip], strips.codes(strip, k_tile), 512 * k_tiles, full);
        }
        const u32 scales_to = shared_address(to.scales[lane / 4]) + lane % 4 * PIECE_BYTES;
#pragma unroll
        for (int byte = 0; byte < sizeof to.scales[0]; byte += 4 * PIECE_BYTES)
          if (byte + lane % 4 * PIECE_BYTES < (Decoder::ONE_SCALE_TILE ? 1 : k_tiles) * sizeof to.scales[0][0])
            cp_async<PIECE_BYTES, false, true>(scales_to + byte, scales + byte);
        cp_async_mbarrier_arrive(full);
        at.advance();
      }
      wait_for_cluster();
    });
    cp_async_commit();
    cp_async_wait<0>();
  }

  // Split-K. For the tokens that another warpgroup owns, each thread sends its sums to the thread of the same index
  // there. An owner adds what it is sent in a fixed order.
  INLINE void finish(const Pass& pass, const Tile& tile, const Results& results, const float* acc) const {
    if constexpr (PARTS == 1) return results.template store<TOKENS, true>(tile, 0, shared.results, acc);
    const int part = part_of(k_group()), thread = threadIdx.x % 128;
    if (pass.number == 0) wait_for_cluster();
    else mbarrier_wait(shared.emptied[group], (pass.number - 1) % 2);
    float own[OWNED / 2] = {};
#pragma unroll
    for (int owner = 0; owner < OWNERS; ++owner) {
      const int tokens = minimum(OWNED, TOKENS - owner * OWNED), peer = K_GROUPS > 1 ? owner % K_GROUPS : group;
      const float* sums = acc + owner * (OWNED / 2);
      if (owner == part) {
#pragma unroll
        for (int e = 0; e < OWNED / 2; ++e)
          if (e < tokens / 2) own[e] = sums[e];
      } else {
        Bytes<16>* to = &shared.inbox[peer][(part - (part > owner)) * (OWNED / 8 * 128) + thread];
#pragma unroll
        for (int j = 0; j < OWNED / 8; ++j)
          if (j < tokens / 8) st_async_v4(to + 128 * j, sums + 4 * j, shared.delivered[peer], owner / K_GROUPS);
      }
    }
    if (part >= OWNERS) return;
    const int tokens = minimum(OWNED, TOKENS - part * OWNED);
    if (thread == 0) mbarrier_arrive_expect_tx(shared.delivered[group], (PARTS - 1) * tokens * 64 * 4);
    mbarrier_wait(shared.delivered[group], pass.number % 2);
#pragma unroll
    for (int i = 0; i < (PARTS - 1) * OWNED / 8; ++i) {
      const Bytes<16> four = shared.inbox[group][128 * i + thread];
#pragma unroll
      for (int e = 0; e < 4; ++e) own[4 * i % (OWNED / 2) + e] += __uint_as_float(four.word[e]);
    }
    if (TOKENS % OWNED && tokens < OWNED)
      results.template store<maximum(TOKENS % OWNED, 8), true>(tile, part * OWNED, shared.results, own);
    else results.template store<OWNED, true>(tile, part * OWNED, shared.results, own);
    // The barrier in store() has shown that all of the warpgroup has read its inbox.
    if (pass.again && thread < PARTS)
      mbarrier_arrive_remote(shared.emptied[K_GROUPS > 1 ? thread % K_GROUPS : group], thread / K_GROUPS);
  }

  // How far a consumer warp is in its two pipelines.
  struct PipelineStates {
    PipelineState<STAGES> x;
    PipelineState<WEIGHT_STAGES> weights;
  };

  struct KTile {
    typename Decoder::template KBlock<ScaleSharing::k_tile> halves[2];
  };

  INLINE KTile read(const PipelineStates& at, int in_chunk) const {
    const Chunk& chunk = shared.weights[group][at.weights.slot];
    return {{chunk.template read<ScaleSharing::k_tile>(2 * in_chunk, warp % 4, lane),
             chunk.template read<ScaleSharing::k_tile>(2 * in_chunk + 1, warp % 4, lane)}};
  }

  INLINE void release_weights(PipelineStates& at) const {
    mbarrier_arrive(shared.weight_pipelines[group].empty[at.weights.slot]);
    at.weights.advance();
  }

  // The main loop of one pass. A k-tile is eight steps of wgmma, which are decoded and issued in batches. With a
  // SCALE_INTERVAL, each round of that many k is summed on its own, in two sets of accumulators by turns. One set is
  // scaled and added while the tensor cores fill the other.
  INLINE void multiply(PipelineStates& at, const Pass& pass) const {
    constexpr int ROUND = SCALE_INTERVAL ? SCALE_INTERVAL / 16 : 8, BATCH = minimum(4, ROUND);  // steps
    auto& x_pipeline = shared.x_pipelines[k_group()];
    auto& weight_pipeline = shared.weight_pipelines[group];
    // The epilogue adds the columns of the warpgroups before this one.
    const Tile tile{op, Scheduler::first_token(), (pass.row_tile + row_group() - group) * Scheduler::COLUMNS};
    const Results results(tile);
    const int x_arrivals = row_group() ? 1 : 1 + GROUPS - pass.height;  // the first stands in for those with no tile
    float acc[TOKENS / 2] = {}, unscaled[2][TOKENS / 2] = {}, scales[2][2] = {};
    int left = k_tiles_in(part_of(k_group()));
    u32 spent_slot = 0;  // the stage of x that the k-tile before has read
    int spent_arrivals = 0;

    const auto release_x = [&] {
      if (lane < spent_arrivals) mbarrier_arrive(x_pipeline.empty[spent_slot]);
    };
    const auto add = [&](int set) {
      if constexpr (SCALE_INTERVAL > 0)
#pragma unroll
        for (int e = 0; e < TOKENS / 2; ++e) acc[e] = fmaf(unscaled[set][e], scales[set][e / 2 % 2], acc[e]);
    };

    weight_pipeline.wait_until_full(at.weights);
    KTile next = read(at, 0);
    const auto multiply_k_tile = [&](int in_chunk) {
      const KTile weights = next;
      const u64 stage = shared.x[k_group()][0][0].descriptor(0) + at.x.slot * u32(2 * sizeof(XBlock<TOKENS>) / 16);
      --left;
#pragma unroll
      for (int first = 0; first < 8; first += BATCH) {
        const int set = (8 * in_chunk + first) / ROUND % 2;
        const bool restart = SCALE_INTERVAL && first % ROUND == 0;
        // The order of the waits and the fence keeps the decoding ahead of the wait for the round before. In any other,
        // ptxas either moves it behind that wait or serialises wgmma. With rounds of 32 k, it serialises them anyway.
        if (restart) wgmma_wait<1>();
        u32 fragments[BATCH][4];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          weights.halves[first / 4].decode(first % 4 + i, results.epilogue.scales, fragments[i]);
        fence_operand(fragments);
        if (first == 0) x_pipeline.wait_until_full(at.x);
        wgmma_fence();
        if (restart) {
          wgmma_wait<0>();
          fence_operand(unscaled[1 - set]);
          if (first == 0) release_x();
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          // Adding to the descriptor's low word alone takes one instruction, and not three.
          const u32 low = u32(stage) + first / 4 * (sizeof(XBlock<TOKENS>) / 16) + (first % 4 + i) * 2;
          wgmma<T>(SCALE_INTERVAL ? unscaled[set] : acc, fragments[i], (stage >> 32 << 32) | low, i > 0 || !restart);
        }
        wgmma_commit();
        if constexpr (SCALE_INTERVAL > 0) {
          if (restart) {
            add(1 - set);
#pragma unroll
            for (int h = 0; h < 2; ++h) scales[set][h] = weights.halves[first / 4].scale(first % 4, h);
          }
        }
        // Past the last k-tile this reads whatever the last chunk holds, which is not used.
        if (first == (SCALE_INTERVAL ? 8 - BATCH : 0)) {
          if (in_chunk == 1 && left) {
            release_weights(at);
            weight_pipeline.wait_until_full(at.weights);
          }
          next = read(at, 1 - in_chunk);
        }
        if (!SCALE_INTERVAL) {
          wgmma_wait<1>();
          if (first == 0) release_x();
        }
      }
      spent_slot = at.x.slot;
      spent_arrivals = x_arrivals;
      at.x.advance();
    };
    const auto drain = [&](int in_chunk) {
      const int set = (8 * in_chunk + 7) / ROUND % 2;
      wgmma_wait<0>();
      fence_operand(SCALE_INTERVAL ? unscaled[set] : acc);
      add(set);
    };

    // Each way out drains for itself. If they met first, ptxas would lose track of the running wgmma, and add waits.
#pragma unroll 1
    while (true) {
      multiply_k_tile(0);
      if (!left) {
        drain(0);
        break;
      }
      multiply_k_tile(1);
      if (!left) {
        drain(1);
        break;
      }
    }
    if (PASSES > 1) release_x();
    if (PASSES > 1) release_weights(at);
    finish(pass, tile, results, acc);
  }

  INLINE void prefetch(const Pass& pass) const {
    const int part = part_of(k_group()), strip = warp % 4 * 2 + lane / 16, line = lane % 16;
    const int lines = 4 * minimum(2, k_tiles_in(part));
    Chunk::prefetch(strips_of(pass, part), strip, line, lines);
  }

  INLINE void run_block() const {
    const bool consumer = warp < 4 * WARPGROUPS;
    if (consumer) {
      Scheduler::for_each_pass(row_group(), [&](const Pass& pass) {
        if (pass.number == 0) prefetch(pass);
      });
    } else if (lane == 0) {  // each producer sets up some barriers, because one thread would take a while over all
      if (group < WARPGROUPS) {
        shared.weight_pipelines[group].init(32, 128);
        mbarrier_init(shared.delivered[group], 1);
        mbarrier_init(shared.emptied[group], OWNERS);
      } else if (group == 3) {
        for (auto& pipeline : shared.x_pipelines) pipeline.init(1, 4 * GROUPS);
      }
      fence_mbarrier_init();
    }
    __syncthreads();
    if (PARTS > 1) cluster_arrive();

    // The consumers take the registers that the producers can spare.
    if (consumer) {
      if constexpr (WARPGROUPS > 1) setmaxnreg_inc<WARPGROUPS == 2 ? 232 : 160>();
      PipelineStates at;
      pdl_wait();  // the previous kernel may have written the bias
      Scheduler::after_pdl_wait();
      Scheduler::for_each_pass(row_group(), [&](const Pass& pass) { multiply(at, pass); });
    } else {
      if constexpr (WARPGROUPS > 1) setmaxnreg_dec<WARPGROUPS == 2 ? 40 : 32>();
      if (group == 3) produce_x();
      else if (group < WARPGROUPS) produce_weights();
    }
    wait_for_cluster();
  }

  INLINE static void run(const Operands& op, const TensorMap& x) { BalancedGemm(op, x).run_block(); }
};

}  // namespace fp4tune
