// nvfp4-dual-gemm's weights in the wgmma main loop: their decoder, and their stages in shared memory.
#pragma once

#include "dual_gemm/common.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/mbarrier.cuh"

namespace fp4tune {

struct DualDecoder {
  static constexpr int SCALE_INTERVAL = 0;

  // What one lane has of a k-block: a block of b1 and one of b2.
  struct KBlock {
    Bytes<8> codes[2];
    u32 scales[2];

    template <class GlobalScales> INLINE void decode(int j, const GlobalScales&, u32 (&fragment)[4]) const {
      decode_both(codes, scales[0] | (scales[1] << 8), j, fragment);
    }
  };
};

// UNROLL k-blocks of the tile's rows of b1 and b2, as they lie in memory, but with the k-blocks of codes swizzled.
// Codes are copied VECTOR bytes at a time.
template <class Decoder, class Tiling, int VECTOR> struct alignas(128) PlainChunk {
  static constexpr int N = Tiling::Product::N, BLOCKS = Tiling::Product::BLOCKS;
  static constexpr int COLUMNS = Tiling::COLUMNS, UNROLL = Tiling::UNROLL;
  using Scales = u8[COLUMNS][4 * UNROLL + (BLOCKS % 4 ? 4 : 0)];
  Bytes<8> codes[2][COLUMNS][4 * UNROLL];
  Scales scales[2];

  // cp.async takes whole aligned words, and a row of scales starts this many bytes into one.
  INLINE static int misalignment(int row) { return row % 4 * (BLOCKS % 4) % 4; }

  // What to flip in the number of a row's block, so that the same k-block of four rows covers all banks.
  INLINE static int swizzle(int row) { return 4 * (UNROLL == 2 ? row / 2 % 2 : row % 4); }

  // Copies rows whose blocks take SIZE bytes, WIDTH bytes at a time. Blocks past the end of k become zero.
  template <int SIZE, int WIDTH, int LOADERS, class Row>
  INLINE static void copy(Row* to, const u8* from, int column, int chunk, int thread) {
    constexpr int ACROSS = 4 * UNROLL * SIZE / WIDTH, DOWN = LOADERS / ACROSS;
    const int byte = thread % ACROSS * WIDTH, in_row = chunk * (4 * UNROLL * SIZE) + byte;
    const bool wanted = BLOCKS % (4 * UNROLL) == 0 || in_row < BLOCKS * SIZE;
    if (LOADERS % ACROSS && thread >= DOWN * ACROSS) return;
#pragma unroll(WIDTH >= 4 ? 8 : 4)
    for (int i = 0; i < ceil_div(COLUMNS, DOWN); ++i) {
      const int row = i * DOWN + thread / ACROSS;
      if (row >= COLUMNS) break;
      const int n = Tiling::WHOLE_TILES ? column + row : minimum(column + row, N - 1);
      const u8* source = from + i64(n) * (BLOCKS * SIZE) + (wanted ? in_row : 0);
      const int place = SIZE == 8 ? byte ^ (8 * swizzle(row)) : misalignment(row) + byte;
      u8* target = reinterpret_cast<u8*>(to + row) + place;
      if constexpr (WIDTH >= 4) cp_async<WIDTH, false, true>(shared_address(target), source, wanted);
      else *target = wanted ? fp4tune::load<1>(source).word[0] : 0;
    }
  }

  // The same for rows of scales that are misaligned.
  template <int LOADERS> INLINE static void copy_words(Scales& to, const u8* from, int column, int chunk, int thread) {
#pragma unroll 4
    for (int i = thread; i < COLUMNS * (UNROLL + 1); i += LOADERS) {
      const int row = i / (UNROLL + 1), byte = i % (UNROLL + 1) * 4, n = minimum(column + row, N - 1);
      const int in_row = chunk * (4 * UNROLL) + byte - misalignment(n);
      const int bytes = in_row < BLOCKS ? minimum(4, BLOCKS - in_row) : 0;
      cp_async_partial_word(shared_address(&to[row][byte]), bytes ? from + i64(n) * BLOCKS + in_row : from, bytes);
    }
  }

  template <int LOADERS, class Tile> INLINE void load(const Tile& tile, int chunk, int thread, Mbarrier& full) {
    const auto& op = tile.op;
    const u8* scales_of[2] = {op.sfb1 + tile.batch * op.sfb1_stride_l, op.sfb2 + tile.batch * op.sfb2_stride_l};
    copy<8, VECTOR, LOADERS>(codes[0], op.b1 + tile.batch * op.b1_stride_l, tile.column, chunk, thread);
    copy<8, VECTOR, LOADERS>(codes[1], op.b2 + tile.batch * op.b2_stride_l, tile.column, chunk, thread);
    // The scales of a matrix that is not itself aligned go through registers.
    constexpr int WIDEST = BLOCKS % 4 ? 4 : gcd(BLOCKS, minimum(4 * UNROLL, 16));
    const bool aligned = (u64(scales_of[0]) | u64(scales_of[1])) % WIDEST == 0;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (!aligned) copy<1, 1, LOADERS>(scales[h], scales_of[h], tile.column, chunk, thread);
      else if constexpr (BLOCKS % 4 > 0) copy_words<LOADERS>(scales[h], scales_of[h], tile.column, chunk, thread);
      else copy<1, WIDEST, LOADERS>(scales[h], scales_of[h], tile.column, chunk, thread);
    }
    if (aligned) return cp_async_mbarrier_arrive(full);
    cp_async_commit();
    cp_async_wait<0>();
    mbarrier_arrive(full);
  }

  INLINE auto read(int k_block, int warp, int lane) const {
    const int row = 8 * warp + lane / 4, block = 4 * k_block + lane % 4;
    typename Decoder::KBlock weights;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      weights.codes[h] = codes[h][row][block ^ swizzle(lane / 4)];
      weights.scales[h] = scales[h][row][misalignment(lane / 4) + block];
    }
    return weights;
  }
};

}  // namespace fp4tune
