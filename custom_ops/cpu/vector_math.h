// Computes exponentials, activations and row statistics, to within a few units of float32's last place.
#pragma once

#include <cmath>

#include "simd.h"

namespace fdvl {

constexpr float kLog2E = 1.44269504089f;

// These functions are long chains of dependent steps, longer than a core looks ahead. So they work in place
// on several vectors, step by step, and are fastest with this many.
constexpr int kInterleaved = 4;

// The exponentials are cut off below 2 to this power.
constexpr float kMinExponent = -100.f;

// Evaluates a polynomial by Horner's rule. `factors` begins with that of the highest power.
template <int N, int Terms>
FDVL_INLINE void polynomial(const float (&factors)[Terms], const Vec (&x)[N], Vec (&out)[N]) {
  FDVL_EACH(i, N) out[i] = splat(factors[0]);
  FDVL_EACH(term, Terms - 1) {
    FDVL_EACH(i, N) out[i] = in_order(fma(out[i], x[i], splat(factors[term + 1])));
  }
}

// Replaces each x <= 126 by 2^x. The result is exactly 1 at 0. It is 0 below kMinExponent, which keeps slow
// subnormals out of products.
template <int N>
FDVL_INLINE void exp2_each(Vec (&x)[N]) {
  // The factors are ln(2)^n / n!, with the fifth adjusted for the terms left out.
  constexpr float kSeries[] = {
      1.54035304e-4f, 1.33908634e-3f, 9.61812911e-3f, 5.55035711e-2f, 2.40226507e-1f, 6.93147188e-1f, 1.f};
  // Adding this leaves the exponent of 2^round(x) in the low bits.
  constexpr float kShift = kRounder + kExponentBias;
  Vec whole[N];  // 2^round(x)
  Vec power[N];  // 2^(x - round(x))
  FDVL_EACH(i, N) {
    const Vec shifted = x[i] + kShift;
    const Bits kept = ~Bits(x[i] < kMinExponent);
    whole[i] = in_order(Vec((Bits(shifted) << kMantissaBits) & kept));
    x[i] = in_order(Vec(Bits(x[i] - (shifted - kShift)) & kept));
  }
  polynomial(kSeries, x, power);
  FDVL_EACH(i, N) x[i] = power[i] * whole[i];
}

FDVL_INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  exp2_each(one);
  return one[0];
}

// Replaces each x by x * sigmoid(z), where exponent(x) is -z * log2(e).
template <int N, class Exponent>
FDVL_INLINE void times_sigmoid(Vec (&x)[N], Exponent exponent) {
  constexpr float kMaxExponent = 64.f;  // It keeps the argument within the range of exp2_each.
  Vec power[N];
  FDVL_EACH(i, N) power[i] = minimum(exponent(x[i]), splat(kMaxExponent));
  exp2_each(power);
  FDVL_EACH(i, N) x[i] /= 1.f + power[i];
}

// Applies the exact GELU. The error function is formula 7.1.26 of Abramowitz and Stegun, whose absolute error
// is 1.5e-7.
template <int N>
FDVL_INLINE void gelu(Vec (&x)[N]) {
  constexpr float kSeries[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  constexpr float kSlope = 0.3275911f * 0.70710678f;  // the formula's p, over sqrt(2)
  Vec t[N];
  Vec bell[N];  // exp(-x^2 / 2)
  Vec series[N];
  FDVL_EACH(i, N) {
    t[i] = in_order(1.f / fma(maximum(x[i], -x[i]), splat(kSlope), splat(1.f)));
    bell[i] = x[i] * x[i] * (-0.5f * kLog2E);
  }
  exp2_each(bell);
  polynomial(kSeries, t, series);
  FDVL_EACH(i, N) {
    const Vec tail = 0.5f * t[i] * series[i] * bell[i];
    x[i] *= x[i] < 0.f ? tail : 1.f - tail;
  }
}

template <int N>
FDVL_INLINE void activate(Vec (&x)[N], FdvlActivation activation) {
  // The tanh form of GELU is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3)).
  constexpr float kTanhSlope = -2 * 0.7978845608f * kLog2E;
  if (activation == FDVL_GELU) gelu(x);
  if (activation == FDVL_SILU) times_sigmoid(x, [](Vec v) FDVL_INLINE_LAMBDA { return v * -kLog2E; });
  if (activation == FDVL_QUICK_GELU) {
    times_sigmoid(x, [](Vec v) FDVL_INLINE_LAMBDA { return v * (-1.702f * kLog2E); });
  }
  if (activation == FDVL_GELU_TANH) {
    times_sigmoid(x, [](Vec v) FDVL_INLINE_LAMBDA {
      return v * fma(v * v, splat(0.044715f * kTanhSlope), splat(kTanhSlope));
    });
  }
}

// Returns 1 / sqrt(mean((x - centre)^2) + epsilon).
inline float inverse_deviation(const float* x, int count, float centre, float epsilon) {
  Vec squares = {};
  for_vectors(count, [&](int i, int n) FDVL_INLINE_LAMBDA {
    const Vec offset = lane_numbers() < n ? load(x + i, n) - centre : Vec{};
    squares = fma(offset, offset, squares);
  });
  return 1 / std::sqrt(sum_lanes(squares) / float(count) + epsilon);
}

}  // namespace fdvl
