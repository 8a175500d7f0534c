// Conversions and small helpers, in plain CUDA.

// Weights are read only once. Unless they bypass L1, they evict the activations and the scales from it.
template <int BYTES> INLINE Bytes<BYTES> load_weights(const void* p) { return load<BYTES, CACHE == Cache::plain>(p); }

// Neighbouring warps share a line of scales, so those always stay in L1.
template <int BYTES> INLINE Bytes<BYTES> load_scales(const void* p) {
  return load<BYTES, true, CACHE == Cache::wide>(p);
}

// Half i of a pair of f16 or bf16.
template <class T> INLINE float half_of(u32 pair, int i) {
  if constexpr (Same<T, f16>::value) return f16_to_float(u16(pair >> (16 * i)));
  else return __uint_as_float(i ? pair & 0xffff0000u : pair << 16);
}

template <class T> INLINE float to_float(T v) {
  if constexpr (Same<T, float>::value) return v;
  else return half_of<T>(v.bits, 0);
}

template <class T> INLINE T round_to(float v) {
  if constexpr (Same<T, float>::value) return v;
  else return {u16(round2<T>(v, 0.f))};
}

// The two low bytes, E4M3, as a pair of f16.
INLINE u32 e4m3x2_to_f16x2(u32 bytes) {
#if __CUDA_ARCH__ >= 890
  return cvt_e4m3x2(u16(bytes));
#else
  // Moved under an f16's exponent and mantissa, the bits read as value / 256. E4M3's NaN has all seven set, and only
  // then does adding 1 carry into the top exponent bit, which makes an f16 NaN of it.
  const u32 spread = prmt(bytes, 0, 0x1404);  // each byte at the top of its half
  const u32 magnitude = (spread & 0x7f007f00u) >> 1;
  const u32 nan = (magnitude + 0x00800080u) & 0x40004000u;
  return fma2<f16>((spread & 0x80008000u) | magnitude | nan, 0x5c005c00u, 0x80008000u);  // times 256, plus -0
#endif
}

// A factor in device memory, or 1 for a null pointer.
INLINE float load_factor(const float* optional) { return optional ? __uint_as_float(load<4>(optional).word[0]) : 1.f; }

// a * b on pairs of f16 or bf16. Before sm_90, bf16 has only an fma, and adding -0 changes no product.
template <class T> INLINE u32 mul2(u32 a, u32 b) { return fma2<T>(a, b, 0x80008000u); }

INLINE float silu(float v) { return v * rcp_approx(1.f + ex2_approx(-1.44269504f * v)); }

// Two E4M3 scales, times 2^7, as a pair of f16. The largest scale is 448, so 2^8 would overflow f16.
INLINE u32 scales_x128(u32 bytes) { return mul2<f16>(e4m3x2_to_f16x2(bytes), 0x58005800u); }

// An element of an array of T or of floats, as it was loaded. Converting it at once would stall the thread on the load.
template <class T> struct LoadedFloat {
  u32 low = 0, high = 0;

  // A null array holds zeros.
  INLINE static LoadedFloat from(const void* array, u32 index, i64 element_bytes) {
    if (!array) return {};
    const u16* halves = static_cast<const u16*>(array) + index * (u32(element_bytes) / 2);
    return {halves[0], halves[u32(element_bytes) / 4]};
  }
  INLINE float value(i64 element_bytes) const {
    return element_bytes == 4 ? __uint_as_float((high << 16) | low) : half_of<T>(low, 0);
  }
};

// Plain reads of 1 to 16 bytes of shared memory, for code that takes its way of reading as a template parameter.
struct FromShared {
  template <int BYTES> INLINE static Bytes<BYTES> read(const void* p) {
    if constexpr (BYTES == 1) return {{*static_cast<const u8*>(p)}};
    else if constexpr (BYTES == 2) return {{*static_cast<const u16*>(p)}};
    else return *static_cast<const Bytes<BYTES>*>(p);
  }
};
