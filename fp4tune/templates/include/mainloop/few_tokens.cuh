// What the few-token loops share. The weights are the 16-row operand of mma.sync, and the tokens its 8 columns. A warp
// takes some tiles of 16 rows. The warps that take the same k-tiles are a k-slice, and a block may have several.
//
// Besides what formats/packed.cuh lists, these loops ask of a decoder:
//   LaneWeights              what one lane has of one k-tile of a strip: its `codes`, and its scales
//     scales_at(lane)        where in a ScaleTile the lane's scales start
//     read_scales(memory, address, lane)
//   swizzle(vector, token)   where in shared memory each of the 16 vectors of a token's k-tile lies, so that the
//                            decoder meets no bank conflict. Rows of several k-tiles come by TMA, and are padded
//   multiply_k_tile<T, USED>(strips, x, lane, acc)
//                            adds one k-tile of a warp's strips, times the first USED tiles of 8 tokens, to acc
#pragma once

#include "formats/packed.cuh"
#include "memory.cuh"
#include "ptx/shared.cuh"

namespace fp4tune {

// Where a thread is in its block.
struct WarpCoordinate {
  int lane, in_slice, row_warp, slice;

  // With `uniform`, a shuffle puts the slice in a uniform register.
  INLINE WarpCoordinate(u32 row_warps, bool uniform)
      : lane(threadIdx.x % 32),
        in_slice(threadIdx.x % (32 * row_warps)),
        row_warp(in_slice / 32),
        slice(uniform ? __shfl_sync(~0u, threadIdx.x / (32 * row_warps), 0) : threadIdx.x / (32 * row_warps)) {}
};

// Waits for the warps of one k-slice.
template <int ROW_WARPS> INLINE void sync_slice(int slice) {
  if (ROW_WARPS > 1) named_barrier_sync(1 + slice, 32 * ROW_WARPS);
  else __syncwarp();
}

// Calls step(i, buffer) for each i below STEPS, with one or two buffers by turns. Each call's buffer is a constant, so
// buffers can be registers. The lambdas here and elsewhere name their parameters' types, because NVRTC 13.0 takes a
// generic lambda for a host function.
template <int STEPS, int BUFFERS, class Step> INLINE void for_each_step(const Step& step) {
#pragma unroll 1
  for (int i = 0; i + BUFFERS - 1 < STEPS; i += BUFFERS) {
    step(i, 0);
    if (BUFFERS > 1) step(i + 1, BUFFERS - 1);
  }
  if (STEPS % BUFFERS) step(STEPS - 1, 0);
}

}  // namespace fp4tune
