// The epilogue, which turns accumulators into results and stores them. Every GEMM's results are written here.
//
// What it computes is a functor, which is made from {op, expert}: the kernel's Operands, and 0 for a dense layer. It
// has
//   Column                 what it needs to know of one column, such as a bias
//   load_column(column)    loads that. Kernels call it early, but after the PDL wait, so that its latency is hidden
//   has_columns()          for experts only: false if this call has nothing to load
//   operator()(token, column, first, second, Column)
//                          one result, from the Sum of the one matrix in `first`, or from those of gate and up
// The token and the column are always in range, so a functor may read other operands with them. For experts, the token
// is the row of the GEMM's result, which each scheduler describes.
//
// Where results go is up to a scheduler's Tile. Its row(i) has the `token` of its i-th row, and the address at(column).
// Unless the tile is ALIGNED for stores of four columns, token_stride() and column_stride() tell whether it is.
#pragma once

#include "numbers.cuh"

namespace fp4tune {

// A dot product: what the tensor cores summed, and the global scale that the decoder left out.
struct Sum {
  float accumulator, scale;

  INLINE float value() const { return scale * accumulator; }
  INLINE float plus(float addend) const { return fmaf(scale, accumulator, addend); }
};

// A token's row of the operand `out`.
template <class Operands> struct OutputRow {
  const Operands& op;
  int token;

  INLINE auto* at(int column) const { return op.out + token * op.out_stride_m + column * op.out_stride_n; }
};

// Product describes the GEMM: its Operands, the Element of its results, their N columns, and the GlobalScale of a
// tile's two strips, which load_scales() loads.
template <class Product, class Functor> struct ElementwiseEpilogue {
  using T = typename Product::Element;
  using Column = typename Functor::Column;
  const Functor functor;
  typename Product::GlobalScale scales[2];

  INLINE explicit ElementwiseEpilogue(const typename Product::Operands& op, int expert = 0) : functor{op, expert} {
    Product::load_scales(op, expert, scales);
  }

  INLINE Column load_column(int column) const { return functor.load_column(minimum(column, Product::N - 1)); }

  INLINE float result(int token, int column, float first, float second, Column loaded) const {
    return functor(token, minimum(column, Product::N - 1), Sum{first, scales[0].on_accumulators()},
                   Sum{second, scales[1].on_accumulators()}, loaded);
  }

  template <class Row> INLINE static void store(const Row& row, int column, float result) {
    *row.at(column) = round_to<T>(result);
  }

  // Stores rounded results in four neighbouring columns of a tile, with one instruction where the output allows that.
  template <class Tile> struct FourColumns {
    const Tile& tile;
    const int column, columns;  // the first, and how many the matrix has from there on
    bool aligned = true;
    T* first = nullptr;  // in the tile's first row

    INLINE FourColumns(const Tile& tile, int column, int columns) : tile(tile), column(column), columns(columns) {
      if constexpr (!Tile::ALIGNED) {
        const u64 addresses = u64(tile.row(0).at(0)) | (2 * tile.token_stride());
        aligned = tile.column_stride() == 1 && addresses % 8 == 0;
        first = tile.row(0).at(column);
      }
    }

    INLINE void store(int i, Bytes<8> four) const {
      if constexpr (Tile::ALIGNED) {
        *reinterpret_cast<Bytes<8>*>(tile.row(i).at(column)) = four;
      } else if (T* to = first + i * tile.token_stride(); aligned && columns >= 4) {
        *reinterpret_cast<Bytes<8>*>(to) = four;
      } else {
#pragma unroll
        for (int e = 0; e < 4; ++e)
          if (e < columns) to[e * tile.column_stride()] = {u16(four.word[e / 2] >> (16 * (e % 2)))};
      }
    }

    // Stores from(i) in row first + i, for every STEP-th i below `count`, which is at most MOST.
    template <int MOST, int STEP, class From> INLINE void store_rows(int first, int count, From from) const {
      const i64 down = tile.token_stride(), across = tile.column_stride();
      T* to = tile.row(first).at(column);
      if (aligned && columns >= 4) {
#pragma unroll
        for (int i = 0; i < MOST; i += STEP)
          if (i < count) *reinterpret_cast<Bytes<8>*>(to + i * down) = *reinterpret_cast<const Bytes<8>*>(from(i));
      } else if constexpr (!Tile::ALIGNED) {
#pragma unroll 1
        for (int i = 0; i < count; i += STEP)
#pragma unroll 1
          for (int e = 0; e < minimum(columns, 4); ++e) to[i * down + e * across] = from(i)[e];
      }
    }
  };
};

}  // namespace fp4tune
