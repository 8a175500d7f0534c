// What CUDA gives a kernel, for g++. runtime.cpp runs each thread as a fiber, one cluster of blocks at a time.
#pragma once

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__
#define __shared__ static  // runtime.cpp keeps a copy for each block

struct Index { unsigned x, y, z; };
extern Index threadIdx, blockIdx, gridDim;

namespace emulation {
constexpr int SLOT_BYTES = 32;
using Slots = unsigned char[32][SLOT_BYTES];

struct Launch {
  void (*kernel)(const void* parameters);
  Index grid;
  unsigned threads, shared_bytes, cluster;
  bool pdl = false;
};
extern const Launch LAUNCHES[];  // written for each case
extern const int LAUNCH_COUNT;

[[noreturn]] void fail(const char* why);
const Slots& exchange(const void* value, int bytes);  // every lane's value, once the whole warp has called
void sync_block();
void sync_some(int barrier, int threads);
void cluster_arrive();
void cluster_wait();
void pdl_wait();
void pdl_launch_dependents();
void require_constant(const void* p, int bytes);  // fails if the kernel ahead may still write there
void wait_while_equal(const unsigned& word, unsigned value);
unsigned char* shared_memory(int rank);  // the dynamic shared memory of a block of this cluster
int cluster_rank();

// Number formats. `bf16` chooses between bfloat16 and half.
float from_16_bits(unsigned bits, bool bf16);
unsigned to_16_bits(double value, bool bf16);
float from_e4m3(unsigned char bits);
unsigned to_e4m3(double value);
unsigned fma_16_bits(unsigned short a, unsigned short b, unsigned short c, bool bf16);
void mma(float* d, const unsigned (&ab)[6], bool bf16);
void start_wgmma(float* d, int columns, const unsigned (&a)[4], unsigned long long b, bool accumulate, bool bf16,
                 bool e4m3);
void commit_wgmma();
void wait_wgmma(int pending);
void start_copy(void* to, const void* data, int bytes);
void cp_async_commit();
void cp_async_wait(int pending);

template <class To, class From> To bits_as(const From& from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
}  // namespace emulation

inline void __syncthreads() { emulation::sync_block(); }
inline void __syncwarp() { emulation::exchange("", 0); }
template <class T> T __shfl_sync(unsigned, T v, int lane, int width = 32) {
  return emulation::bits_as<T>(emulation::exchange(&v, sizeof v)[threadIdx.x % 32 / width * width + lane % width]);
}
template <class T> T __shfl_xor_sync(unsigned mask, T v, int flip) { return __shfl_sync(mask, v, threadIdx.x % 32 ^ flip); }
template <class T> T __shfl_up_sync(unsigned mask, T v, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, v, lane < distance ? lane : lane - distance);
}
inline unsigned __ballot_sync(unsigned mask, int predicate) {
  if (mask != ~0u) emulation::fail("the emulation has votes of whole warps only");
  const bool vote = predicate;
  const emulation::Slots& votes = emulation::exchange(&vote, 1);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(votes[lane][0]) << lane;
  return ballot;
}
inline unsigned __reduce_max_sync(unsigned mask, unsigned v) {
  if (mask != ~0u) emulation::fail("the emulation has reductions of whole warps only");
  for (const auto& slot : emulation::exchange(&v, sizeof v))
    if (const unsigned other = emulation::bits_as<unsigned>(slot); other > v) v = other;
  return v;
}
inline unsigned __reduce_min_sync(unsigned mask, unsigned v) { return ~__reduce_max_sync(mask, ~v); }
inline float rsqrtf(float v) { return 1 / __builtin_sqrtf(v); }
inline float __uint_as_float(unsigned v) { return emulation::bits_as<float>(v); }
inline unsigned __float_as_uint(float v) { return emulation::bits_as<unsigned>(v); }
inline float __int_as_float(int v) { return emulation::bits_as<float>(v); }
inline int __float_as_int(float v) { return emulation::bits_as<int>(v); }
inline int __popc(unsigned v) { return __builtin_popcount(v); }
inline int __ffs(int v) { return __builtin_ffs(v); }

// A thread runs until it must wait, so any update is atomic here.
inline int atomicAdd(int* p, int v) { return __atomic_fetch_add(p, v, __ATOMIC_RELAXED); }
inline unsigned atomicAdd(unsigned* p, unsigned v) { return __atomic_fetch_add(p, v, __ATOMIC_RELAXED); }

#define fmaf __builtin_fmaf
#define tanhf __builtin_tanhf
#define fabsf __builtin_fabsf
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
