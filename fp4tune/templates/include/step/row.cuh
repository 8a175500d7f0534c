// A token's row of 16-bit numbers, spread over the registers of some warps.
#pragma once

#include "numbers.cuh"
#include "ptx/approximate.cuh"
#include "ptx/load.cuh"
#include "ptx/pdl.cuh"

namespace fp4tune {

CONSTANT int power_of_two(int at_least) { return at_least > 1 ? 2 * power_of_two((at_least + 1) / 2) : 1; }

INLINE float exponential(float v) { return ex2_approx(1.44269504f * v); }
INLINE float logistic(float v) { return rcp_approx(1.f + exponential(-v)); }

INLINE float sum_in_warp(float v) {
#pragma unroll
  for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
  return v;
}

// The sum over each run of THREADS threads, in a fixed order. The whole block calls this, and only once.
template <int THREADS> INLINE float sum_in_warps(float v) {
  constexpr int WARPS = THREADS / 32;
  __shared__ float of_warp[32];
  v = sum_in_warp(v);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = v;
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) sum += of_warp[threadIdx.x / THREADS * WARPS + warp];
  return sum;
}

// The kernel ahead may still write any ordinary tensor, so before pdl_wait() a weight is only brought into L2, where
// such a write replaces it. THREADS threads share the work, and a null pointer is skipped.
template <int THREADS> INLINE void warm(const void* start, int bytes) {
  if (!start) return;
#pragma unroll 1
  for (int at = 128 * (threadIdx.x % THREADS); at < bytes; at += 128 * THREADS)
    prefetch_to_l2(static_cast<const u8*>(start) + at);
}

// What one of THREADS threads holds of a row of K elements: eight at a time, and zeros past the end.
template <class T, int K, int THREADS> struct RowPart {
  static constexpr int COUNT = 8 * ceil_div(K, 8 * THREADS), IN_VECTOR = 16 / sizeof(T);
  Bytes<16> vector[COUNT / IN_VECTOR] = {};

  INLINE static int column(int i) { return 8 * (i / 8 * THREADS + threadIdx.x % THREADS) + i % 8; }
  INLINE static bool is_inside(int i) { return (i / 8 + 1) * 8 * THREADS <= K || column(i) < K; }

  INLINE void load(const T* row, bool wanted = true) {
#pragma unroll
    for (int i = 0; i < COUNT; i += IN_VECTOR)
      if (wanted && is_inside(i)) vector[i / IN_VECTOR] = load_ordered<16>(row + column(i));
  }

  INLINE float operator[](int i) const {
    if constexpr (Same<T, float>::value) return __uint_as_float(vector[i / 4].word[i % 4]);
    else return half_of<T>(vector[i / 8].word[i % 8 / 2], i % 2);
  }

  // Rounds value(i) to each element.
  template <class Value> INLINE void fill(Value value) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) vector[i / 8].word[i % 8 / 2] = round2<T>(value(i), value(i + 1));
  }

  INLINE void store(T* row) const {
    Bytes<16>* own = reinterpret_cast<Bytes<16>*>(row) + threadIdx.x % THREADS;
#pragma unroll
    for (int i = 0; i < COUNT / 8; ++i)
      if (is_inside(8 * i)) own[i * THREADS] = vector[i];
  }
};

}  // namespace fp4tune
