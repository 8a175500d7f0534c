// Global memory, as a kernel that is launched with programmatic dependent launch (PDL) may find it.
//
// The kernel ahead is taken to end as late as it can. So each cluster first runs "early", until every thread has ended
// or is held up by pdl_wait(), directly or through a barrier. In that time, every byte that an unfinished kernel may
// still write holds poison, and any write is a fault. Then the real contents return, and the waits end.
#pragma once
#include <cstring>
#include <vector>

namespace emulation {
class GlobalMemory {
 public:
  // The work ahead of the first launch may write anything but weights.
  void add(char* data, size_t size, bool weights) {
    if (!weights && size) buffers.push_back({data, size, std::vector<char>(size, true)});
  }

  void begin_launch(bool pdl, char poison) {
    with_pdl = pdl;
    for (Buffer& buffer : buffers) {
      buffer.before.assign(buffer.data, buffer.data + buffer.size);
      buffer.early = buffer.before;
      for (size_t i = 0; i < buffer.size; ++i)
        if (buffer.pending[i]) buffer.early[i] = poison;
    }
  }

  // With `settled`, the next launch cannot start before the work ahead of this one has ended.
  void end_launch(bool settled) {
    for (Buffer& buffer : buffers)
      for (size_t i = 0; i < buffer.size; ++i)
        buffer.pending[i] = (buffer.pending[i] && !settled) || buffer.data[i] != buffer.before[i];
  }

  void begin_early() {
    for (Buffer& buffer : buffers) {
      buffer.real.assign(buffer.data, buffer.data + buffer.size);
      memcpy(buffer.data, buffer.early.data(), buffer.size);
    }
  }

  // Returns whether anything was written in the meantime.
  bool end_early() {
    bool written = false;
    for (Buffer& buffer : buffers) {
      written |= memcmp(buffer.data, buffer.early.data(), buffer.size) != 0;
      memcpy(buffer.data, buffer.real.data(), buffer.size);
    }
    return written;
  }

  // Whether any of these bytes may change while the running launch is already under way.
  bool is_pending(const void* p, size_t bytes) const {
    for (const Buffer& buffer : buffers)
      if (const size_t at = size_t(p) - size_t(buffer.data); with_pdl && at < buffer.size && bytes <= buffer.size - at)
        return memchr(&buffer.pending[at], true, bytes);
    return false;
  }

 private:
  struct Buffer {
    char* data;
    size_t size;
    std::vector<char> pending;  // for each byte, whether a kernel that may still be running writes it
    std::vector<char> before = {}, early = {}, real = {};
  };
  std::vector<Buffer> buffers;
  bool with_pdl = false;
};
}  // namespace emulation
