// Small operands, such as biases, whose type is known only at run time.
#pragma once

#include "numbers.cuh"

namespace fp4tune {

// An element of an array of T or of floats, as it was loaded. Converting it at once would stall the thread on the load.
template <class T> struct LoadedFloat {
  u32 low = 0, high = 0;

  // A null array holds zeros.
  INLINE static LoadedFloat from(const void* array, u32 index, i64 element_bytes) {
    if (!array) return {};
    const u16* halves = static_cast<const u16*>(array) + index * (u32(element_bytes) / 2);
    return {halves[0], halves[u32(element_bytes) / 4]};
  }
  INLINE float value(i64 element_bytes) const {
    return element_bytes == 4 ? __uint_as_float((high << 16) | low) : half_of<T>(low, 0);
  }
};

}  // namespace fp4tune
