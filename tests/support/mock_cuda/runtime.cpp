// MOCK_FAULT is `idle` (kernels do nothing), `drop` (the first input loses its first 64 bytes), `launch` (it fails),
// `driver` (it has no entry points) or `crowded` (1200 MiB are free). The first call's launches and the
// timed graph are logged to stderr.
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "cuda.h"
#include "cuda_runtime.h"

#define main emulation_main
#include "../emulation/runtime.cpp"
#undef main

const emulation::Launch emulation::LAUNCHES[1] = {};
const int emulation::LAUNCH_COUNT = 0;

struct Node {
  emulation::Launch launch;
  const mock::Thread* thread;
  const void* first_input;
};

struct Graph {
  std::vector<Node> nodes;
  std::set<std::pair<const void*, const void*>> first_inputs;  // the first two: one of them is a weight
};

struct Stream {
  Graph* capturing;
  float clock_ms;
};

namespace {
Stream created;
std::map<void*, size_t> allowed_shared;

bool fault(const std::string& name) { return getenv("MOCK_FAULT") && getenv("MOCK_FAULT") == name; }

// As on a GPU, memory cannot be allocated or waited for during a capture.
cudaError_t outside_capture() { return created.capturing ? cudaErrorInvalidValue : cudaSuccess; }

// As in the driver, this needs a context, which a thread has once it has made a runtime call that uses one.
int encode(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
           const cuuint32_t* box, const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
           CUtensorMapFloatOOBfill) {
  const bool valid = rank == 2 && uintptr_t(data) % 16 == 0 && sizes[1] && strides[0] % 16 == 0 && box[1] <= 256;
  const bool emulated = strides[0] == 2 * sizes[0] && box[0] == 64 && steps[0] == 1 && steps[1] == 1;
  *map = {data, sizes[1], sizes[0], box[1]};
  return !(valid && emulated && !allowed_shared.empty());
}

const mock::Thread* running;

void execute(const Node& node) {
  const emulation::Launch& now = node.launch;
  if (fault("idle")) return;
  if (fault("drop")) memset(const_cast<void*>(node.first_input), 0, 64);
  emulation::launch = &now, gridDim = now.grid, running = node.thread;
  for (unsigned z = 0; z < gridDim.z; ++z)
    for (unsigned y = 0; y < gridDim.y; ++y)
      for (unsigned x = 0; x < gridDim.x; x += now.cluster) emulation::run_cluster({x, y, z}, false);
}

size_t launches_in_a_call() {
  size_t count = 0;
  while (mock::CLUSTERS[count]) ++count;
  return count;
}
}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long) {
  const decltype(&cuTensorMapEncodeTiled) found = fault("driver") || strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : encode;
  return *function = (void*)found, cudaSuccess;
}

cudaError_t mock::allow_shared(void* kernel, int bytes) { return allowed_shared[kernel] = bytes, cudaSuccess; }

cudaError_t mock::launch(const cudaLaunchConfig_t& config, void* kernel, const void* const* inputs, Thread* thread) {
  static unsigned turn = 0;
  if (fault("launch")) return cudaErrorLaunchFailure;
  if (config.dynamicSmemBytes > std::max<size_t>(48 << 10, allowed_shared[kernel])) return cudaErrorInvalidValue;
  const emulation::Launch now = {[](const void*) { running->run(); }, config.gridDim, config.blockDim.x,
                                 unsigned(config.dynamicSmemBytes), CLUSTERS[turn]};
  if (!CLUSTERS[++turn]) turn = 0;
  static size_t logged = 0;
  const bool overlap = config.numAttrs && config.attrs->val.programmaticStreamSerializationAllowed;
  if (logged++ < launches_in_a_call())
    fprintf(stderr, "launch (%u, %u, %u) %u %u %d\n", now.grid.x, now.grid.y, now.grid.z, now.threads, now.shared_bytes, overlap);
  if (!created.capturing) return execute({now, thread, inputs[0]}), cudaSuccess;
  if (config.stream != &created) return cudaErrorInvalidValue;
  created.capturing->nodes.push_back({now, thread, inputs[0]});
  return created.capturing->first_inputs.emplace(inputs[0], inputs[1]), cudaSuccess;
}

// The replays of many calls take 100, 9, 8, ... 1 us for each launch, so the median of all but the first is 5.
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  static int replay = 0;
  if (graph->nodes.size() == launches_in_a_call()) {
    for (const Node& node : graph->nodes) execute(node);
    return cudaSuccess;
  }
  if (!replay) fprintf(stderr, "graph of %zu launches on %zu copies\n", graph->nodes.size(), graph->first_inputs.size());
  stream->clock_ms += 1e-3f * graph->nodes.size() * (replay ? 10 - replay : 100);
  return ++replay, cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return *graph = std::exchange(stream->capturing, nullptr), cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "launch failure" : error == cudaErrorSymbolNotFound ? "symbol not found" : "invalid value";
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) { return *gpu = {"a mock", 50 << 20}, cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *total = 80ull << 30, *free = fault("crowded") ? 1200 << 20 : *total, outside_capture();
}
cudaError_t cudaDeviceSynchronize() { return outside_capture(); }
cudaError_t cudaMalloc(void** p, size_t bytes) { return posix_memalign(p, 256, bytes) ? cudaErrorInvalidValue : outside_capture(); }
cudaError_t cudaFree(void* p) { return free(p), outside_capture(); }
cudaError_t cudaMemset(void* p, int byte, size_t bytes) { return memset(p, byte, bytes), outside_capture(); }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) { return memcpy(to, from, bytes), outside_capture(); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) { return *stream = &created, cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) { return stream->capturing = new Graph, cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* replay, cudaGraph_t graph, int) { return *replay = graph, cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new float, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return *event = stream->clock_ms, cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) { return *ms = *end - *start, cudaSuccess; }
