// The types and integer helpers of every kernel. No CUDA header is needed, so the NVRTC library alone compiles a
// kernel.
#pragma once

namespace fp4tune {

#define INLINE __device__ __forceinline__
#define CONSTANT __host__ __device__ constexpr

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// What one load or store of 1 to 16 bytes moves.
template <int BYTES> struct alignas(BYTES < 4 ? 4 : BYTES) Bytes { u32 word[(BYTES + 3) / 4]; };

template <class A, class B> struct Same { static constexpr bool value = false; };
template <class A> struct Same<A, A> { static constexpr bool value = true; };

CONSTANT i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
CONSTANT int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
template <class T> CONSTANT T minimum(T a, T b) { return a < b ? a : b; }
template <class T> CONSTANT T maximum(T a, T b) { return a < b ? b : a; }

}  // namespace fp4tune
