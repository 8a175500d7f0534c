// What the FP8 main loop asks of a decoder, besides what formats/packed.cuh lists.
//
//   Tables               what it keeps in shared memory. fill(i) is called for each i below 256
//   decode(codes, scale_tile, global_scale, tables, lane)
//                        the Fp8Row of a lane's codes of one k-tile
//   source(e, t, byte)   which of a step's 32 activations meets that byte of register e in lane t
//
// A dot product does not depend on the order of k, so a decoder takes the codes in its cheapest order, and the pass
// that quantizes the activations puts them in the same. A step's activations are four runs of eight columns: those at
// 32 * step + 8 * i with CODES_IN_MMA_ORDER, and otherwise those at 8 * step + 32 * i.
#pragma once

#include "types.cuh"

namespace fp4tune {

// A lane's part of one row's k-tile: two registers of E4M3 for each of four steps, and a scale for their sum.
struct Fp8Row {
  u32 steps[4][2];
  float scale = 1.f;
};

struct NoTables {
  INLINE void fill(int) {}
};

}  // namespace fp4tune
