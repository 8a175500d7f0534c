// The functor of an expert's first GEMM: biases, and an activation.
//
// An activation has of(op, v), and times_up(op, activated gate, up) if it does more than multiply the two.
#pragma once

#include "epilogue/epilogue.cuh"
#include "epilogue/loaded_float.cuh"
#include "epilogue/silu.cuh"

namespace fp4tune {

struct Activation {
  template <class Operands> INLINE static float times_up(const Operands&, float gate, float up) { return gate * up; }

  // Comparisons keep a NaN, which fminf would drop.
  INLINE static float at_most(float v, float limit) { return v > limit ? limit : v; }
  INLINE static float clamp(float v, float limit) { return -at_most(-at_most(v, limit), limit); }
};

struct Silu : Activation {
  template <class Operands> INLINE static float of(const Operands&, float v) { return silu(v); }
};

// (1 + tanh(z)) / 2 is the sigmoid of 2z. The constants hold the factor from e to 2 as well.
struct GeluTanh : Activation {
  template <class Operands> INLINE static float of(const Operands&, float v) {
    return v * rcp_approx(1.f + ex2_approx(v * fmaf(v * v, -0.10294324f, -2.3022082f)));
  }
};

struct Relu2 : Activation {
  template <class Operands> INLINE static float of(const Operands&, float v) { return v < 0 ? 0.f : v * v; }
};

struct ClampedSilu : Activation {
  template <class Operands> INLINE static float of(const Operands& op, float v) { return silu(at_most(v, op.limit)); }
  template <class Operands> INLINE static float times_up(const Operands& op, float gate, float up) {
    return gate * clamp(up, op.limit);
  }
};

struct GptOss : Activation {
  template <class Operands> INLINE static float of(const Operands& op, float v) {
    return silu(1.702f * at_most(v, op.limit)) * (1 / 1.702f);
  }
  template <class Operands> INLINE static float times_up(const Operands& op, float gate, float up) {
    return gate * (1.f + clamp(up, op.limit));
  }
};

// Kimi K3's, which clamps softly. An infinite limit would give infinity times zero.
struct Situ : Activation {
  INLINE static float soft_clamp(float v, float limit) { return limit * tanhf(v * rcp_approx(limit)); }
  template <class Operands> INLINE static float of(const Operands& op, float v) {
    return soft_clamp(v, at_most(op.limit, 1e18f)) * rcp_approx(1.f + ex2_approx(-1.44269504f * v));
  }
  template <class Operands> INLINE static float times_up(const Operands&, float gate, float up) {
    return gate * soft_clamp(up, 25.f);
  }
};

struct Swiglustep : ClampedSilu {
  template <class Operands> INLINE static float of(const Operands& op, float v) { return at_most(silu(v), op.limit); }
};

template <class Product, class Function> struct Activate {
  using Bias = LoadedFloat<typename Product::Element>;
  static constexpr bool GATED = Product::MATRICES == 2;
  struct Column {
    Bias gate, up;
  };
  const typename Product::Operands& op;
  int expert;

  INLINE bool has_columns() const { return (GATED && op.gate_bias) || op.up_bias; }
  INLINE Column load_column(int column) const {
    const u32 index = Product::bias_index(expert, column);
    return {Bias::from(GATED ? op.gate_bias : nullptr, index, op.bias_bytes),
            Bias::from(op.up_bias, index, op.bias_bytes)};
  }

  INLINE float operator()(int, int, Sum first, Sum second, Column bias) const {
    if constexpr (!GATED) return Function::of(op, first.plus(bias.up.value(op.bias_bytes)));
    const float gate = first.plus(bias.gate.value(op.bias_bytes)), up = second.plus(bias.up.value(op.bias_bytes));
    return Function::times_up(op, Function::of(op, gate), up);
  }
};

}  // namespace fp4tune
