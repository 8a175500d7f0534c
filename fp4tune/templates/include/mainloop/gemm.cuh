// The multistage GEMM for many tokens on mma.sync, for any GPU from sm_80 on. k-tiles of activations and of packed
// weights pass through a cp.async pipeline. Each warp decodes its weights into registers, and reads the activations
// with ldmatrix, both ahead of the tensor cores.
#pragma once

#include "epilogue/staged_sums.cuh"
#include "formats/mma_step.cuh"
#include "mainloop/gemm_loader.cuh"
#include "mainloop/many_tokens.cuh"

namespace fp4tune {

// Scheduler is a GemmTiling whose for_block(op, work) calls work(scheduler) if this block has any. It has:
//   tile and tokens; first_k_tile and k_tiles;
//   input(), where the row of its first token starts; or, if it GATHERS, the matrix in which input_row(token) counts;
//   before_activations(), which precedes the first read of anything but weights;
//   partial_sums(): null, or with split-K the FourSums [TOKENS][COLUMNS / 4] that take the place of the results.
template <class T, class Decoder, class Scheduler, class Epilogue, int STAGES> struct MultistageGemm {
  using Stage = GemmStage<Decoder, Scheduler>;
  using Loader = GemmLoader<T, Decoder, Scheduler>;
  // Before sm_89 a pair of E4M3 scales takes about ten instructions, so the lanes of a row share that work.
  using Weights = typename Decoder::template KBlock<ScaleSharing::k_block>;
  static constexpr int TOKENS = Scheduler::TOKENS, WARP_TILES = Scheduler::WARP_TILES, K_WARPS = Scheduler::K_WARPS;
  static constexpr int SCALE_INTERVAL = Decoder::SCALE_INTERVAL;
  using Accumulators = float[WARP_TILES][TOKENS / 8][4];
  static constexpr int STEPS = 8 / K_WARPS;  // of 16 k, that a warp takes of each k-tile
  // Copies share a queue with ldmatrix, so they are spread over some steps, but early enough to land in time.
  static constexpr int COPY_STEPS = 2;
  // Codes in mma order have both k-blocks in one vector, and reading half of it would take as long as reading all.
  static constexpr int BLOCKS_READ = Decoder::CODES_IN_MMA_ORDER && K_WARPS == 1 ? 2 : 1;

  union Shared {
    Stage stages[STAGES];
    StagedSums<Scheduler, STAGES * sizeof(Stage)> sums;
  };
  static constexpr int THREADS = Scheduler::THREADS, SHARED_BYTES = sizeof(Shared);
  // Scaling after the mma takes a second set of accumulators. Eight warps on an SM can have 255 registers each.
  static constexpr int ACCUMULATORS = TOKENS / 2 * WARP_TILES * (SCALE_INTERVAL ? 2 : 1);
  static constexpr int BLOCKS_ON_SM = maximum(1, (ACCUMULATORS > 64 ? 256 : ACCUMULATORS > 32 ? 384 : 512) / THREADS);

  // A warp's decoded weights of one step.
  struct Fragments {
    u32 weights[WARP_TILES][4];
    float scales[WARP_TILES][2];  // of each tile's two strips, if the decoder leaves them out
  };

  // A lane's codes and scales of a k-block of 64, which is four steps. The union lets them start out unread.
  union Packed {
    Weights weights;
    INLINE Packed() {}
  };

  // The two strips of one tile of 16 rows.
  struct TileStrips {
    const Stage& stage;
    int tile;

    INLINE const CodeTile& codes(int h) const { return stage.codes[2 * tile + h]; }
    INLINE const typename Decoder::ScaleTile& scales(int h) const { return stage.scales[2 * tile + h]; }
  };

  const Scheduler& work;
  Shared& shared;
  const int lane, row_warp, k_warp;
  const u32 x_byte;  // where in a stage the row lies that this lane gives to its first ldmatrix

  INLINE explicit MultistageGemm(const Scheduler& work)
      : work(work),
        shared(dynamic_shared<Shared>()),
        lane(threadIdx.x % 32),
        row_warp(threadIdx.x / 32 % Scheduler::ROW_WARPS),
        k_warp(K_WARPS > 1 ? threadIdx.x / 32 / Scheduler::ROW_WARPS : 0),
        x_byte(computed_once(256 * (lane / 16 * 8 + lane % 8) + 128 * k_warp + 16 * ((lane / 8 % 2) ^ (lane % 8)))) {}

  // Sixteen tokens of a step, as the B operands of two mma.
  INLINE Bytes<16> read_x(const Stage& stage, int step, int slice) const {
    return ldmatrix(reinterpret_cast<const u8*>(stage.x[16 * slice]) + (x_byte ^ (step % 4 * 32)) + step / 4 * 128);
  }

  // Decodes the weights of a step. They are read from the stage when a k-block begins.
  INLINE void decode(Fragments& to, Packed (&packed)[WARP_TILES][BLOCKS_READ], const Stage& stage, int step,
                     const Epilogue& epilogue) const {
    const int k_block = k_warp + step / 4;
    if (step % (4 * BLOCKS_READ) == 0) {
#pragma unroll
      for (int i = 0; i < WARP_TILES; ++i)
#pragma unroll
        for (int b = 0; b < BLOCKS_READ; ++b)
          packed[i][b].weights = Weights(TileStrips{stage, row_warp * WARP_TILES + i}, k_block + b, lane);
    }
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i) {
      const Weights& weights = packed[i][step / 4 % BLOCKS_READ].weights;
      weights.decode(step % 4, epilogue.scales, to.weights[i]);
      if constexpr (SCALE_INTERVAL > 0) {
        to.scales[i][0] = weights.scale(step % 4, 0);
        to.scales[i][1] = weights.scale(step % 4, 1);
      }
    }
  }

  // Multiplies 16 tokens of a step. If the decoder leaves the scales out, each group is summed on its own and scaled in
  // float32.
  INLINE static void multiply(const Fragments& from, const Bytes<16>& x, int step, int slice, Accumulators& acc,
                              Accumulators& unscaled) {
    constexpr int GROUP_STEPS = SCALE_INTERVAL ? minimum(SCALE_INTERVAL / 16, STEPS) : 1;
#pragma unroll
    for (int at = 0; at < 2 * WARP_TILES; ++at) {
      const int i = at / 2, j = 2 * slice + at % 2;
      float(&sums)[4] = SCALE_INTERVAL ? unscaled[i][j] : acc[i][j];
      if (SCALE_INTERVAL && step % GROUP_STEPS == 0) sums[0] = sums[1] = sums[2] = sums[3] = 0;
      mma_step<typename Decoder::Decoded, T>(sums, from.weights[i], x.word + 2 * (at % 2));
      if (SCALE_INTERVAL && (step + 1) % GROUP_STEPS == 0)
#pragma unroll
        for (int e = 0; e < 4; ++e) acc[i][j][e] = fmaf(sums[e], from.scales[i][e / 2], acc[i][j][e]);
    }
  }

  // The main loop. It goes through each step in slices of 16 tokens, and reads and decodes AHEAD slices before the
  // tensor cores. So the last slices of a k-tile are in registers at the barrier, and hide the first reads after it.
  template <int WIDTH> INLINE void main_loop(Loader& loader, const Epilogue& epilogue, Accumulators& acc) const {
    if constexpr (WIDTH > Scheduler::WIDTH_STEP)
      if (work.tokens <= WIDTH - Scheduler::WIDTH_STEP)
        return main_loop<WIDTH - Scheduler::WIDTH_STEP>(loader, epilogue, acc);

    constexpr int SLICES = WIDTH / 16, AHEAD = minimum(SLICES, 4);
    static_assert(STEPS * SLICES % AHEAD == 0);
    Bytes<16> x[AHEAD];
    Fragments fragments[2];
    Packed packed[WARP_TILES][BLOCKS_READ];
    Accumulators unscaled;
    decode(fragments[0], packed, shared.stages[0], 0, epilogue);
#pragma unroll
    for (int slice = 0; slice < AHEAD; ++slice) x[slice] = read_x(shared.stages[0], 0, slice);
#pragma unroll 1
    for (int k_iter = 0, stage = 0, spent = STAGES - 1; k_iter < work.k_tiles; ++k_iter) {
#pragma unroll
      for (int at = 0; at < STEPS * SLICES; ++at) {
        const int step = at / SLICES, slice = at % SLICES, next = (at + AHEAD) % (STEPS * SLICES);
        // blockIdx.z is zero. A real branch keeps ptxas from decoding so far ahead that the widest tiles spill.
        if (ACCUMULATORS > 128 && at == 4 * SLICES && blockIdx.z > step) return;
        if (slice == 0 && step < COPY_STEPS) {
          if (step == 0) loader.copy_weights(spent);
          loader.copy_x(spent, step, COPY_STEPS, WIDTH);
          if (step == COPY_STEPS - 1) loader.advance();
        }
        if (next == 0) {
          cp_async_wait<STAGES - 2>();
          __syncthreads();  // the next stage is full, and this one is free
          spent = stage;
          stage = stage == STAGES - 1 ? 0 : stage + 1;
        }
        const Stage& from = shared.stages[stage];
        const Bytes<16> current = x[at % AHEAD];
        if (next % SLICES == 0) decode(fragments[next / SLICES % 2], packed, from, next / SLICES, epilogue);
        x[at % AHEAD] = read_x(from, next / SLICES, next % SLICES);
        multiply(fragments[step % 2], current, step, slice, acc, unscaled);
      }
    }
  }

  INLINE void run_block() const {
    Loader loader(work, shared.stages[0]);
    loader.copy_weights(0);
    const Epilogue epilogue(work.tile.op, work.tile.expert());
    work.before_activations();
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; ++stage) {
      if (stage > 0) loader.copy_weights(stage);
      loader.copy_x(stage);
      loader.advance();
    }
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    Accumulators acc = {};
    main_loop<TOKENS>(loader, epilogue, acc);
    shared.sums.write(work, epilogue, acc, row_warp, k_warp);
  }

  template <class Operands> INLINE static void run(const Operands& op) {
    Scheduler::for_block(op, [](const Scheduler& work) { MultistageGemm(work).run_block(); });
  }
};

}  // namespace fp4tune
