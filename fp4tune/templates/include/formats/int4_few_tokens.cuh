// The decoder of INT4 for the few-token loops. Each group is summed on its own and scaled in float32, so no weight is
// rounded.
#pragma once

#include "formats/int4.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace fp4tune {

template <class Format> struct Int4FewTokens : Format {
  using Scale = typename Format::Scale;
  static constexpr int GROUPS = Format::TILE_GROUPS;

  struct LaneWeights {
    Bytes<16> codes;
    Bytes<sizeof(Scale) * GROUPS> scales;
    Bytes<GROUPS> zero_points;

    INLINE static u32 scales_at(int lane) { return lane / 4 * sizeof(Scale) * GROUPS; }

    template <class Memory> INLINE void read_scales(Memory, const u8* own_scales, int lane) {
      Memory::read(scales, own_scales);
      if constexpr (Format::ZERO_POINTS)
        Memory::read(zero_points, own_scales + (8 * sizeof(Scale) * GROUPS + lane / 4 * GROUPS - scales_at(lane)));
    }

    INLINE float scale(int group) const {
      if constexpr (Same<Scale, float>::value) return __uint_as_float(scales.word[group]);
      else return half_of<Scale>(scales.word[group / 2], group % 2);
    }

    INLINE u32 offset(int group) const {
      if constexpr (!Format::ZERO_POINTS) return Format::OFFSET_OF_EIGHT;
      else return Format::offset_of(GROUPS > 1 ? (zero_points.word[0] >> (8 * group)) & 15 : zero_points.word[0]);
    }
  };

  INLINE static u32 swizzle(u32 vector, u32 token) { return vector ^ (token % 8); }

  template <class T, int USED, int TILES, int TOKEN_TILES, int TOKENS, int PITCH>
  INLINE static void multiply_k_tile(const LaneWeights (&strips)[2 * TILES], const Bytes<16> (&x)[TOKENS][PITCH],
                                     int lane, float (&acc)[TILES][TOKEN_TILES][4]) {
    const int x_row = lane % minimum(TOKENS, 8);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      float unscaled[TILES][USED][4] = {};
#pragma unroll
      for (int i = group * 4 / GROUPS; i < (group + 1) * 4 / GROUPS; ++i) {
        Bytes<16> b[USED];
#pragma unroll
        for (int j = 0; j < USED; ++j) {
          const u32 vector = 4 * i + lane / 8;
          b[j] = ldmatrix(&x[8 * j + x_row][PITCH > 16 ? vector : swizzle(vector, x_row)]);
        }
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
          u32 a[8];
#pragma unroll
          for (int e = 0; e < 8; ++e) {
            const LaneWeights& strip = strips[2 * tile + e % 2];
            a[e] = Format::decode_pair(strip.codes.word[i], e / 2, strip.offset(group));
          }
#pragma unroll
          for (int j = 0; j < USED; ++j) {
            mma<T>(unscaled[tile][j], a[0], a[1], a[2], a[3], b[j].word[0], b[j].word[1]);
            mma<T>(unscaled[tile][j], a[4], a[5], a[6], a[7], b[j].word[2], b[j].word[3]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < TILES * USED * 4; ++i) {
        const int tile = i / 4 / USED, j = i / 4 % USED, e = i % 4;
        acc[tile][j][e] = fmaf(unscaled[tile][j][e], strips[2 * tile + e / 2].scale(group), acc[tile][j][e]);
      }
    }
  }
};

}  // namespace fp4tune
