// Shared memory, and barriers within a block.
#pragma once

#include "types.cuh"

namespace fp4tune {

INLINE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

// Dynamic shared memory. In a kernel without static shared memory, it is aligned to 1024 bytes.
template <class T> INLINE T& dynamic_shared() {
  extern __shared__ __align__(1024) u8 memory[];
  return *reinterpret_cast<T*>(memory);
}

// Loads four matrices of 8 rows of 16 bytes from shared memory. Lane i gives the address of row i % 8 of matrix i / 8,
// and receives word i % 4 of row i / 4 of each matrix.
INLINE Bytes<16> ldmatrix(const void* row) {
  Bytes<16> v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(shared_address(row)) : "memory");
  return v;
}

// A barrier for some of a block's warps. Barrier 0 is that of __syncthreads().
INLINE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace fp4tune
