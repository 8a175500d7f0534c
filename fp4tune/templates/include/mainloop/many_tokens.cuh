// What the many-token loops ask of a decoder, besides what formats/packed.cuh lists. They go through k in k-blocks of
// 64, which are four tensor core steps. mma.sync and wgmma take their A operand in the same registers.
//
//   Decoded            the 16-bit type that weights are decoded to
//   SCALE_INTERVAL     0 if decode() applies the scales. Otherwise the loop sums this many k apart, and scales that sum
//   KBlock<SHARING>    what one lane has of a k-block in two strips. It is made from (strips, half, lane), where `half`
//                      says which k-block of the k-tile, and strips.codes(h) and strips.scales(h) are in shared memory
//     decode(j, global_scales, fragment)   gives the A operand of step j
//     scale(j, h)                          with a SCALE_INTERVAL, the scale of step j in strip h
#pragma once

namespace fp4tune {

// The four lanes of a row need the same scales. They may each convert a quarter and exchange them by shuffles, over as
// much of k as the main loop reads together.
enum class ScaleSharing { none, k_block, k_tile };

}  // namespace fp4tune
