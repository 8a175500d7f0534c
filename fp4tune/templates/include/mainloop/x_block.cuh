// A k-block of activations in shared memory, as wgmma reads it:
// a 128-byte line for each token, with the 128-byte swizzle.
#pragma once

#include "ptx/shared.cuh"

namespace fp4tune {

template <int TOKENS> struct alignas(1024) XBlock {
  Bytes<16> line[TOKENS][8];

  // The matrix descriptor of step j, of the k-block's four. Groups of eight lines are 1024 bytes apart.
  INLINE u64 descriptor(int j) const {
    return ((shared_address(this) & 0x3ffff) / 16 + (1 << 16) + 2 * j) | (64ull << 32) | (1ull << 62);
  }
};

}  // namespace fp4tune
