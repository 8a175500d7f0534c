// A stack of experts, which lie one after another, each as a packed weight.
//
// Experts' rows are often short, so padding them to whole k-tiles would cost much memory. If a row's last k-tile has
// fewer than four quarters of 32 columns, a strip keeps only those, as words [quarter][lane].
#pragma once

#include "formats/packed.cuh"
#include "ptx/cp_async.cuh"

namespace fp4tune {

template <class Decoder, int ROWS, int COLUMNS>
struct StackLayout : PackedLayout<Decoder, ROWS, COLUMNS, 128 * ceil_div(COLUMNS, 32)> {
  static constexpr int TAIL_QUARTERS = ceil_div(COLUMNS, 32) % 4;
  static constexpr i64 EXPERT_BYTES = 128 * ceil_div(StackLayout::PackedLayout::FACTOR_AT + 4, 128);

  // One lane's part in copying a short k-tile to the places that its words have in a CodeTile. The other places keep
  // what they held. Any bits decode to finite weights, and those meet activations of zero.
  INLINE static void copy_short_k_tile(u32 to, const u8* from, int lane, bool skip = false) {
    const int g = lane / 4, j = lane % 4;
#pragma unroll
    for (int quarter = 0; quarter < TAIL_QUARTERS; ++quarter) {
      const int word = Decoder::CODES_IN_MMA_ORDER ? 4 * code_vector(g, j) + quarter : 4 * code_vector(g, quarter) + j;
      cp_async<4>(to + 4 * word, from + 128 * quarter + 4 * lane, true, skip);
    }
  }

  // A lane's codes of a short k-tile. `codes` is where they would be in a whole one.
  template <class Memory> INLINE static Bytes<16> read_short_k_tile(const u8* codes, int lane) {
    const u8* first = codes - 16 * code_vector(lane / 4, lane % 4);
    Bytes<16> words = {};
    if constexpr (Decoder::CODES_IN_MMA_ORDER) {
#pragma unroll
      for (int quarter = 0; quarter < TAIL_QUARTERS; ++quarter) {
        Bytes<4> one;
        Memory::read(one, first + 128 * quarter + 4 * lane);
        words.word[quarter] = one.word[0];
      }
    } else if (lane % 4 < TAIL_QUARTERS) {
      Memory::read(words, first + 128 * (lane % 4) + 16 * (lane / 4));
    }
    return words;
  }
};

}  // namespace fp4tune
