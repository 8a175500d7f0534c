// int4-gemv with blocks of whole tiles of rows. Eight lanes load one row's k-tile, which is a whole cache line, so the
// mma's 16 rows are two groups of each of 8 rows. Its columns 0 to 2 are x for the first group, and 4 to 6 for the
// second.
#pragma once

#include "gemv/common.cuh"
#include "gemv/int4.cuh"
#include "memory.cuh"
#include "ptx/mma.cuh"

namespace fp4tune {

// Hints is a CacheHints. A lane loads its codes VECTOR bytes at a time.
template <class Results, int K, class Split, class Hints, int ROWS, int K_WARPS, int UNROLL, int VECTOR, bool PREFETCH,
          bool PDL>
struct Int4MmaGemv {
  using X = typename Results::Element;
  static constexpr int M = Results::M;
  static constexpr int PERIOD = 128 / gcd(K, 128);   // rows that are this far apart start equally far into a group
  static constexpr int PHASES = minimum(PERIOD, M);  // the different places in a group at which rows start
  static constexpr int K_TILES = ceil_div(K + 128 - 128 / PERIOD, 256);  // the most that one row touches
  static constexpr int ROW_TILES = ROWS / 8;                             // each is the left operand of one mma
  static constexpr int LOAD_WORDS = VECTOR / 4;
  static constexpr i64 WEIGHT_WORDS = i64(M) * K / 8;
  using Division = KDivision<Split, K_TILES, K_WARPS, UNROLL>;
  static constexpr int SLICES = Division::SLICES;
  static constexpr int THREADS = 32 * SLICES, BLOCKS_ON_SM = 1, SHARED_BYTES = Split::shared_bytes(ROWS);
  static_assert(K % 8 == 0 && ROWS % 8 == 0);

  INLINE static Bytes<VECTOR> load_codes(const u32* weights, i64 word) {
    Bytes<VECTOR> codes = {};
    if (WEIGHT_WORDS % 16 == 0 || word + LOAD_WORDS <= WEIGHT_WORDS) {
      Hints::Codes::read(codes, weights + word);
    } else {  // the matrix ends inside its last group
#pragma unroll
      for (int i = 0; i < LOAD_WORDS; ++i)
        if (word + i < WEIGHT_WORDS) codes.word[i] = weights[word + i];
    }
    return codes;
  }

  // What one lane loads in one iteration along k: a quarter of a group from each of 2 * ROW_TILES rows, and some of x.
  struct Fragments {
    Bytes<VECTOR> codes[UNROLL][2 * ROW_TILES][4 / LOAD_WORDS];
    float scale[UNROLL][2 * ROW_TILES];
    XFragment<X> x[UNROLL];
  };

  INLINE static void run(const typename Results::Operands& op) {
    __shared__ StagedX<X, LOAD_WORDS> staged[SLICES];
    __shared__ float partial[SLICES][ROWS];
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    const int quad = lane / 4;
    const int quad_lane = lane % 4;
    const int phase = Split::tile() % PHASES;
    const int first_row = Split::tile() / PHASES * ROWS * PERIOD + phase;
    const int row_start = phase * (K % 128) % 128;  // how far into a group this block's rows start
    const int row_groups = ceil_div(row_start + K, 128);
    i64 first_group[2 * ROW_TILES];  // of each of this lane's rows
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; ++r) {
      const i64 row = i64(first_row + quad / 2 * PERIOD) + 4 * r * PERIOD;
      // In the place of a row past the end, a lane reads one that exists. That sum is never stored.
      const i64 read_row = M % (ROWS * PERIOD) && row >= M ? phase : row;
      first_group[r] = PERIOD == 1 ? read_row * (K / 128) : read_row * K / 128;
    }

    const auto fetch = [&](int k_iter) {
      constexpr bool RAGGED = 256ll * Division::PADDED_K_TILES != K;  // some loads would fall outside the row
      Fragments loaded = {};
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        const int k_tile = Division::first_k_tile(warp, k_iter) + u;
        const int column = 256 * k_tile - row_start + 8 * lane;
        const int group = 2 * k_tile + quad % 2;
        if (!RAGGED || u32(column) < K) {
#pragma unroll
          for (int v = 0; v < sizeof(X) / 2; ++v)
            Hints::Activations::read(loaded.x[u].vector[v], op.x + column + 4 * v);
        }
        if (RAGGED && group >= row_groups) continue;
#pragma unroll
        for (int r = 0; r < 2 * ROW_TILES; ++r) {
#pragma unroll
          for (int i = 0; i < 4; i += LOAD_WORDS) {
            const i64 word = 16 * (first_group[r] + group) + word_in_group<LOAD_WORDS>(quad_lane, i);
            loaded.codes[u][r][i / LOAD_WORDS] = load_codes(op.weights, word);
          }
          Bytes<4> scale;
          Hints::Scales::read(scale, op.scales + first_group[r] + group);
          loaded.scale[u][r] = __uint_as_float(scale.word[0]);
        }
      }
      return loaded;
    };

    if constexpr (Split::IN_CLUSTER) Split::template sums<ROWS>().open();
    if constexpr (PDL) pdl_wait();
    float acc[ROW_TILES][4] = {};
    for_each_k_iter<Division::ITERS, PREFETCH>(fetch, [&](const Fragments& loaded) {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        staged[warp].write(loaded.x[u], lane);
        float group_acc[ROW_TILES][4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          // A quad holds one column of the mma's right operand. Columns 3 and 7 repeat a term, and go unused.
          const Bytes<16> x = staged[warp].at(minimum(quad % 4, 2), quad / 4, quad_lane, i);
#pragma unroll
          for (int tile = 0; tile < ROW_TILES; ++tile) {
            u32 upper[4], lower[4];  // the mma's rows `quad` and `quad + 8`
            decode_int4(loaded.codes[u][2 * tile][i / LOAD_WORDS].word[i % LOAD_WORDS], upper);
            decode_int4(loaded.codes[u][2 * tile + 1][i / LOAD_WORDS].word[i % LOAD_WORDS], lower);
            mma<bf16>(group_acc[tile], upper[0], lower[0], upper[1], lower[1], x.word[0], x.word[1]);
            mma<bf16>(group_acc[tile], upper[2], lower[2], upper[3], lower[3], x.word[2], x.word[3]);
          }
        }
#pragma unroll
        for (int e = 0; e < 4 * ROW_TILES; ++e) {
          const int tile = e / 4;
          acc[tile][e % 4] = fmaf(group_acc[tile][e % 4], loaded.scale[u][e / 2], acc[tile][e % 4]);
        }
      }
    });
    if constexpr (PDL) pdl_launch_dependents();

    // Of a row's eight lanes, 0 and 1 hold the three terms of the first group, and 6 and 7 those of the second. The
    // other lanes hold one group's weights times the other group's x, which is of no use.
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; ++r) {
      const float* columns = acc[r / 2] + 2 * (r % 2);
      float total = quad_lane % 2 ? columns[0] : columns[0] + columns[1];
      total += __shfl_xor_sync(~0u, total, 1);
      total += __shfl_xor_sync(~0u, total, 6);
      if (lane % 8 == 0) partial[warp][4 * r + lane / 8] = total;
    }
    __syncthreads();
    if constexpr (Split::IN_CLUSTER) Split::wait();
#pragma unroll
    for (int pass = 0; pass < ceil_div(ROWS, 32 * SLICES); ++pass) {
      const int r = 32 * SLICES * pass + threadIdx.x;
      if (r >= ROWS) return;
      float total = 0;
#pragma unroll
      for (int w = 0; w < SLICES; ++w) total += partial[w][r];
      const int row = first_row + r * PERIOD;
      Results{op}.template finish<Split, ROWS>(r, row < M, 0, row, 64.f * total);  // decoding divided by 64
    }
  }
};

}  // namespace fp4tune
