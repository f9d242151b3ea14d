// Wraps the vector instructions of AVX-512, AVX2 and Arm, and has a portable form of each.
//
// This is the only file that knows instruction sets. Every kernel is written over `Vec`, which holds kLanes
// floats. Loads and stores convert between it and float32, bfloat16 or float16 in memory.
//
// A tile (tile.h) is the part of a matrix product whose sums stay in registers. Several functions here keep
// the compiler from spilling those sums to memory.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "fdvl_ops.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FDVL_INLINE inline __attribute__((always_inline))
#define FDVL_INLINE_LAMBDA __attribute__((always_inline))
#define FDVL_UNROLL _Pragma("GCC unroll 32")
// FDVL_EACH is an unrolled loop of `i` from 0 to `count`. Arrays that it indexes can stay in registers.
#define FDVL_EACH(i, count) FDVL_UNROLL for (int i = 0; i < (count); ++i)

// FDVL_UNROLL_IF_WIDE unrolls a loop only with AVX2 or AVX-512.
#if defined(__AVX2__)
#define FDVL_UNROLL_IF_WIDE FDVL_UNROLL
#else
#define FDVL_UNROLL_IF_WIDE _Pragma("GCC unroll 1")  // Emulated vectors would take minutes to compile.
#endif

namespace fdvl {

// kLanes is the number of floats in a vector, and kRegisters the number of vector registers.
// FDVL_PORTABLE_WIDE gives the portable form AVX-512's two numbers, to test them on any machine.
#if defined(__AVX512F__) || defined(FDVL_PORTABLE_WIDE)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
// Loads and stores go through this type. With `memcpy`, GCC treats a tile's sums as wide integers, and spills
// them.
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));     // [kLanes]
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));    // [kLanes]
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));  // [2 * kLanes]
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));  // [kLanes]

// These describe the bits of a float32.
constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;
constexpr int kExponentMask = 0xff;  // after a shift by kMantissaBits; all set for infinity and NaN
constexpr int kMagnitudeMask = 0x7fffffff;

// Adding this to a float leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Adding this to a float16's bits, shifted to float32's places, moves the exponent's bias from 15 to 127.
constexpr uint32_t kFloat16Rebias = 112u << kMantissaBits;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
FDVL_INLINE void with_type(FdvlDType dtype, Body body) {
  if (dtype == FDVL_BFLOAT16) return body(BFloat16{});
  if (dtype == FDVL_FLOAT16) return body(Float16{});
  return body(float{});
}

template <class To>
FDVL_INLINE To read_as(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Broadcasts `x` to all lanes.
FDVL_INLINE Vec splat(float x) { return x - Vec{}; }

FDVL_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

FDVL_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & kMagnitudeMask); }

FDVL_INLINE Vec square_root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  FDVL_EACH(i, kLanes) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

FDVL_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && !defined(FDVL_PORTABLE_WIDE)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Computes `fma` in the register of `sum`. Left to choose, GCC moves a tile's sums about, and spills them.
FDVL_INLINE Vec accumulate(Vec a, Vec b, Vec sum) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

// Forces `x` to be computed here. GCC would put it off until it is used, and so undo any interleaving.
FDVL_INLINE Vec in_order(Vec x) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// Returns sum + a.low * b.low + a.high * b.high. Each lane of `a` and `b` holds two signed 16-bit integers.
FDVL_INLINE Ints add_pair_products(Ints a, Ints b, Ints sum) {
#if defined(FDVL_VNNI) && defined(__AVX512F__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(FDVL_VNNI)
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__AVX512F__)
  sum += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  asm("" : "+v"(sum));  // Otherwise the compiler puts off the additions, and runs out of registers.
#elif defined(__AVX2__)
  sum += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sum));
#elif defined(__x86_64__)
  __m128i parts[kLanes / 4];
  FDVL_EACH(i, kLanes / 4) {
    const auto left = read_as<__m128i>(reinterpret_cast<char*>(&a) + 16 * i);
    const auto right = read_as<__m128i>(reinterpret_cast<char*>(&b) + 16 * i);
    parts[i] = _mm_madd_epi16(left, right);
  }
  sum += read_as<Ints>(parts);
#elif defined(__aarch64__) && !defined(FDVL_PORTABLE_WIDE)
  const int16x8_t left = int16x8_t(a);
  const int16x8_t right = int16x8_t(b);
  sum += vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
  const Ints a_low = Ints(Bits(a) << 16) >> 16;
  const Ints b_low = Ints(Bits(b) << 16) >> 16;
  sum += a_low * b_low + (a >> 16) * (b >> 16);
#endif
  return sum;
}

// Adds the 16-bit halves of each lane, without a carry between them.
FDVL_INLINE Ints add_halves(Ints a, Ints b) {
  Ints sum = Ints(Shorts(a) + Shorts(b));
#if defined(__AVX2__)
  asm volatile("" : "+v"(sum));  // Otherwise the compiler makes these early, and runs out of registers.
#endif
  return sum;
}

// `maximum` and `minimum` both give `x` where it is NaN. Without the intrinsics, a constant bound costs a
// comparison and a blend.
#if defined(__AVX512F__)
FDVL_INLINE Vec maximum(Vec x, Vec bound) { return _mm512_maskz_max_ps(0xffff, bound, x); }
FDVL_INLINE Vec minimum(Vec x, Vec bound) { return _mm512_maskz_min_ps(0xffff, bound, x); }
#elif defined(__AVX2__)
FDVL_INLINE Vec maximum(Vec x, Vec bound) { return _mm256_max_ps(bound, x); }
FDVL_INLINE Vec minimum(Vec x, Vec bound) { return _mm256_min_ps(bound, x); }
#else
FDVL_INLINE Vec maximum(Vec x, Vec bound) { return bound > x ? bound : x; }
FDVL_INLINE Vec minimum(Vec x, Vec bound) { return bound < x ? bound : x; }
#endif

FDVL_INLINE Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }

FDVL_INLINE Vec load(const BFloat16* from) {
#if defined(__AVX512F__)  // GCC would widen it in halves.
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, read_as<__m256i>(from))) << 16);
#else
  return Vec(__builtin_convertvector(read_as<Halves>(from), Bits) << 16);
#endif
}

FDVL_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read_as<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read_as<__m128i>(from));
#elif defined(__aarch64__) && !defined(FDVL_PORTABLE_WIDE)
  return vcvt_f32_f16(read_as<float16x4_t>(from));
#else
  const Bits half = __builtin_convertvector(read_as<Halves>(from), Bits);
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + kFloat16Rebias;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f);
  constexpr int kFirstNormal = 0x400;
  constexpr int kInfinity = 0x7c00;
  const Bits finite = magnitude < kFirstNormal ? subnormal : normal;
  const Bits widened = magnitude >= kInfinity ? normal | (kExponentMask << kMantissaBits) : finite;
  const Bits sign = (half & 0x8000) << 16;
  return Vec(widened | sign);
#endif
}

FDVL_INLINE void store(float* to, Vec x) { *reinterpret_cast<LooseVec*>(to) = x; }

FDVL_INLINE void store(BFloat16* to, Vec x) {
  constexpr int kNan = 0x7fc0;
  const Bits nearest_even = (Bits(x) + 0x7fff + ((Bits(x) >> 16) & 1)) >> 16;
  const Halves halves = __builtin_convertvector(x == x ? nearest_even : Bits{} + kNan, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

// What float16 cannot hold becomes NaN, which fails its request. An infinite key could go unnoticed.
FDVL_INLINE void store(Float16* to, Vec x) {
  constexpr float kFirstOverflow = 65520;  // Smaller values round to the largest number, 65504.
  x = fdvl::magnitude(x) < kFirstOverflow ? x : splat(__builtin_nanf(""));
#if defined(__AVX512F__)
  const __m256i halves = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__) && !defined(FDVL_PORTABLE_WIDE)
  const float16x4_t halves = vcvt_f16_f32(x);
#else
  constexpr int kNan = 0x7e00;
  const Bits magnitude = Bits(x) & kMagnitudeMask;
  const Bits normal = (magnitude - kFloat16Rebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Bits subnormal = Bits(Vec(magnitude) + 0.5f) & 0x7ff;  // The last place of 0.5 is 2^-24.
  const Bits sign = (Bits(x) >> 16) & 0x8000;
  const Bits half = (Vec(magnitude) < 0x1p-14f ? subnormal : normal) | sign;
  const Halves halves = __builtin_convertvector(x == x ? half : Bits{} + kNan, Halves);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

// Loads only the first `count` lanes. The others are zero.
template <class T>
FDVL_INLINE Vec load(const T* from, int count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(count > 0 ? (1u << count) - 1 : 0, from);
#endif
  T padded[kLanes] = {};
  for (int i = 0; i < count; ++i) padded[i] = from[i];
  return load(padded);
}

// Stores only the first `count` lanes.
template <class T>
FDVL_INLINE void store(T* to, Vec x, int count) {
  if (count >= kLanes) return store(to, x);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(to, count > 0 ? (1u << count) - 1 : 0, x);
#endif
  T padded[kLanes];
  store(padded, x);
  for (int i = 0; i < count; ++i) to[i] = padded[i];
}

// Calls body(offset, lanes) to cover `count` entries; `lanes` is a constant for whole vectors.
template <class Body>
FDVL_INLINE void for_vectors(int count, Body body) {
  int offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) body(offset, kLanes);
  if (offset < count) body(offset, count - offset);
}

template <class From, class To>
FDVL_INLINE void convert(const From* from, To* to, int count) {
  for_vectors(count, [&](int i, int n) FDVL_INLINE_LAMBDA { store(to + i, load(from + i, n), n); });
}

FDVL_INLINE Ints lane_numbers() {
  Ints numbers = {};
  FDVL_UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Picks from the lanes of `a` followed by those of `b`.
template <int... I>
FDVL_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Ints{I...});
#endif
}

// Returns [a0 + a1, a2 + a3, ..., b0 + b1, ...]
template <int... I>
FDVL_INLINE Vec add_pairs(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return shuffle<(2 * I)...>(a, b) + shuffle<(2 * I + 1)...>(a, b);
}

// Exchanges each lane i with lane i ^ Distance.
template <int Distance, int... I>
FDVL_INLINE Vec swap_lanes(Vec x, std::integer_sequence<int, I...>) {
  return shuffle<(I ^ Distance)...>(x, x);
}

// Reduces the lanes of `x` with `combine`, and returns the result in every lane.
template <int Distance = kLanes / 2, class Combine>
FDVL_INLINE Vec fold_lanes(Vec x, Combine combine) {
  x = combine(x, swap_lanes<Distance>(x, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (Distance > 1) x = fold_lanes<Distance / 2>(x, combine);
  return x;
}

// Returns a vector whose lane i is the sum of all lanes of rows[i]. It overwrites `rows`.
FDVL_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto add = [](Vec a, Vec b) { return _mm256_hadd_ps(a, b); };
  const Vec low = add(add(rows[0], rows[1]), add(rows[2], rows[3]));
  const Vec high = add(add(rows[4], rows[5]), add(rows[6], rows[7]));
  return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
#else
  // This adds up a binary tree. `rows` is a circular queue, from which each step takes two vectors, and to
  // which it appends their pairwise sums.
  FDVL_UNROLL for (int i = 0; i < kLanes - 1; ++i) {
    rows[i] = add_pairs(rows[2 * i % kLanes], rows[(2 * i + 1) % kLanes],
                        std::make_integer_sequence<int, kLanes>{});
  }
  return rows[kLanes - 2];
#endif
}

FDVL_INLINE float sum_lanes(Vec x) {
  float sum = 0;
  FDVL_UNROLL for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

FDVL_INLINE float max_lane(Vec x) {
  float best = x[0];
  FDVL_UNROLL for (int i = 1; i < kLanes; ++i) best = x[i] > best ? x[i] : best;
  return best;
}

FDVL_INLINE void spin_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace fdvl
