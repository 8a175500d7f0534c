// MOCK_FAULT is `idle` (kernels do nothing), `drop` (the first input loses its first 64 bytes) or `launch` (it fails).
// Launches and graphs are logged to stderr.
#include <map>
#include <set>

#include "cuda_runtime.h"

#define main emulation_main
#include "../emulation/runtime.cpp"
#undef main

const emulation::Launch emulation::LAUNCHES[1] = {};
const int emulation::LAUNCH_COUNT = 0;

struct Stream {
  bool capturing;
  int launches;
  std::set<const void*> first_inputs;
  float clock_ms;
};

namespace {
Stream created;
std::map<void*, size_t> allowed_shared;
std::function<void()> thread_body;

bool fault(const std::string& name) { return getenv("MOCK_FAULT") && getenv("MOCK_FAULT") == name; }

// As on a GPU, memory cannot be allocated or waited for during a capture.
cudaError_t outside_capture() { return created.capturing ? cudaErrorInvalidValue : cudaSuccess; }
}  // namespace

cudaError_t mock::allow_shared(void* kernel, int bytes) { return allowed_shared[kernel] = bytes, cudaSuccess; }

cudaError_t mock::launch(const cudaLaunchConfig_t& config, void* kernel, const void* first_input, std::function<void()> thread) {
  static unsigned count = 0;
  if (fault("launch")) return cudaErrorLaunchFailure;
  if (config.dynamicSmemBytes > std::max<size_t>(48 << 10, allowed_shared[kernel])) return cudaErrorInvalidValue;
  const emulation::Launch now = {[](const void*) { thread_body(); }, config.gridDim, config.blockDim.x,
                                 unsigned(config.dynamicSmemBytes), CLUSTERS[count++ % CLUSTERS.size()]};
  if (created.capturing) {
    if (config.stream != &created) return cudaErrorInvalidValue;
    return ++created.launches, created.first_inputs.insert(first_input), cudaSuccess;
  }
  const bool overlap = config.numAttrs && config.attrs->val.programmaticStreamSerializationAllowed;
  fprintf(stderr, "launch (%u, %u, %u) %u %u %d\n", now.grid.x, now.grid.y, now.grid.z, now.threads, now.shared_bytes, overlap);
  if (fault("idle")) return cudaSuccess;
  if (fault("drop")) memset(const_cast<void*>(first_input), 0, 64);
  emulation::launch = &now, thread_body = thread, gridDim = now.grid;
  for (unsigned z = 0; z < gridDim.z; ++z)
    for (unsigned y = 0; y < gridDim.y; ++y)
      for (unsigned x = 0; x < gridDim.x; x += now.cluster) emulation::run_cluster({x, y, z}, false);
  return cudaSuccess;
}

// The replays take 100, 9, 8, ... 1 us for each launch, so the median of all but the first is 5.
cudaError_t cudaGraphLaunch(cudaGraphExec_t launches, cudaStream_t stream) {
  static int replay = 0;
  stream->clock_ms += 1e-3f * launches * (replay ? 10 - replay : 100);
  return ++replay, cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  fprintf(stderr, "graph of %d launches on %zu copies\n", stream->launches, stream->first_inputs.size());
  return stream->capturing = false, *graph = stream->launches, cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) { return error == cudaErrorLaunchFailure ? "launch failure" : "invalid value"; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) { return *gpu = {"a mock", 50 << 20}, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return outside_capture(); }
cudaError_t cudaMalloc(void** p, size_t bytes) { return posix_memalign(p, 256, bytes) ? cudaErrorInvalidValue : outside_capture(); }
cudaError_t cudaMemset(void* p, int byte, size_t bytes) { return memset(p, byte, bytes), outside_capture(); }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) { return memcpy(to, from, bytes), outside_capture(); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) { return *stream = &created, cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) { return stream->capturing = true, cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* replay, cudaGraph_t graph, int) { return *replay = graph, cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new float, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return *event = stream->clock_ms, cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) { return *ms = *end - *start, cudaSuccess; }
