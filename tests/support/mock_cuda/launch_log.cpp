// The CUDA runtime calls that an exported library makes, with the toolkit's own declarations. Nothing runs: each launch
// is written down for the test to read. The driver's rules on shared memory, contexts and captures hold here too.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <string.h>

#include <utility>

struct CUkern_st {
  const void* image;
  const char* name;
  int shared_limit;
};

struct Logged {
  const void* image;
  const char* name;
  cudaStream_t stream;
  uint64_t geometry[6];  // the grid, threads, shared memory and PDL
  uint64_t boxes[4];     // of the TMA descriptor that was encoded for it: the address, rows, columns and box rows
  char operands[256];
};

extern "C" {
Logged logged[64];
int launches, loads, operand_bytes, load_error;
}

namespace {
uint64_t encoded[4];
thread_local bool has_context;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

CUresult encode(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void* data, const cuuint64_t* sizes, const cuuint64_t*,
                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                CUtensorMapFloatOOBfill) {
  const uint64_t fields[4] = {uint64_t(data), sizes[1], sizes[0], box[1]};
  memcpy(encoded, fields, sizeof fields);
  memcpy(map, fields, sizeof fields);
  return has_context && uintptr_t(map) % 64 == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  *function = strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : (void*)encode;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* image, cudaJitOption*, void**, unsigned,
                                cudaLibraryOption*, void**, unsigned) {
  if (load_error) return cudaError_t(load_error);
  if (capture_mode != cudaStreamCaptureModeRelaxed) return cudaErrorStreamCaptureUnsupported;
  if (uintptr_t(image) % 8 || *static_cast<const uint32_t*>(image) != 0xba55ed50) return cudaErrorInvalidKernelImage;
  ++loads;
  *library = cudaLibrary_t(image);
  return cudaSuccess;
}

#include "memory.cpp"

cudaError_t cudaLibraryUnload(cudaLibrary_t) { return cudaSuccess; }

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  *kernel = new CUkern_st{library, name, 48 << 10};
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  cudaKernel_t(kernel)->shared_limit = bytes;
  has_context = true;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  const CUkern_st& kernel = *cudaKernel_t(function);
  if (int(config->dynamicSmemBytes) > kernel.shared_limit) return cudaErrorInvalidValue;
  if (capture_mode != cudaStreamCaptureModeGlobal || launches == 64) return cudaErrorUnknown;
  const bool pdl = config->numAttrs && config->attrs->id == cudaLaunchAttributeProgrammaticStreamSerialization &&
                   config->attrs->val.programmaticStreamSerializationAllowed;
  const dim3 grid = config->gridDim;
  Logged& entry = logged[launches++];
  entry = {kernel.image, kernel.name, config->stream, {grid.x, grid.y, grid.z, config->blockDim.x, config->dynamicSmemBytes, pdl}};
  if (encoded[0]) memcpy(entry.boxes, arguments[1], sizeof entry.boxes);
  encoded[0] = 0;
  memcpy(entry.operands, arguments[0], operand_bytes);
  return cudaSuccess;
}
