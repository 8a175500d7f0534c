// The decoder of E2M1 codes to E4M3. A block's eight magnitudes, scaled and rounded, are an eight-byte table in which
// prmt looks up four codes at a time. Shared memory has the table of each scale byte.
#pragma once

#include "formats/e2m1.cuh"
#include "formats/fp8.cuh"
#include "ptx/bytes.cuh"

namespace fp4tune {

// Besides what E2m1 asks of Scales, they have:
//   in_fp8(magnitude, byte)   an E2M1 magnitude times that scale, over FP8_UNIT. It is at most 448
//   FP8_UNIT                  what a decoded weight of 1 is worth, before the stored float
template <class Scales> struct E2m1Fp8 : E2m1<Scales> {
  static constexpr int BYTES = Scales::LANE_SCALE_BYTES;

  struct GlobalScale : E2m1<Scales>::GlobalScale {
    INLINE float on_accumulators() const { return Scales::FP8_UNIT * this->stored; }
  };

  struct Tables {
    Bytes<8> of_scale[256];

    INLINE void fill(int byte) {
      const auto at = [&](float magnitude) { return Scales::in_fp8(magnitude, byte); };
      of_scale[byte] = {{round4_to_e4m3(at(0), at(0.5f), at(1), at(1.5f)), round4_to_e4m3(at(2), at(3), at(4), at(6))}};
    }
  };

  // Step q takes slot q of all four words.
  CONSTANT static int source(int e, int t, int byte) { return 8 * t + 2 * e + 4 * (byte % 2) + byte / 2; }

  INLINE static Fp8Row decode(Bytes<16> codes, const typename E2m1<Scales>::ScaleTile& tile, GlobalScale,
                              const Tables& tables, int lane) {
    Fp8Row row;
    const u32(&w)[4] = codes.word;
    // The bytes whose bits 0 to 2 are the magnitudes of slot 3, and 3 to 5 those of slot 2. Then the same of 1 and 0.
    const u32 gathered[2][2] = {{prmt(w[0] << 2, w[1] << 2, 0x7531), prmt(w[2] << 2, w[3] << 2, 0x7531)},
                                {prmt(w[0], w[1], 0x6420), prmt(w[2], w[3], 0x6420)}};
    const u32 signs[2] = {prmt(w[0], w[2], 0x7351), prmt(w[1], w[3], 0x7351)};
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const Bytes<8> table = tables.of_scale[tile.scales[lane / 4][BYTES * (lane % 4) + BYTES * q / 4]];
      const u32 low = gathered[q / 2][0], high = gathered[q / 2][1];
      const u32 selectors = select_bits(q % 2 ? low : low >> 3, high << (q % 2 ? 4 : 1), 0x0f0f0f0fu) & 0x77777777u;
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const u32 magnitudes = prmt(table.word[0], table.word[1], e ? selectors >> 16 : selectors);
        row.steps[q][e] = and_xor(signs[e] << (q < 2 ? q : 5 - q), 0x80808080u, magnitudes);
      }
    }
    return row;
  }
};

}  // namespace fp4tune
