// The register loop for a dense layer.
#pragma once

#include "mainloop/registers.cuh"

namespace fp4tune {

// Hints is a CacheHints. With X_THROUGH_L1, the copies of the activations pass through that cache.
template <class T, class Decoder, class Scheduler, class Epilogue, Refill REFILL, int VECTOR, class Hints,
          bool X_THROUGH_L1>
struct MmaGemm {
  static constexpr int BUFFERS = REFILL == Refill::late ? 1 : 2;
  using Loop = RegisterLoop<T, Decoder, Scheduler, BUFFERS, REFILL, VECTOR>;
  using Reduction = typename Scheduler::template Reduction<Epilogue>;

  union alignas(128) WarpMemory {
    typename Loop::XBuffers x;
    typename Reduction::SliceSums sums;
  };
  static constexpr int THREADS = Scheduler::THREADS;
  static constexpr int SHARED_BYTES = Scheduler::SLICES * sizeof(WarpMemory) + Reduction::SPLIT_BYTES;
  // Light configs are held to 64 registers, so that 32 warps fit on an SM.
  static constexpr bool LIGHT = Scheduler::TILES * Scheduler::TOKEN_TILES * Scheduler::UNROLL * BUFFERS <= 2 &&
                                Scheduler::TOKENS < 8 && sizeof(typename Decoder::ScaleTile) <= 64;
  static constexpr int BLOCKS_ON_SM = LIGHT ? minimum(1024 / THREADS, 16) : 1;

  INLINE static void run(const typename Scheduler::Operands& op) {
    const Scheduler work(op, false);
    if (work.idle()) return;
    WarpMemory* memory = &dynamic_shared<WarpMemory>();
    Loop loop(work);
    const auto load_weights = [&](int k_iter, int buffer) {
      loop.load_weights(typename Hints::Codes{}, typename Hints::Scales{}, k_iter, buffer);
    };
    load_weights(0, 0);

    typename Scheduler::template XLoader<32, X_THROUGH_L1> x(op, memory[work.at.slice].x[0][0], work.first_token,
                                                             work.k_tile(0), work.at.lane);
    const auto copy_x = [&](int buffer) {
      x.copy_iteration(buffer);
      x.advance(Scheduler::K_STRIDE);
    };
    work.before_activations();
    copy_x(0);
    const Epilogue epilogue(op);
    const auto tile = work.tile(blockIdx.x);
    const Reduction reduction(tile, epilogue);

    typename Scheduler::Accumulators acc = {};
    loop.run(memory[work.at.slice].x, acc, [&](int k_iter, int buffer) {
      load_weights(k_iter, buffer);
      copy_x(buffer);
    });
    work.finish(reduction, acc, [&](int slice) -> typename Reduction::SliceSums& { return memory[slice].sums; });
  }
};

}  // namespace fp4tune
