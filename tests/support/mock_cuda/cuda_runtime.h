// The CUDA runtime calls that an export makes, for g++. Kernels run in the host emulation, but a graph of many calls
// only takes time.
// MOCK_FAULT in the environment makes something go wrong: see runtime.cpp.
#pragma once
#include <stddef.h>

#include "device.h"

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorSymbolNotFound = 500, cudaErrorLaunchFailure = 719 };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaEnableDefault, cudaStreamNonBlocking, cudaStreamCaptureModeGlobal, cudaLaunchAttributeProgrammaticStreamSerialization };

using cudaStream_t = struct Stream*;
using cudaGraph_t = struct Graph*;
using cudaGraphExec_t = Graph*;
using cudaEvent_t = float*;

struct dim3 : Index {
  dim3(unsigned x, unsigned y = 1, unsigned z = 1) : Index{x, y, z} {}
};
struct cudaDeviceProp { const char* name; int l2CacheSize; };
struct cudaLaunchAttribute { int id; struct { int programmaticStreamSerializationAllowed; } val; };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace mock {
extern const unsigned CLUSTERS[];  // of each launch of a call, which the source's attributes would fix; then 0
struct Thread {  // a kernel with its arguments
  virtual void run() const = 0;
};
cudaError_t allow_shared(void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, void* kernel, const void* const* inputs, Thread* thread);
}  // namespace mock

template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return mock::allow_shared((void*)kernel, bytes);
}

template <class Kernel, class Operands, class... More>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel, const Operands& op, const More&... more) {
  const auto call = [=] { kernel(op, more...); };
  struct Bound : mock::Thread {
    decltype(call) function;
    Bound(decltype(call)& function) : function(function) {}
    void run() const override { function(); }
  };
  return mock::launch(*config, (void*)kernel, (const void* const*)&op, new Bound(call));
}

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int);
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void**, unsigned, unsigned long long);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaMemGetInfo(size_t*, size_t*);
cudaError_t cudaMalloc(void**, size_t);
cudaError_t cudaFree(void*);
cudaError_t cudaMemset(void*, int, size_t);
cudaError_t cudaMemcpy(void*, const void*, size_t, cudaMemcpyKind);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, int);
cudaError_t cudaStreamBeginCapture(cudaStream_t, int);
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t*);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t*, cudaGraph_t, int);
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);
cudaError_t cudaEventCreate(cudaEvent_t*);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventElapsedTime(float*, cudaEvent_t, cudaEvent_t);
