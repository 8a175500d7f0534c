// 16-bit floats and the tensor cores.
#include <algorithm>
#include <cmath>

#include "device.h"
#include "thread.h"

namespace emulation {
float from_16_bits(unsigned bits, bool bf16) {
  if (bf16) return bits_as<float>(bits << 16);
  const unsigned sign = (bits & 0x8000) << 16, rest = (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return bits_as<float>(sign | rest | 0x7f800000);
  return bits_as<float>(sign | rest) * 0x1p112f;
}

unsigned to_16_bits(double value, bool bf16) {
  const int mantissa = bf16 ? 7 : 10, least = bf16 ? -126 : -14;
  const unsigned sign = std::signbit(value) << 15, infinity = bf16 ? 0x7f80 : 0x7c00;
  if (std::isnan(value)) return 0x7fff;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = value == 0 ? least : std::max(least, std::ilogb(value));
  const unsigned steps = std::nearbyint(std::scalbn(std::fabs(value), mantissa - exponent));
  return sign | std::min(infinity, ((exponent - least) << mantissa) + steps);
}

float from_e4m3(unsigned char bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  if ((bits & 0x7f) == 0x7f) return NAN;
  return (bits & 0x80 ? -1.f : 1.f) * (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512;
}

unsigned to_e4m3(double value) {
  if (std::isnan(value)) return 0x7f;
  const double size = std::min(std::fabs(value), 448.);
  const int exponent = size == 0 ? -6 : std::max(-6, std::ilogb(size));
  return std::signbit(value) << 7 | (((exponent + 6) << 3) + unsigned(std::nearbyint(std::scalbn(size, 3 - exponent))));
}

// The product is exact in a double, but the sum may not be. Rounding it to odd keeps it from becoming a false tie.
unsigned fma_16_bits(unsigned short a, unsigned short b, unsigned short c, bool bf16) {
  const double product = double(from_16_bits(a, bf16)) * from_16_bits(b, bf16), addend = from_16_bits(c, bf16);
  double sum = product + addend;
  const double part = sum - product, error = (product - (sum - part)) + (addend - part);
  if (std::isfinite(sum) && error && bits_as<unsigned long long>(sum) % 2 == 0)
    sum = std::nextafter(sum, error * INFINITY);
  return to_16_bits(sum, bf16);
}

namespace {
// Element k of a row of a, or a column of b, from the four lanes that hold it in registers `low` and `high`.
void gather(const Slots& slots, int quad, int low, int high, bool bf16, float (&values)[16]) {
  for (int k = 0; k < 16; ++k) {
    const unsigned char* pair = slots[4 * quad + k % 8 / 2] + 4 * (k < 8 ? low : high) + 2 * (k % 2);
    values[k] = from_16_bits(pair[0] | pair[1] << 8, bf16);
  }
}

float dot(const float (&a)[16], const float (&b)[16], double sum) {
  for (int k = 0; k < 16; ++k) sum += double(a[k]) * b[k];
  return sum;
}

// Hopper's FP8 tensor cores cut each term, and then the sum, to the 14 bits from the largest exponent down. A product's
// exponent is the sum of its factors'.
float truncated_dot(const unsigned char (&a)[32], const unsigned char (&b)[32], float sum) {
  const auto exponent = [](unsigned char bits) { return std::max(1, bits >> 3 & 15) - 7; };
  const auto cut = [](double v, double step) { return (long long)(v / step) * step; };
  int top = sum && std::isfinite(sum) ? std::ilogb(sum) : -100;
  for (int k = 0; k < 32; ++k)
    if (a[k] & 0x7f && b[k] & 0x7f) top = std::max(top, exponent(a[k]) + exponent(b[k]));
  const double step = std::ldexp(1., top - 13);
  if (std::isnan(sum)) return sum;
  double total = cut(sum, step);
  for (int k = 0; k < 32; ++k) {
    const float product = from_e4m3(a[k]) * from_e4m3(b[k]);
    if (std::isnan(product)) return product;
    total += cut(product, step);
  }
  return total ? cut(total, std::ldexp(1., std::ilogb(total) - 13)) : 0;
}

void finish(const Wgmma& op) {
  if (op.b >> 62 != 1) fail("only the 128-byte swizzle is emulated");
  const unsigned start = (op.b & 0x3fff) << 4, eight_rows = (op.b >> 32 & 0x3fff) << 4;
  const unsigned char* shared = shared_memory(cluster_rank());
  for (int e = 0; e < op.columns / 4; ++e) {
    const int column = e / 2 * 8 + threadIdx.x % 4 * 2 + e % 2;
    unsigned char bytes[32];
    for (int i = 0; i < 32; ++i) {
      const unsigned plain = start + column / 8 * eight_rows + column % 8 * 128 + i, at = plain ^ (plain >> 3 & 0x70);
      if (at >= shared_bytes()) fail("wgmma reads past the end of shared memory");
      bytes[i] = shared[at];
    }
    float b[16];
    for (int k = 0; k < 16; ++k) b[k] = from_16_bits(bytes[2 * k] | bytes[2 * k + 1] << 8, op.bf16);
    for (int h = 0; h < 2; ++h) {
      float& d = op.d[e / 2 * 4 + 2 * h + e % 2];
      const float before = op.accumulate ? d : 0;
      d = op.e4m3 ? truncated_dot(op.a_bytes[h], bytes, before) : dot(op.a[h], b, before);
    }
  }
}
}  // namespace

void mma(float* d, const unsigned (&ab)[6], bool bf16) {
  const Slots& slots = exchange(ab, sizeof ab);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float a[2][16], b[2][16];
  for (int i = 0; i < 2; ++i) gather(slots, g, i, 2 + i, bf16, a[i]), gather(slots, 2 * t + i, 4, 5, bf16, b[i]);
  for (int e = 0; e < 4; ++e) d[e] = dot(a[e / 2], b[e % 2], d[e]);
}

// A wgmma reads shared memory and writes its sums as late as it may: when it is waited for.
void start_wgmma(float* d, int columns, const unsigned (&a)[4], unsigned long long b, bool accumulate, bool bf16,
                 bool e4m3) {
  const Slots& slots = exchange(a, sizeof a);
  Wgmma op{d, columns, {}, b, accumulate, bf16, e4m3};
  for (int h = 0; h < 2; ++h) gather(slots, threadIdx.x % 32 / 4, h, 2 + h, bf16, op.a[h]);
  for (int h = 0; h < 2; ++h)
    for (int k = 0; k < 32; ++k) op.a_bytes[h][k] = slots[threadIdx.x % 32 / 4 * 4 + k % 16 / 4][4 * (h + k / 16 * 2) + k % 4];
  this_thread().wgmmas.open.push_back(op);
}

void commit_wgmma() { this_thread().wgmmas.commit(); }

void wait_wgmma(int pending) {
  this_thread().wgmmas.wait(pending, finish);
  __syncwarp();
}
}  // namespace emulation
