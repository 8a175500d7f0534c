// The decoders of INT4 to E4M3.
#pragma once

#include "formats/fp8.cuh"
#include "formats/int4.cuh"
#include "ptx/bytes.cuh"

namespace fp4tune {

// For groups of whole k-tiles, whose scale multiplies the k-tile's sum. No weight is rounded: the E4M3 bytes 0 to 15
// are those numbers times 2^-9. A weight is decoded with the opposite sign, which is the top bit of its code.
template <class Format> struct Int4Fp8 : Format {
  using Tables = NoTables;

  struct GlobalScale {
    INLINE void load_from(const u8*) {}
    INLINE float on_accumulators() const { return -512.f; }
  };

  // Step i takes word i: first its low nibbles, then its high ones.
  CONSTANT static int source(int e, int t, int byte) { return 8 * (e + 2 * (byte % 2)) + 2 * t + byte / 2; }

  INLINE static Fp8Row decode(Bytes<16> codes, const typename Format::ScaleTile& tile, GlobalScale, Tables, int lane) {
    Fp8Row row;
    row.scale = to_float(tile.scales[lane / 4][0]);
    u32 zero_points = 0x08080808u;
    if constexpr (Format::ZERO_POINTS) zero_points = tile.zero_points[lane / 4][0] * 0x01010101u;
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const u32 four = (codes.word[i] >> (4 * e)) & 0x0f0f0f0fu;
        const u32 signs = Format::ZERO_POINTS ? four + (0x80808080u - zero_points) : codes.word[i] << (4 - 4 * e);
        row.steps[i][e] = and_xor(signs, 0x80808080u, absolute_differences(four, zero_points));
      }
    return row;
  }
};

// For shorter groups. A weight is scaled in f16, which is what Format decodes to, and then rounded to E4M3.
template <class Format> struct Int4RoundedFp8 : Format {
  using Tables = NoTables;

  // With the largest scale in [2^12, 2^13), no weight is over 15 * 2^13 / UNIT, which is 240.
  struct GlobalScale : Format::GlobalScale {
    INLINE void load_from(const u8* address) { this->on_scales = __uint_as_float(load<4>(address).word[0]) / 4; }
  };

  // Step i takes word i: first its slots 0 and 1, then 2 and 3.
  CONSTANT static int source(int e, int t, int byte) { return 8 * (2 * e + byte / 2) + 2 * t + byte % 2; }

  INLINE static Fp8Row decode(Bytes<16> codes, const typename Format::ScaleTile& tile, GlobalScale global, Tables,
                              int lane) {
    struct alignas(sizeof tile.scales[0]) Scales {
      typename Format::Scale of_group[Format::TILE_GROUPS];
    };
    const Scales scales = *reinterpret_cast<const Scales*>(tile.scales[lane / 4]);
    const auto normalised = [&](int group) { return global.on_scales * to_float(scales.of_group[group]); };
    Fp8Row row;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int group = 32 * i / Format::GROUP_SIZE, even = group / 2 * 2;
      const u32 scale = both_halves(round2<f16>(normalised(even), normalised(even + 1)), group % 2);
      u32 offset = Format::OFFSET_OF_EIGHT;
      if constexpr (Format::ZERO_POINTS) offset = Format::offset_of(tile.zero_points[lane / 4][group]);
      const auto pair = [&](int q) { return mul2<f16>(Format::decode_pair(codes.word[i], q, offset), scale); };
#pragma unroll
      for (int e = 0; e < 2; ++e) row.steps[i][e] = round_pairs_to_e4m3(pair(2 * e), pair(2 * e + 1));
    }
    return row;
  }
};

}  // namespace fp4tune
