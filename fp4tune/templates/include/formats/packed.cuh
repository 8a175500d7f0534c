// The packed layout, in which linear, swiglu and moe read every weight format.
//
// An [n][k] weight is padded with zeros and cut into strips of 8 rows, and each strip into k-tiles of 128 columns:
//
//               k-tile 0    k-tile 1              In memory:
//             +-----------+-----------+--         +---------------------------------------------------------+
//     strip 0 |  8 x 128  |  8 x 128  | ...       | codes    [strip][k-tile] of CodeTile, 512 bytes each    |
//             +-----------+-----------+--         | scales   [strip][k-tile] of the decoder's ScaleTile     |
//     strip 1 |  8 x 128  |  8 x 128  | ...       | one float, which the decoder's GlobalScale reads        |
//             +-----------+-----------+--         +---------------------------------------------------------+
//
// A CodeTile is one vector of 16 bytes for each lane of a warp. Lane 4g + t has 32 codes of row g, so a warp loads the
// tile with one coalesced instruction, and two strips are the 16 rows of a tensor core's A operand:
//
//     row g        0  0  0  0 | 1  1  1  1 | 2  2  2  2 | 3  3  3  3 | 4  4  4  4 | ...
//     lane t       0  1  2  3 | 0  1  2  3 | 1  0  3  2 | 1  0  3  2 | 2  3  0  1 | ...      see code_vector()
//
//     one vector   | word 0 | word 1 | word 2 | word 3 |
//     one word     | high half: the odd k of slots 0 to 3 | low half: their even k |
//
// A slot is a pair of codes that decodes to one register of two 16-bit floats. Each decoder says which k a slot holds,
// and where its bits lie. Scales beside their codes would gain about 2% with bulk copies, which does not pay for a
// second layout.
//
// A Decoder has:
//   ScaleTile            the scales of one strip's k-tile; with ONE_SCALE_TILE, of the whole strip
//   CODES_IN_MMA_ORDER   whether a lane's codes are those that mma.sync takes from that lane
//   GlobalScale          load_from(address), and on_accumulators(): the factor that decoding leaves out
// mainloop/few_tokens.cuh and mainloop/many_tokens.cuh say what else those loops ask of it.
#pragma once

#include "ptx/load.cuh"

namespace fp4tune {

using CodeTile = Bytes<16>[32];

// Where in a CodeTile lane t of row g lies. The swizzle spreads the rows over the banks of shared memory.
INLINE int code_vector(int g, int t) { return 4 * g + (t ^ (g / 2)); }

template <class Decoder, int ROWS, int COLUMNS, i64 BYTES_IN_STRIP = 512 * ceil_div(COLUMNS, 128)> struct PackedLayout {
  static constexpr int N = ROWS, K = COLUMNS;
  static constexpr int STRIPS = ceil_div(N, 8);
  static constexpr int K_TILES = ceil_div(K, 128);
  static constexpr int TAIL_QUARTERS = 0;             // only a StackLayout keeps a short last k-tile
  static constexpr i64 STRIP_BYTES = BYTES_IN_STRIP;  // of codes
  static constexpr int SCALE_TILE_BYTES = sizeof(typename Decoder::ScaleTile);
  static constexpr int SCALE_COPY_BYTES = SCALE_TILE_BYTES % 16 ? 8 : 16;  // the widest copy that stays aligned
  static constexpr int SCALE_STEP = Decoder::ONE_SCALE_TILE ? 0 : SCALE_TILE_BYTES;  // from one k-tile to the next
  static constexpr u64 SCALE_STRIP = SCALE_TILE_BYTES * u64(Decoder::ONE_SCALE_TILE ? 1 : K_TILES);
  static constexpr i64 SCALES_AT = STRIP_BYTES * STRIPS;
  static constexpr i64 FACTOR_AT = SCALES_AT + SCALE_STRIP * STRIPS;
};

// The packed matrices that a kernel multiplies by the same activations. With one, a tile of 16 rows is two neighbouring
// strips. With two, it is the same strip of both, so that one thread ends with both the gate and the up of a result.
template <int COUNT> struct Matrices {
  const u8* data[COUNT];
};

// Loads the GlobalScale of a tile's two strips.
template <class Layout, int MATRICES, class GlobalScale>
INLINE void load_global_scales(Matrices<MATRICES> matrices, GlobalScale (&scales)[2]) {
  scales[0].load_from(matrices.data[0] + Layout::FACTOR_AT);
  if constexpr (MATRICES == 2) scales[1].load_from(matrices.data[1] + Layout::FACTOR_AT);
  else scales[1] = scales[0];
}

// A thread's pointers into the strips of the 16-row tiles from `tile` on. Unless all strips are IN_RANGE, the last one
// stands in for those past the end.
template <class Layout, int MATRICES, bool IN_RANGE> struct StripPointers {
  const u8* first_codes[MATRICES];
  const u8* first_scales[MATRICES];
  int last_strip;

  INLINE StripPointers(Matrices<MATRICES> matrices, int tile, u32 k_tile, u32 code_byte = 0, u32 scale_byte = 0) {
    const u32 wanted = tile * (2 / MATRICES);
    const u32 first = IN_RANGE ? wanted : minimum<u32>(wanted, Layout::STRIPS - 1);
    last_strip = Layout::STRIPS - 1 - first;
#pragma unroll
    for (int h = 0; h < MATRICES; ++h) {
      const u8* matrix = matrices.data[h];
      first_codes[h] = opaque(matrix + (512 * k_tile + code_byte) + first * u64(Layout::STRIP_BYTES));
      first_scales[h] = opaque(matrix + Layout::SCALES_AT + (Layout::SCALE_STEP * k_tile + scale_byte) +
                               first * Layout::SCALE_STRIP);
    }
  }

  INLINE i64 strips_to(int strip) const { return IN_RANGE ? strip / MATRICES : minimum(strip / MATRICES, last_strip); }

  // Selecting, not indexing, keeps the pointers in registers when `strip` is not a constant.
  INLINE const u8* codes(int strip, int k_tiles = 0) const {
    const u8* first = strip % MATRICES ? first_codes[MATRICES - 1] : first_codes[0];
    return first + strips_to(strip) * Layout::STRIP_BYTES + 512 * k_tiles;
  }

  INLINE const u8* scales(int strip, int k_tiles = 0) const {
    const u8* first = strip % MATRICES ? first_scales[MATRICES - 1] : first_scales[0];
    return first + strips_to(strip) * Layout::SCALE_STRIP + Layout::SCALE_STEP * k_tiles;
  }

  INLINE void advance(int k_tiles) {
#pragma unroll
    for (int h = 0; h < MATRICES; ++h) {
      first_codes[h] = opaque(codes(h, k_tiles));
      first_scales[h] = opaque(scales(h, k_tiles));
    }
  }

  // Moves to the same place in a matrix that lies `bytes` further on.
  INLINE void move(u64 bytes) {
#pragma unroll
    for (int h = 0; h < MATRICES; ++h) {
      first_codes[h] += bytes;
      first_scales[h] += bytes;
    }
  }
};

}  // namespace fp4tune
