// Runs a case's launches. A thread runs until it must wait, so a missing barrier shows as a wrong result.
// Usage: case FOLDER KINDS [reverse]. FOLDER holds `parameters` and a file for each pointer that is not null.
// KINDS has a letter for each pointer: w for weights, r for a result, whose file is rewritten, and o for any other.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include "device.h"
#include "global_memory.h"
#include "thread.h"

Index threadIdx, blockIdx, gridDim;
extern volatile unsigned __start_static_shared[] __attribute__((weak)), __stop_static_shared[] __attribute__((weak));

namespace emulation {
namespace {
constexpr int STACK_BYTES = 64 << 10;

struct Barrier { unsigned arrived = 0, generation = 0; };
struct Warp { Barrier barrier; Slots slots[2]; };
struct Block {
  Index index;
  unsigned running;
  Barrier barriers[16];
  unsigned char* shared;
  std::vector<Warp> warps;
  std::vector<unsigned> statics;
  bool released_dependents;
};
using Place = void* [5];  // for __builtin_setjmp, which is far quicker than swapcontext
struct Fiber {
  Place place = {};
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  Thread state;
  unsigned rank, thread, awaited_value, cluster_generation;
  const unsigned* awaited;
  bool done, in_cluster_barrier;
};

std::vector<Block> blocks;
std::deque<Fiber> fibers;
Barrier cluster_barrier;
unsigned cluster_running;
Fiber* current;
Place scheduler;
const Launch* launch;
alignas(64) char parameters[1024];
GlobalMemory memory;
unsigned early;  // whether the kernel ahead is still running
bool released_late;  // whether some block held the next launch back until the kernel ahead had ended

void end_kernel_ahead() {
  early = false;
  if (memory.end_early()) fail("a write to global memory before pdl_wait()");
}

void release_if_full(Barrier& barrier, unsigned expected) {
  if (barrier.arrived && barrier.arrived >= expected) barrier.arrived = 0, ++barrier.generation;
}

void arrive_and_wait(Barrier& barrier, unsigned expected) {
  const unsigned generation = barrier.generation;
  ++barrier.arrived;
  release_if_full(barrier, expected);
  wait_while_equal(barrier.generation, generation);
}

[[gnu::noinline]] void jump(Place& to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void yield() {
  if (!__builtin_setjmp(current->place)) jump(scheduler);
}

// A fiber is a thread of one cluster after another.
void run_threads() {
  for (;; yield()) {
    launch->kernel(parameters);
    if (current->in_cluster_barrier) fail("a thread ends between its arrival and its wait for the cluster");
    current->done = true;
    Block& block = blocks[current->rank];
    release_if_full(block.barriers[0], --block.running);  // as on a GPU, a thread that has ended holds nobody up
    release_if_full(cluster_barrier, --cluster_running);
    if (!block.running) pdl_launch_dependents();
  }
}

[[gnu::noinline]] void resume() {
  if (__builtin_setjmp(scheduler)) return;
  if (current->place[0] || current->place[1]) jump(current->place);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {current->stack.get(), 0, STACK_BYTES};
  makecontext(&start, run_threads, 0);
  setcontext(&start);
}

// Gives a block its own static shared memory, which starts as NaN, and keeps that of the block that ran last.
void switch_block(Block*& from, Block& to) {
  const size_t size = (size_t(__stop_static_shared) - size_t(__start_static_shared)) / 4;  // it may end in odd bytes
  if (from == &to) return;
  to.statics.resize(size, ~0u);
  for (size_t i = 0; i < size; ++i) {  // not memcpy, which AddressSanitizer would stop at the guards between arrays
    if (from) from->statics[i] = __start_static_shared[i];
    __start_static_shared[i] = to.statics[i];
  }
  from = &to;
}

void run_cluster(Index first, bool reverse) {
  blocks.assign(launch->cluster, {});
  for (unsigned rank = 0; rank < launch->cluster; ++rank) {
    void* shared;
    if (posix_memalign(&shared, 1024, launch->shared_bytes)) fail("out of memory");
    memset(shared, 0xff, launch->shared_bytes);  // NaN in every format
    blocks[rank] = {{first.x + rank, first.y, first.z}, launch->threads, {}, (unsigned char*)shared,
                    std::vector<Warp>(launch->threads / 32)};
  }
  const unsigned count = cluster_running = launch->cluster * launch->threads;
  if (fibers.size() < count) fibers.resize(count);
  for (unsigned i = 0; i < count; ++i) {
    Fiber& fiber = fibers[i];
    fiber.rank = i / launch->threads, fiber.thread = i % launch->threads, fiber.awaited = nullptr, fiber.done = false;
    fiber.state = {}, fiber.in_cluster_barrier = false;
  }
  Block* last = nullptr;
  if ((early = launch->pdl)) memory.begin_early();
  while (cluster_running) {
    bool progress = false;
    for (unsigned warp = 0; warp < count / 32; ++warp)
      for (bool again = true; again;) {  // a warp gets as far ahead of the others as it can
        again = false;
        for (unsigned i = 32 * warp; i < 32 * warp + 32; ++i) {
          current = &fibers[reverse ? count - 1 - i : i];
          if (current->done || (current->awaited && *current->awaited == current->awaited_value)) continue;
          threadIdx = {current->thread, 0, 0}, blockIdx = blocks[current->rank].index;
          switch_block(last, blocks[current->rank]);
          resume();
          again = progress = true;
        }
      }
    if (!progress && !early) fail("deadlock");
    if (!progress) end_kernel_ahead();
  }
  if (early) end_kernel_ahead();
  for (Block& block : blocks) free(block.shared);
}

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}
}  // namespace

void fail(const char* why) {
  fprintf(stderr, "%s, in block (%u, %u), thread %u\n", why, blockIdx.x, blockIdx.y, threadIdx.x);
  _Exit(1);
}

void wait_while_equal(const unsigned& word, unsigned value) {
  if (word != value) return;
  current->awaited = &word, current->awaited_value = value;
  yield();
  current->awaited = nullptr;
}

const Slots& exchange(const void* value, int bytes) {
  Warp& warp = blocks[current->rank].warps[current->thread / 32];
  Slots& slots = warp.slots[warp.barrier.generation % 2];
  memcpy(slots[current->thread % 32], value, bytes);
  arrive_and_wait(warp.barrier, 32);
  return slots;
}

void sync_block() { arrive_and_wait(blocks[current->rank].barriers[0], blocks[current->rank].running); }
void sync_some(int barrier, int threads) { arrive_and_wait(blocks[current->rank].barriers[barrier], threads); }

void cluster_arrive() {
  current->cluster_generation = cluster_barrier.generation, current->in_cluster_barrier = true;
  ++cluster_barrier.arrived;
  release_if_full(cluster_barrier, cluster_running);
}

void cluster_wait() {
  if (!std::exchange(current->in_cluster_barrier, false)) fail("a wait for the cluster without an arrival");
  wait_while_equal(cluster_barrier.generation, current->cluster_generation);
}

void pdl_wait() { wait_while_equal(early, true); }

// The first call by any of a block's threads counts for the block. The next launch starts when every block has called.
void pdl_launch_dependents() {
  if (!std::exchange(blocks[current->rank].released_dependents, true) && !early) released_late = true;
}

void require_constant(const void* p, int bytes) {
  if (memory.is_pending(p, bytes)) fail("a read-only load of what the kernel ahead may write: use load_coherent");
}

int cluster_rank() { return current->rank; }
unsigned shared_bytes() { return launch->shared_bytes; }
Thread& this_thread() { return current->state; }

// Until it is waited for, a copy leaves NaN in its destination.
void start_copy(void* to, const void* data, int bytes) {
  memset(to, 0xff, bytes);
  Copy& copy = current->state.copies.open.emplace_back(Copy{to, {}, bytes});
  memcpy(copy.data, data, bytes);
}

void cp_async_commit() { current->state.copies.commit(); }

void cp_async_wait(int pending) {
  current->state.copies.wait(pending, [](const Copy& copy) { memcpy(copy.to, copy.data, copy.bytes); });
}

unsigned char* shared_memory(int rank) {
  if (!blocks.at(rank).running) fail("access to the shared memory of a block that has ended");
  return blocks[rank].shared;
}
}  // namespace emulation

int main(int argc, char** argv) {
  using namespace emulation;
  const std::string folder = std::string(argv[1]) + "/";
  const int count = strlen(argv[2]);
  const bool reverse = argc > 3;
  read_file(folder + "parameters").copy(parameters, sizeof parameters);
  char** pointers = reinterpret_cast<char**>(parameters);
  std::vector<size_t> sizes(count);
  for (int i = 0; i < count; ++i) {
    // Exactly as large as the operand, so that AddressSanitizer sees the first byte past its end.
    const std::string content = read_file(folder + std::to_string(i));
    if ((sizes[i] = content.size())) content.copy(pointers[i] = (char*)malloc(sizes[i]), sizes[i]);
    memory.add(pointers[i], sizes[i], argv[2][i] == 'w');
  }
  for (launch = LAUNCHES; launch < LAUNCHES + LAUNCH_COUNT; ++launch) {
    gridDim = launch->grid;
    if (gridDim.x % launch->cluster) fail("the grid is no multiple of the cluster");
    memory.begin_launch(launch->pdl, reverse ? 0x7f : 0xff);  // no write can leave both poisons as they were
    released_late = false;
    for (unsigned z = 0; z < gridDim.z; ++z)
      for (unsigned y = 0; y < gridDim.y; ++y)
        for (unsigned x = 0; x < gridDim.x; x += launch->cluster) run_cluster({x, y, z}, reverse);
    memory.end_launch(released_late);
  }
  for (int i = 0; i < count; ++i)
    if (argv[2][i] == 'r') std::ofstream(folder + std::to_string(i), std::ios::binary).write(pointers[i], sizes[i]);
}
