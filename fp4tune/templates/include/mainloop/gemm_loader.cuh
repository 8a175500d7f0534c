// The stages of the mma.sync main loop, and how cp.async fills them.
#pragma once

#include "formats/packed.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/shared.cuh"

namespace fp4tune {

// One k-tile of a block's operands. Vector i of a token lies at i ^ (token % 8), so ldmatrix meets no bank conflict.
template <class Decoder, class Tiling> struct alignas(128) GemmStage {
  Bytes<16> x[Tiling::TOKENS][16];
  CodeTile codes[Tiling::ROWS / 8];
  typename Decoder::ScaleTile scales[Tiling::ROWS / 8];
};

// The same value, by way of a shuffle. ptxas then keeps it in a register, and does not work it out afresh from the
// thread's index in each iteration, where every instruction delays the tensor cores.
INLINE u32 computed_once(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// One thread's part in filling the stages. An octet of eight threads copies a token's or a strip's k-tile, a line of
// 128 bytes at a time, so each needs few addresses. Tokens and rows of weights that do not exist are left as they are:
// they reach only accumulators that are never stored. Past the tile's last k-tile, nothing is copied.
template <class T, class Decoder, class Scheduler> struct GemmLoader {
  using Product = typename Scheduler::Product;
  using Layout = typename Product::Layout;
  using Stage = GemmStage<Decoder, Scheduler>;
  using ScaleTile = typename Decoder::ScaleTile;
  static constexpr int TOKENS = Scheduler::TOKENS, MATRICES = Product::MATRICES, K = Product::K;
  static constexpr int OCTETS = Scheduler::THREADS / 8;  // and so the tokens or strips that are copied in one pass
  static constexpr int STRIPS = Scheduler::ROWS / 8;
  static constexpr int WEIGHT_PASSES = ceil_div(STRIPS, OCTETS);
  static constexpr int X_PASSES = ceil_div(TOKENS, OCTETS);
  static constexpr int PIECE_BYTES = Layout::SCALE_COPY_BYTES;
  static constexpr bool ALL_STRIPS = Product::N % Scheduler::COLUMNS == 0 && STRIPS % OCTETS == 0;
  static_assert(OCTETS % 8 == 0, "a thread's tokens must all have one swizzle, and its strips be of one matrix");

  const u32 octet = threadIdx.x / 8, thread = threadIdx.x % 8;
  const u32 codes_to, scales_to, x_to;
  const int strips, tokens;  // that the tile has, from this thread's first on
  const int end_k_tile;
  int k_tile;
  const u8 *codes, *scales;
  const T* x;
  u32 rows[X_PASSES];  // of the tokens, if the tile gathers them

  INLINE GemmLoader(const Scheduler& work, Stage& first_stage)
      : codes_to(computed_once(shared_address(first_stage.codes) + 512 * octet + 16 * thread)),
        scales_to(computed_once(shared_address(first_stage.scales) + sizeof(ScaleTile) * octet + PIECE_BYTES * thread)),
        x_to(computed_once(shared_address(first_stage.x) + 256 * octet + 16 * (thread ^ (octet % 8)))),
        strips(computed_once(minimum(STRIPS, (Layout::STRIPS - work.tile.column / 8) * MATRICES) - octet)),
        tokens(computed_once(work.tokens - octet)),
        end_k_tile(work.first_k_tile + work.k_tiles),
        k_tile(work.first_k_tile) {
    const StripPointers<Layout, MATRICES, true> first(work.tile.weights(), work.tile.column / (16 / MATRICES), k_tile,
                                                      16 * thread, PIECE_BYTES * thread);
    codes = opaque(first.codes(octet));
    scales = opaque(first.scales(octet));
    x = opaque(work.input() + (Scheduler::GATHERS ? 0 : octet * u64(K)) + column());
    if constexpr (Scheduler::GATHERS) {
#pragma unroll
      for (int pass = 0; pass < X_PASSES; ++pass)
        rows[pass] = work.input_row(minimum<int>(pass * OCTETS + octet, work.tokens - 1));
    }
  }

  INLINE int column() const { return 128 * k_tile + 8 * thread; }

  INLINE void copy_weights(int stage) const {
#pragma unroll
    for (int pass = 0; pass < WEIGHT_PASSES; ++pass) {
      const bool skip = k_tile >= end_k_tile || (!ALL_STRIPS && pass * OCTETS >= strips);
      const u32 offset = stage * sizeof(Stage);
      const i64 further = pass * OCTETS / MATRICES;  // strips of one matrix
      copy_codes(codes_to + offset + pass * OCTETS * 512, codes + further * Layout::STRIP_BYTES, skip);
#pragma unroll
      for (int byte = 0; byte < sizeof(ScaleTile); byte += 8 * PIECE_BYTES)
        cp_async<PIECE_BYTES, false, true>(scales_to + offset + pass * OCTETS * sizeof(ScaleTile) + byte,
                                           scales + further * Layout::SCALE_STRIP + byte, true,
                                           skip || byte + PIECE_BYTES * thread >= sizeof(ScaleTile));
    }
  }

  INLINE void copy_codes(u32 to, const u8* from, bool skip) const {
    if constexpr (Layout::TAIL_QUARTERS > 0) {
      if (k_tile == Layout::K_TILES - 1) {
#pragma unroll 1
        for (int lane = thread; lane < 32; lane += 8)
          Layout::copy_short_k_tile(to - 16 * thread, from - 16 * thread, lane, skip);
        return;
      }
    }
#pragma unroll
    for (int byte = 0; byte < 512; byte += 128) cp_async<16>(to + byte, from + byte, true, skip);
  }

  // Copies one of `parts` parts of a tile that has at most `width` tokens. Columns past the end of k become zeros.
  INLINE void copy_x(int stage, int part = 0, int parts = 1, int width = TOKENS) const {
    const int passes = ceil_div(width, OCTETS), wanted = k_tile < end_k_tile ? tokens : 0;
#pragma unroll
    for (int pass = 0; pass < X_PASSES; ++pass) {
      if (pass >= passes || pass * parts / passes != part) continue;
      const u32 to = x_to + stage * sizeof(Stage) + 256 * OCTETS * pass;
      const T* from = x + u64(Scheduler::GATHERS ? rows[pass] : pass * OCTETS) * K;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool inside = K % 128 == 0 || column() + 64 * half < K;
        cp_async<16>(to + 128 * half, from + 64 * half, inside, pass * OCTETS >= wanted);
      }
    }
  }

  // Commits the copies of this k-tile, and turns to the next.
  INLINE void advance() {
    cp_async_commit();
    ++k_tile;
    codes = opaque(codes + 512);
    scales = opaque(scales + Layout::SCALE_STEP);
    x = opaque(x + 128);
  }
};

}  // namespace fp4tune
