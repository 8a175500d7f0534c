// The decoder of E2M1 codes for the few-token loops. The activations are read in the order of the codes.
#pragma once

#include "formats/e2m1.cuh"
#include "formats/mma_step.cuh"

namespace fp4tune {

template <class Scales> struct E2m1FewTokens : E2m1<Scales> {
  struct LaneWeights {
    Bytes<16> codes;
    Bytes<Scales::LANE_SCALE_BYTES> scales;

    INLINE static u32 scales_at(int lane) { return Scales::LANE_SCALE_BYTES * lane; }
    template <class Memory> INLINE void read_scales(Memory, const u8* own_scales, int) {
      Memory::read(scales, own_scales);
    }
  };

  INLINE static u32 swizzle(u32 vector, u32 token) { return vector ^ (vector / 8 * 2) ^ (token % 2); }

  template <class T, int USED, int TILES, int TOKEN_TILES, int TOKENS, int PITCH>
  INLINE static void multiply_k_tile(const LaneWeights (&strips)[2 * TILES], const Bytes<16> (&x)[TOKENS][PITCH],
                                     int lane, float (&acc)[TILES][TOKEN_TILES][4]) {
    u32 scales[2 * TILES];
#pragma unroll
    for (int strip = 0; strip < 2 * TILES; ++strip) scales[strip] = Scales::scale_pair(strips[strip].scales.word[0]);
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      Bytes<16> b[USED];
#pragma unroll
      for (int j = 0; j < USED; ++j) {
        const u32 vector = lane % 4 * 4 + q;
        b[j] = x[8 * j + lane / 4 % minimum(TOKENS, 8)][PITCH > 16 ? vector : swizzle(vector, lane / 4 % TOKENS)];
      }
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        u32 a[8];
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const int strip = 2 * tile + e % 2;
          a[e] = E2m1<Scales>::decode_pair(strips[strip].codes.word[e / 2], q, both_halves(scales[strip], q / 2));
        }
#pragma unroll
        for (int j = 0; j < USED; ++j) {
          mma_step<typename Scales::Decoded, T>(acc[tile][j], a, b[j].word);
          mma_step<typename Scales::Decoded, T>(acc[tile][j], a + 4, b[j].word + 2);
        }
      }
    }
  }
};

}  // namespace fp4tune
