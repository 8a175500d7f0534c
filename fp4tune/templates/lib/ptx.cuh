// One wrapper for each PTX instruction. tests/support/emulation/ptx.h has a host version of each.

#define LOAD_WITH(HINTS)                                                                                     \
  if constexpr (BYTES == 16)                                                                                 \
    asm volatile("ld.global.nc" HINTS ".v4.u32 {%0,%1,%2,%3}, [%4];"                                         \
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3]) : "l"(p));             \
  else if constexpr (BYTES == 8)                                                                             \
    asm volatile("ld.global.nc" HINTS ".v2.u32 {%0,%1}, [%2];" : "=r"(v.word[0]), "=r"(v.word[1]) : "l"(p)); \
  else if constexpr (BYTES == 4)                                                                             \
    asm volatile("ld.global.nc" HINTS ".u32 %0, [%1];" : "=r"(v.word[0]) : "l"(p));                          \
  else if constexpr (BYTES == 2)                                                                             \
    asm volatile("ld.global.nc" HINTS ".u16 %0, [%1];" : "=r"(v.word[0]) : "l"(p));                          \
  else                                                                                                       \
    asm volatile("ld.global.nc" HINTS ".u8 %0, [%1];" : "=r"(v.word[0]) : "l"(p));

// A load of global memory that does not change while the kernel runs. L1 says whether the line stays in that cache.
// With WIDE, or without L1, a miss makes L2 fetch 256 bytes.
template <int BYTES, bool L1 = true, bool WIDE = false> INLINE Bytes<BYTES> load(const void* p) {
  Bytes<BYTES> v;
  if constexpr (!L1) { LOAD_WITH(".L1::no_allocate.L2::256B") }
  else if constexpr (WIDE) { LOAD_WITH(".L2::256B") }
  else { LOAD_WITH("") }
  return v;
}

// A load of data that the previous kernel wrote. ptxas may move a read-only load above pdl_wait(), but not this one.
template <int BYTES> INLINE Bytes<BYTES> load_coherent(const void* p) {
  Bytes<BYTES> v;
  if constexpr (BYTES == 16)
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3]) : "l"(p) : "memory");
  else if constexpr (BYTES == 8)
    asm volatile("ld.global.v2.u32 {%0,%1}, [%2];" : "=r"(v.word[0]), "=r"(v.word[1]) : "l"(p) : "memory");
  else if constexpr (BYTES == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(v.word[0]) : "l"(p) : "memory");
  else if constexpr (BYTES == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(v.word[0]) : "l"(p) : "memory");
  else asm volatile("ld.global.u8 %0, [%1];" : "=r"(v.word[0]) : "l"(p) : "memory");
  return v;
}

#define LOAD_ORDERED_WITH(HINTS)                                                                                     \
  if constexpr (BYTES == 16)                                                                                         \
    asm volatile("ld.global" HINTS ".v4.u32 {%0,%1,%2,%3}, [%4];"                                                    \
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3]) : "l"(p));                     \
  else if constexpr (BYTES == 8)                                                                                     \
    asm volatile("ld.global" HINTS ".v2.u32 {%0,%1}, [%2];" : "=r"(v.word[0]), "=r"(v.word[1]) : "l"(p));            \
  else if constexpr (BYTES == 4) asm volatile("ld.global" HINTS ".u32 %0, [%1];" : "=r"(v.word[0]) : "l"(p));        \
  else if constexpr (BYTES == 2) asm volatile("ld.global" HINTS ".u16 %0, [%1];" : "=r"(v.word[0]) : "l"(p));        \
  else asm volatile("ld.global" HINTS ".u8 %0, [%1];" : "=r"(v.word[0]) : "l"(p));

// A load that ptxas does not move across pdl_wait(), with cache hints. L1 says whether the line stays in that cache.
// With WIDE, a miss makes L2 fetch 256 bytes.
template <int BYTES, bool L1 = true, bool WIDE = !L1> INLINE Bytes<BYTES> load_ordered(const void* p) {
  Bytes<BYTES> v;
  if constexpr (!L1 && WIDE) { LOAD_ORDERED_WITH(".L1::no_allocate.L2::256B") }
  else if constexpr (!L1) { LOAD_ORDERED_WITH(".L1::no_allocate") }
  else if constexpr (WIDE) { LOAD_ORDERED_WITH(".L2::256B") }
  else { LOAD_ORDERED_WITH("") }
  return v;
}

// Loads a word from L2 that another kernel may be writing, and makes L2 fetch the 256 bytes around it.
INLINE u32 load_relaxed(const u32* p) {
  u32 v;
  asm volatile("ld.relaxed.gpu.global.L1::no_allocate.L2::256B.u32 %0, [%1];" : "=r"(v) : "l"(p));
  return v;
}

INLINE void prefetch_to_l2(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// Byte permute. Each of the selector's four low nibbles picks one of the eight bytes of b:a. If the nibble's top bit
// is set, the result is 0xff or 0 instead, by that byte's sign.
INLINE u32 prmt(u32 a, u32 b, u32 selector) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(selector));
  return d;
}

// (v & mask) ^ flip. Left to itself, the compiler takes two instructions when both are constants.
INLINE u32 and_xor(u32 v, u32 mask, u32 flip) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(d) : "r"(v), "r"(mask), "r"(flip));
  return d;
}

// c plus the dot product of four signed bytes.
INLINE int dp4a(u32 a, u32 b, int c) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// v >> 16. A shift would run on the ALU, which decoding keeps busy, and dp2a runs on the multiplier.
INLINE u32 high_half(u32 v) {
  u32 d;
  asm("dp2a.lo.u32.u32 %0, %1, 0x100, 0;" : "=r"(d) : "r"(v));
  return d;
}

// A pair whose halves are both half i of `pair`. This is free: f16x2 and bf16x2 instructions can select a half.
INLINE u32 both_halves(u32 pair, int i) {
  u32 d;
  if (i) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(d) : "r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(d) : "r"(pair));
  return d;
}

// a * b + c on pairs of f16 or bf16, subnormals included.
template <class T> INLINE u32 fma2(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (Same<T, f16>::value) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

INLINE float f16_to_float(u16 bits) {
  float d;
  asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"(bits));
  return d;
}

// 2^v, with subnormals flushed to zero.
INLINE float ex2_approx(float v) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

// 1 / v, with subnormals flushed to zero.
INLINE float rcp_approx(float v) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

// Two floats, rounded to a pair of f16 or bf16.
template <class T> INLINE u32 round2(float low, float high) {
  u32 d;
  if constexpr (Same<T, f16>::value) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

// Two E4M3 numbers as a pair of f16. Needs sm_89 or later.
INLINE u32 cvt_e4m3x2(u16 two_bytes) {
  u32 d;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(d) : "h"(two_bytes));
  return d;
}

// The two E2M1 codes of the lowest byte as a pair of f16. Needs a Blackwell target, such as sm_100a.
INLINE u32 cvt_e2m1x2(u32 codes) {
  u32 d;
  asm("{ .reg .b8 b; mov.b32 {b, _, _, _}, %1; cvt.rn.f16x2.e2m1x2 %0, b; }" : "=r"(d) : "r"(codes));
  return d;
}

// The m16n8k16 tensor core instruction: d [16][8] += a [16][16] times b [16][8], on one warp's fragments.
// With g = lane / 4 and t = lane % 4, a lane holds:
//   of a: row g in a0 and a2, and row g + 8 in a1 and a3; k = 2t, 2t + 1 in a0 and a1, and 8 further in a2 and a3;
//   of b: column g; k = 2t, 2t + 1 in b0, and 8 further in b1;
//   of d: columns 2t and 2t + 1; row g in d[0] and d[1], and row g + 8 in d[2] and d[3].
template <class T> INLINE void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if constexpr (Same<T, f16>::value)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  else
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

INLINE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

// Dynamic shared memory. In a kernel without static shared memory, it is aligned to 1024 bytes.
template <class T> INLINE T& dynamic_shared() {
  extern __shared__ __align__(1024) u8 memory[];
  return *reinterpret_cast<T*>(memory);
}

// Loads four matrices of 8 rows of 16 bytes from shared memory. Lane i gives the address of row i % 8 of matrix i / 8,
// and receives word i % 4 of row i / 4 of each matrix.
INLINE Bytes<16> ldmatrix(const void* row) {
  Bytes<16> v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(shared_address(row)) : "memory");
  return v;
}

#define COPY_WITH(HINTS)                                                                             \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %3, 0; @p cp.async" HINTS " [%0], [%1], %4, %2; }"    \
               ::"r"(to), "l"(from), "r"(wanted ? BYTES : 0), "r"(u32(skip)), "n"(BYTES) : "memory");

// Starts an asynchronous copy from global memory to a shared address, unless `skip`. If not `wanted`, it writes zeros
// and reads nothing. Copies that bypass L1 are fastest when whole 128-byte lines land on whole lines of shared memory.
template <int BYTES, bool L1 = false, bool WIDE = false>
INLINE void cp_async(u32 to, const void* from, bool wanted = true, bool skip = false) {
  if constexpr (L1 || BYTES < 16) { COPY_WITH(".ca.shared.global") }
  else if constexpr (WIDE) { COPY_WITH(".cg.shared.global.L2::256B") }
  else { COPY_WITH(".cg.shared.global") }
}

// Starts an asynchronous copy of the first `bytes` of an aligned word. The other bytes become zero, and are not read.
INLINE void cp_async_partial_word(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Hides where an address came from. The compiler then adds constants to it, and does not work each one out afresh.
template <class T> INLINE T opaque(T address) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(address));
  else asm("" : "+r"(address));
  return address;
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last PENDING groups of this thread's copies.
template <int PENDING> INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A barrier for some of a block's warps. Barrier 0 is that of __syncthreads().
INLINE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Programmatic dependent launch (PDL): lets the next kernel start, if that was launched with PDL. A kernel with a
// pdl_wait() calls this after it, or else a whole chain of kernels would start at once and crowd onto a few SMs.
INLINE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// In a kernel launched with PDL, waits until the previous kernel has ended and its writes are visible.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
