// Exponentials, activations and row statistics, accurate to a few units of float32's last place.
#pragma once

#include <cmath>

#include "simd.h"

namespace fdvl {

constexpr float kLog2E = 1.44269504089f;

// 2^x for x <= 126. Exactly 1 at 0, and 0 below -100, which keeps slow subnormals out of products.
FDVL_INLINE Vec exp2(Vec x) {
  const Vec shifted = x + 0x1.8p23f;  // leaves round(x) in the low bits
  const Vec fraction = x - (shifted - 0x1.8p23f);
  Vec power = splat(1.54035304e-4f);  // ln(2)^n / n!, the fifth adjusted for the terms left out
  power = fma(power, fraction, splat(1.33908634e-3f));
  power = fma(power, fraction, splat(9.61812911e-3f));
  power = fma(power, fraction, splat(5.55035711e-2f));
  power = fma(power, fraction, splat(2.40226507e-1f));
  power = fma(power, fraction, splat(6.93147188e-1f));
  power = fma(power, fraction, splat(1.f));
  return x < -100.f ? Vec{} : power * Vec((Bits(shifted) + 127) << 23);
}

// x * sigmoid(z), given -z * log2(e).
FDVL_INLINE Vec times_sigmoid(Vec x, Vec exponent) {
  return x / (1.f + exp2(at_most(exponent, splat(64.f))));
}

// The error function is formula 7.1.26 of Abramowitz and Stegun (absolute error 1.5e-7).
FDVL_INLINE Vec gelu(Vec x) {
  const Vec t = 1.f / fma(at_least(x, -x), splat(0.3275911f * 0.70710678f), splat(1.f));
  Vec series = fma(t, splat(1.061405429f), splat(-1.453152027f));
  series = fma(series, t, splat(1.421413741f));
  series = fma(series, t, splat(-0.284496736f));
  series = fma(series, t, splat(0.254829592f));
  const Vec tail = 0.5f * t * series * exp2(x * x * (-0.5f * kLog2E));
  return x * (x < 0.f ? tail : 1.f - tail);
}

FDVL_INLINE Vec activate(Vec x, FdvlActivation activation) {
  constexpr float kTanhSlope = -2 * 0.7978845608f * kLog2E;
  switch (activation) {
    case FDVL_SILU:
      return times_sigmoid(x, x * -kLog2E);
    case FDVL_GELU:
      return gelu(x);
    case FDVL_GELU_TANH:
      return times_sigmoid(x, x * fma(x * x, splat(0.044715f * kTanhSlope), splat(kTanhSlope)));
    default:
      return x;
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
