// Ways of reading 1 to 16 bytes, for code that takes its way as a template parameter.
#pragma once

#include "ptx/load.cuh"

namespace fp4tune {

struct FromShared {
  template <int BYTES> INLINE static void read(Bytes<BYTES>& to, const void* p) {
    if constexpr (BYTES == 1) to = {{*static_cast<const u8*>(p)}};
    else if constexpr (BYTES == 2) to = {{*static_cast<const u16*>(p)}};
    else to = *static_cast<const Bytes<BYTES>*>(p);
  }
};

// A kernel that is launched with PDL needs ORDERED loads, which stay on their own side of the wait.
template <bool ORDERED, bool L1 = true, bool WIDE = !L1> struct FromGlobal {
  template <int BYTES> INLINE static void read(Bytes<BYTES>& to, const void* p) {
    if constexpr (ORDERED) to = load_ordered<BYTES, L1, WIDE>(p);
    else to = load<BYTES, L1, WIDE>(p);
  }
};

// The cache hints for each operand. Codes are read only once, and unless they bypass L1 they evict the activations and
// the scales from it. Neighbouring warps share a line of scales, so those always stay in L1.
template <bool ORDERED, bool CODES_BYPASS_L1, bool WIDE_SCALES> struct CacheHints {
  using Activations = FromGlobal<ORDERED>;
  using Codes = FromGlobal<ORDERED, !CODES_BYPASS_L1>;
  using Scales = FromGlobal<ORDERED, true, WIDE_SCALES>;
};

// A factor in device memory, or 1 for a null pointer.
template <class Memory = FromGlobal<false>> INLINE float load_factor(const float* optional) {
  if (!optional) return 1.f;
  Bytes<4> factor;
  Memory::read(factor, optional);
  return __uint_as_float(factor.word[0]);
}

}  // namespace fp4tune
