// Programmatic dependent launch (PDL), by which a kernel starts while the one before it still runs.
#pragma once

#include "types.cuh"

namespace fp4tune {

// Lets the next kernel start, if that was launched with PDL. A kernel with a pdl_wait() calls this after it, or else a
// whole chain of kernels would start at once and crowd onto a few SMs.
INLINE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// In a kernel launched with PDL, waits until the previous kernel has ended and its writes are visible.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace fp4tune
