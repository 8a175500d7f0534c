// Host versions of the wrappers in fp4tune/templates/include/ptx, written from the PTX manual.

template <class T> constexpr bool IS_BF16 = Same<T, bf16>::value;

inline void require_aligned(const void* p, int bytes) {
  if (u64(p) % bytes) emulation::fail("misaligned address");
}

template <int BYTES> Bytes<BYTES> load_coherent(const void* p) {
  require_aligned(p, BYTES);
  Bytes<BYTES> v = {};
  __builtin_memcpy(&v, p, BYTES);
  return v;
}

// ld.global.nc is for memory that stays the same while the kernel runs, which includes the time before its wait.
template <int BYTES, bool = true, bool = false> Bytes<BYTES> load(const void* p) {
  emulation::require_constant(p, BYTES);
  return load_coherent<BYTES>(p);
}

template <int BYTES, bool = true, bool = false> Bytes<BYTES> load_ordered(const void* p) {
  return load_coherent<BYTES>(p);
}

inline u32 load_relaxed(const u32* p) { return load_coherent<4>(p).word[0]; }

inline void prefetch_to_l2(const void* p) { load_coherent<1>(p); }

inline u32 prmt(u32 a, u32 b, u32 selector) {
  u32 d = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u8 byte = (u64(b) << 32 | a) >> 8 * (selector & 7);
    d |= u32(selector & 8 ? (byte & 0x80 ? 0xff : 0) : byte) << 8 * i;
  }
  return d;
}

inline u32 and_xor(u32 v, u32 mask, u32 flip) { return (v & mask) ^ flip; }

inline int dp4a(u32 a, u32 b, int c) {
  for (int i = 0; i < 32; i += 8) c += (signed char)(a >> i) * (signed char)(b >> i);
  return c;
}

inline u32 high_half(u32 v) { return v >> 16; }

inline u32 both_halves(u32 pair, int i) { return (pair >> 16 * i & 0xffff) * 0x10001; }

template <class T> u32 round2(double low, double high) {
  return emulation::to_16_bits(low, IS_BF16<T>) | emulation::to_16_bits(high, IS_BF16<T>) << 16;
}

template <class T> u32 fma2(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) { return emulation::fma_16_bits(a >> shift, b >> shift, c >> shift, IS_BF16<T>); };
  return half(0) | half(16) << 16;
}

inline float f16_to_float(u16 bits) { return emulation::from_16_bits(bits, false); }

inline float ex2_approx(float v) { return __builtin_exp2f(v); }

inline float rcp_approx(float v) { return 1 / v; }

inline u32 cvt_e4m3x2(u16 two_bytes) {
  return round2<f16>(emulation::from_e4m3(two_bytes), emulation::from_e4m3(two_bytes >> 8));
}

inline u32 round4_to_e4m3(float a, float b, float c, float d) {
  using emulation::to_e4m3;
  return to_e4m3(a) | to_e4m3(b) << 8 | to_e4m3(c) << 16 | to_e4m3(d) << 24;
}

inline u32 round_pairs_to_e4m3(u32 first, u32 second) {
  return round4_to_e4m3(f16_to_float(first), f16_to_float(first >> 16), f16_to_float(second), f16_to_float(second >> 16));
}

inline u32 absolute_differences(u32 a, u32 b) {
  u32 d = 0;
  for (int i = 0; i < 32; i += 8) d |= u32(__builtin_abs(u8(a >> i) - u8(b >> i))) << i;
  return d;
}

inline u32 select_bits(u32 a, u32 b, u32 mask) { return (a & mask) | (b & ~mask); }

inline u32 cvt_e2m1x2(u32 codes) {
  constexpr double VALUES[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
  return round2<f16>(VALUES[codes & 15], VALUES[codes >> 4 & 15]);
}

template <class T> void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  emulation::mma(d, {a0, a1, a2, a3, b0, b1}, IS_BF16<T>);
}

inline void pdl_launch_dependents() { emulation::pdl_launch_dependents(); }
inline void pdl_wait() { emulation::pdl_wait(); }

inline u32 shared_address(const void* p) { return (const u8*)p - emulation::shared_memory(emulation::cluster_rank()); }

template <class T> T& dynamic_shared() { return *(T*)emulation::shared_memory(emulation::cluster_rank()); }

inline Bytes<16> ldmatrix(const void* row) {
  require_aligned(row, 16);
  const Bytes<16> mine = *(const Bytes<16>*)row;
  const emulation::Slots& rows = emulation::exchange(&mine, 16);
  Bytes<16> v;
  for (int i = 0; i < 4; ++i) __builtin_memcpy(v.word + i, rows[8 * i + threadIdx.x % 32 / 4] + 4 * (threadIdx.x % 4), 4);
  return v;
}

template <int BYTES, bool = false, bool = false>
void cp_async(u32 address, const void* from, bool wanted = true, bool skip = false) {
  if (skip) return;
  void* to = emulation::shared_memory(emulation::cluster_rank()) + address;
  require_aligned(to, BYTES);
  const Bytes<BYTES> data = wanted ? load_coherent<BYTES>(from) : Bytes<BYTES>{};
  emulation::start_copy(to, &data, BYTES);
}

inline void cp_async_partial_word(u32 address, const void* from, u32 bytes) {
  u32 word = 0;
  require_aligned(from, 4);
  if (bytes > 4) emulation::fail("a copy reads more than it writes");
  __builtin_memcpy(&word, from, bytes);
  cp_async<4>(address, &word);
}

template <class T> T opaque(T address) { return address; }

inline void cp_async_commit() { emulation::cp_async_commit(); }

template <int PENDING> void cp_async_wait() { emulation::cp_async_wait(PENDING); }

inline void named_barrier_sync(int barrier, int threads) { emulation::sync_some(barrier, threads); }
