// Exponentials, activations and row statistics, accurate to a few units of float32's last place.
#pragma once

#include <cmath>

#include "simd.h"

namespace fdvl {

constexpr float kLog2E = 1.44269504089f;

// These functions are long chains of dependent steps, longer than a core looks ahead. So they work in place
// on several vectors, step by step, and are fastest with kTogether.
constexpr int kTogether = 4;

// Horner's rule, from the highest power down.
template <int N, int Terms>
FDVL_INLINE void polynomial(const float (&factors)[Terms], const Vec (&x)[N], Vec (&out)[N]) {
  FDVL_EACH(i, N) out[i] = splat(factors[0]);
  FDVL_EACH(term, Terms - 1) {
    FDVL_EACH(i, N) out[i] = in_order(fma(out[i], x[i], splat(factors[term + 1])));
  }
}

// 2^x for x <= 126. Exactly 1 at 0, and 0 below -100, which keeps slow subnormals out of products.
template <int N>
FDVL_INLINE void exp2_each(Vec (&x)[N]) {
  // ln(2)^n / n!, the fifth adjusted for the terms left out
  constexpr float kSeries[] = {
      1.54035304e-4f, 1.33908634e-3f, 9.61812911e-3f, 5.55035711e-2f, 2.40226507e-1f, 6.93147188e-1f, 1.f};
  constexpr float kShift = 0x1.8p23f + 127;  // adding it leaves the exponent of 2^round(x) in the low bits
  Vec whole[N], power[N];
  FDVL_EACH(i, N) {
    const Vec shifted = x[i] + kShift;
    const Bits kept = ~Bits(x[i] < -100.f);
    whole[i] = in_order(Vec(Bits(shifted) << 23 & kept));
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

// x * sigmoid(z), where exponent(x) is -z * log2(e).
template <int N, class Exponent>
FDVL_INLINE void times_sigmoid(Vec (&x)[N], Exponent exponent) {
  Vec power[N];
  FDVL_EACH(i, N) power[i] = at_most(exponent(x[i]), splat(64.f));
  exp2_each(power);
  FDVL_EACH(i, N) x[i] /= 1.f + power[i];
}

// The error function is formula 7.1.26 of Abramowitz and Stegun (absolute error 1.5e-7).
template <int N>
FDVL_INLINE void gelu(Vec (&x)[N]) {
  constexpr float kSeries[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Vec t[N], bell[N], series[N];
  FDVL_EACH(i, N) {
    t[i] = in_order(1.f / fma(at_least(x[i], -x[i]), splat(0.3275911f * 0.70710678f), splat(1.f)));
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

// 1 / sqrt(mean((x - centre)^2) + epsilon)
inline float inverse_deviation(const float* x, int count, float centre, float epsilon) {
  Vec squares = {};
  for_vectors(count, [&](int i, int n) FDVL_INLINE_LAMBDA {
    const Vec offset = lane_numbers() < n ? load(x + i, n) - centre : Vec{};
    squares = fma(offset, offset, squares);
  });
  return 1 / std::sqrt(sum_lanes(squares) / float(count) + epsilon);
}

}  // namespace fdvl
