// Host versions of the wrappers that need sm_90: clusters, barriers in memory, bulk copies and wgmma.
#include "ptx.h"

inline void cluster_arrive() { emulation::cluster_arrive(); }
inline void cluster_wait() { emulation::cluster_wait(); }
inline void cluster_sync() { cluster_arrive(), cluster_wait(); }

template <class T> T* in_block(T* p, u32 rank) { return (T*)(emulation::shared_memory(rank) + shared_address(p)); }

struct alignas(8) Mbarrier {
  u32 parity;  // in bit 0, under the count
  int bytes : 21, awaited : 11;
  u32 count() const { return parity >> 1; }

  void change(int arrivals, int more_bytes) {
    awaited -= arrivals, bytes += more_bytes;
    if (awaited < 0) emulation::fail("too many arrivals at a barrier");
    if (!awaited && !bytes) parity ^= 1, awaited = count();
  }
};

inline void mbarrier_init(Mbarrier& barrier, int count) { barrier = {u32(count) << 1, 0, count}; }
inline void fence_mbarrier_init() {}
inline void mbarrier_arrive(Mbarrier& barrier) { barrier.change(1, 0); }
inline void mbarrier_arrive_remote(Mbarrier& barrier, u32 rank) { mbarrier_arrive(*in_block(&barrier, rank)); }
inline void mbarrier_arrive_expect_tx(Mbarrier& barrier, u32 bytes) { barrier.change(1, bytes); }
inline void mbarrier_wait(Mbarrier& barrier, u32 parity) {
  emulation::wait_while_equal(barrier.parity, barrier.count() << 1 | parity);
}

inline void cp_async_mbarrier_arrive(Mbarrier& barrier) {
  cp_async_commit();
  cp_async_wait<0>();
  mbarrier_arrive(barrier);
}

inline void tma_load_1d(void* to, const void* from, u32 bytes, Mbarrier& barrier) {
  require_aligned(to, 16), require_aligned(from, 16);
  if (bytes % 16) emulation::fail("a bulk copy is no multiple of 16 bytes");
  __builtin_memcpy(to, from, bytes);
  barrier.change(0, -int(bytes));
}

constexpr auto tma_load_once = tma_load_1d;

template <int BLOCKS> void tma_load_1d_multicast(void* to, const void* from, u32 bytes, Mbarrier& barrier) {
  for (int rank = 0; rank < BLOCKS; ++rank) tma_load_1d(in_block(to, rank), from, bytes, *in_block(&barrier, rank));
}

inline void mbarrier_expect_tx(Mbarrier& barrier, u32 bytes) { barrier.change(0, bytes); }

inline void st_async_v4(void* to, const float* four, Mbarrier& barrier, u32 rank) {
  const Bytes<16> data = emulation::bits_as<Bytes<16>>(*(const float(*)[4])four);
  tma_load_1d(in_block(to, rank), &data, 16, *in_block(&barrier, rank));
}

inline void st_async(float* to, float value, Mbarrier& barrier, u32 rank) {
  *in_block(to, rank) = value;
  in_block(&barrier, rank)->change(0, -4);
}

// A dense matrix of 16-bit elements. A box is 64 columns wide, and lands with the 128-byte swizzle.
struct TensorMap { const u16* data; i64 rows, columns, box_rows; };

inline void prefetch_tensor_map(const TensorMap&) {}
inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }

template <int BLOCKS> void tma_load_2d(void* to, const TensorMap& map, int row, int column, Mbarrier& barrier) {
  require_aligned(to, 1024);
  for (int r = 0; r < map.box_rows; ++r) {
    alignas(16) u16 line[64];
    for (int c = 0; c < 64; ++c)
      line[c ^ r % 8 * 8] = row + r < map.rows && column + c < map.columns ? map.data[(row + r) * map.columns + column + c] : 0;
    if constexpr (BLOCKS > 1) tma_load_1d_multicast<BLOCKS>((u8*)to + 128 * r, line, 128, barrier);
    else tma_load_1d((u8*)to + 128 * r, line, 128, barrier);
  }
}

struct e4m3 { u8 bits; };

template <int COUNT> void stmatrix_transposed(void* row, const u32 (&m)[COUNT]) {
  const emulation::Slots& lanes = emulation::exchange(m, sizeof m);
  if (const int matrix = threadIdx.x % 32 / 8, r = threadIdx.x % 8; matrix < COUNT) {
    require_aligned(row, 16);
    for (int c = 0; c < 8; ++c) __builtin_memcpy((u16*)row + c, lanes[4 * c + r / 2] + 4 * matrix + 2 * (r % 2), 2);
  }
}

inline void fence_proxy_async() {}
template <int> void setmaxnreg_dec() {}
template <int> void setmaxnreg_inc() {}
template <class T, int COUNT> void fence_operand(T (&)[COUNT]) {}
inline void wgmma_fence() {}
inline void wgmma_commit() { emulation::commit_wgmma(); }
template <int PENDING> void wgmma_wait() { emulation::wait_wgmma(PENDING); }

template <class T, int SUMS> void wgmma(float (&d)[SUMS], const u32 (&a)[4], u64 b, bool accumulate) {
  emulation::start_wgmma(d, 2 * SUMS, a, b, accumulate, IS_BF16<T>, Same<T, e4m3>::value);
}
