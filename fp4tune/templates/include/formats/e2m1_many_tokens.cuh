// The decoder of E2M1 codes for the many-token loops.
#pragma once

#include "formats/e2m1.cuh"
#include "mainloop/many_tokens.cuh"
#include "memory.cuh"
#include "ptx/shared.cuh"

namespace fp4tune {

template <class Scales> struct E2m1ManyTokens : E2m1<Scales> {
  static constexpr int SCALE_INTERVAL = 0;

  template <ScaleSharing SHARING> struct KBlock {
    static constexpr int BYTES = Scales::LANE_SCALE_BYTES;
    Bytes<16> words;  // of each strip, and within it of each 32 k
    u32 scales[4];    // converted, for the same k as the words; without sharing, each strip's bytes as they are

    INLINE static u32 read_pair(const u8* p) {
      Bytes<BYTES> bytes;
      FromShared::read(bytes, p);
      return Scales::scale_pair(bytes.word[0]);
    }

    // ldmatrix transposes the words of four lanes into the order of x.
    template <class Strips> INLINE KBlock(const Strips& strips, int half, int lane)
        : words(ldmatrix(&strips.codes(lane / 16)[code_vector(lane % 8, 2 * half + lane / 8 % 2)])) {
      if constexpr (SHARING == ScaleSharing::k_block) {
        const u32 pair = read_pair(strips.scales(lane / 2 % 2).scales[lane / 4] + BYTES * (2 * half + lane % 2));
#pragma unroll
        for (int i = 0; i < 4; ++i) scales[i] = __shfl_sync(~0u, pair, i, 4);
      } else {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const u8* row = strips.scales(h).scales[lane / 4];
          if constexpr (SHARING == ScaleSharing::k_tile) {
            const u32 pair = read_pair(row + BYTES * (lane % 4));
#pragma unroll
            for (int i = 0; i < 2; ++i) scales[2 * h + i] = __shfl_sync(~0u, pair, 2 * half + i, 4);
          } else {
            Bytes<2 * BYTES> bytes;
            FromShared::read(bytes, row + 2 * BYTES * half);
            scales[h] = bytes.word[0];
          }
        }
      }
    }

    template <class GlobalScales> INLINE void decode(int j, const GlobalScales&, u32 (&fragment)[4]) const {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int h = e % 2, i = 2 * h + j / 2;
        const u32 pair =
            SHARING == ScaleSharing::none ? Scales::scale_pair(scales[h] >> (8 * BYTES * (j / 2))) : scales[i];
        fragment[e] = E2m1<Scales>::decode_pair(words.word[i], 2 * (j % 2) + e / 2, both_halves(pair, j % 2));
      }
    }
  };
};

}  // namespace fp4tune
