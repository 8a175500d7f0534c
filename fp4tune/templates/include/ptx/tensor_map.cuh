// TMA copies of a matrix's boxes. They need sm_90.
#pragma once

#include "ptx/mbarrier.cuh"

namespace fp4tune {

// A TMA descriptor (CUtensorMap). It describes a matrix, and the box of it that one copy takes.
struct alignas(64) TensorMap { u64 opaque[16]; };

// Fetches a descriptor into its cache, so that the first copy need not wait for it.
INLINE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// True in one lane of a converged warp. ptxas then knows that one thread runs, and issues its TMA copies with no loop.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A TMA copy of the box at (row, column) to each of BLOCKS blocks. What lies outside the matrix becomes zero.
template <int BLOCKS> INLINE void tma_load_2d(void* to, const TensorMap& map, int row, int column, Mbarrier& barrier) {
  if constexpr (BLOCKS > 1)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)),
                 "h"(u16((1 << BLOCKS) - 1)) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)) : "memory");
}

}  // namespace fp4tune
