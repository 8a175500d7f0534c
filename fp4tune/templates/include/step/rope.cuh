// The norms of q and k, their rotation (RoPE), and the write to a paged KV cache.
#pragma once

#include "step/row.cuh"

namespace fp4tune {

// The heads of q, k and v follow one another in a token's row. Angle is the type of the cosines and sines.
// Element i of a head is rotated with element i + K / 2, so a thread takes eight of each half.
template <class T, class Angle, int K, int HEADS, int KV_HEADS, int LANES, int THREADS_> struct Rope {
  static constexpr int THREADS = THREADS_, BLOCKS_ON_SM = 1, SHARED_BYTES = 0;
  static constexpr int HALF = K / 2, ALL_HEADS = HEADS + 2 * KV_HEADS;
  template <class Element> using Eight = RowPart<Element, 8, 1>;

  template <class Element> struct Halves {
    Eight<Element> low, high;

    INLINE void load(const Element* at, bool wanted) { low.load(at, wanted), high.load(at + HALF, wanted); }
    INLINE void store(Element* at) const { low.store(at), high.store(at + HALF); }
  };

  // The whole warp calls this. Lanes past the end of the head hold zeros.
  INLINE static float inverse_rms(const Halves<T>& x, float eps) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(x.low[i], x.low[i], fmaf(x.high[i], x.high[i], squares));
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
    return rsqrtf(squares * (1.f / K) + eps);
  }

  template <class Operands> INLINE static void run(const Operands& op) {
    const i64 token = blockIdx.x;
    const int head = blockIdx.y * (THREADS / LANES) + threadIdx.x / LANES, column = 8 * (threadIdx.x % LANES);
    const bool is_inside = head < ALL_HEADS && column < HALF, is_rotated = is_inside && head < HEADS + KV_HEADS;
    const bool is_cached = is_inside && head >= HEADS && op.slots && op.key_cache && op.value_cache;
    const T* weight = head < HEADS ? op.q_weight : op.k_weight;
    pdl_launch_dependents();
    if (token >= op.tokens) return;
    if (token == 0) warm<THREADS>(op.q_weight, 2 * K), warm<THREADS>(op.k_weight, 2 * K);
    pdl_wait();

    const i64 position = op.positions ? load_index(op.positions + token) : token;
    const i64 slot = is_cached ? load_index(op.slots + token) : -1;
    const i64 at = (token * ALL_HEADS + head) * K + column;
    Halves<T> x, gain;
    x.load(op.qkv + at, is_inside);
    if (weight) gain.load(weight + column, is_rotated);
    const bool has_angles = position >= 0 && position < op.angle_rows;
    const i64 angles = (has_angles ? position : 0) * op.angle_stride + column;
    Eight<Angle> cos, sin;
    cos.load(op.cos + angles, is_rotated && has_angles), sin.load(op.sin + angles, is_rotated && has_angles);

    const float inverse = op.q_weight || op.k_weight ? inverse_rms(x, op.eps) : 1.f;
    if (!is_inside) return;
    Halves<T> y = x;
    if (is_rotated) {
      const float factor = !has_angles ? __uint_as_float(~0u >> 1) : weight ? inverse : 1.f;  // NaN without angles
      const auto low = [&](int i) { return x.low[i] * factor * (weight ? gain.low[i] : 1.f); };
      const auto high = [&](int i) { return x.high[i] * factor * (weight ? gain.high[i] : 1.f); };
      y.low.fill([&](int i) { return fmaf(low(i), cos[i], -high(i) * sin[i]); });
      y.high.fill([&](int i) { return fmaf(high(i), cos[i], low(i) * sin[i]); });
    }
    y.store(op.out + at);

    if (slot < 0 || slot >= op.blocks * op.block_size) return;
    const u32 block = u32(slot) / u32(op.block_size), in_block = u32(slot) % u32(op.block_size);
    const int kv_head = head - HEADS - (is_rotated ? 0 : KV_HEADS);
    T* cache = is_rotated ? op.key_cache : op.value_cache;
    y.store(cache + block * op.block_stride + in_block * op.slot_stride + kv_head * op.head_stride + column);
  }

  INLINE static i64 load_index(const i64* at) {
    const Bytes<8> index = load_ordered<8>(at);
    return i64(u64(index.word[1]) << 32 | index.word[0]);
  }
};

}  // namespace fp4tune
