// The CUDA runtime's memory, with the toolkit's own declarations. It is host memory, which starts full of ones.
// With MOCK_FAULT in the environment, there is none left.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (getenv("MOCK_FAULT") || posix_memalign(memory, 256, bytes)) return cudaErrorMemoryAllocation;
  return memset(*memory, 0xff, bytes), cudaSuccess;
}
cudaError_t cudaMallocManaged(void** memory, size_t bytes, unsigned) {
  return bytes ? cudaMalloc(memory, bytes) : cudaErrorInvalidValue;
}
cudaError_t cudaFree(void* memory) { return free(memory), cudaSuccess; }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) { return memcpy(to, from, bytes), cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) { return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid value"; }
