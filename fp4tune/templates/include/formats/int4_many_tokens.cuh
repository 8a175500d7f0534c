// The decoder of INT4 for the many-token loops. Its scales need no converting, so lanes never share them.
#pragma once

#include "formats/int4.cuh"
#include "mainloop/many_tokens.cuh"

namespace fp4tune {

template <class Format> struct Int4ManyTokens : Format {
  template <ScaleSharing> struct KBlock {
    using T = typename Format::Decoded;
    static constexpr int GROUP_SIZE = Format::GROUP_SIZE, GROUPS = ceil_div(64, GROUP_SIZE);
    Bytes<8> words[2];
    typename Format::Scale scales[2][GROUPS];
    u32 zero_points[2][GROUPS];

    template <class Strips> INLINE KBlock(const Strips& strips, int half, int lane) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        words[h] = reinterpret_cast<const Bytes<8>*>(&strips.codes(h)[code_vector(lane / 4, lane % 4)])[half];
#pragma unroll
        for (int i = 0; i < GROUPS; ++i) {
          const int group = 64 * half / GROUP_SIZE + i;
          scales[h][i] = strips.scales(h).scales[lane / 4][group];
          if constexpr (Format::ZERO_POINTS) zero_points[h][i] = strips.scales(h).zero_points[lane / 4][group];
        }
      }
    }

    INLINE float scale(int j, int h) const { return to_float(scales[h][16 * j / GROUP_SIZE]); }

    template <class GlobalScales>
    INLINE void decode(int j, const GlobalScales& global_scales, u32 (&fragment)[4]) const {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int h = e % 2;
        u32 offset = Format::OFFSET_OF_EIGHT;
        if constexpr (Format::ZERO_POINTS) offset = Format::offset_of(zero_points[h][16 * j / GROUP_SIZE]);
        fragment[e] = Format::decode_pair(words[h].word[j / 2], 2 * (j % 2) + e / 2, offset);
        if constexpr (Format::SCALE_INTERVAL == 0) {
          const float normalised = scale(j, h) * global_scales[h].on_scales;
          fragment[e] = mul2<T>(fragment[e], round2<T>(normalised, normalised));
        }
      }
    }
  };
};

}  // namespace fp4tune
