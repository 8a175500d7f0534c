// The consumers' loop of WgmmaGemm on FP8 tensor cores, whose k-blocks are whole k-tiles.
//
// These tensor cores keep only 14 bits of a sum and cut off the rest, so a long sum of one sign would lose a tenth of
// itself. Each k-tile is therefore summed from zero, and then promoted: added to the result in float32. One warpgroup
// promotes and decodes while the tensor cores work for another.
#pragma once

#include "formats/fp8.cuh"
#include "formats/packed.cuh"
#include "mainloop/wgmma.cuh"

namespace fp4tune {

// The Scheduler also has token_scales(tile): the address of the scale of the tile's first token.
template <class Decoder, int TOKENS, int WARPGROUPS> struct LoopState<e4m3, Decoder, TOKENS, WARPGROUPS> {
  static constexpr int SETS_OF_SUMS = 2;
  typename Decoder::Tables tables;
  alignas(8) float token_scales[WARPGROUPS][TOKENS];

  INLINE void init() {
    if (threadIdx.x < 256) tables.fill(threadIdx.x);
  }

  // Adds one k-tile to the sums of COUNT tokens from FIRST on. It calls read() once it has read x.
  template <int FIRST, int COUNT, class Read>
  INLINE static void multiply(const Fp8Row (&rows)[2], const XBlock<TOKENS>& x, float* acc, Read read) {
    float sums[COUNT / 2];
    fence_operand(sums);
    wgmma_fence();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32 a[4] = {rows[0].steps[j][0], rows[1].steps[j][0], rows[0].steps[j][1], rows[1].steps[j][1]};
      wgmma<e4m3>(sums, a, x.descriptor(j) + 8 * FIRST, j > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(sums);
    read();
    // Row by row, neighbouring instructions share their scale, and read it from the operand cache.
#pragma unroll
    for (int h = 0; h < 2; ++h)
#pragma unroll
      for (int i = 0; i < COUNT / 4; ++i) {
        const int e = i / 2 * 4 + 2 * h + i % 2;
        acc[FIRST / 2 + e] = fmaf(sums[e], rows[h].scale, acc[FIRST / 2 + e]);
      }
  }

  // Sums a tile's chunks from `first` to before `end`.
  template <int WIDTH, class Gemm, class GlobalScales>
  INLINE void sum(const Gemm& gemm, typename Gemm::PipelineStates& at, const typename Gemm::Tile& tile,
                  const GlobalScales& global_scales, int first, int end, float (&acc)[WIDTH / 2]) {
    // There are not the registers for a second set of more than 128 tokens' sums, so a wider tile goes in two parts.
    constexpr int UNROLL = Gemm::UNROLL, PART = WIDTH <= 128 ? WIDTH : 16 * ceil_div(WIDTH, 32);
    auto& shared = gemm.shared;
    float(&scales)[TOKENS] = token_scales[gemm.warp / 4];
    for (int i = threadIdx.x % 128; i < WIDTH; i += 128)
      cp_async<4>(shared_address(&scales[i]), Gemm::Tiles::token_scales(tile) + minimum(i, tile.tokens() - 1));
    cp_async_commit();

    Fp8Row next[2];
    const auto decode = [&](int k_tile, int h) {
      const typename Gemm::Chunk::WarpStrips strips{shared.stages.weights[at.weights.slot], gemm.warp, k_tile};
      const Bytes<16> codes = strips.codes(h)[code_vector(gemm.lane / 4, gemm.lane % 4)];
      next[h] = Decoder::decode(codes, strips.scales(h), global_scales[h], tables, gemm.lane);
      fence_operand(next[h].steps);
    };
    shared.weight_pipeline.wait_until_full(at.weights);
    decode(0, 0);
    decode(0, 1);
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk) {
      // After the last k-tile this decodes what the chunk happens to hold, which is cheaper than a branch.
      const auto multiply_k_tile = [&](int in_chunk) {
        const Fp8Row rows[2] = {next[0], next[1]};
        const int following = (in_chunk + 1) % UNROLL;
        if (following == 0 && chunk + 1 < end) {
          gemm.release_weights(at);
          shared.weight_pipeline.wait_until_full(at.weights);
        }
        shared.x_pipeline.wait_until_full(at.x);
        const XBlock<TOKENS>& x = shared.stages.x[at.x.slot][0];
        at.x.advance();
        const auto release = [&] { gemm.release_x(at); };
        if constexpr (PART < WIDTH) multiply<0, PART>(rows, x, acc, [] {});
        else multiply<0, WIDTH>(rows, x, acc, release);
        decode(following, 0);
        if constexpr (PART < WIDTH) multiply<PART, WIDTH - PART>(rows, x, acc, release);
        fence_operand(acc);
        decode(following, 1);
        return Gemm::K_BLOCKS % UNROLL != in_chunk + 1 || chunk < Gemm::CHUNKS - 1;
      };
      if (!Gemm::template unrolled<UNROLL>(multiply_k_tile)) break;
    }
    gemm.release_weights(at);

    cp_async_wait<0>();
    named_barrier_sync(1 + gemm.warp / 4, 128);
#pragma unroll
    for (int e = 0; e < WIDTH / 2; ++e) acc[e] *= scales[e / 4 * 8 + gemm.lane % 4 * 2 + e % 2];
  }
};

}  // namespace fp4tune
