// What the emulation keeps for each thread: the asynchronous work that it has started and not yet waited for.
#pragma once
#include <deque>
#include <utility>
#include <vector>

namespace emulation {
struct Wgmma {
  float* d;
  int columns;
  float a[2][16];  // the thread's two rows
  unsigned long long b;
  bool accumulate, bf16, e4m3;
  unsigned char a_bytes[2][32];
};
struct Copy {
  void* to;
  unsigned char data[16];
  int bytes;
};
template <class Work> struct Groups {
  std::vector<Work> open;
  std::deque<std::vector<Work>> committed;

  void commit() { committed.push_back(std::exchange(open, {})); }
  template <class Finish> void wait(int pending, Finish finish) {
    for (; int(committed.size()) > pending; committed.pop_front())
      for (const Work& work : committed.front()) finish(work);
  }
};
struct Thread {
  Groups<Wgmma> wgmmas;
  Groups<Copy> copies;
};
Thread& this_thread();
unsigned shared_bytes();
}  // namespace emulation
