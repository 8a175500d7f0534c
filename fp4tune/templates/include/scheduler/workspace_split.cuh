// Split-K through the workspace, whose partial sums a second launch adds in a fixed order.
#pragma once

#include "ptx/pdl.cuh"

namespace fp4tune {

// The blocks that share a tile lie along y. The workspace is float [BLOCKS][OUTPUTS][TERMS].
template <int BLOCKS, i64 OUTPUTS, int TERMS> struct WorkspaceSplit {
  static constexpr int PARTS = BLOCKS;
  static constexpr bool IN_CLUSTER = false, SECOND_LAUNCH = true;

  INLINE static u32 tile() { return blockIdx.x; }
  INLINE static u32 part() { return blockIdx.y; }
  CONSTANT static int shared_bytes(int) { return 0; }

  INLINE static float* sums(u8* workspace, int part, i64 output) {
    return reinterpret_cast<float*>(workspace) + (part * OUTPUTS + output) * TERMS;
  }
};

// The second launch, in which a thread takes one output. Results is made from the operands, and has has(output) and
// store(output, totals).
template <class Split, class Results> struct AddSplits {
  static constexpr int THREADS = 128, BLOCKS_ON_SM = 0, SHARED_BYTES = 0;

  template <class Operands> INLINE static void run(const Operands& op) {
    const i64 output = blockIdx.x * i64(THREADS) + threadIdx.x;
    const Results results{op};
    pdl_wait();
    if (!results.has(output)) return;
    float totals[2] = {};
#pragma unroll
    for (int e = 0; e < Split::PARTS * Results::TERMS; ++e)
      totals[e / Split::PARTS] += Split::sums(op.workspace, e % Split::PARTS, output)[e / Split::PARTS];
    results.store(output, totals);
  }
};

}  // namespace fp4tune
