// From one token's logits to its experts and their weights, by one warp.
#pragma once

#include "step/row.cuh"

namespace fp4tune {

// Integers in the order of the floats. Every float has a place, NaN too, and none is 0, which marks what is left out.
INLINE u32 ordered(float v) {
  const u32 bits = __float_as_uint(v);
  return maximum(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

// Lane i holds the experts i, i + 32 and so on. Ties go to the lower expert. Logits are rounded to the type Logit.
template <class Logit, int EXPERTS, int TOP, int GROUPS, int TOP_GROUPS, bool SOFTMAX, bool RENORMALIZE> struct TopK {
  static constexpr int HELD = ceil_div(EXPERTS, 32), GROUP = EXPERTS / GROUPS;
  struct Biases { float bias[EXPERTS], correction[EXPERTS]; };

  // A bit for each of the best groups. A group counts by its best expert or, with `two`, by its best two.
  INLINE static u32 best_groups(const float* values, bool two) {
    const int lane = threadIdx.x % 32;
    float first = __uint_as_float(0xff800000), second = first;
#pragma unroll 8
    for (int i = 0; i < GROUP; ++i) {
      const float v = values[lane % GROUPS * GROUP + (i + lane) % GROUP];  // each lane starts in another bank
      second = fmaxf(second, fminf(first, v));
      first = fmaxf(first, v);
    }
    const u32 key = ordered(two && GROUP > 1 ? first + second : first);
    int ahead = 0;
#pragma unroll
    for (int other = 0; other < GROUPS; ++other) {
      const u32 rival = __shfl_sync(~0u, key, other);
      ahead += rival > key || (rival == key && other < lane);
    }
    return __ballot_sync(~0u, ahead < TOP_GROUPS);
  }

  // For keys of 16-bit floats, whose low bits have room for the expert. Once the last choice is subtracted, the keys
  // below it wrap around to the top, so nothing has to be crossed out.
  INLINE static int choose_short(u32 (&key)[HELD]) {
    const int lane = threadIdx.x % 32;
    u32 last = 0, own = 511;
#pragma unroll
    for (int i = 0; i < HELD; ++i) key[i] = key[i] ? (key[i] | 1023) - (32 * i + lane) : 0;
#pragma unroll 1
    for (int choice = 0; choice < TOP; ++choice) {
      u32 best = 0;
#pragma unroll
      for (int i = 0; i < HELD; ++i) best = maximum(best, key[i] - last);
      last += __reduce_max_sync(~0u, best);
      if (lane == choice) own = last;
    }
    return 511 - own % 512;
  }

  INLINE static int choose_long(u32 (&key)[HELD]) {
    const int lane = threadIdx.x % 32;
    int own = 0;
#pragma unroll 1
    for (int choice = 0; choice < TOP; ++choice) {
      u32 best = 0, expert = 0;
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (key[i] > best) best = key[i], expert = 32 * i + lane;
      expert = __reduce_min_sync(~0u, best == __reduce_max_sync(~0u, best) ? expert : ~0u);
#pragma unroll
      for (int i = 0; i < HELD; ++i) key[i] = expert == 32 * i + lane ? 0 : key[i];
      if (lane == choice) own = expert;
    }
    return own;
  }

  // Stores a token's weights and ids, which start `first` words into op.out. The arrays are in shared memory, and
  // `scratch` has room for a float for each expert.
  template <class Operands>
  INLINE static void route(const Operands& op, i64 first, i64 token, bool is_padding, const float* products,
                           const Biases& biases, float* scratch) {
    const bool corrected = op.correction;
    const int lane = threadIdx.x % 32;
    const auto exists = [&](int i) { return 32 * i + 32 <= EXPERTS || 32 * i + lane < EXPERTS; };
    const auto logit_of = [&](int expert) { return to_float(round_to<Logit>(products[expert] + biases.bias[expert])); };
    float value[HELD], shift = __uint_as_float(0xff800000), factor = 1;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      value[i] = logit_of(exists(i) ? 32 * i + lane : 0);
      shift = fmaxf(shift, value[i]);
    }
    const auto score = [&](float logit) { return SOFTMAX ? exponential(logit - shift) * factor : logistic(logit); };
    if constexpr (SOFTMAX) {
      const u32 most = __reduce_max_sync(~0u, ordered(shift));
      shift = __uint_as_float(most >> 31 ? most ^ 1u << 31 : ~most);
      if (corrected || !RENORMALIZE) {  // or else the softmax's sum cancels
        float sum = 0;
#pragma unroll
        for (int i = 0; i < HELD; ++i) sum += exists(i) ? score(value[i]) : 0.f;
        factor = rcp_approx(sum_in_warp(sum));
      }
    }
    if (corrected) {  // or else the logits rank as the scores do
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (exists(i)) value[i] = score(value[i]) + biases.correction[32 * i + lane];
    }
    u32 open = ~0u, key[HELD];
    if constexpr (TOP_GROUPS < GROUPS) {
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (exists(i)) scratch[32 * i + lane] = value[i];
      __syncwarp();
      open = best_groups(scratch, corrected);
    }
#pragma unroll
    for (int i = 0; i < HELD; ++i) key[i] = exists(i) && open >> (32 * i + lane) / GROUP & 1 ? ordered(value[i]) : 0;
    const int expert = sizeof(Logit) == 2 && !corrected ? choose_short(key) : choose_long(key);
    const float weight = lane < TOP ? score(logit_of(expert)) : 0.f, sum = RENORMALIZE ? sum_in_warp(weight) : 1.f;
    if (lane >= TOP) return;
    float* out = op.out + first + token * TOP + lane;
    *out = is_padding ? 0.f : op.scale * (sum > 0 ? weight * rcp_approx(sum) : weight);
    *reinterpret_cast<int*>(out + op.tokens * TOP) = is_padding ? -1 : expert;
  }
};

}  // namespace fp4tune
