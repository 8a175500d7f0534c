// Rounding activations to E4M3 for the FP8 main loop, with one scale for each token.
//
// The result lies in the workspace as wgmma reads it, so that one bulk copy loads a tile's k-tile: as [k-tile][row]
// lines of 128 bytes, padded with zeros, in the decoder's order of k, and swizzled. The rows' scales follow.
#pragma once

#include "numbers.cuh"
#include "ptx/bytes.cuh"
#include "ptx/load.cuh"
#include "ptx/pdl.cuh"

namespace fp4tune {

template <int ROWS, int K> struct Fp8Matrix {
  static constexpr int K_TILES = ceil_div(K, 128);
  static constexpr i64 BYTES = (128ll * K_TILES + 4) * ROWS;
  u8* data;

  INLINE Bytes<16>* line(int k_tile, int row) const {
    return reinterpret_cast<Bytes<16>*>(data) + 8 * (k_tile * i64(ROWS) + row);
  }
  INLINE float* scales() const { return reinterpret_cast<float*>(line(K_TILES, 0)); }
};

// A row of an Fp8Matrix, or none if it is negative, and the line that it will have in a tile, which sets its swizzle.
struct Destination {
  int row, line;
};

// A block's work on one token. A thread takes one tensor core step of 32 columns at a time.
template <class T, class Decoder, int K, bool IN_SHARED = false> struct TokenQuantizer {
  static constexpr int STEPS = 4 * ceil_div(K, 128), THREADS = minimum<int>(1024, 32 * ceil_div(STEPS, 32));

  INLINE static Bytes<16> eight(const T* at) {
    if constexpr (IN_SHARED) return *reinterpret_cast<const Bytes<16>*>(at);
    else return load_coherent<16>(at);
  }

  struct Step {
    Bytes<16> runs[4];

    INLINE Step(const T* token, int step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = Decoder::CODES_IN_MMA_ORDER ? 32 * step + 8 * i : 128 * (step / 4) + 8 * (step % 4) + 32 * i;
        runs[i] = column < K ? eight(token + column) : Bytes<16>{};
      }
    }

    INLINE float value(int i) const { return half_of<T>(runs[i / 8].word[i % 8 / 2], i % 2); }

    // This passes over NaN, which stays NaN in E4M3 and so reaches all of its token's results anyway.
    INLINE float largest(float so_far) const {
#pragma unroll
      for (int i = 0; i < 32; ++i) so_far = fmaxf(so_far, fabsf(value(i)));
      return so_far;
    }

    INLINE Bytes<16> rounded(int e, float factor) const {
      Bytes<16> sixteen;
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const auto at = [&](int byte) { return factor * value(Decoder::source(e, t, byte)); };
        sixteen.word[t] = round4_to_e4m3(at(0), at(1), at(2), at(3));
      }
      return sixteen;
    }
  };

  template <class Matrix, int COPIES>
  INLINE static void quantize(const T* token, Matrix to, const Destination (&copies)[COPIES]) {
    __shared__ float of_warp[THREADS / 32];
    const Step own(token, threadIdx.x);
    float largest = own.largest(0x1p-118f);  // 448 over any less would overflow
    for (int step = threadIdx.x + THREADS; step < STEPS; step += THREADS) largest = Step(token, step).largest(largest);
    const auto across_lanes = [&] {
#pragma unroll
      for (int flip = 16; flip > 0; flip /= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, flip));
    };
    across_lanes();
    if constexpr (THREADS > 32) {
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = largest;
      __syncthreads();
      largest = of_warp[minimum<u32>(threadIdx.x % 32, THREADS / 32 - 1)];
      across_lanes();
    }
    const float factor = 448.f / largest;
    const auto store = [&](const Step& values, int step) {
      const Bytes<16> halves[2] = {values.rounded(0, factor), values.rounded(1, factor)};
#pragma unroll
      for (const auto [row, line] : copies) {
        if (row < 0) continue;
#pragma unroll
        for (int e = 0; e < 2; ++e) to.line(step / 4, row)[(2 * (step % 4) + e) ^ (line & 7)] = halves[e];
        if (step == 0) to.scales()[row] = largest * (1 / 448.f);
      }
    };
    if (threadIdx.x < STEPS) store(own, threadIdx.x);
    for (int step = threadIdx.x + THREADS; step < STEPS; step += THREADS) store(Step(token, step), step);
  }
};

// The launch before a dense GEMM. Matrix is an Fp8Matrix at the start of the workspace.
template <class Product, class Matrix> struct QuantizeTokens {
  using Quantizer = TokenQuantizer<typename Product::Element, typename Product::Decoder, Product::K>;
  static constexpr int THREADS = Quantizer::THREADS, BLOCKS_ON_SM = 0, SHARED_BYTES = 0;

  INLINE static void run(const typename Product::Operands& op) {
    const int token = blockIdx.x;
    pdl_wait();
    pdl_launch_dependents();
    if (token >= Product::token_count(op)) return;
    const Destination only[] = {{token, token}};
    Quantizer::quantize(op.x + i64(token) * Product::K, Matrix{op.workspace}, only);
  }
};

}  // namespace fp4tune
