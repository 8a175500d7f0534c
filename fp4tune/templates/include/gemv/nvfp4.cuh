// nvfp4-gemv. A warp takes ROWS rows. In each k-tile, each of its lanes loads VECTOR bytes of every row, and the same
// part of b. A lane decodes its part of b once, and multiplies all the rows by it.
#pragma once

#include "formats/e4m3.cuh"
#include "gemv/common.cuh"
#include "memory.cuh"

namespace fp4tune {

// Adds each of ROWS values over the warp, and returns to lane i the total of row i % ROWS. While a lane has several
// values, it hands half of them to a partner and takes the partner's other half, which saves shuffles.
template <int ROWS> INLINE float warp_reduce(float (&acc)[ROWS], int lane) {
#pragma unroll
  for (int half = ROWS / 2; half; half /= 2) {
#pragma unroll
    for (int r = 0; r < half; ++r) {
      const bool upper = lane & half;
      acc[r] = (upper ? acc[r + half] : acc[r]) + __shfl_xor_sync(~0u, upper ? acc[r] : acc[r + half], half);
    }
  }
#pragma unroll
  for (int distance = ROWS; distance < 32; distance *= 2) acc[0] += __shfl_xor_sync(~0u, acc[0], distance);
  return acc[0];
}

// Dot is TableDot or HardwareDot, and Hints a CacheHints.
template <class Results, int K, template <int> class Dot, class Split, class Hints, int ROWS, int ROW_WARPS,
          int K_WARPS, int UNROLL, int VECTOR, bool PREFETCH, bool PDL>
struct Nvfp4Gemv {
  static constexpr int M = Results::M, L = Results::L;
  static constexpr int ROW_VECTORS = K / 2 / VECTOR;
  static constexpr int K_TILES = ceil_div(ROW_VECTORS, 32);     // a k-tile is what a warp loads of one row at once
  static constexpr int LOAD_SCALES = VECTOR == 16 ? 2 : 1;      // scales that go with one load of codes
  static constexpr int BLOCK_WORDS = VECTOR / 4 / LOAD_SCALES;  // words of that load that share a scale
  static constexpr int BLOCK_ROWS = ROWS * ROW_WARPS;           // rows of a thread block
  static constexpr int ROW_BLOCKS = ceil_div(M, BLOCK_ROWS);    // thread blocks along the rows of one matrix
  using DecodedBlock = Dot<BLOCK_WORDS>;
  using Division = KDivision<Split, K_TILES, K_WARPS, UNROLL>;
  static constexpr int SLICES = Division::SLICES;
  static constexpr int THREADS = 32 * SLICES * ROW_WARPS, BLOCKS_ON_SM = 1;
  static constexpr int SHARED_BYTES = Split::shared_bytes(BLOCK_ROWS);
  static_assert(K % 16 == 0 && K % (2 * VECTOR) == 0 && ROWS <= M);

  // What one lane loads in one iteration along k.
  struct Fragments {
    Bytes<VECTOR> a[UNROLL][ROWS], b[UNROLL];
    Bytes<LOAD_SCALES> sfa[UNROLL][ROWS], sfb[UNROLL];
  };

  INLINE static void run(const typename Results::Operands& op) {
    const int lane = threadIdx.x % 32;
    const int k_warp = threadIdx.x / 32 % SLICES;
    const int row_warp = ROW_WARPS > 1 ? threadIdx.x / 32 / SLICES : 0;
    const i64 batch = L > 1 ? Split::tile() / ROW_BLOCKS : 0;
    const u32 row_block = L > 1 ? Split::tile() % ROW_BLOCKS : Split::tile();
    // A warp that would pass the last row moves back, and stores only the rows from `own_row` on.
    const int own_row = (row_block * ROW_WARPS + row_warp) * ROWS;
    const int row = M % BLOCK_ROWS ? minimum(own_row, M - ROWS) : own_row;
    const u8* a = op.a + batch * op.a_stride_l + i64(row) * (K / 2);        // [ROWS][K / 2]
    const u8* sfa = op.sfa + batch * op.sfa_stride_l + i64(row) * (K / 16);  // [ROWS][K / 16]
    const u8* b = op.b + batch * op.b_stride_l;                              // [K / 2]
    const u8* sfb = op.sfb + batch * op.sfb_stride_l;                        // [K / 16]

    const auto fetch = [&](int k_iter) {
      Fragments loaded;
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        // Past the end of the row, a lane loads the last vector again and scales it by zero. With a branch around the
        // loads, ptxas would decode all rows at once, in nearly twice the registers.
        const u32 vector = 32 * (Division::first_k_tile(k_warp, k_iter) + u) + lane;
        const bool inside = 32ll * Division::PADDED_K_TILES == ROW_VECTORS || vector < ROW_VECTORS;
        const i64 byte = i64(inside ? vector : ROW_VECTORS - 1) * VECTOR;
        const i64 block = byte / 8;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) Hints::Codes::read(loaded.a[u][r], a + byte + r * i64(K / 2));
#pragma unroll
        for (int r = 0; r < ROWS; ++r) Hints::Scales::read(loaded.sfa[u][r], sfa + block + r * i64(K / 16));
        Hints::Activations::read(loaded.b[u], b + byte);
        if (inside) Hints::Activations::read(loaded.sfb[u], sfb + block);
        else loaded.sfb[u] = {};
      }
      return loaded;
    };

    if constexpr (Split::IN_CLUSTER) Split::template sums<BLOCK_ROWS>().open();
    if constexpr (PDL) pdl_wait();
    // This is loaded early, so that the main loop hides its latency.
    const float alpha = load_factor<typename Hints::Activations>(op.alpha_device);
    float acc[ROWS] = {};
    for_each_k_iter<Division::ITERS, PREFETCH>(fetch, [&](const Fragments& loaded) {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
#pragma unroll
        for (int i = 0; i < LOAD_SCALES; ++i) {
          const float b_scale = half_of<f16>(e4m3x2_to_f16x2(loaded.sfb[u].word[0]), i);
          const DecodedBlock b_block(loaded.b[u].word + i * BLOCK_WORDS, b_scale);
#pragma unroll
          for (int r = 0; r < ROWS; ++r) {
            const float a_scale = half_of<f16>(e4m3x2_to_f16x2(loaded.sfa[u][r].word[0]), i);
            acc[r] = fmaf(b_block.dot(loaded.a[u][r].word + i * BLOCK_WORDS), a_scale, acc[r]);
          }
        }
      }
    });
    if constexpr (PDL) pdl_launch_dependents();

    if constexpr (Split::IN_CLUSTER) Split::wait();
    float total = warp_reduce(acc, lane);
    if constexpr (SLICES > 1) {
      __shared__ float partial[ROW_WARPS][ROWS][SLICES];
      if (lane < ROWS) partial[row_warp][lane][k_warp] = total;
      __syncthreads();
      if (k_warp > 0) return;
#pragma unroll
      for (int w = 1; w < SLICES; ++w) total += partial[row_warp][lane % ROWS][w];
    }
    if (lane < ROWS) {
      Results{op}.template finish<Split, BLOCK_ROWS>(row_warp * ROWS + lane, row + lane >= own_row, batch, row + lane,
                                                     DecodedBlock::UNIT * total * (op.alpha * alpha));
    }
  }
};

}  // namespace fp4tune
