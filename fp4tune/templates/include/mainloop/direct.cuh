// The register loop for one token's experts, where latencies count as much as bytes.
#pragma once

#include "experts/layer.cuh"
#include "mainloop/registers.cuh"
#include "ptx/pdl.cuh"

namespace fp4tune {

// An SM keeps registers for WARPS_ON_SM warps.
template <class T, class Decoder, class Scheduler, class Epilogue, int WARPS_ON_SM> struct DirectGemm {
  using Product = typename Scheduler::Product;
  static constexpr int UNROLL = Scheduler::UNROLL, BUFFERS = minimum(Scheduler::K_ITERS, 2);
  static constexpr bool IS_DOWN = Product::IS_DOWN;
  using Loop = RegisterLoop<T, Decoder, Scheduler, BUFFERS, Refill::late>;
  using Reduction = typename Scheduler::template Reduction<Epilogue>;

  union alignas(128) WarpMemory {
    typename Loop::XBuffers x;
    typename Reduction::WarpSums sums;
  };
  using Shared = WarpMemory[Scheduler::SLICES];
  static constexpr int THREADS = 32 * Scheduler::WARPS, SHARED_BYTES = sizeof(Shared);
  static constexpr int BLOCKS_ON_SM = maximum(1, minimum(WARPS_ON_SM / Scheduler::WARPS, 16));

  // ptxas moves a read-only load behind the PDL wait, so what is fetched EARLY, ahead of that, uses a coherent one.
  template <bool EARLY> struct Weights {
    template <int BYTES> INLINE static void read(Bytes<BYTES>& to, const void* p) {
      if constexpr (EARLY) to = load_coherent<BYTES>(p);
      else to = load<BYTES, (BYTES < 16), true>(p);
    }
  };

  // Each half of the warp copies one k-tile of the activations at a time.
  INLINE static void copy_x(const Scheduler& work, int k_iter, typename Scheduler::XTile (&to)[UNROLL]) {
    const int lane = work.at.lane;
#pragma unroll
    for (int first = 0; first < UNROLL; first += 2) {
      const int u = first + lane / 16, column = 128 * work.k_tile(k_iter, u) + 8 * (lane % 16);
      const bool inside = Product::K % (128 * Scheduler::K_STRIDE) == 0 || column < Product::K;
      const u32 address = shared_address(to) + 256 * u + 16 * Decoder::swizzle(lane % 16, 0);
      cp_async<16, true>(address, work.x + column, inside, u >= UNROLL);
    }
    cp_async_commit();
  }

  INLINE static void run(const typename Product::Operands& op) {
    // All that can be worked out without the expert comes first, so that the loads follow closely on the PDL wait.
    const typename Scheduler::Routing routing = {};
    const Scheduler work(op, routing);
    Shared& shared = dynamic_shared<Shared>();
    auto& x = shared[work.at.slice].x;
    Loop loop(work);
    const typename Product::Layer::IdAddress id(op, work.choice);
    if (!IS_DOWN) {
      // The addresses are never all null. But without a branch on them, ptxas would work them out after the wait.
      u64 bits = u64(work.x) | u64(id.high);
#pragma unroll
      for (int h = 0; h < Product::MATRICES; ++h) bits |= u64(loop.strips.codes(h)) | u64(loop.strips.scales(h));
      if (bits == 0) return;
      pdl_wait();
    }
    // The routing was complete before the up launch let the down launch start, so that one reads it ahead of its wait.
    const Segment segment = work.segment(id.expert());
    if (!IS_DOWN) copy_x(work, 0, x[0]);
    if (!IS_DOWN && segment.count == 0) return cp_async_wait<0>();
    loop.strips.move(segment.expert * u64(Product::Layout::EXPERT_BYTES));
    loop.load_weights(Weights<IS_DOWN>{}, Weights<IS_DOWN>{}, 0, 0);
    if constexpr (BUFFERS > 1) loop.load_weights(Weights<IS_DOWN>{}, Weights<IS_DOWN>{}, 1, 1);
    const auto tile = work.tile(blockIdx.x, segment);
    const Epilogue epilogue(op, segment.expert);
    const Reduction reduction(tile, epilogue);
    if (IS_DOWN) {
      pdl_wait();
      copy_x(work, 0, x[0]);
    }
    if constexpr (BUFFERS > 1) copy_x(work, 1, x[1]);
    pdl_launch_dependents();

    typename Scheduler::Accumulators acc = {};
    loop.run(x, acc, [&](int k_iter, int buffer) {
      loop.load_weights(Weights<false>{}, Weights<false>{}, k_iter, buffer);
      copy_x(work, k_iter, x[buffer]);
    });
    const auto sums_of = [&](int slice) -> typename Reduction::WarpSums& { return shared[slice].sums; };
    reduction.finish(acc, sums_of, [] { __syncthreads(); });
  }
};

}  // namespace fp4tune
