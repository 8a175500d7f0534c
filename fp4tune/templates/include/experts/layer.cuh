// A mixture-of-experts layer, as two grouped GEMMs:
//
//   x [tokens][K] -- gate, up, activation --> hidden [pairs][N] -- down --> results [pairs][K] -- sum --> out
//
// A pair is one choice of one token, numbered token * TOP + choice. Sorted by expert, the pairs fall into segments,
// each of one expert and at most as long as a tile. A segment is one problem of the grouped GEMM, and reads its
// expert's weights once. `hidden` and `results` lie in the workspace.
#pragma once

#include "formats/stack.cuh"

namespace fp4tune {

// `first` is a place in the sorted list of pairs.
struct alignas(16) Segment {
  int expert, first, count;
};

template <class T, class WeightDecoder, class Op, int MOST_TOKENS, int WIDTH, int MODEL_WIDTH, int EXPERT_COUNT,
          int CHOICES, bool HAS_GATE, int LONGEST_SEGMENT>
struct ExpertLayer {
  using Element = T;
  using Decoder = WeightDecoder;
  using Operands = Op;
  static constexpr int M = MOST_TOKENS, N = WIDTH, K = MODEL_WIDTH, EXPERTS = EXPERT_COUNT, TOP = CHOICES;
  static constexpr bool GATED = HAS_GATE;
  static constexpr int PAIRS = M * TOP, SEGMENT_PAIRS = LONGEST_SEGMENT;
  static constexpr int MOST_SEGMENTS = minimum(PAIRS, EXPERTS + PAIRS / SEGMENT_PAIRS);

  // The workspace holds the sort's lists, and then the two matrices.
  static constexpr i64 HIDDEN_AT = 128 * ceil_div(16ll * MOST_SEGMENTS + 16 + 4ll * (PAIRS + EXPERTS), 128);
  static constexpr i64 RESULTS_AT = HIDDEN_AT + 128ll * PAIRS * ceil_div(N, 64);
  static constexpr i64 WORKSPACE_BYTES = RESULTS_AT + 128ll * PAIRS * ceil_div(K, 64);

  INLINE static T* hidden(const Operands& op) { return reinterpret_cast<T*>(op.workspace + HIDDEN_AT); }
  INLINE static T* results(const Operands& op) { return reinterpret_cast<T*>(op.workspace + RESULTS_AT); }
  INLINE static int token_count(const Operands& op) { return M == 1 ? 1 : int(op.tokens); }

  // Where a pair's id is. An id of 32 bits stands in for its own high word, so both sizes take the same two loads.
  struct IdAddress {
    const u32 *low, *high;

    INLINE IdAddress(const Operands& op, int pair)
        : low(static_cast<const u32*>(op.topk_ids) + u32(pair) * (u32(op.id_bytes) / 4)),
          high(low + u32(op.id_bytes) / 8) {}

    // The expert that the pair names, or EXPERTS if its id is out of range. Without a branch, the loads overlap.
    INLINE int expert() const {
      const u32 low_word = *low, high_word = *high;
      return minimum<u32>(low_word | -u32((high_word != 0) & (high != low)), EXPERTS);
    }
  };

  INLINE static int expert_of(const Operands& op, int pair) { return IdAddress(op, pair).expert(); }
};

// One of the layer's two GEMMs. N and K are its own: the columns of its result, and the length of its dot products.
template <class Experts, bool DOWN> struct ExpertProduct {
  using Layer = Experts;
  using Element = typename Layer::Element;
  using Decoder = typename Layer::Decoder;
  using Operands = typename Layer::Operands;
  using GlobalScale = typename Decoder::GlobalScale;
  static constexpr bool IS_DOWN = DOWN;
  static constexpr int N = DOWN ? Layer::K : Layer::N, K = DOWN ? Layer::N : Layer::K;
  static constexpr int MATRICES = !DOWN && Layer::GATED ? 2 : 1;
  using Layout = StackLayout<Decoder, N, K>;

  INLINE static Matrices<MATRICES> weights(const Operands& op, int expert) {
    const i64 offset = expert * Layout::EXPERT_BYTES;
    if constexpr (MATRICES == 2) return {{op.gate + offset, op.up + offset}};
    else return {{(DOWN ? op.down : op.up) + offset}};
  }
  INLINE static void load_scales(const Operands& op, int expert, GlobalScale (&scales)[2]) {
    load_global_scales<Layout>(weights(op, expert), scales);
  }
  INLINE static const void* bias(const Operands& op) { return DOWN ? op.down_bias : op.up_bias; }
  INLINE static u32 bias_index(int expert, int column) { return expert * N + column; }

  // A row of this GEMM's result. To the epilogue, its number is the token.
  struct Row {
    int token;
    Element* first;

    INLINE Element* at(int column) const { return first + column; }
  };
  INLINE static Row row(const Operands& op, int number) {
    return {number, (DOWN ? Layer::results(op) : Layer::hidden(op)) + number * i64(N)};
  }
};

}  // namespace fp4tune
