// Split-K for the mma.sync main loop. The tiles that would leave SMs idle in the last wave are each shared by several
// blocks, and a second launch adds their sums in a fixed order.
//
// Tiles stay whole only in waves that fill every SM. A wave that leaves room is not spread evenly: some SMs get two
// long blocks while others get short ones.
#pragma once

#include "scheduler/dense_gemm.cuh"

namespace fp4tune {

// A row of the grid is one WAVE: as many blocks as the GPU runs at once. A tile has up to MOST_PARTS parts.
template <class Tiling, bool PDL, u32 MOST_PARTS, u32 WAVE, i64 WORKSPACE_BYTES>
struct SplitGemm : DenseGemm<Tiling, PDL> {
  using Whole = DenseGemm<Tiling, PDL>;
  using Product = typename Tiling::Product;
  using Operands = typename Product::Operands;
  using Sums = FourSums<Product::MATRICES>;
  // The workspace holds the sums of up to PIECES blocks, which make whole waves.
  using PieceSums = Sums[Tiling::TOKENS][Tiling::COLUMNS / 4];
  static constexpr u32 SPLIT = MOST_PARTS, PIECES = WORKSPACE_BYTES / sizeof(PieceSums);
  static constexpr int K_TILES = Product::Layout::K_TILES;
  static_assert(SPLIT <= K_TILES && PIECES >= WAVE);
  const int piece;  // this block's place in the workspace, or -1 if it has all of k

  INLINE static PieceSums& piece_sums(const Operands& op, u32 piece) {
    return reinterpret_cast<PieceSums*>(op.workspace)[piece];
  }

  // How a call's tiles are divided. The first `whole` have a block each, and each of the `shared` others has `parts`.
  struct Division {
    u32 whole = 0, shared, parts = SPLIT;

    INLINE explicit Division(const Operands& op) : shared(Whole::token_tiles(op) * Tiling::COLUMN_TILES) {
      if (ceil_div(Product::M, Tiling::TOKENS) * Tiling::COLUMN_TILES < WAVE) return;
      const u32 tiles = shared;
      shared = 2 * (tiles % WAVE) <= PIECES ? tiles % WAVE : 0;
      whole = tiles - shared;
      if (shared * SPLIT > PIECES) parts = PIECES / shared;
    }
  };

  // The shuffles put the range of k in uniform registers.
  INLINE SplitGemm(const Operands& op, u32 index, u32 part, u32 parts, int piece) : Whole(op, index), piece(piece) {
    this->first_k_tile = __shfl_sync(~0u, int(part * K_TILES / parts), 0);
    this->k_tiles = __shfl_sync(~0u, int((part + 1) * K_TILES / parts), 0) - this->first_k_tile;
  }

  template <class Work> INLINE static void for_block(const Operands& op, Work work) {
    const Division division(op);
    const u32 block = blockIdx.y * WAVE + blockIdx.x, piece = block - division.whole, parts = division.parts;
    if (block >= division.whole + division.shared * parts) return;
    const bool whole = block < division.whole;
    work(SplitGemm(op, whole ? block : division.whole + piece / parts, whole ? 0 : piece % parts, whole ? 1 : parts,
                   whole ? -1 : int(piece)));
  }

  INLINE Sums* partial_sums() const { return piece < 0 ? nullptr : piece_sums(this->tile.op, piece)[0]; }
  INLINE static void before_activations() {
    if (PDL) pdl_wait();
    pdl_launch_dependents();
  }
};

// The second launch. A row of the grid takes one shared tile, and a thread four columns of one token.
template <class Scheduler, class Epilogue> struct AddPieces {
  using Product = typename Scheduler::Product;
  static constexpr int THREADS = 256, BLOCKS_ON_SM = 0, SHARED_BYTES = 0;

  INLINE static void run(const typename Product::Operands& op) {
    constexpr int ACROSS = Scheduler::COLUMNS / 4;
    const typename Scheduler::Division division(op);
    const int i = blockIdx.x * THREADS + threadIdx.x, token = i / ACROSS, quad = i % ACROSS;
    const Epilogue epilogue(op);
    pdl_wait();
    if (blockIdx.y >= division.shared) return;
    const typename Scheduler::Whole work(op, division.whole + blockIdx.y);
    const int column = work.tile.column + 4 * quad;
    if (token >= work.tokens || column >= Product::N) return;
    const FourResults<Product, typename Product::Tile, Epilogue> results(work.tile, epilogue, column);
    typename Scheduler::Sums total;
#pragma unroll
    for (u32 part = 0; part < Scheduler::SPLIT; ++part)
      if (part < 2 || part < division.parts)
        total.add(Scheduler::piece_sums(op, blockIdx.y * division.parts + part)[token][quad].sums[0], 4, part == 0);
    results.store(token, total);
  }
};

}  // namespace fp4tune
