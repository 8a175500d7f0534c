// What the emulation keeps for each thread: the wgmma operations that it has started and not yet waited for.
#pragma once
#include <deque>
#include <vector>

namespace emulation {
struct Wgmma {
  float* d;
  int columns;
  float a[2][16];  // the thread's two rows
  unsigned long long b;
  bool accumulate, bf16;
};
struct Thread {
  std::vector<Wgmma> open;
  std::deque<std::vector<Wgmma>> committed;
};
Thread& this_thread();
unsigned shared_bytes();
}  // namespace emulation
