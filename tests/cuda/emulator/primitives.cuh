// custom_ops/cuda/platform/primitives.cuh for a host compiler, with as much of CUDA's language as the
// kernels use. The fragment layouts are those of the PTX manual, for mma.m16n8k16 and ldmatrix.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "device.h"
#include "fdvl_ops.h"

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define FDVL_DEVICE inline
#define FDVL_UNROLL
#define FDVL_UNROLL_8
#define FDVL_NO_UNROLL

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// As in CUDA, a signed and an unsigned argument are compared as unsigned.
template <class A, class B, class Common = std::common_type_t<A, B>>
constexpr Common min(A a, B b) {
  return Common(a) < Common(b) ? a : b;
}

template <class A, class B, class Common = std::common_type_t<A, B>>
constexpr Common max(A a, B b) {
  return Common(a) > Common(b) ? a : b;
}

namespace fdvl::cuda {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

namespace emulated {

using emulator::kLanes;

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline uint32_t narrow(BFloat16, float value) {
  const uint32_t bits = same_bits<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint32_t narrow(Float16, float value) { return same_bits<uint16_t>(static_cast<_Float16>(value)); }
inline float widen(BFloat16, uint16_t bits) { return same_bits<float>(uint32_t{bits} << 16); }
inline float widen(Float16, uint16_t bits) { return same_bits<_Float16>(bits); }

struct Shuffle {
  uint32_t given, taken;
  int mask;

  static void run(void* const (&lanes)[kLanes]) {
    for (int lane = 0; lane < kLanes; ++lane) {
      Shuffle& own = *static_cast<Shuffle*>(lanes[lane]);
      own.taken = static_cast<Shuffle*>(lanes[(lane ^ own.mask) % kLanes])->given;
    }
  }
};

// Lanes 8m to 8m + 7 supply the rows of matrix m. Of each matrix, lane l gets the elements
// 2 (l % 4) and 2 (l % 4) + 1 of row l / 4 or, transposed, of column l / 4.
template <bool Transposed>
struct LoadMatrices {
  uint16_t row[8];
  uint32_t* to;

  static void run(void* const (&lanes)[kLanes]) {
    const auto of = [&](int lane) { return static_cast<LoadMatrices*>(lanes[lane]); };
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int line, int place) -> uint32_t {
        return Transposed ? of(8 * matrix + place)->row[line] : of(8 * matrix + line)->row[place];
      };
      for (int lane = 0; lane < kLanes; ++lane) {
        of(lane)->to[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  }

  // A row is read before the other lanes have caught up, since ldmatrix is no memory barrier.
  [[gnu::noinline]] static void join(uint32_t* to, const void* row, int line) {
    emulator::check_shared_row(row, sizeof LoadMatrices::row);
    LoadMatrices own{{}, to};
    std::memcpy(own.row, row, sizeof own.row);
    emulator::join_warp(run, &own, line);
  }
};

// With g = lane / 4 and t = 2 (lane % 4), a lane holds these pairs:
//   A, 16 x 16: [g][t..], [g + 8][t..], [g][t + 8..], [g + 8][t + 8..]
//   B, 16 x 8:  [t..][g], [t + 8..][g]
//   C, 16 x 8:  [g][t..], [g + 8][t..]
template <class Type>
struct Mma {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];

  static void run(void* const (&lanes)[kLanes]) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      const Mma& own = *static_cast<Mma*>(lanes[lane]);
      const int g = lane / 4, t = lane % 4 * 2;
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        a[g + i / 2 % 2 * 8][t + i % 2 + i / 4 * 8] = widen(Type{}, own.a[i / 2] >> i % 2 * 16);
        if (i < 4) b[t + i % 2 + i / 2 * 8][g] = widen(Type{}, own.b[i / 2] >> i % 2 * 16);
      }
    }
    for (int k = 0; k < 16; ++k) {
      for (int row = 0; row < 16; ++row) {
        for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      float* sums = static_cast<Mma*>(lanes[lane])->sums;
      for (int i = 0; i < 4; ++i) sums[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  }
};

}  // namespace emulated

template <class Type>
uint32_t pack(Type type, float low, float high) {
  return emulated::narrow(type, low) | emulated::narrow(type, high) << 16;
}

template <class Type>
float2 unpack(Type type, uint32_t pair) {
  return {emulated::widen(type, pair), emulated::widen(type, pair >> 16)};
}

inline float float_of_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t bits = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) bits |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return emulated::same_bits<float>(bits);
}

inline float float_of_bits(int bits) { return emulated::same_bits<float>(bits); }
inline int bits_of(float value) { return emulated::same_bits<int>(value); }

inline float fast_divide(float x, float by) { return x / by; }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }  // flushes subnormals

inline char* shared_memory() { return emulator::shared_memory(); }
inline void sync_block(int line = __builtin_LINE()) { emulator::join_block(line); }
inline void sync_warp(int line = __builtin_LINE()) { emulator::join_warp(nullptr, nullptr, line); }

inline int atomic_add(int* counter, int amount) { return (*counter += amount) - amount; }

inline int shuffle_xor(int value, int mask, int line = __builtin_LINE()) {
  emulated::Shuffle own{static_cast<uint32_t>(value), 0, mask};
  emulator::join_warp(emulated::Shuffle::run, &own, line);
  return own.taken;
}

inline float shuffle_xor(float value, int mask, int line = __builtin_LINE()) {
  return emulated::same_bits<float>(shuffle_xor(emulated::same_bits<int>(value), mask, line));
}

inline void load_matrices(uint32_t (&to)[4], const void* row, int line = __builtin_LINE()) {
  emulated::LoadMatrices<false>::join(to, row, line);
}

inline void load_matrices_transposed(uint32_t (&to)[4], const void* row, int line = __builtin_LINE()) {
  emulated::LoadMatrices<true>::join(to, row, line);
}

template <class Type>
void mma(Type, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
         int line = __builtin_LINE()) {
  emulated::Mma<Type> own{sums, a, {b0, b1}};
  emulator::join_warp(emulated::Mma<Type>::run, &own, line);
}

// The destination is poison from now until the copy is waited for.
inline void copy_async(void* to, const void* from, bool valid) {
  emulator::start_copy(to, valid ? from : nullptr, 16);
}

inline void copy_word_async(void* to, const void* from, bool valid) {
  emulator::start_copy(to, valid ? from : nullptr, 4);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int Pending>
void wait_for_copies() {
  emulator::land_copies(Pending);
}

inline const char* last_error_text() { return emulator::last_error(); }

inline FdvlStatus status_of(bool done) { return done ? FDVL_OK : FDVL_LAUNCH_FAILED; }
inline FdvlStatus use_device(int device) { return status_of(emulator::use_device(device)); }

template <class Parameters>
FdvlStatus load_kernel(void (*)(Parameters)) {
  return status_of(emulator::load_code());
}

template <class Calls>
FdvlStatus capture(Calls calls, void** graph) {
  emulator::Graph captured{emulator::current_device, {}};
  const FdvlStatus status = calls(emulator::capturing = &captured);
  emulator::capturing = nullptr;
  if (status == FDVL_OK) *graph = new emulator::Graph(captured);
  return status;
}

inline FdvlStatus replay(void* graph, void* stream) {
  return status_of(emulator::replay(*static_cast<emulator::Graph*>(graph), stream));
}

inline void free_graph(void* graph) { delete static_cast<emulator::Graph*>(graph); }

// CUDA would copy another device's memory, but without waiting for that device's stream. So it is refused.
inline FdvlStatus copy_memory(void* to, const void* from, size_t bytes, void* stream) {
  const auto work = [=] {
    if (!emulator::check_address(to) || !emulator::check_address(from)) return false;
    std::memmove(to, from, bytes);
    return true;
  };
  return status_of(emulator::submit(work, stream));
}

inline FdvlStatus wait_for(void* stream) { return status_of(stream == emulator_current_stream()); }

template <class Parameters>
FdvlStatus launch(void (*kernel)(Parameters), dim3 grid, int threads, int shared_bytes, void* stream,
                  Parameters parameters) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return FDVL_OK;
  const auto work = [=] {
    Parameters words = parameters;
    __builtin_clear_padding(&words);
    if (!emulator::check_parameters(&words, sizeof words)) return false;
    return emulator::run([&] { kernel(parameters); }, grid, threads, shared_bytes);
  };
  return status_of(emulator::submit(work, stream));
}

}  // namespace fdvl::cuda
