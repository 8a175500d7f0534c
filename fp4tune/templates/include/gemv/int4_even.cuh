// int4-gemv with blocks of any multiple of four rows. A strip is 8 rows, and the mma's 16 rows are both groups of a
// strip's k-tile. A warp keeps a k-tile of x in registers while it multiplies all the strips, and reloads a strip's
// registers as soon as it has used them.
#pragma once

#include "gemv/common.cuh"
#include "gemv/int4.cuh"
#include "ptx/load.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace fp4tune {

// With WIDE, a miss makes L2 fetch 256 bytes. That costs up to 3% where a block reads a row in pieces that are no
// multiple of 256 bytes. With WARM, the first k-tiles are brought into L2 before the PDL wait.
template <class Results, int K, int ROWS, int K_WARPS, bool WIDE, bool PDL, bool WARM> struct Int4EvenGemv {
  using X = typename Results::Element;
  using Operands = typename Results::Operands;
  static constexpr int M = Results::M;
  static constexpr int PERIOD = 128 / gcd(K, 128);  // rows that are this far apart start equally far into a group
  static constexpr int PHASE_ROWS = M / PERIOD;     // the rows that start at one such place
  static constexpr i64 STRIDE_GROUPS = i64(PERIOD) * K / 128;            // from one of a block's rows to the next
  static constexpr int K_TILES = ceil_div(K + 128 - 128 / PERIOD, 256);  // the most that one row touches
  static constexpr int K_ITERS = ceil_div(K_TILES, K_WARPS);
  static constexpr int WARPS = ceil_div(K_TILES, K_ITERS);  // the fewest that need no more iterations
  static constexpr bool RAGGED = 256ll * K_ITERS * WARPS != K;  // some loads would fall outside the row
  static constexpr int STRIPS = ceil_div(ROWS, 8);
  static constexpr int LANE_ROWS = ROWS / 4;  // eight lanes load a row's k-tile, so a warp loads four rows at once
  static constexpr int LOAD_WORDS = 4;
  static constexpr int REGISTERS = ROWS <= 16 ? 64 : ROWS <= 28 ? 96 : 128;  // enough for a thread
  static constexpr int BLOCKS_ON_SM = minimum(32, maximum(1, 65536 / (REGISTERS * 32 * WARPS)));
  static_assert(K % 8 == 0 && M % PERIOD == 0 && ROWS % 4 == 0 && ROWS <= minimum(32, PHASE_ROWS));

  // A warp's shared memory, which holds x in the main loop and the sums after it.
  union WarpMemory {
    StagedX<X, LOAD_WORDS> x;
    Bytes<16> partial[ROWS];  // four floats for each row
  };
  using Shared = WarpMemory[WARPS];
  static constexpr int THREADS = 32 * WARPS, SHARED_BYTES = sizeof(Shared);

  // The blocks that fill the GPU have about this many bytes in flight. Later ones start when the wait is long over.
  static constexpr u32 FIRST_BLOCKS = (9 << 20) / (ROWS * WARPS * 128);

  // Brings the k-tile that starts at a group into L2, before the PDL wait. That is safe even if the previous kernel is
  // still writing the matrix, since writes pass through L2 too. The codes are fetched by a load, whose lines leave L2
  // first, like all other codes. A prefetch would push out lines that are worth keeping. The result is meaningless.
  INLINE static u32 warm_l2(const Operands& op, i64 group) {
    prefetch_to_l2(op.scales + group);
    return load_relaxed(op.weights + 16 * group);
  }

  INLINE static void run(const Operands& op) {
    Shared& shared = dynamic_shared<Shared>();
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    const int quad = lane / 4;
    const int quad_lane = lane % 4;
    WarpMemory& own = shared[warp];
    const int phase = blockIdx.x % PERIOD;
    const int own_row = blockIdx.x / PERIOD * ROWS;  // among the rows of its phase
    // A block that would pass the last row moves back, and does not store the rows that it gains.
    const int moved_back = PHASE_ROWS % ROWS ? maximum(0, own_row - (PHASE_ROWS - ROWS)) : 0;
    const i64 first_row = i64(own_row - moved_back) * PERIOD + phase;
    const i64 first_group = PERIOD == 1 ? first_row * STRIDE_GROUPS : first_row * K / 128;
    const int row_start = phase * (K % 128) % 128;  // how far into a group this block's rows start
    const int row_groups = ceil_div(row_start + K, 128);

    // Where this lane loads next: a quarter of a group from every fourth row, and eight elements of x.
    int group = 2 * warp + quad % 2;
    int column = 256 * warp - row_start + 8 * lane;
    const i64 lane_group = first_group + quad / 2 * STRIDE_GROUPS + group;
    const u32* next_codes = opaque(op.weights + 16 * lane_group + 4 * quad_lane);
    const float* next_scales = opaque(op.scales + lane_group);

    // Past the end of a row these keep their last values, which then meet zeros in x.
    Bytes<16> codes[LANE_ROWS] = {};
    float scales[LANE_ROWS] = {};
    const auto fetch_strip = [&](int strip, bool inside) {
#pragma unroll
      for (int r = 2 * strip; r < 2 * strip + 2; ++r) {
        if (r >= LANE_ROWS || !inside) continue;
        codes[r] = load_ordered<16, false, WIDE>(next_codes + 16 * 4 * r * STRIDE_GROUPS);
        scales[r] = __uint_as_float(load_ordered<4, true, true>(next_scales + 4 * r * STRIDE_GROUPS).word[0]);
      }
    };
    const auto fetch_x = [&] {
      XFragment<X> x = {};
      if (!RAGGED || u32(column) < K) {
#pragma unroll
        for (int v = 0; v < sizeof(X) / 2; ++v) x.vector[v] = load_ordered<16>(op.x + column + 4 * v);
      }
      return x;
    };

    const bool warms = WARM && blockIdx.x < FIRST_BLOCKS && lane < ROWS && (PERIOD == 1 || 2 * warp < row_groups);
    const u32 warmed = warms ? warm_l2(op, first_group + lane * STRIDE_GROUPS + 2 * warp) : ~0u;
    if constexpr (PDL) pdl_wait();
    XFragment<X> next_x = fetch_x();
    const bool starts_inside = !RAGGED || (K_ITERS > 1 && PERIOD == 1) || group < row_groups;
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) fetch_strip(strip, starts_inside);
    // ptxas would drop a load whose result had no use. This use is harmless, and it depends on x, so that ptxas cannot
    // move it up, where it would hold back the other loads.
    if (WARM && warmed == next_x.vector[0].word[0]) prefetch_to_l2(op.x);

    float acc[LANE_ROWS] = {};
    const auto multiply_k_tile = [&](bool last) {
      own.x.write(next_x, lane);
      column += 256 * WARPS;
      group += 2 * WARPS;
      next_codes += 16 * 2 * WARPS;
      next_scales += 2 * WARPS;
      if (!last) next_x = fetch_x();
      // A quad holds one column of the mma's right operand. Columns 0 to 2 are the terms of x for the first group, and
      // 4 to 6 for the second. Columns 3 and 7 repeat a term, and go unused.
      Bytes<16> x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] = own.x.at(minimum(quad % 4, 2), quad / 4, quad_lane, i);
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        const int last_r = minimum(2 * strip + 1, LANE_ROWS - 1);  // the last strip may have only four rows
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32 upper[4], lower[4] = {};  // the mma's rows `quad` and `quad + 8`
          decode_int4(codes[2 * strip].word[i], upper);
          if (last_r % 2) decode_int4(codes[last_r].word[i], lower);
          mma<bf16>(sums, upper[0], lower[0], upper[1], lower[1], x[i].word[0], x[i].word[1]);
          mma<bf16>(sums, upper[2], lower[2], upper[3], lower[3], x[i].word[2], x[i].word[3]);
        }
#pragma unroll
        for (int r = 2 * strip; r <= last_r; ++r) {
          const float* columns = sums + 2 * (r % 2);
          acc[r] = fmaf(quad_lane % 2 ? columns[0] : columns[0] + columns[1], scales[r], acc[r]);
        }
        if (!last) fetch_strip(strip, !RAGGED || group < row_groups);
      }
    };
#pragma unroll 1
    for (int k_iter = 1; k_iter < K_ITERS; ++k_iter) multiply_k_tile(false);
    // With WARM, the next kernel's blocks take the places of these as they end, and keep the memory busy. Without it
    // they have nothing to do so early, and would only crowd onto the SMs that are free first.
    if constexpr (WARM) pdl_launch_dependents();
    multiply_k_tile(true);
    if constexpr (PDL && !WARM) pdl_launch_dependents();

    // Of a row's eight lanes, 0 and 1 hold the three terms of the first group, and 6 and 7 those of the second. The
    // other lanes hold one group's weights times the other group's x, which is of no use.
    __syncwarp();
    if (lane % 8 < 2 || lane % 8 >= 6) {
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) own.partial[4 * r + lane / 8].word[quad_lane] = __float_as_uint(acc[r]);
    }
    __syncthreads();
    const int row = threadIdx.x;
    if (row < moved_back || row >= ROWS) return;
    float totals[4] = {};
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const Bytes<16> partial = shared[w].partial[row];
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i] += __uint_as_float(partial.word[i]);
    }
    const float total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    op.out[(first_row + row * PERIOD) * op.out_stride] = round_to<X>(64.f * total);  // decoding divided by 64
  }
};

}  // namespace fp4tune
